# Triton reads a kernel's annotations as its own types, so they cannot also serve mypy.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""Paged attention whose bits depend neither on its tile nor on where a context is split.

A row's result is defined by positions alone. Each span of `paging.SPAN_EDGES` is summed from
nothing, a tile of keys at a time, and the spans are folded together from the first to the last.
A program folds the spans that it has, and `_merge_spans` goes on with the same `_fold` where other
programs had the later ones. A tile or a span that a row cannot see changes nothing for it.

The compiler may not fuse a multiplication with an addition here: it would do so in one place and
not in another.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels.triton import paging as plans
from kvrelay.kernels.triton.fp8 import as_operand, key_offsets, widen
from kvrelay.kernels.triton.matmul import dot
from kvrelay.kernels.triton.paging import TritonPaging

NO_WINDOW = 2**30
_LOG2_E = tl.constexpr(math.log2(math.e))
_LOWEST = tl.constexpr(-1e30)
"""Where a running peak starts. With minus infinity, an unseen tile would give inf - inf."""
_SHORTEST_SPAN = tl.constexpr(plans.SHORTEST_SPAN)
_SPANS_PER_DOUBLING = tl.constexpr(plans.SPANS_PER_DOUBLING)
_MERGED_HEADS = 4
_MOST_ROWS_TOGETHER = 8


