"""How often a caller may ask, and a voter vote. Each process of the API counts for itself."""

import math
import threading
import time
from contextlib import suppress
from ipaddress import IPv6Address, IPv6Network

from fastapi import Request
from limits import RateLimitItemPerMinute
from limits.storage import MemoryStorage
from limits.strategies import FixedWindowRateLimiter

from blocks.settings import Settings
from domain.errors import Overloaded
from domain.keys import digest

VOTERS_AN_ADDRESS = 20  # A school or an office shares one.


class TooOften(Overloaded):
    def __init__(self, cause: str, setting: str, seconds: int) -> None:
        super().__init__(cause, f"Try again in {seconds} s, or raise the setting {setting}.")
        self.seconds = seconds


class Rates:
    """One counter for each who has been seen in the last minute."""

    def __init__(self, settings: Settings) -> None:
        self._requests, self._votes = settings.requests_per_minute, settings.votes_per_minute
        self._limiter = FixedWindowRateLimiter(MemoryStorage())
        self._lock = threading.Lock()  # The storage starts its sweeper without one.

    def request(self, valid_key: str | None, address: str) -> None:
        kind, name = ("key", digest(valid_key)) if valid_key else ("address", address)
        self._count("requests", self._requests, kind, name)

    def vote(self, voter: str, address: str | None = None) -> None:
        """`address` is for an anonymous voter, who becomes another by dropping a cookie."""
        self._count("votes", self._votes, "voter", voter)
        if address is not None:
            self._count("votes", self._votes * VOTERS_AN_ADDRESS, "address", address)

    def _count(self, what: str, most: int, kind: str, name: str) -> None:
        limit = RateLimitItemPerMinute(most)
        with self._lock:
            if self._limiter.hit(limit, what, kind, name):
                return
            reset = self._limiter.get_window_stats(limit, what, kind, name).reset_time
        raise TooOften(
            f"One {kind} may send {most:,} {what} a minute.",
            f"{what}_per_minute",
            max(1, math.ceil(reset - time.time())),
        )


def rates_of(request: Request) -> Rates:
    rates: Rates = request.app.state.rates
    return rates


def address_of(request: Request) -> str:
    """In IPv6, one household has a whole /64."""
    host = request.client.host if request.client else ""
    with suppress(ValueError):
        address = IPv6Address(host)
        return str(address.ipv4_mapped or IPv6Network((int(address), 64), strict=False))
    return host
