# Triton reads a kernel's annotations as its own types, so they cannot also serve mypy.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""Products of FP8 weights and FP8 activations, on the tensor cores of sm_89 and later.

The weights are the left operand. Hopper's instruction needs that one to be 64 high, and the other
only 8 wide, so a step of a few rows wastes little.

Tensor cores keep fewer bits than fp32 in a sum of FP8 products. So they sum only 128 inputs at a
time, or one group of them, and those sums are added in fp32. The tile has no say in that order.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from kvrelay.kernels import fp8
from kvrelay.kernels.quantized import Format, Quantized
from kvrelay.kernels.triton.experts import Groups, find_tile
from kvrelay.kernels.triton.fp8 import narrow, saturate, widen
from kvrelay.kernels.triton.matmul import dot

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_PEAK_EXPONENT = tl.constexpr(fp8.PEAK_EXPONENT)
_LEAST_PEAK, _MOST_PEAK = tl.constexpr(fp8.LEAST_PEAK), tl.constexpr(fp8.MOST_PEAK)
_DEPTH, _LEAST_DEPTH = 128, 32
"""How many inputs the tensor cores sum at a time."""
_ROUNDED_NUMBERS = 2048
"""What one program rounds, where rows are narrow enough to choose."""


class Tile(NamedTuple):
    outputs: int
    rows: int
    warps: int
    stages: int


EXPERTS_TILE = Tile(128, 64, 8, 4)


def runs_on(device: torch.device) -> bool:
    """On the CPU, the interpreter does."""
    return device.type == "cpu" or fp8.has_tensor_cores(device)


def takes(format: Format) -> bool:
    """Whether these kernels can multiply such an FP8 matrix."""
    return format.group_size is not None and _depth(format) >= _LEAST_DEPTH


def _depth(format: Format) -> int:
    return _DEPTH if format.groups == 1 else math.gcd(_DEPTH, format.group_size or 1)


def round_activations(x: Tensor) -> Tensor:
    """As `fp8.round_activations`, for a product that widens its weights."""
    rounded = torch.empty_like(x)
    _launch_rounding(x, rounded, None)
    return rounded


def _as_codes(x: Tensor) -> tuple[Tensor, Tensor]:
    """uint8 [rows, inputs], and fp32 scales of [rows]."""
    codes, scales = torch.empty_like(x, dtype=torch.uint8), x.new_empty(len(x), dtype=torch.float32)
    _launch_rounding(x, codes, scales)
    return codes, scales


