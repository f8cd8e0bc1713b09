# Triton reads a kernel's annotations as its own types, so they cannot also serve mypy.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""Arrays that stay on the device from step to step: block tables, and the histories of penalties.

Sizes that change with the step are read from memory, so a CUDA graph can hold these kernels.
"""

import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels import sampling

_TERMS_WIDTH = tl.constexpr(sampling.TERMS_WIDTH)
_LIMIT = tl.constexpr(sampling.LIMIT)
_IN_PROMPT = tl.constexpr(1 << 30)
"""A tally has this bit if its token is in the prompt. Below is how often it is in the answer."""
_TILE = tl.constexpr(1024)


def patch(resident: Tensor, patches: Tensor) -> None:
    """`patches` is as `Changes.packed` gives it, and may reach past the tensor's own shape."""
    _patch[(1,)](resident, patches)


@triton.jit
def _patch(resident, patches):
    count = tl.load(patches)
    for start in range(0, count, _TILE):
        at = start + tl.arange(0, _TILE)
        place = tl.load(patches + 1 + at, at < count, 0)
        tl.store(resident + place, tl.load(patches + 1 + count + at, at < count, 0), at < count)


def penalize(adjusted: Tensor, terms: Tensor, histories: Tensor, tallies: Tensor) -> None:
    """Apply each row's `Penalties.terms` to its fp32 logits, with the bits that `Edits` would give.

    `tallies` has an int32 for each logit. They are zero before and after.
    """
    rows, vocab = adjusted.shape
    _tally[(rows,)](terms, histories, tallies, vocab)
    _penalize[(rows,)](adjusted, terms, histories, tallies, vocab, enable_fp_fusion=False)


@triton.jit
def _tally(terms, histories, tallies, VOCAB: tl.constexpr):
    own = terms + tl.program_id(0) * _TERMS_WIDTH
    row = tallies + tl.program_id(0).to(tl.int64) * VOCAB
    first, answer = tl.load(own).to(tl.int32), tl.load(own + 1).to(tl.int32)
    end = tl.load(own + 2).to(tl.int32)
    for start in range(first, end, _TILE):
        at = start + tl.arange(0, _TILE)
        tally, one = row + _tokens(histories, at, end, VOCAB), tl.full((_TILE,), 1, tl.int32)
        tl.atomic_or(tally, one * _IN_PROMPT, at < answer, sem="relaxed")
        tl.atomic_add(tally, one, (at >= answer) & (at < end), sem="relaxed")


@triton.jit
def _penalize(adjusted, terms, histories, tallies, VOCAB: tl.constexpr):
    own, row = terms + tl.program_id(0) * _TERMS_WIDTH, tl.program_id(0).to(tl.int64) * VOCAB
    first, end = tl.load(own).to(tl.int32), tl.load(own + 2).to(tl.int32)
    repetition, frequency, presence = tl.load(own + 3), tl.load(own + 4), tl.load(own + 5)
    for start in range(first, end, _TILE):
        at = start + tl.arange(0, _TILE)
        place = row + _tokens(histories, at, end, VOCAB)
        # Of all the copies of a token, only one finds its tally, and that one moves its logit.
        tally = tl.atomic_xchg(tallies + place, tl.zeros_like(at), at < end, sem="relaxed")
        found, count = (at < end) & (tally != 0), tally & (_IN_PROMPT - 1)
        logit = tl.load(adjusted + place, found, 0.0)
        if repetition != 1:
            seen = logit.to(tl.float64)
            logit = _limited(tl.where(seen > 0, seen / repetition, seen * repetition))
        if (frequency != 0) | (presence != 0):
            lowered = logit.to(tl.float64) - (count.to(tl.float64) * frequency + presence)
            logit = tl.where(count > 0, _limited(lowered), logit)
        tl.store(adjusted + place, logit, found)


@triton.jit
def _tokens(histories, at, end, VOCAB: tl.constexpr):
    """They were checked as inputs. Still, no index may leave its row."""
    return tl.minimum(tl.maximum(tl.load(histories + at, at < end, 0), 0), VOCAB - 1)


@triton.jit
def _limited(logit):
    return tl.minimum(tl.maximum(logit, -_LIMIT), _LIMIT).to(tl.float32)
