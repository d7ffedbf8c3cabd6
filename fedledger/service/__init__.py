"""A member's service: `fedledger serve`. docs/service.md describes it."""

from fedledger.service.server import run_service
from fedledger.service.settings import ServiceLimits, ServiceSettings

__all__ = ["ServiceLimits", "ServiceSettings", "run_service"]
