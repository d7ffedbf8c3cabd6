"""Rate limits per member and per IP address, in fixed windows."""

import math
import time

from limits import RateLimitItem, RateLimitItemPerHour, RateLimitItemPerMinute
from limits.storage import MemoryStorage
from limits.strategies import FixedWindowRateLimiter

from fedledger.service.errors import RequestError
from fedledger.service.settings import ServiceLimits


class RateLimiter:
    """Each method counts one request, and raises a `RequestError` with status 429 if that exceeds its limit."""

    def __init__(self, limits: ServiceLimits) -> None:
        self._limiter = FixedWindowRateLimiter(MemoryStorage())
        self._anonymous_requests = RateLimitItemPerMinute(limits.anonymous_requests_per_minute, namespace="anonymous")
        self._member_requests = RateLimitItemPerMinute(limits.member_requests_per_minute, namespace="member")
        self._upload_bytes = RateLimitItemPerHour(limits.upload_bytes_per_hour, namespace="upload")

    def count_anonymous_request(self, address: str) -> None:
        """Count a request from the IP `address` that no member signed."""
        self._count(self._anonymous_requests, address, 1, "unsigned requests per minute from one address")

    def count_member_request(self, member: int) -> None:
        """Count a request that the member with the number `member` signed."""
        self._count(self._member_requests, str(member), 1, "requests per minute from one member")

    def count_upload(self, member: int, byte_count: int) -> None:
        """Count an upload of `byte_count` bytes."""
        self._count(self._upload_bytes, str(member), byte_count, "uploaded bytes per hour from one member")

    def _count(self, limit: RateLimitItem, key: str, cost: int, unit: str) -> None:
        # `hit` alone would also charge a refused request.
        if not (self._limiter.test(limit, key, cost=cost) and self._limiter.hit(limit, key, cost=cost)):
            retry_delay = max(1, math.ceil(self._limiter.get_window_stats(limit, key).reset_time - time.time()))
            detail = f"The limit is {limit.amount} {unit}. Try again in {retry_delay} s."
            raise RequestError(429, "rate_limited", detail, {"Retry-After": str(retry_delay)})
