# Triton reads a kernel's annotations as its own types, so they cannot also serve mypy.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""From rows of logits to tokens. A program takes one row, so no row can affect another.

Each row has a rule, as `kernels/sampling.py` describes it.
"""

import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels import sampling

# A kernel can read only globals of this type.
SHARPNESS = tl.constexpr(sampling.SHARPNESS)
TOP_K = tl.constexpr(sampling.TOP_K)
TOP_P = tl.constexpr(sampling.TOP_P)
MIN_P = tl.constexpr(sampling.MIN_P)
ALTERNATIVES = tl.constexpr(sampling.ALTERNATIVES)
GIVEN = tl.constexpr(sampling.GIVEN)
SEED = tl.constexpr(sampling.SEED)
CHOICE = tl.constexpr(sampling.CHOICE)
POSITION = tl.constexpr(sampling.POSITION)
RULE_WIDTH = tl.constexpr(sampling.RULE_WIDTH)
NOT_FINITE = tl.constexpr(sampling.NOT_FINITE)
ALL_FORBIDDEN = tl.constexpr(sampling.ALL_FORBIDDEN)
_MIN_EXPONENT = tl.constexpr(sampling.MIN_EXPONENT)


def _tile(vocab: int, most: int) -> int:
    return int(min(triton.next_power_of_2(vocab), most))


def fill_in(ids: Tensor, drawn: Tensor) -> None:
    """Replace each negative id, ~i, with drawn[i]: or with 0, if that draw failed."""
    _fill_in[(triton.cdiv(len(ids), 1024),)](ids, drawn, len(ids))


@triton.jit(do_not_specialize=["count"])
def _fill_in(ids, drawn, count):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    index = -1 - tl.load(ids + at, at < count, 0)
    tl.store(ids + at, tl.maximum(tl.load(drawn + index, index >= 0, 0), 0), index >= 0)


def narrow(adjusted: Tensor, rules: Tensor, *, by_mass: bool) -> None:
    """Apply top-p, or else top-k, to fp32 logits: what falls outside becomes minus infinity."""
    rows, vocab = adjusted.shape
    _narrow[(rows,)](adjusted, rules, by_mass, vocab, _tile(vocab, 1024), num_warps=8)


@triton.jit
def _narrow(adjusted, rules, BY_MASS: tl.constexpr, VOCAB: tl.constexpr, TILE: tl.constexpr):
    """Nothing is sorted. The lowest logit to keep is found four bits at a time, in eight passes."""
    row = adjusted + tl.program_id(0).to(tl.int64) * VOCAB
    rule = rules + tl.program_id(0) * RULE_WIDTH
    sharpness = tl.load(rule + SHARPNESS).to(tl.float32)
    if BY_MASS:
        asked = tl.load(rule + TOP_P)
        if asked >= 1:
            return
        peak, _ = _likeliest(row, float("inf"), -1, VOCAB, TILE)
    else:
        asked = tl.load(rule + TOP_K)
        if asked == 0:
            return

    digits = tl.arange(0, 16)
    cutoff = tl.full((), -(2**31), tl.int32)
    needed = asked.to(tl.float32)
    above = tl.zeros((), tl.float32)  # The count or mass of the tokens above the cutoff.
    for place in range(8):
        shift = 28 - 4 * place
        candidates = (cutoff ^ (digits << shift))[:, None]
        sums = tl.zeros((16, TILE), tl.float32)
        for start in tl.range(0, VOCAB, TILE, num_stages=3):
            ids = start + tl.arange(0, TILE)[None, :]
            x = _load(row, ids, VOCAB)
            size = _weigh(x, peak, sharpness) if BY_MASS else (ids < VOCAB).to(tl.float32)
            sums += tl.where(_order(x) >= candidates, size, 0.0)
        reached = tl.sum(sums, 1)
        if BY_MASS:  # The first candidate of all takes in every token. The likeliest weighs 1.
            needed = tl.where(place == 0, tl.maximum(needed * tl.max(reached, 0), 1.0), needed)
        cutoff ^= tl.max(tl.where(reached >= needed, digits, 0), 0) << shift
        above = tl.maximum(above, tl.max(tl.where(reached < needed, reached, 0.0), 0))

    room = needed - above  # For how many of the tokens that tie at the cutoff.
    if BY_MASS:
        room /= _weigh(_flip(cutoff).to(tl.float32, bitcast=True), peak, sharpness)
    tied_before = tl.zeros((), tl.int32)
    for start in range(0, VOCAB, TILE):
        at = start + tl.arange(0, TILE)
        order = _order(_load(row, at, VOCAB))
        tied = (order == cutoff).to(tl.int32)
        rank = tied_before + tl.cumsum(tied, 0) - 1
        dropped = (order < cutoff) | ((order == cutoff) & (rank >= room))
        tl.store(row + at, -float("inf"), dropped & (at < VOCAB))
        tied_before += tl.sum(tied, 0)


def choose(logits: Tensor, adjusted: Tensor, rules: Tensor, tokens: Tensor) -> None:
    """Draw from `adjusted`, which may be `logits`. Those are only checked to be finite."""
    rows, vocab = logits.shape
    tile = _tile(vocab, 4096)
    tiles = triton.next_power_of_2(triton.cdiv(vocab, tile))
    _choose[(rows,)](logits, adjusted, rules, tokens, vocab, tile, tiles, num_warps=8)


@triton.jit
def _choose(
    logits, adjusted, rules, tokens, VOCAB: tl.constexpr, TILE: tl.constexpr, TILES: tl.constexpr
):
    first = tl.program_id(0).to(tl.int64) * VOCAB
    row, rule = adjusted + first, rules + tl.program_id(0) * RULE_WIDTH
    lanes = tl.arange(0, TILE)
    finite = tl.full((TILE,), 1, tl.int32)
    for start in range(0, VOCAB, TILE):
        x = tl.load(logits + first + start + lanes, start + lanes < VOCAB, 0.0).to(tl.float32)
        finite &= (tl.abs(x) < float("inf")).to(tl.int32)

    peak, token = _likeliest(row, float("inf"), -1, VOCAB, TILE)
    given, sharpness = tl.load(rule + GIVEN).to(tl.int32), tl.load(rule + SHARPNESS).to(tl.float32)
    if tl.min(finite, 0) == 0:
        token = tl.full((), NOT_FINITE, tl.int32)
    elif given >= 0:
        token = given
    elif peak == -float("inf"):
        token = tl.full((), ALL_FORBIDDEN, tl.int32)
    elif sharpness > 0:
        # The token at which the weights, summed in the order of their ids, pass the uniform share.
        floor = tl.load(rule + MIN_P).to(tl.float32)
        masses = tl.zeros((TILES,), tl.float64)
        for start in range(0, VOCAB, TILE):
            weights = _weigh(_load(row, start + lanes, VOCAB), peak, sharpness)
            mass = tl.sum(tl.where(weights >= floor, weights, 0.0), 0).to(tl.float64)
            masses = tl.where(tl.arange(0, TILES) == start // TILE, mass, masses)
        tile, rest = _locate(masses, _uniform(rule) * tl.sum(masses, 0), TILES)
        inside = _weigh(_load(row, tile * TILE + lanes, VOCAB), peak, sharpness)
        lane, rest = _locate(tl.where(inside >= floor, inside, 0.0).to(tl.float64), rest, TILE)
        token = tile * TILE + lane
    tl.store(tokens + tl.program_id(0), token)


def report(logits: Tensor, rules: Tensor, tokens: Tensor, out: Tensor) -> None:
    """A row of `out` is the token's logprob, and then (id, logprob) for each alternative."""
    rows, vocab = logits.shape
    _report[(rows,)](
        logits, rules, tokens, out, out.shape[1], vocab, _tile(vocab, 4096), num_warps=8
    )


