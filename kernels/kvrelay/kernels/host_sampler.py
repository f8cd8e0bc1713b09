"""The sampling op in numpy, a row at a time, for backends whose ops end with their queue."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvrelay.kernels.ops import AnyBackend, Floats, Indices
from kvrelay.kernels.sampling import (
    ALL_FORBIDDEN,
    ALTERNATIVES,
    CHOICE,
    GIVEN,
    HOST_LOGITS,
    LIMIT,
    MIN_EXPONENT,
    MIN_P,
    NOT_FINITE,
    POSITION,
    SEED,
    SHARPNESS,
    TOP_K,
    TOP_P,
    Edits,
    Head,
    Picked,
    Picks,
    fill_in,
)

Ids = NDArray[np.intp]

_BITS_64 = 2**64 - 1
_RUN = 256  # Weights are summed in runs of this many, so that no running sum covers them all.


class HostSampler:
    """Implements `Sampler`."""

    def __init__(self, ops: AnyBackend, vocab_size: int, max_rows: int) -> None:
        self._ops = ops
        self._logits = ops.empty(min(max_rows, max(1, HOST_LOGITS // vocab_size)), vocab_size)

    def sample(self, states: Any, head: Head, picks: Picks, drawn_before: Indices) -> Picked:
        rules, seeds = picks.rules.tolist(), picks.rules.view(np.uint64)[:, SEED].tolist()
        tokens = np.empty(len(rules), np.int32)
        reports = np.zeros((len(rules), picks.report_width))
        ranked = set(picks.ranked)
        row_before, first, logits = -1, 0, np.empty((0, 0), np.float32)
        for pick, (row, rule) in enumerate(zip(picks.rows.tolist(), rules, strict=True)):
            if row >= first + len(logits):
                first, group = row, states[row : row + len(self._logits)]
                head(group, out := self._logits[: len(group)])
                logits = self._ops.download(out)
            if row != row_before:
                row_before, distribution = row, _Distribution(logits[row - first])
            edits = picks.edits.get(pick)
            token = tokens[pick] = distribution.pick(rule, seeds[pick], edits, drawn_before)
            if token >= 0 and rule[ALTERNATIVES] >= 0:
                report = distribution.report(token, int(rule[ALTERNATIVES]))
                reports[pick, : len(report)] = report
                if pick in ranked:
                    reports[pick, -1] = distribution.rank(token)
        return Picked(tokens, lambda: (tokens, reports) if picks.report_width else (tokens,))

    def hold(self, tokens: Indices) -> Picked:
        return Picked(tokens, lambda: (tokens,))


class _Distribution:
    """One row of the model's logits, which several picks may share. It is only read."""

    def __init__(self, logits: Floats) -> None:
        self._logits = logits
        self._peak = float(logits.max())
        self._finite = math.isfinite(self._peak - float(logits.min()))
        self._log_total: float | None = None
        self._likeliest: dict[int, list[float]] = {}
        """The tail of a report, by its number of alternatives."""

    def pick(
        self, rule: Sequence[float], seed: int, edits: Edits | None, drawn_before: Indices
    ) -> int:
        if not self._finite:
            return NOT_FINITE
        if rule[GIVEN] >= 0:
            return int(rule[GIVEN])
        logits = self._logits if edits is None else _edit(self._logits, edits, drawn_before)
        best = int(logits.argmax())
        peak = float(logits[best])
        if peak == -math.inf:
            return ALL_FORBIDDEN
        if not rule[SHARPNESS]:
            return best
        return _draw(logits, peak, rule, uniform_at(seed, int(rule[CHOICE]), int(rule[POSITION])))

    def report(self, token: int, alternatives: int) -> list[float]:
        if alternatives not in self._likeliest:
            ids = _largest(self._logits, alternatives)
            ids = ids[np.argsort(-self._logits[ids], kind="stable")]
            self._likeliest[alternatives] = [n for i in ids.tolist() for n in (i, self._logprob(i))]
        return [self._logprob(token), *self._likeliest[alternatives]]

    def rank(self, token: int) -> int:
        return int(np.count_nonzero(self._logits >= self._logits[token]))

    def _logprob(self, token: int) -> float:
        if self._log_total is None:
            self._log_total = math.log(_weights(self._logits, self._peak, 1.0).sum())
        return float(self._logits[token]) - self._peak - self._log_total


def uniform_at(seed: int, choice: int, position: int) -> float:
    """In [0, 1). A hash and not a generator, so that any worker can take over at any position."""
    x = 0
    for part in (seed, choice, position):  # A round of SplitMix64 for each.
        x = ((x ^ part) + 0x9E3779B97F4A7C15) & _BITS_64
        x = ((x ^ x >> 30) * 0xBF58476D1CE4E5B9) & _BITS_64
        x = ((x ^ x >> 27) * 0x94D049BB133111EB) & _BITS_64
        x ^= x >> 31
    return (x >> 11) / (1 << 53)