def _launch_rounding(x: Tensor, out: Tensor, scales: Tensor | None) -> None:
    rows, width = x.shape
    tile_w = triton.next_power_of_2(width)
    tile_r = max(1, _ROUNDED_NUMBERS // tile_w)
    _round_rows[(triton.cdiv(rows, tile_r),)](
        *(x, out, scales, rows, torch.finfo(x.dtype).max, width, tile_r, tile_w),
        num_warps=min(32, max(4, tile_w // 512)),
    )


@triton.jit(do_not_specialize=["rows"])
def _round_rows(
    x,
    out,
    scales,
    rows,
    LIMIT: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_R: tl.constexpr,
    TILE_W: tl.constexpr,
):
    """`out` gets the codes, or without `scales` the numbers that they stand for."""
    row = (tl.program_id(0) * TILE_R + tl.arange(0, TILE_R)).to(tl.int64)[:, None]
    column = tl.arange(0, TILE_W)[None, :]
    at, live = row * WIDTH + column, (row < rows) & (column < WIDTH)
    numbers = tl.load(x + at, live, 0.0).to(tl.float32)
    sizes = tl.abs(numbers)
    peak = tl.max(tl.where(sizes < float("inf"), sizes, 0.0), 1)[:, None]
    peak = tl.minimum(tl.maximum(peak, _LEAST_PEAK), _MOST_PEAK)
    exponent = (peak.to(tl.int32, bitcast=True) >> 23) - _PEAK_EXPONENT  # With its bias of 127.
    scale = (exponent << 23).to(tl.float32, bitcast=True)
    codes = narrow(numbers * ((254 - exponent) << 23).to(tl.float32, bitcast=True), tl.uint8)
    if scales is not None:
        tl.store(out + at, codes, live)
        tl.store(scales + row, scale, row < rows)
    else:
        tl.store(out + at, saturate(widen(codes, tl.float32) * scale, LIMIT), live)


def linear(x: Tensor, weight: Quantized, bias: Tensor | None, out: Tensor, tile: Tile) -> None:
    """`out` may be some of an array's columns."""
    (outputs, inputs), format = weight.shape, weight.format
    grid = (triton.cdiv(len(x), tile.rows) * triton.cdiv(outputs, tile.outputs),)
    _fp8_linear[grid](
        *(*_as_codes(x), weight.codes, weight.scales, bias, out, len(x), out.stride(0), outputs),
        *(inputs, format.groups, format.group_size, tile.outputs, tile.rows, _depth(format)),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


@triton.jit(do_not_specialize=["rows"])
def _fp8_linear(
    x,
    x_scales,
    weight,
    scales,
    bias,
    out,
    rows,
    out_stride,
    outputs,
    INPUTS: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_K: tl.constexpr,
):
    # Programs that run together take a band of 16 row tiles, so that they share loads in L2.
    per_band = 16 * tl.cdiv(outputs, TILE_N)
    band, within = tl.program_id(0) // per_band, tl.program_id(0) % per_band
    height = tl.minimum(tl.cdiv(rows, TILE_M) - 16 * band, 16)
    m = ((16 * band + within % height) * TILE_M + tl.arange(0, TILE_M)).to(tl.int64)
    n = (within // height * TILE_N + tl.arange(0, TILE_N)).to(tl.int64)
    total = _product(
        x, x_scales, tl.minimum(m, rows - 1), weight, scales, bias, tl.minimum(n, outputs - 1),
        INPUTS, GROUPS, GROUP_SIZE, TILE_K,
    )  # fmt: skip
    live = (m < rows)[None, :] & (n < outputs)[:, None]
    tl.store(out + m[None, :] * out_stride + n[:, None], total, live)


def grouped_linear(
    x: Tensor, stack: Quantized, bias: Tensor | None, groups: Groups, out: Tensor
) -> None:
    """out[pair] = the pair's row of `x` times its expert. `x` has a row for each row or pair."""
    (experts, rows), (pairs, outputs) = groups.members.shape, out.shape
    format, tile = stack.format, EXPERTS_TILE
    grid = (groups.most_tiles(pairs, tile.rows) * triton.cdiv(outputs, tile.outputs),)
    _fp8_grouped_linear[grid](
        *(*_as_codes(x), stack.codes, stack.scales, bias, *groups, out, rows, pairs // len(x)),
        *(experts, outputs, stack.inputs, triton.next_power_of_2(experts)),
        *(format.groups, format.group_size, tile.outputs, tile.rows, _depth(format)),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


@triton.jit(do_not_specialize=["rows", "pairs_per_input"])
def _fp8_grouped_linear(
    x,
    x_scales,
    weight,
    scales,
    bias,
    members,
    counts,
    out,
    rows,
    pairs_per_input,
    EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TILE_E: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_K: tl.constexpr,
):
    across: tl.constexpr = (OUTPUTS + TILE_N - 1) // TILE_N
    expert, member = find_tile(counts, tl.program_id(0) // across, EXPERTS, TILE_E, TILE_M)
    if expert >= EXPERTS:
        return
    live = member < tl.load(counts + expert)
    pair = tl.load(members + expert * rows + member, live, 0).to(tl.int64)
    column = tl.program_id(0) % across * TILE_N + tl.arange(0, TILE_N)
    n = expert.to(tl.int64) * OUTPUTS + tl.minimum(column, OUTPUTS - 1)
    total = _product(
        x, x_scales, pair // pairs_per_input, weight, scales, bias, n,
        INPUTS, GROUPS, GROUP_SIZE, TILE_K,
    )  # fmt: skip
    at = pair[None, :] * OUTPUTS + column[:, None]
    tl.store(out + at, total, live[None, :] & (column < OUTPUTS)[:, None])


@triton.jit
def _product(
    x,
    x_scales,
    m,
    weight,
    scales,
    bias,
    n,
    INPUTS: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    TILE_K: tl.constexpr,
):
    """fp32 [outputs `n`, rows `m`]. All of them must exist, so a tile's padding repeats one."""
    k = tl.arange(0, TILE_K)
    left, right = weight + n[:, None] * INPUTS + k[None, :], x + m[None, :] * INPUTS + k[:, None]
    total = tl.zeros((n.shape[0], m.shape[0]), tl.float32)
    for start in range(0, INPUTS, TILE_K):
        if INPUTS % TILE_K == 0:
            part = _dot(tl.load(left + start), tl.load(right + start))
        else:
            live = start + k < INPUTS
            part = _dot(
                tl.load(left + start, live[None, :], 0), tl.load(right + start, live[:, None], 0)
            )
        if GROUPS > 1:
            part *= tl.load(scales + n * GROUPS + start // GROUP_SIZE).to(tl.float32)[:, None]
        total += part
    if GROUPS == 1:
        total *= tl.load(scales + n).to(tl.float32)[:, None]
    total *= tl.load(x_scales + m)[None, :]
    if bias is not None:
        total += tl.load(bias + n).to(tl.float32)[:, None]
    return total


@triton.jit
def _dot(a, b):
    """Of two tiles of codes."""
    if _INTERPRETED:
        zeros = tl.zeros((a.shape[0], b.shape[1]), tl.float32)
        product = dot(widen(a, tl.float32), widen(b, tl.float32), zeros)
    else:
        a, b = a.to(tl.float8e4nv, bitcast=True), b.to(tl.float8e4nv, bitcast=True)
        if cuda_capability_geq(9, 0):
            product = tl.dot(a, b)
        else:  # Without a limit, Triton would move the caller's fp32 sum into the tensor cores.
            product = tl.dot(a, b, max_num_imprecise_acc=a.shape[1])
    return product
