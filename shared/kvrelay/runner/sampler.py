"""From one row of logits to a token.

Nothing here keeps state or sees another row: a draw is a function of the logits, the `Sampling`,
the tokens so far and the choice's index. Wherever tokens tie, the lower id wins.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvrelay.kernels.ops import Floats
from kvrelay.protocol.sampling import MIN_LOGPROB, Sampling, Token
from kvrelay.scheduling.step import Draw

Ids = NDArray[np.intp]

GREEDY_BELOW = 1e-5
"""A lower temperature means the likeliest token."""

NOT_FINITE = "the model's logits are not finite (NaN or infinity)"
ALL_FORBIDDEN = "every token is forbidden"

_BITS_64 = 2**64 - 1
_LIMIT = 1e30  # Keeps extreme penalties and temperatures within fp32.
_MIN_EXPONENT = -80.0  # Lower would give subnormal weights, which are slow and never drawn.
_RUN = 256  # Weights are summed in runs of this many, so that no running sum covers them all.


class SamplingError(Exception):
    """No token can be drawn, here or on any other worker."""


class Distribution:
    """The model's opinion of the next token. The logits are only read."""

    def __init__(self, logits: Floats) -> None:
        self._logits = logits
        self._peak = float(logits.max())
        if not math.isfinite(self._peak - float(logits.min())):
            raise SamplingError(NOT_FINITE)
        self._log_total: float | None = None
        self._top: dict[int, tuple[tuple[int, float], ...]] = {}

    def draw(
        self, sampling: Sampling, draw: Draw, allowed: NDArray[np.bool_] | None = None
    ) -> Token:
        logits = _adjust(self._logits, sampling, draw, forbidden_ids(sampling, draw, allowed))
        if allowed is not None:
            logits = np.where(allowed, logits, np.float32(-np.inf))
        uniform = uniform_at(sampling.seed, draw.choice, draw.position)
        token_id = _choose(logits, sampling, uniform)
        if sampling.logprobs is None:
            return Token(token_id)
        return self.score(token_id, sampling.logprobs)

    def score(self, token_id: int, alternatives: int) -> Token:
        if alternatives not in self._top:
            ids = _largest(self._logits, alternatives)
            ids = ids[np.argsort(-self._logits[ids], kind="stable")]
            self._top[alternatives] = tuple((i, self._logprob(i)) for i in ids.tolist())
        return Token(token_id, self._logprob(token_id), self._top[alternatives])

    def _logprob(self, token_id: int) -> float:
        if self._log_total is None:
            self._log_total = math.log(_weights(self._logits, self._peak, 1.0).sum())
        return max(float(self._logits[token_id]) - self._peak - self._log_total, MIN_LOGPROB)


def uniform_at(seed: Any, choice: Any, position: Any) -> Any:
    """In [0, 1). A hash and not a generator, so that any worker can take over at any position.

    It takes three ints or, for a whole step's draws on a GPU, three arrays of uint64.
    """
    x: Any = 0
    for part in (seed, choice, position):  # A round of SplitMix64 for each.
        x = ((x ^ part) + 0x9E3779B97F4A7C15) & _BITS_64
        x = ((x ^ x >> 30) * 0xBF58476D1CE4E5B9) & _BITS_64
        x = ((x ^ x >> 27) * 0x94D049BB133111EB) & _BITS_64
        x ^= x >> 31
    return (x >> 11) / 2**53


def forbidden_ids(
    sampling: Sampling, draw: Draw, allowed: NDArray[np.bool_] | None
) -> Sequence[int]:
    """The tokens that this draw must not give, whatever their logits."""
    if draw.position >= sampling.min_tokens:
        return ()
    # A grammar that has nothing left to say outranks min_tokens.
    if allowed is not None and allowed.sum() == allowed[list(set(sampling.stop_token_ids))].sum():
        return ()
    return sampling.stop_token_ids


def _adjust(logits: Floats, sampling: Sampling, draw: Draw, forbidden: Sequence[int]) -> Floats:
    """Apply the penalties and biases, and set forbidden tokens to minus infinity."""
    counted = bool(draw.generated and (sampling.presence_penalty or sampling.frequency_penalty))
    if not (forbidden or counted or sampling.logit_bias or sampling.repetition_penalty != 1):
        return logits
    logits = logits.copy()

    def assign(ids: Ids, values: NDArray[np.floating]) -> None:
        logits[ids] = values.clip(-_LIMIT, _LIMIT)

    if sampling.repetition_penalty != 1:
        penalty = min(max(sampling.repetition_penalty, 1 / _LIMIT), _LIMIT)
        ids = np.array(draw.prompt + draw.generated, np.intp)
        seen = logits[ids].astype(np.float64)
        assign(ids, np.where(seen > 0, seen / penalty, seen * penalty))
    if counted:
        ids, counts = np.unique(np.array(draw.generated, np.intp), return_counts=True)
        assign(ids, logits[ids] - (counts * sampling.frequency_penalty + sampling.presence_penalty))
    if sampling.logit_bias:
        biases = np.array(sampling.logit_bias, np.float64)
        ids = biases[:, 0].astype(np.intp)
        assign(ids, logits[ids] + biases[:, 1])
    logits[list(forbidden)] = -np.inf
    return logits


def _choose(logits: Floats, sampling: Sampling, uniform: float) -> int:
    best = int(logits.argmax())
    peak = float(logits[best])
    if peak == -math.inf:
        raise SamplingError(ALL_FORBIDDEN)
    if sampling.temperature < GREEDY_BELOW or sampling.top_p <= 0 or sampling.top_k == 1:
        return best

    # Each filter narrows `ids`, which stay ascending. None is the whole vocabulary.
    ids = _largest(logits, sampling.top_k) if 0 < sampling.top_k < len(logits) else None
    weights = _weights(logits if ids is None else logits[ids], peak, sampling.temperature)
    for threshold, keep in ((1 - sampling.top_p, _nucleus), (sampling.min_p, _at_least)):
        if threshold > 0:
            kept = keep(weights, threshold)
            ids, weights = kept if ids is None else ids[kept], weights[kept]
    index = _invert(weights, uniform)
    return index if ids is None else int(ids[index])


def _weights(logits: Floats, peak: float, temperature: float) -> Floats:
    """Probabilities, scaled so that the greatest is 1."""
    with np.errstate(over="ignore"):
        exponents = logits - np.float32(peak)
        if temperature != 1:
            exponents *= np.float32(1 / min(temperature, _LIMIT))
    if exponents.min() < _MIN_EXPONENT:
        exponents[exponents < _MIN_EXPONENT] = -np.inf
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