def _edit(logits: Floats, edits: Edits, drawn_before: Indices) -> Floats:
    logits = logits.copy()

    def assign(ids: Indices, values: NDArray[np.floating]) -> None:
        logits[ids] = values.clip(-LIMIT, LIMIT)

    if edits.repeated is not None:
        ids, penalty = fill_in(edits.repeated, drawn_before), edits.repetition_penalty
        seen = logits[ids].astype(np.float64)
        assign(ids, np.where(seen > 0, seen / penalty, seen * penalty))
    if edits.counted is not None:
        ids, counts = np.unique(fill_in(edits.counted, drawn_before), return_counts=True)
        assign(ids, logits[ids] - (counts * edits.frequency_penalty + edits.presence_penalty))
    if edits.biased is not None:
        assign(edits.biased, logits[edits.biased] + np.array(edits.biases, np.float64))
    if edits.forbidden is not None:
        logits[edits.forbidden] = -np.inf
    return logits if edits.allowed is None else np.where(edits.allowed, logits, np.float32(-np.inf))


def _draw(logits: Floats, peak: float, rule: Sequence[float], uniform: float) -> int:
    # Each filter narrows `ids`, which stay ascending. None is the whole vocabulary.
    ids = _largest(logits, int(rule[TOP_K])) if rule[TOP_K] else None
    weights = _weights(logits if ids is None else logits[ids], peak, rule[SHARPNESS])
    for threshold, keep in ((1 - rule[TOP_P], _nucleus), (rule[MIN_P], _at_least)):
        if threshold > 0:
            kept = keep(weights, threshold)
            ids, weights = kept if ids is None else ids[kept], weights[kept]
    index = _invert(weights, uniform)
    return index if ids is None else int(ids[index])


def _weights(logits: Floats, peak: float, sharpness: float) -> Floats:
    """Probabilities, scaled so that the greatest is 1."""
    with np.errstate(over="ignore"):
        exponents = logits - np.float32(peak)
        if sharpness != 1:
            exponents *= np.float32(sharpness)
    if exponents.min() < MIN_EXPONENT:
        exponents[exponents < MIN_EXPONENT] = -np.inf
    weights: Floats = np.exp(exponents, out=exponents)
    return weights


def _largest(values: Floats, count: int) -> Ids:
    """The indices of the `count` greatest values, ascending."""
    if count == 0 or count >= len(values):
        return np.arange(min(count, len(values)))
    cutoff = np.partition(values, -count)[-count]
    ids = np.flatnonzero(values >= cutoff)
    tied = np.flatnonzero(values[ids] == cutoff)
    return np.delete(ids, tied[len(tied) - (len(ids) - count) :])


def _at_least(weights: Floats, floor: float) -> Ids:
    return np.flatnonzero(weights >= min(floor, 1.0))


def _nucleus(weights: Floats, tail: float) -> Ids:
    """The fewest likeliest tokens that leave out at most `tail` of the mass, ascending."""
    total = float(weights.sum())
    # Tokens below this floor weigh less than the tail, even all together.
    ids = _at_least(weights, tail * total / len(weights))
    weights = weights[ids]
    # Positive floats order as their bits do. Bin them so, and sort only the bin on the border.
    bins = (np.float32(1).view(np.int32) - weights.view(np.int32)) >> 19
    masses = np.bincount(bins, weights)
    running = masses.cumsum()
    wanted = min((1 - tail) * total, running[-1])
    edge = running.searchsorted(wanted)
    border = np.flatnonzero(bins == edge)
    border = border[np.argsort(-weights[border], kind="stable")]
    missing = wanted - (running[edge] - masses[edge])
    kept = bins < edge
    kept[border[: weights[border].cumsum(dtype=np.float64).searchsorted(missing) + 1]] = True
    inside: Ids = ids[kept]
    return inside


def _invert(weights: Floats, uniform: float) -> int:
    """The index at which the running sum of the weights passes this share of their total."""
    run, uniform = _locate(np.add.reduceat(weights, np.arange(0, len(weights), _RUN)), uniform)
    return run * _RUN + _locate(weights[run * _RUN : (run + 1) * _RUN], uniform)[0]


def _locate(weights: Floats, share: float) -> tuple[int, float]:
    """An index of non-zero weight, and how far into that weight the share falls."""
    running = weights.cumsum(dtype=np.float64)
    target = min(share * running[-1], math.nextafter(running[-1], 0))
    index = int(running.searchsorted(target, side="right"))
    return index, float(target - (running[index - 1] if index else 0)) / float(weights[index])
