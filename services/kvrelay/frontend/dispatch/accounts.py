"""What each tenant has used on this frontend, and whether it may ask for more. Pure."""

import math
from dataclasses import dataclass, field

from kvrelay.frontend.errors import ApiError
from kvrelay.runtime.tenants import Tenant


@dataclass(slots=True)
class _Allowance:
    """A token bucket that holds a minute's worth. It can be overdrawn."""

    per_min: float | None
    spent: float = 0.0

    def refill(self, elapsed_s: float) -> None:
        self.spent = max(0.0, self.spent - elapsed_s * self.per_min / 60) if self.per_min else 0.0

    def wait_s(self) -> float:
        """Until one more is allowed."""
        return (self.spent + 1 - self.per_min) * 60 / self.per_min if self.per_min else 0.0


@dataclass(slots=True, eq=False)
class Account:
    tenant: Tenant
    prompt_tokens: int = 0
    generated_tokens: int = 0
    refusals: int = 0
    """Requests that were over one of the tenant's own limits."""
    _requests: _Allowance = field(init=False)
    _tokens: _Allowance = field(init=False)
    _settled_tokens: int = 0
    """The part of `generated_tokens` that has been taken from the allowance."""
    _settled_s: float = 0.0

    def __post_init__(self) -> None:
        self._requests = _Allowance(self.tenant.requests_per_min)
        self._tokens = _Allowance(self.tenant.tokens_per_min)

    def settle(self, now_s: float) -> None:
        """Call every heartbeat, so that tokens count at about the time when they were made."""
        for allowance in self._requests, self._tokens:
            allowance.refill(now_s - self._settled_s)
        self._tokens.spent += self.generated_tokens - self._settled_tokens
        self._settled_tokens, self._settled_s = self.generated_tokens, now_s

    def check(self, choices: int, pending: int, now_s: float) -> None:
        """Raise ApiError if a request of this many choices is over one of the tenant's limits."""
        self.settle(now_s)
        most = self.tenant.max_pending or math.inf
        if choices > most:
            message = f"The request has {choices} choices, and this key may hold {most} at once."
            raise ApiError(400, message, code="too_many_choices")
        wait_s, limit = max(
            (self._requests.wait_s(), f"{self._requests.per_min} requests a minute"),
            (self._tokens.wait_s(), f"{self._tokens.per_min} tokens a minute"),
            (float(pending + choices > most), f"{most} choices at once"),
        )
        if wait_s > 0:
            self.refusals += 1
            message = f"This key is at its limit of {limit}."
            raise ApiError(429, message, code="rate_limit_exceeded", retry_after_s=wait_s)

    def spend(self, prompt_tokens: int) -> None:
        """For a request that has been admitted."""
        self._requests.spent += 1
        self._tokens.spent += prompt_tokens
