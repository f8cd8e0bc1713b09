# Triton reads a kernel's annotations as its own types, so they cannot also serve mypy.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""A matrix product in which a row's bits do not depend on the other rows, as cuBLAS's do."""

import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels.chunks import Weight
from kvrelay.kernels.triton.weights import load_tile, operand

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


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


def linear(x: Tensor, weight: Weight, bias: Tensor | None, out: Tensor) -> None:
    """The tile never changes with the batch, and no sum is split between programs.

    `out` may be some of an array's columns.
    """
    (outputs, inputs), matrix = weight.shape, operand(weight, x)
    tile_m, tile_n = 64, 128
    grid = (triton.cdiv(len(x), tile_m) * triton.cdiv(outputs, tile_n),)
    _linear[grid](
        *(x, *matrix.tensors, bias, out, len(x)),
        *(out.stride(0), outputs, inputs, *matrix.constants, tile_m, tile_n, matrix.tile_k),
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
    # Programs that run together take a band of 16 row tiles, so that they share loads in L2.
    per_band: tl.constexpr = 16 * ((OUTPUTS + TILE_N - 1) // TILE_N)
    band, within = tl.program_id(0) // per_band, tl.program_id(0) % per_band
    height = tl.minimum((rows + TILE_M - 1) // TILE_M - 16 * band, 16)
    m = ((16 * band + within % height) * TILE_M + tl.arange(0, TILE_M)).to(tl.int64)[:, None]
    column = (within // height * TILE_N + tl.arange(0, TILE_N)).to(tl.int64)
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
