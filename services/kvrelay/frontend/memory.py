"""A frontend's one memory budget, which every request draws on. Pure, and for one thread.

A claim may grow while it and all that its tenant holds stay within three times what is then free.
So a tenant alone gets nearly three quarters of the budget, and however many tenants press on it,
some is left for the next. A claim counts twice, so a tenant's large requests are refused while its
small ones still fit. Nothing is ever taken back.

Sizes are estimates, which the callers make from counts of bytes, values and tokens.
"""

from collections import Counter
from typing import Literal

from kvrelay.frontend.errors import ApiError

Use = Literal["connection", "body", "preparing", "answer"]
_SHARE = 3


class MemoryBudget:
    def __init__(self, total_bytes: int) -> None:
        self.total_bytes = self.free_bytes = total_bytes
        self._held_bytes: Counter[str] = Counter()

    def change(self, tenant: str, before_bytes: int, after_bytes: int) -> None:
        """Resize one of a tenant's claims, or raise ApiError and change nothing."""
        more_bytes = after_bytes - before_bytes
        held_bytes = self._held_bytes[tenant] + more_bytes
        if more_bytes > 0 and held_bytes + after_bytes > _SHARE * (self.free_bytes - more_bytes):
            raise self._refusal(after_bytes)
        self._held_bytes[tenant] = held_bytes
        self.free_bytes -= more_bytes

    def _refusal(self, claim_bytes: int) -> ApiError:
        most_bytes = self.total_bytes * _SHARE // (_SHARE + 2)
        if claim_bytes <= most_bytes:
            message = "The server is overloaded: your requests hold their share of its memory."
            return ApiError(429, message, code="overloaded")
        message = (
            f"The request and its answer need more than the {most_bytes >> 20} MiB that "
            "--memory-budget-mb allows one. Stream it, or ask for fewer choices or logprobs."
        )
        return ApiError(400, message, code="memory_budget_exceeded")


class Claim:
    """What one request holds. Whoever makes it calls `release`."""

    def __init__(self, budget: MemoryBudget, tenant: str) -> None:
        self.budget, self.tenant = budget, tenant
        self._uses: dict[Use, int] = {}

    def hold(self, use: Use, size_bytes: int) -> None:
        """Replace what is held for this use. Only growth can raise ApiError."""
        before_bytes = sum(self._uses.values())
        after_bytes = before_bytes - self._uses.get(use, 0) + size_bytes
        self.budget.change(self.tenant, before_bytes, after_bytes)
        self._uses[use] = size_bytes

    def hand_over(self) -> "Claim":
        """Move everything to a new claim, for work that outlives its connection."""
        successor = Claim(self.budget, self.tenant)
        successor._uses, self._uses = self._uses, {}
        return successor

    def release(self) -> None:
        self.budget.change(self.tenant, sum(self._uses.values()), 0)
        self._uses.clear()