@triton.jit(do_not_specialize=["width"])
def _report(logits, rules, tokens, out, width, VOCAB: tl.constexpr, TILE: tl.constexpr):
    index = tl.program_id(0).to(tl.int64)
    row, line = logits + index * VOCAB, out + index * width
    alternatives = tl.load(rules + index * RULE_WIDTH + ALTERNATIVES).to(tl.int32)
    token = tl.load(tokens + index)
    if (alternatives < 0) | (token < 0):
        return
    peak, best = _likeliest(row, float("inf"), -1, VOCAB, TILE)
    sums = tl.zeros((TILE,), tl.float32)
    for start in range(0, VOCAB, TILE):
        sums += tl.exp(_load(row, start + tl.arange(0, TILE), VOCAB) - peak)
    log_total = tl.log(tl.sum(sums, 0))
    tl.store(line, tl.load(row + token).to(tl.float32) - peak - log_total)
    logit = peak
    for rank in range(alternatives):
        if rank > 0:
            logit, best = _likeliest(row, logit, best, VOCAB, TILE)
        tl.store(line + 1 + 2 * rank, best)
        tl.store(line + 2 + 2 * rank, logit - peak - log_total)


@triton.jit
def _uniform(rule):
    """In [0, 1): the host's `uniform_at`."""
    x = _mix(tl.load(rule + SEED).to(tl.uint64, bitcast=True))
    x = _mix(x ^ tl.load(rule + CHOICE).to(tl.uint64))
    x = _mix(x ^ tl.load(rule + POSITION).to(tl.uint64))
    return (x >> 11).to(tl.float64) * 2.0**-53


@triton.jit
def _mix(x):
    x += 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


@triton.jit
def _load(row, ids, VOCAB: tl.constexpr):
    return tl.where(ids < VOCAB, tl.load(row + ids, ids < VOCAB, 0.0).to(tl.float32), -float("inf"))


@triton.jit
def _likeliest(row, last_logit, last_id, VOCAB: tl.constexpr, TILE: tl.constexpr):
    """The logit and id of the token that ranks next after the given one."""
    peaks = tl.full((TILE,), -float("inf"), tl.float32)
    best = tl.zeros((TILE,), tl.int32)
    for start in range(0, VOCAB, TILE):
        ids = start + tl.arange(0, TILE)
        x = _load(row, ids, VOCAB)
        better = (x > peaks) & ((x < last_logit) | ((x == last_logit) & (ids > last_id)))
        peaks, best = tl.where(better, x, peaks), tl.where(better, ids, best)
    peak = tl.max(peaks, 0)
    return peak, tl.min(tl.where(peaks == peak, best, VOCAB), 0)


@triton.jit
def _weigh(x, peak, sharpness):
    """Probabilities, scaled so that the greatest is 1."""
    exponent = (x - peak) * sharpness
    return tl.where(exponent >= _MIN_EXPONENT, tl.exp(exponent), 0.0)


@triton.jit
def _order(x):
    """Integers that compare as the floats do."""
    return _flip(tl.where(x == 0, 0, x.to(tl.int32, bitcast=True)))


@triton.jit
def _flip(bits):
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _locate(weights, target, COUNT: tl.constexpr):
    """Where the running sum passes the target, and by how much. Never an index of zero weight."""
    at = tl.arange(0, COUNT)
    passed = (tl.cumsum(weights, 0) > target) & (weights > 0)
    last = tl.max(tl.where(weights > 0, at, 0), 0)
    index = tl.min(tl.where(passed, at, last), 0)
    return index, target - tl.sum(tl.where(at < index, weights, 0.0), 0)
