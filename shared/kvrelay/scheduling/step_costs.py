"""What drafts add to a step's time, as measured on this worker.

A step's own time moves with its contexts and with whatever else the machine runs. So only ratios
are learnt, each from two consecutive steps of the same streams:

    time = that of a plain step * (1 + wait + row * draft rows + model_pass * passes)
"""

import math
from collections import defaultdict
from collections.abc import Set as AbstractSet
from typing import NamedTuple

_NOISE = 0.15**2
"""The variance of the log of two equal steps' ratio."""
_MOST_SURPRISE = 0.4
"""A larger error in that log counts as this. It is more likely a hiccup than news."""
_FIRST_DOUBT, _DOUBT_PER_STEP = 0.5, 0.002
"""The variance of a cost's log at first, and how it grows with each measurement."""
_RELAXATION = 1 / 2000
"""Steps that teach nothing move the costs back to their first values. Otherwise a cost that was
once too high to try would never be measured again."""
_TRIFLE = 0.1
"""Where costs are ignored, a row is still taken to cost all streams together this much."""


class Costs(NamedTuple):
    """Each as a share of a plain step's time."""

    wait: float
    """Of planning a step only once the one before it has ended, which drafts require."""
    row: float
    model_pass: float
    """Of one token from the draft model, for every stream."""


class Extras(NamedTuple):
    """How many of each of the `Costs` a step had."""

    waits: float
    rows: float
    model_passes: float


class StepCosts:
    """A Kalman filter on the costs' logs, for each power of two of streams."""

    def __init__(self, *, slow_steps: bool, ignored: bool = False) -> None:
        """If they are `ignored`, any batch drafts what has a fair chance, however slow that is."""
        self._ignored = ignored
        # Reading the weights takes as long as computing about this many rows.
        self._weight_rows, self._first_wait = (8, 0.03) if slow_steps else (128, 0.2)
        self._logs: defaultdict[int, list[float]] = defaultdict(lambda: [0.0] * 3)
        """Of each cost over its first value."""
        self._doubts: defaultdict[int, list[float]] = defaultdict(lambda: [_FIRST_DOUBT] * 3)
        self._streams: AbstractSet[object] = frozenset()
        self._ended_s = 0.0
        self._before: tuple[float, Extras] | None = None
        """The last step's time, if the step before it had the same streams."""

    def of(self, streams: int) -> Costs:
        return Costs(0, _TRIFLE / streams, 0) if self._ignored else self._measured(streams)

    def _measured(self, streams: int) -> Costs:
        wait, row, model_pass = map(math.exp, self._logs[streams.bit_length()])
        return Costs(self._first_wait * wait, row / (streams + self._weight_rows), 0.1 * model_pass)

    def on_step(self, streams: AbstractSet[object], extras: Extras, now_s: float) -> float:
        """A step has ended. One that computed a prompt is no measure, and gives no `streams`.

        Return how many of its seconds went into drafts.
        """
        taken_s, before = now_s - self._ended_s, self._before
        comparable = streams and streams == self._streams and taken_s > 0
        self._streams, self._ended_s = streams, now_s
        self._before = (taken_s, extras) if comparable else None
        if not comparable:
            return 0.0
        if before:
            self._learn(len(streams), taken_s / before[0], extras, before[1])
        wait, rows, model_passes = _parts(self._measured(len(streams)), extras)
        return taken_s * (rows + model_passes) / (1 + wait + rows + model_passes)

    def _learn(self, streams: int, ratio: float, extras: Extras, earlier: Extras) -> None:
        logs, doubts = self._logs[streams.bit_length()], self._doubts[streams.bit_length()]
        if extras == earlier:
            logs[:] = [log * (1 - _RELAXATION) for log in logs]
            return
        costs = self._measured(streams)
        now, then = _parts(costs, extras), _parts(costs, earlier)
        time_now, time_then = 1 + sum(now), 1 + sum(then)
        surprise = math.log(ratio * time_then / time_now)
        surprise = min(max(surprise, -_MOST_SURPRISE), _MOST_SURPRISE)
        slopes = [a / time_now - b / time_then for a, b in zip(now, then, strict=True)]
        variance = _NOISE + sum(d * slope**2 for d, slope in zip(doubts, slopes, strict=True))
        for index, slope in enumerate(slopes):
            gain = doubts[index] * slope / variance
            logs[index] += gain * surprise
            doubts[index] = min(doubts[index] * (1 - gain * slope) + _DOUBT_PER_STEP, _FIRST_DOUBT)


def _parts(costs: Costs, extras: Extras) -> list[float]:
    return [cost * amount for cost, amount in zip(costs, extras, strict=True)]
