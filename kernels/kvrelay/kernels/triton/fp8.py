# Triton reads a kernel's annotations as its own types, so they cannot also serve mypy.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""FP8 numbers in kernels. They travel as uint8, since Triton has no FP8 type before sm_89."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from kvrelay.kernels import fp8

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_LARGEST = tl.constexpr(fp8.LARGEST)
_NAN = tl.constexpr(0x7F)


def as_operand(tensor: Tensor) -> Tensor:
    """What a kernel takes in place of a tensor that may be FP8."""
    return tensor.view(torch.uint8) if tensor.dtype == fp8.FP8 else tensor


@triton.jit
def key_offsets(cache, start, slot, BLOCK_SIZE: tl.constexpr):
    """start + slot, for a tile of positions that begins at a multiple of its length.

    Triton prefetches bytes several at a time, but then forgets that these are adjacent, and fails.
    """
    offsets = start + slot
    if cache.dtype.element_ty == tl.uint8:
        run: tl.constexpr = min(BLOCK_SIZE & -BLOCK_SIZE, 16)
        offsets = tl.max_contiguous(tl.multiple_of(offsets, run), run)
    return offsets


@triton.jit
def widen(tile, dtype: tl.constexpr):
    """FP8 codes as `dtype`, which holds them exactly. A tile of floats is only cast."""
    if tile.dtype == tl.uint8:
        if not _INTERPRETED and cuda_capability_geq(8, 9):
            tile = tile.to(tl.float8e4nv, bitcast=True).to(tl.float16)
        else:
            # In an fp16's fields, the number is 256 times too small, even if it is subnormal.
            size = (tile & 0x7F).to(tl.uint16)
            bits = tl.where(size == _NAN, 0x7E00, size << 7) | (tile & 0x80).to(tl.uint16) << 8
            tile = bits.to(tl.uint16).to(tl.float16, bitcast=True) * 256.0
        tile = tile.to(tl.float32)
    return tile.to(dtype)


@triton.jit
def narrow(x, dtype: tl.constexpr):
    """fp32 as `dtype`. As uint8 it is the nearest FP8 code, the even one of two, and saturates."""
    if dtype == tl.uint8:
        size = tl.minimum(tl.abs(x), _LARGEST)
        bits = size.to(tl.int32, bitcast=True)
        # Round away 20 bits of the mantissa, and change the exponent's bias from 127 to 7.
        normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
        # Beside 2**14, an fp32's last place is worth the smallest FP8 number.
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF
        code = tl.where(x == x, tl.where(size < 2.0**-6, subnormal, normal), _NAN)
        x = code | x.to(tl.int32, bitcast=True) >> 24 & 0x80
    return x.to(dtype)


@triton.jit
def saturate(x, LIMIT: tl.constexpr):
    """A NaN stays one, which a GPU's minimum and maximum would not let it."""
    return tl.where(x > LIMIT, LIMIT, tl.where(x < -LIMIT, -LIMIT, x))
