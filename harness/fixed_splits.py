"""Scores a simulated run, and finds the cheapest fixed pool sizes to compare the planner with."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from harness.simulated_pools import Outcome
from kvrelay.operator.policy import ScalingPolicy

HOUR_S = 3600
MAX_POOL_SIZE = 64


@dataclass(frozen=True)
class Score:
    ttft_met: np.ndarray
    """For each request, whether it met the target. So is `gap_met`."""
    gap_met: np.ndarray
    worker_hours: float
    sizes: list[tuple[float, int, int]]

    @property
    def share(self) -> float:
        return float(np.mean(self.ttft_met & self.gap_met))


def score(outcome: Outcome, policy: ScalingPolicy) -> Score:
    return Score(
        np.array([run.ttft_s <= policy.ttft_target_s for run in outcome.runs]),
        np.array([run.gap_s <= policy.token_gap_target_s for run in outcome.runs]),
        outcome.worker_s / HOUR_S,
        outcome.sizes,
    )


def cheapest_split(
    fixed: Callable[[int, int], Score], share: float, guess: tuple[int, int]
) -> Score:
    """The fixed split with the fewest workers that serves `share` of requests within both targets.

    It assumes that another worker never does harm, and so walks only the edge of the good splits.
    """

    @functools.cache
    def good(prefill: int, decode: int) -> bool:
        return min(prefill, decode) >= 1 and fixed(prefill, decode).share >= share

    prefill, decode = guess
    while not good(prefill, decode):
        if prefill > MAX_POOL_SIZE:
            return fixed(prefill, decode)
        prefill, decode = prefill + 1, decode + 1
    while good(prefill - 1, decode):
        prefill -= 1
    while good(prefill, decode - 1):
        decode -= 1
    best = prefill, decode
    # A split with one worker less lies on this diagonal. Each way, stop where the pool that is
    # giving up workers misses the share by itself.
    improved = True
    while improved:
        improved = False
        for step, met in ((-1, "ttft_met"), (1, "gap_met")):
            prefill, decode = (best[0] - 1, best[1]) if step < 0 else (best[0], best[1] - 1)
            while min(prefill, decode) >= 1 and not improved:
                if good(prefill, decode):
                    best, improved = (prefill, decode), True
                elif np.mean(getattr(fixed(prefill, decode), met)) < share:
                    break
                prefill, decode = prefill + step, decode - step
    return fixed(*best)
