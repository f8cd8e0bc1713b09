"""The last minutes of latency and throughput, for the page's plots. Pure."""

from collections import deque
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from kvrelay.frontend.telemetry.metrics import FrontendStats
from kvrelay.runtime.metrics import quantile_s

STEP_S = 2.0
SPAN_S = 120.0


@dataclass(frozen=True, slots=True)
class _Totals:
    at_s: float
    first_token: tuple[int, ...]
    token_gap: tuple[int, ...]
    generated_tokens: int
    rooms: dict[str, int]


class Trends:
    def __init__(self) -> None:
        self._totals: deque[_Totals] = deque(maxlen=int(SPAN_S / STEP_S) + 1)

    def sample(self, stats: FrontendStats, now_s: float) -> None:
        if not self._totals or now_s - self._totals[-1].at_s >= STEP_S:
            counts = tuple(stats.first_token.counts), tuple(stats.token_gap.counts)
            self._totals.append(_Totals(now_s, *counts, stats.generated_tokens, dict(stats.rooms)))

    def view(self, now_s: float) -> dict[str, Any]:
        """A point for each step, oldest first, and the same figures over all of them."""
        totals = self._totals
        return {
            "span_s": SPAN_S,
            "points": [
                {"age_s": now_s - after.at_s, "rooms": after.rooms, **_between(before, after)}
                for before, after in pairwise(totals)
            ],
            "overall": _between(totals[0], totals[-1]) if len(totals) > 1 else None,
        }


def _between(before: _Totals, after: _Totals) -> dict[str, Any]:
    tokens = after.generated_tokens - before.generated_tokens
    return {
        "first_token_s": _quantiles(before.first_token, after.first_token),
        "token_gap_s": _quantiles(before.token_gap, after.token_gap),
        "tokens_per_s": tokens / (after.at_s - before.at_s),
    }


def _quantiles(before: tuple[int, ...], after: tuple[int, ...]) -> dict[str, float | None]:
    counts = [new - old for old, new in zip(before, after, strict=True)]
    return {"p50": quantile_s(counts, 0.5), "p95": quantile_s(counts, 0.95)}
