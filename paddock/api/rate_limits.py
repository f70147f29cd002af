"""Rate limits on requests and votes. Each API process keeps its own counters."""

import math
import threading
import time
from ipaddress import IPv6Address, IPv6Network

from fastapi import Request
from limits import RateLimitItemPerMinute
from limits.storage import MemoryStorage
from limits.strategies import FixedWindowRateLimiter

from blocks.settings import Settings
from domain.errors import Overloaded
from domain.keys import digest

VOTERS_PER_ADDRESS = 20  # A school or an office shares one IP address.


class RateLimited(Overloaded):
    def __init__(self, cause: str, setting: str, retry_after: int) -> None:
        super().__init__(cause, f"Try again in {retry_after} s, or raise the setting {setting}.")
        self.retry_after = retry_after


class RateLimiter:
    """Keeps a counter for each key, address and voter seen in the last minute."""

    def __init__(self, settings: Settings) -> None:
        self._max_requests = settings.requests_per_minute
        self._max_votes = settings.votes_per_minute
        self._limiter = FixedWindowRateLimiter(MemoryStorage())
        self._lock = threading.Lock()  # MemoryStorage starts its expiry thread without a lock.

    def count_request(self, valid_key: str | None, address: str) -> None:
        if valid_key:
            self._count("requests", self._max_requests, "key", digest(valid_key))
        else:
            self._count("requests", self._max_requests, "address", address)

    def count_vote(self, voter: str, address: str | None = None) -> None:
        """Pass `address` for anonymous voters, who get a new identity by clearing cookies."""
        self._count("votes", self._max_votes, "voter", voter)
        if address is not None:
            self._count("votes", self._max_votes * VOTERS_PER_ADDRESS, "address", address)

    def _count(self, what: str, per_minute: int, kind: str, name: str) -> None:
        limit = RateLimitItemPerMinute(per_minute)
        with self._lock:
            if self._limiter.hit(limit, what, kind, name):
                return
            reset_time = self._limiter.get_window_stats(limit, what, kind, name).reset_time
        raise RateLimited(
            f"Rate limit exceeded: {per_minute:,} {what} per minute per {kind}.",
            setting=f"{what}_per_minute",
            retry_after=max(1, math.ceil(reset_time - time.time())),
        )


def rate_limiter(request: Request) -> RateLimiter:
    limiter: RateLimiter = request.app.state.rate_limiter
    return limiter


def client_address(request: Request) -> str:
    """The client's IPv4 address, or its IPv6 /64 network, since a household has a whole /64."""
    host = request.client.host if request.client else ""
    try:
        address = IPv6Address(host)
    except ValueError:
        return host
    return str(address.ipv4_mapped or IPv6Network((int(address), 64), strict=False))
