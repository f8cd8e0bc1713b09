# Triton reads a kernel's annotations as its own types, so they cannot also serve mypy.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""A mixture of experts. The host never learns the routing, so a CUDA graph can hold it.

A "pair" is a row and one of its choices, numbered row * chosen + choice. Tiles never change with
the batch, so a pair's bits do not depend on which others share its expert.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels.ops import Mixture
from kvrelay.kernels.torch_matrix import TorchMatrix
from kvrelay.kernels.triton import rowwise
from kvrelay.kernels.triton.matmul import dot
from kvrelay.kernels.triton.weights import load_tile, operand

_TILE = 1024
"""The elements that one program takes, in the kernels that multiply no matrices."""


class Groups(NamedTuple):
    members: Tensor
    """[held experts, rows]: the pairs that chose each expert, and then garbage."""
    counts: Tensor
    """[held experts]."""

    def most_tiles(self, pairs: int, tile_rows: int) -> int:
        """Tiles of rows are numbered through the experts. A grid is for the most there can be."""
        return min(len(self.counts), pairs) + pairs // tile_rows


Product = Callable[[Tensor, TorchMatrix, Groups, Tensor], None]
"""One like `multiply`."""


def mix_experts(
    product: Product,
    x: Tensor,
    scores: Tensor,
    gate_up: TorchMatrix,
    down: TorchMatrix,
    mixture: Mixture,
    workspace: Tensor,
    out: Tensor,
) -> None:
    (rows, hidden), width, chosen, held = x.shape, mixture.width, mixture.chosen, mixture.held
    pairs, widths = rows * chosen, (2 * width, width, hidden)
    parts = workspace.view(-1)[: pairs * sum(widths)].split([pairs * each for each in widths])
    wide, gated, terms = (part.view(pairs, -1) for part in parts)

    choices = torch.empty(pairs, dtype=torch.int32, device=x.device)
    weights = torch.empty(pairs, dtype=torch.float32, device=x.device)
    tile_e = triton.next_power_of_2(scores.shape[1])
    tile_r = max(1, _TILE // tile_e)
    _route[(triton.cdiv(rows, tile_r),)](
        *(scores, choices, weights, rows),
        *(scores.shape[1], chosen, mixture.normalized, tile_r, tile_e),
    )
    groups = Groups(choices.new_empty(len(held), rows), choices.new_empty(len(held)))
    _group[(len(held),)](choices, *groups, rows, held.start, chosen, _TILE)

    product(x, gate_up, groups, wide)
    if mixture.limit is None:
        rowwise.silu_mul(wide, gated)
    else:
        grid = (triton.cdiv(pairs * width, _TILE),)
        _clamped_swiglu[grid](wide, gated, pairs, mixture.limit, width, _TILE)
    product(gated, down, groups, terms)
    _sum_terms[(triton.cdiv(rows * hidden, _TILE),)](
        terms, choices, weights, out, rows, held.start, held.stop, chosen, hidden, _TILE
    )


@triton.jit(do_not_specialize=["rows"])
def _route(
    scores,
    choices,
    weights,
    rows,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    NORMALIZED: tl.constexpr,
    TILE_R: tl.constexpr,
    TILE_E: tl.constexpr,
):
    row = (tl.program_id(0) * TILE_R + tl.arange(0, TILE_R))[:, None]
    expert = tl.arange(0, TILE_E)[None, :]
    live = (row < rows) & (expert < EXPERTS)
    score = tl.load(scores + row * EXPERTS + expert, live, -float("inf")).to(tl.float32)
    # A row of NaNs must still choose distinct experts, or a group would overflow.
    key = tl.where(score == score, score, -float("inf"))
    order = tl.full((TILE_R, TILE_E), CHOSEN, tl.int32)
    for choice in range(CHOSEN):
        free = (order == CHOSEN) & (expert < EXPERTS)
        best = tl.max(tl.where(free, key, -float("inf")), 1)[:, None]
        winner = tl.min(tl.where(free & (key == best), expert, TILE_E), 1)[:, None]
        order = tl.where(expert == winner, choice, order)
    odds = tl.exp(score - tl.max(key, 1)[:, None])
    if NORMALIZED:
        odds = tl.where(order < CHOSEN, odds, 0.0)
    pair, won = row * CHOSEN + order, live & (order < CHOSEN)
    tl.store(choices + pair, tl.broadcast_to(expert, (TILE_R, TILE_E)), won)
    tl.store(weights + pair, odds / tl.sum(odds, 1)[:, None], won)


@triton.jit(do_not_specialize=["rows", "first_held"])
def _group(choices, members, counts, rows, first_held, CHOSEN: tl.constexpr, TILE: tl.constexpr):
    """One program for each expert."""
    held, count = tl.program_id(0), 0
    for start in range(0, rows * CHOSEN, TILE):
        pair = start + tl.arange(0, TILE)
        mine = tl.load(choices + pair, pair < rows * CHOSEN, -1) == first_held + held
        before = tl.cumsum(mine.to(tl.int32), 0) - 1
        tl.store(members + held * rows + count + before, pair, mine)
        count += tl.sum(mine.to(tl.int32), 0)
    tl.store(counts + held, count)


def multiply(x: Tensor, stack: TorchMatrix, groups: Groups, out: Tensor) -> None:
    """out[pair] = the pair's row of `x` times its expert. `x` has a row for each row or pair."""
    (experts, rows), (pairs, outputs) = groups.members.shape, out.shape
    tile_m, tile_n, matrix = 64, 128, operand(stack.weight, x)
    _grouped_linear[(groups.most_tiles(pairs, tile_m) * triton.cdiv(outputs, tile_n),)](
        *(x, *matrix.tensors, stack.bias, *groups, out, rows, pairs // len(x)),
        *(experts, outputs, x.shape[1], triton.next_power_of_2(experts)),
        *(*matrix.constants, tile_m, tile_n, matrix.tile_k),
    )


@triton.jit(do_not_specialize=["rows", "pairs_per_input"])
def _grouped_linear(
    x,
    weight,
    scales,
    zeros,
    group_of,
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
    CODE: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
):
    across: tl.constexpr = (OUTPUTS + TILE_N - 1) // TILE_N
    expert, member = find_tile(counts, tl.program_id(0) // across, EXPERTS, TILE_E, TILE_M)
    if expert >= EXPERTS:
        return
    live = member < tl.load(counts + expert)
    pair = tl.load(members + expert * rows + member, live, 0)
    m, live = (pair // pairs_per_input).to(tl.int64)[:, None], live[:, None]
    column = tl.program_id(0) % across * TILE_N + tl.arange(0, TILE_N)
    n = expert.to(tl.int64) * OUTPUTS + column
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for start in range(0, INPUTS, TILE_K):
        k = start + tl.arange(0, TILE_K)
        a = tl.load(x + m * INPUTS + k[None, :], live & (k[None, :] < INPUTS), 0.0)
        b = load_tile(
            weight, scales, zeros, group_of, expert, n, column < OUTPUTS, start,
            INPUTS, CODE, GROUPS, GROUP_SIZE, TILE_K,
        )  # fmt: skip
        total = dot(a, b.to(a.dtype), total)
    if bias is not None:
        total += tl.load(bias + n, column < OUTPUTS, 0.0).to(tl.float32)[None, :]
    at = pair.to(tl.int64)[:, None] * OUTPUTS + column[None, :]
    tl.store(out + at, total, live & (column[None, :] < OUTPUTS))


@triton.jit
def find_tile(counts, tile, EXPERTS: tl.constexpr, TILE_E: tl.constexpr, TILE_M: tl.constexpr):
    """Its expert, at least EXPERTS if there is no such tile, and its places among the members."""
    each = tl.arange(0, TILE_E)
    tiles = (tl.load(counts + each, each < EXPERTS, 0) + TILE_M - 1) // TILE_M
    earlier = tl.cumsum(tiles, 0) <= tile
    first = (tile - tl.sum(tl.where(earlier, tiles, 0), 0)) * TILE_M
    return tl.sum(earlier.to(tl.int32), 0), first + tl.arange(0, TILE_M)


@triton.jit(do_not_specialize=["pairs"])
def _clamped_swiglu(gate_up, out, pairs, limit, WIDTH: tl.constexpr, TILE: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    pair = at // WIDTH
    gate = tl.load(gate_up + at + pair * WIDTH, pair < pairs, 0.0).to(tl.float32)
    up = tl.load(gate_up + at + (pair + 1) * WIDTH, pair < pairs, 0.0).to(tl.float32)
    gate = tl.where(gate > limit, limit, gate)
    up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    tl.store(out + at, gate / (1 + tl.exp(-1.702 * gate)) * (up + 1), pair < pairs)


@triton.jit(do_not_specialize=["rows", "first_held", "end_held"])
def _sum_terms(
    terms,
    choices,
    weights,
    out,
    rows,
    first_held,
    end_held,
    CHOSEN: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
):
    at = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    row, total = at // WIDTH, tl.zeros((TILE,), tl.float32)
    for choice in tl.static_range(CHOSEN):
        pair = row * CHOSEN + choice
        expert = tl.load(choices + pair, row < rows, -1)
        held = (expert >= first_held) & (expert < end_held)
        term = tl.load(terms + pair * WIDTH + at % WIDTH, held, 0.0).to(tl.float32)
        total += term * tl.load(weights + pair, held, 0.0)
    tl.store(out + at, total, row < rows)
