# Triton reads a kernel's annotations as its own types, so they cannot also serve mypy.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""A matrix product in which a row's bits do not depend on the other rows, as cuBLAS's do.

Whatever the tile, a sum runs over the inputs in order, in steps of one size and in one program.
"""

from bisect import bisect_left
from collections.abc import Mapping
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from kvrelay.kernels.chunks import Weight
from kvrelay.kernels.quantized import Format, Quantized
from kvrelay.kernels.triton.weights import load_tile, operand

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_TMA_ALIGNMENT = 16


class Tile(NamedTuple):
    rows: int
    outputs: int
    warps: int
    stages: int
    tma: bool = False
    """Whether Hopper's copy engine loads it."""

    def __str__(self) -> str:
        shape = f"{self.rows} x {self.outputs}{' by TMA' * self.tma}"
        return f"{shape}, {self.warps} warps, {self.stages} stages"


FIRST_TILE = Tile(64, 128, 4, 3)
"""The first release's, for every batch."""
BATCHES = (16, 64, 128, 256, 1024, 4096)
"""A tile serves the batches up to one of these sizes. The last one also serves all above."""

Kind = tuple[tuple[int, ...], Format | None]
Tiles = Mapping[Kind, tuple[Tile, ...]]
"""For each of `BATCHES`."""


def kind(weight: Weight) -> Kind:
    return tuple(weight.shape), weight.format if isinstance(weight, Quantized) else None


def tile_for(tiles: Tiles, weight: Weight, rows: int) -> Tile:
    own = tiles.get(kind(weight))
    return own[bisect_left(BATCHES[:-1], rows)] if own else FIRST_TILE


def suits_tma(weight: Weight) -> bool:
    """It must also be of 16-bit numbers, since fp32 is not multiplied on the tensor cores."""
    if isinstance(weight, Quantized):
        return False
    return weight.itemsize == 2 and weight.shape[1] * 2 % _TMA_ALIGNMENT == 0


@triton.jit
def dot(a, b, total):
    """total + a @ b, in fp32."""
    if _INTERPRETED:
        # The interpreter multiplies the bits of bf16 as integers, and leaves fp32 to a BLAS whose
        # order of summation depends on a row's place in the tile. A GPU does neither.
        a, b = a.to(tl.float32).to(tl.float64), b.to(tl.float32).to(tl.float64)
        total += tl.dot(a, b, input_precision="ieee", out_dtype=tl.float64).to(tl.float32)
    else:
        total = tl.dot(a, b, total, input_precision="ieee")
    return total


def linear(
    x: Tensor, weight: Weight, bias: Tensor | None, out: Tensor, tile: Tile = FIRST_TILE
) -> None:
    """`out` may be some of an array's columns."""
    (outputs, inputs), matrix = weight.shape, operand(weight, x)
    grid = (triton.cdiv(len(x), tile.rows) * triton.cdiv(outputs, tile.outputs),)
    sizes = tile.rows, tile.outputs, matrix.tile_k
    if tile.tma and len(x):
        _linear_by_tma[grid](
            TensorDescriptor.from_tensor(x, [tile.rows, matrix.tile_k]),
            TensorDescriptor.from_tensor(weight, [tile.outputs, matrix.tile_k]),
            *(bias, out, len(x), out.stride(0), outputs, inputs, *sizes),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
    else:
        _linear[grid](
            *(x, *matrix.tensors, bias, out, len(x)),
            *(out.stride(0), outputs, inputs, *matrix.constants, *sizes),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )


@triton.jit(do_not_specialize=["rows"])
def _linear(
    x,
    weight,
    scales,
    zeros,
    group_of,
    bias,
    out,
    rows,
    OUT_STRIDE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    CODE: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
):
    first_row, first_column = _corner(rows, OUTPUTS, TILE_M, TILE_N)
    m = (first_row + tl.arange(0, TILE_M)).to(tl.int64)[:, None]
    column = (first_column + tl.arange(0, TILE_N)).to(tl.int64)
    n = column[None, :]
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for start in range(0, INPUTS, TILE_K):
        k = start + tl.arange(0, TILE_K)
        a = tl.load(x + m * INPUTS + k[None, :], (m < rows) & (k[None, :] < INPUTS), 0.0)
        b = load_tile(
            weight, scales, zeros, group_of, 0, column, column < OUTPUTS, start,
            INPUTS, CODE, GROUPS, GROUP_SIZE, TILE_K,
        )  # fmt: skip
        total = dot(a, b.to(a.dtype), total)
    if bias is not None:
        total += tl.load(bias + n, n < OUTPUTS, 0.0).to(tl.float32)
    tl.store(out + m * OUT_STRIDE + n, total, (m < rows) & (n < OUTPUTS))


@triton.jit(do_not_specialize=["rows"])
def _linear_by_tma(
    x,
    weight,
    bias,
    out,
    rows,
    out_stride,
    outputs,
    inputs,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
):
    """The descriptors read zeros past their ends. One build serves matrices of any shape."""
    first_row, first_column = _corner(rows, outputs, TILE_M, TILE_N)
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    tl.assume(inputs > 0)  # If the loop might not run, Triton 3.6's build waits after each wgmma.
    for start in range(0, inputs, TILE_K):
        total = dot(x.load([first_row, start]), weight.load([first_column, start]).T, total)
    m = (first_row + tl.arange(0, TILE_M)).to(tl.int64)[:, None]
    n = (first_column + tl.arange(0, TILE_N))[None, :]
    if bias is not None:
        total += tl.load(bias + n, n < outputs, 0.0).to(tl.float32)
    tl.store(out + m * out_stride + n, total, (m < rows) & (n < outputs))


@triton.jit
def _corner(rows, outputs, TILE_M: tl.constexpr, TILE_N: tl.constexpr):
    """Programs that run together take a band of 16 row tiles, so that they share loads in L2."""
    per_band = 16 * ((outputs + TILE_N - 1) // TILE_N)
    band, within = tl.program_id(0) // per_band, tl.program_id(0) % per_band
    height = tl.minimum((rows + TILE_M - 1) // TILE_M - 16 * band, 16)
    return (16 * band + within % height) * TILE_M, within // height * TILE_N
