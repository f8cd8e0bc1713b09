# Triton reads a kernel's annotations as its own types, so they cannot also serve mypy.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""How a product loads a tile of its weights, and widens those that are quantized.

Codes are taken apart as integers, with no FP8 type, so this also builds for GPUs that lack one.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels.chunks import Weight
from kvrelay.kernels.quantized import Quantized

_SHORTEST_DEPTH = 32
"""Of a tile, in inputs. Smaller groups are looked up for each weight."""


class Operand(NamedTuple):
    """A matrix, as the arguments of `load_tile` and of the kernels that call it."""

    tensors: tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]
    """weight, scales, zeros, group_of."""
    constants: tuple[str, int, int]
    """CODE, GROUPS, GROUP_SIZE."""
    tile_k: int


def operand(weight: Weight, x: Tensor) -> Operand:
    tile_k = 128 // x.itemsize
    if not isinstance(weight, Quantized):
        return Operand((weight, None, None, None), ("float", 0, 0), tile_k)
    format, size = weight.format, weight.format.group_size or 0
    if format.groups > 1:  # A tile within one group needs only one scale for each output.
        tile_k = max(_SHORTEST_DEPTH, math.gcd(tile_k, size))
    tensors = weight.codes, weight.scales, weight.zeros, weight.group_of
    return Operand(tensors, (format.code, format.groups, size), tile_k)


@triton.jit
def load_tile(
    weight,
    scales,
    zeros,
    group_of,
    expert,
    n,
    live,
    start,
    INPUTS: tl.constexpr,
    CODE: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    TILE_K: tl.constexpr,
):
    """[TILE_K, outputs]: the inputs from `start` on of the outputs `n`, and zeros past their ends.

    `n` and `live` are one-dimensional. Quantized weights come as fp32.
    """
    k = start + tl.arange(0, TILE_K)
    if CODE == "float":
        within = live[None, :] & (k[:, None] < INPUTS)
        tile = tl.load(weight + n[None, :] * INPUTS + k[:, None], within, 0.0)
    else:
        row, within = n[:, None], live[:, None] & (k[None, :] < INPUTS)
        if CODE == "fp8":
            codes = tl.load(weight + row * INPUTS + k[None, :], within, 0).to(tl.int32)
            values = _as_half((codes & 0x80) << 8 | (codes & 0x7F) << 7) * 256.0
        else:
            width: tl.constexpr = (INPUTS + 1) // 2
            byte = (start // 2 + tl.arange(0, TILE_K // 2))[None, :]
            byte = tl.max_contiguous(tl.multiple_of(byte, (1, TILE_K // 2)), (1, TILE_K // 2))
            pairs = tl.load(weight + row * width + byte, live[:, None] & (byte < width), 0)
            codes = tl.interleave(pairs & 15, pairs >> 4).to(tl.int32)
            if CODE == "fp4":
                values = _as_half((codes & 8) << 12 | (codes & 7) << 9) * 16384.0
            else:
                values = codes.to(tl.float32)

        if group_of is not None:
            group = tl.load(group_of + expert * INPUTS + k, k < INPUTS, 0)[None, :]
        elif GROUPS == 1 or GROUP_SIZE % TILE_K == 0:
            group = start // GROUP_SIZE
        else:
            group = tl.minimum(k // GROUP_SIZE, GROUPS - 1)[None, :]
        at = row * GROUPS + group
        if zeros is not None:
            values -= tl.load(zeros + at, live[:, None], 0).to(tl.float32)
        values *= tl.load(scales + at, live[:, None], 0.0).to(tl.float32)
        tile = tl.trans(tl.where(within, values, 0.0))
    return tile


@triton.jit
def _as_half(bits):
    """In an fp16's fields, a narrower float's are off by a power of two, even if subnormal."""
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