class Tile(NamedTuple):
    """All that a search may vary. The keys of a tile are not among it: they order the sums."""

    pairs: int
    """The (row, query head) pairs of a program. From 64 on, Hopper multiplies them with wgmma."""
    warps: int
    stages: int

    def __str__(self) -> str:
        return f"{self.pairs} pairs, {self.warps} warps, {self.stages} stages"

    def rows_together(self, group: int) -> int:
        """How many rows of a decoding sequence share a task, and so their loads of keys."""
        return max(1, min(self.pairs // group, _MOST_ROWS_TOGETHER))


def shrinkage(head_dim: int, itemsize: int) -> int:
    """Larger heads or numbers take smaller tiles, to stay within a small GPU's shared memory."""
    return max(1, triton.next_power_of_2(head_dim) * itemsize // 256)


def attend(
    q: Tensor,
    paging: TritonPaging,
    layer: int,
    window: int | None,
    scale: float,
    out: Tensor,
    sinks: Tensor | None,
    tile: Tile,
    *,
    prompts: bool,
    folds: bool = True,
) -> None:
    """The plan's prompts, or else its singles and their merges.

    Prompts that need not match a decoding row's bits are faster without `folds`, as one span.
    """
    kv_heads, layers, _, block_size, head_dim = paging.cache.layout.block_shape
    heads = q.shape[1] // head_dim
    group, tile_d = heads // kv_heads, max(16, triton.next_power_of_2(head_dim))
    tile_n = max(16, 64 // shrinkage(head_dim, q.itemsize))
    tasks, rows, partials = paging.prompts, plans.TASK_ROWS, None
    if not prompts:
        tasks, rows = paging.singles, tile.rows_together(group)
        # A line is a head's weighted values, its peak and its total. Tasks have `rows` lines each.
        shape = (len(tasks) * rows if len(paging.merges) else 1, heads, head_dim + 4)
        partials = torch.empty(shape, dtype=torch.float32, device=q.device)
    tiles = triton.cdiv(rows * group, tile.pairs)
    _attend_spans[(len(tasks) * tiles * kv_heads,)](
        *(q, as_operand(paging.cache.tensor), paging.positions, paging.tables, tasks),
        *(out, partials, sinks, layers, layer, min(window or NO_WINDOW, NO_WINDOW)),
        *(math.log2(math.e) * scale, folds, rows, group, kv_heads, block_size, head_dim),
        *(tile.pairs, tile_n, tile_d),
        num_warps=tile.warps,
        num_stages=tile.stages,
        enable_fp_fusion=False,
    )
    if not prompts and len(paging.merges):
        _merge_spans[(len(paging.merges), triton.cdiv(heads, _MERGED_HEADS))](
            *(partials, paging.merges, out, sinks, rows, heads, head_dim, _MERGED_HEADS, tile_d),
            enable_fp_fusion=False,
        )


@triton.jit(do_not_specialize=["layers", "layer", "window"])
def _attend_spans(
    q,
    cache,
    positions,
    tables,
    tasks,
    out,
    partials,
    sinks,
    layers,
    layer,
    window,
    scale,
    FOLDS: tl.constexpr,
    TASK_ROWS: tl.constexpr,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_D: tl.constexpr,
):
    """A task's (row, query head) pairs are numbered row by row, and cut into tiles."""
    PLANE: tl.constexpr = BLOCK_SIZE * HEAD_DIM
    TILES: tl.constexpr = (TASK_ROWS * GROUP + TILE_M - 1) // TILE_M
    kv_head, tile = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS
    task = tasks + tile // TILES * 6
    first_row, pairs, table = tl.load(task), tl.load(task + 1) * GROUP, tables + tl.load(task + 2)
    begin, end, partial = tl.load(task + 3), tl.load(task + 4), tl.load(task + 5)
    first_pair = tile % TILES * TILE_M
    if first_pair >= pairs:
        return
    earliest = tl.load(positions + first_row + first_pair // GROUP)
    latest = tl.load(positions + first_row + (tl.minimum(first_pair + TILE_M, pairs) - 1) // GROUP)
    begin, end = tl.maximum(begin, earliest - window + 1), tl.minimum(end, latest + 1)

    pair, d = first_pair + tl.arange(0, TILE_M), tl.arange(0, TILE_D)
    row, head = first_row + pair // GROUP, kv_head * GROUP + pair % GROUP
    position = tl.load(positions + row, pair < pairs, 0)[:, None]
    at = ((row.to(tl.int64) * KV_HEADS * GROUP + head) * HEAD_DIM)[:, None] + d[None, :]
    live = (pair < pairs)[:, None] & (d < HEAD_DIM)[None, :]
    queries = tl.load(q + at, live, 0.0)

    planes = cache + (kv_head * layers + layer).to(tl.int64) * (2 * PLANE)
    block_stride = layers * (KV_HEADS * 2 * PLANE)
    peak, total, weighted = _nothing(TILE_M, TILE_D)  # Of the current span.
    past_peak, past_total, past_weighted = _nothing(TILE_M, TILE_D)  # Of those before it.
    for first in range(begin // TILE_N * TILE_N, end, TILE_N):
        if FOLDS:  # noqa: SIM102 (this one is decided when the kernel is compiled)
            if _starts_span(first):
                past_peak, past_total, past_weighted = _fold(
                    past_peak, past_total, past_weighted, peak, total, weighted
                )
                peak, total, weighted = _nothing(TILE_M, TILE_D)
        n = tl.multiple_of(first, TILE_N) + tl.arange(0, TILE_N)
        # Keys lie along n, where a mask would stop wide loads. Those past the end are read from
        # the last block, and their scores dropped.
        block = tl.load(table + tl.minimum(n // BLOCK_SIZE, (end - 1) // BLOCK_SIZE))
        start, slot = block.to(tl.int64) * block_stride, n % BLOCK_SIZE
        along = key_offsets(cache, start, slot, BLOCK_SIZE)[None, :]
        keys = tl.load(planes + along + d[:, None] * BLOCK_SIZE, (d < HEAD_DIM)[:, None], 0)
        scores = tl.full((TILE_M, TILE_N), 0, tl.float32)
        scores = dot(queries, widen(keys, queries.dtype), scores)
        # Only the tiles at a context's two ends hold keys that some row must not see.
        if (first + TILE_N > earliest + 1) | (first <= latest - window):
            age = position - n[None, :]
            scores = tl.where((age >= 0) & (age < window), scores, -float("inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        fade, weights = tl.exp2(peak - new_peak), tl.exp2(tl.fma(scores, scale, -new_peak[:, None]))
        values = tl.load(
            planes + (start + PLANE + slot * HEAD_DIM)[:, None] + d[None, :],
            ((n >= begin) & (n < end))[:, None] & (d < HEAD_DIM)[None, :],
            0,
        )
        peak, total = new_peak, tl.fma(total, fade, _exact_sum(weights))
        weighted = dot(
            weights.to(queries.dtype), widen(values, queries.dtype), weighted * fade[:, None]
        )

    if FOLDS:
        peak, total, weighted = _fold(past_peak, past_total, past_weighted, peak, total, weighted)
    if partials is not None:  # noqa: SIM102
        if partial >= 0:
            line = (partial * TASK_ROWS + pair // GROUP) * KV_HEADS * GROUP + head
            line = partials + line * (HEAD_DIM + 4)
            tl.store(line[:, None] + d[None, :], weighted, live)
            tl.store(line + HEAD_DIM, peak, pair < pairs)
            tl.store(line + HEAD_DIM + 1, total, pair < pairs)
            return
    tl.store(out + at, _normalize(peak, total, weighted, sinks, head), live)


@triton.jit
def _merge_spans(
    partials,
    merges,
    out,
    sinks,
    TASK_ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TILE_H: tl.constexpr,
    TILE_D: tl.constexpr,
):
    merge = merges + 3 * tl.program_id(0)
    row, first, count = tl.load(merge), tl.load(merge + 1), tl.load(merge + 2)
    if count == 0:
        return
    # Lanes past the last head repeat it.
    head = tl.minimum(tl.program_id(1) * TILE_H + tl.arange(0, TILE_H), HEADS - 1)
    d = tl.arange(0, TILE_D)[None, :]
    peak, total, weighted = _nothing(TILE_H, TILE_D)
    for part in tl.range(count, num_stages=8):  # The folds are in order, but not the loads.
        line = partials + ((first + part * TASK_ROWS) * HEADS + head) * (HEAD_DIM + 4)
        peak, total, weighted = _fold(
            peak,
            total,
            weighted,
            tl.load(line + HEAD_DIM),
            tl.load(line + HEAD_DIM + 1),
            tl.load(line[:, None] + d, d < HEAD_DIM, 0.0),
        )
    at = ((row.to(tl.int64) * HEADS + head) * HEAD_DIM)[:, None] + d
    tl.store(out + at, _normalize(peak, total, weighted, sinks, head), d < HEAD_DIM)


@triton.jit
def _starts_span(position):
    """Whether a position is one of `paging.SPAN_EDGES`."""
    lowest_bit = position & -position
    return (lowest_bit >= _SHORTEST_SPAN) & (lowest_bit > position // (2 * _SPANS_PER_DOUBLING))


@triton.jit
def _nothing(PAIRS: tl.constexpr, TILE_D: tl.constexpr):
    """The sums over no key: the highest score, the total weight, and the weighted values."""
    peak, total = tl.full((PAIRS,), _LOWEST, tl.float32), tl.full((PAIRS,), 0, tl.float32)
    return peak, total, tl.full((PAIRS, TILE_D), 0, tl.float32)


@triton.jit
def _fold(peak, total, weighted, next_peak, next_total, next_weighted):
    """If either side is `_nothing`, the result is exactly the other."""
    new_peak = tl.maximum(peak, next_peak)
    fade, next_fade = tl.exp2(peak - new_peak), tl.exp2(next_peak - new_peak)
    total = tl.fma(total, fade, next_total * next_fade)
    return new_peak, total, tl.fma(weighted, fade[:, None], next_weighted * next_fade[:, None])


@triton.jit
def _exact_sum(weights):
    """Of each row's weights, which lie in [0, 1], in units of 2**-23.

    A sum of floats would depend on how the tile is spread over threads. One of integers does not.
    """
    units = (weights + 1.0).to(tl.int32, bitcast=True) - 0x3F800000  # The bits of 1.0.
    return tl.sum(units, 1).to(tl.float32) * 2.0**-23


@triton.jit
def _normalize(peak, total, weighted, sinks, head):
    """A sink's weight is capped short of infinity."""
    if sinks is not None:
        total += tl.exp2(tl.minimum(tl.load(sinks + head) * _LOG2_E - peak, 120.0))
    return weighted * (1.0 / total)[:, None]
