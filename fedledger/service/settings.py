"""The settings of a service, and their validation."""

import math
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ledger.errors import FedLedgerError
from ledger.remote.addresses import is_loopback_host, is_loopback_url, parse_service_url

_WILDCARD_HOSTS = ("", "0.0.0.0", "::")


@dataclass(frozen=True, kw_only=True)
class ServiceLimits:
    """Size and rate limits. An anonymous request is one that no member signed; those are counted per IP address."""

    max_blob_bytes: int = 1 << 30
    upload_bytes_per_hour: int = 256 << 30
    member_requests_per_minute: int = 30_000
    anonymous_requests_per_minute: int = 1_200

    def __post_init__(self) -> None:
        for name in (item.name for item in fields(self)):
            _require_positive(name, getattr(self, name))


@dataclass(frozen=True, kw_only=True)
class ServiceSettings:
    """The options of `fedledger serve`. `url` is how other members reach the service, by default `host` and `port`.

    Port 0 selects a free port. `poll_interval` and `round_timeout` are in seconds. `aggregators` are as for `attest`.
    """

    host: str = "127.0.0.1"
    port: int = 8470
    url: str = ""
    tls_certificate: Path | None = None
    tls_key: Path | None = None
    peer_urls: tuple[str, ...] = ()
    webhook_urls: tuple[str, ...] = ()
    attest: bool = True
    aggregators: Any = ()
    poll_interval: float = 0.5
    round_timeout: float = 24 * 3600
    limits: ServiceLimits = field(default_factory=ServiceLimits)

    def __post_init__(self) -> None:
        if self.tls_key and not self.tls_certificate:
            raise FedLedgerError("--tls-key requires --tls-cert.")
        if not is_loopback_host(self.host) and not self.tls_certificate:
            raise FedLedgerError(f"Listening on {self.host!r} requires TLS. Add --tls-cert FILE and --tls-key FILE.")
        if self.host in _WILDCARD_HOSTS and not self.url:
            raise FedLedgerError(f"Other members cannot connect to {self.host!r}. Add --url https://NAME:PORT.")
        for url in filter(None, (self.url, *self.peer_urls)):
            parse_service_url(url)
        for number, url in enumerate(self.webhook_urls, 1):
            _check_webhook_url(url, number)
        _require_positive("poll_interval", self.poll_interval)
        _require_positive("round_timeout", self.round_timeout)

    def build_url(self, bound_port: int) -> str:
        """Return the URL that other members use, once the service listens on `bound_port`."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        return parse_service_url(self.url or f"{'https' if self.tls_certificate else 'http'}://{host}:{bound_port}")


def _require_positive(name: str, value: float) -> None:
    if not 0 < value < math.inf:
        raise FedLedgerError(f"{name} must be a finite number above 0, got {value!r}.")


def _check_webhook_url(url: str, number: int) -> None:
    """The error omits `url`, because the path of a webhook is often a secret."""
    try:
        parts = urlsplit(url)
        is_protected = parts.scheme == "https" or (parts.scheme == "http" and is_loopback_url(url))
        is_valid = is_protected and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise FedLedgerError(f"Webhook {number} must be an https:// URL, or an http:// URL on this machine.")
