# Triton reads a kernel's annotations as its own types, so they cannot also serve mypy.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""Paged attention: which kernel takes which rows, and the first release's kernel.

That one serves prompts and decoding, with a tile to suit each, until `attention_tuning` has found
the span kernel right and faster on this card.

A program takes the query heads that share a KV head, for some rows of one sequence, so each key is
loaded once for all of them. Tiles of keys start at multiples of their size, and one that a row
cannot see leaves its sums exactly as they were. So with one tile for all, and no context split, a
row has the same bits in any chunk or batch.
"""

import math
from dataclasses import dataclass
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels.triton import span_attention
from kvrelay.kernels.triton.fp8 import as_operand, key_offsets, widen
from kvrelay.kernels.triton.matmul import dot
from kvrelay.kernels.triton.paging import TASK_ROWS, Cutting, TritonPaging
from kvrelay.kernels.triton.span_attention import NO_WINDOW, Tile, shrinkage

FEW_ROWS = 16
_PROGRAMS_PER_PROCESSOR = 8
"""Decode attention splits contexts until it has about this many."""
_LOG2_E = tl.constexpr(math.log2(math.e))
_LOWEST = tl.constexpr(-1e30)
"""Where a running peak starts. With minus infinity, an unseen tile would give inf - inf."""


@dataclass(frozen=True, slots=True)
class Kernels:
    """The span kernel's tile for each kind of task. None leaves it to the first kernel.

    The two have different bits, so with `fixed_order` all are None or none is.
    """

    fixed_order: bool
    group: int = 1
    """The query heads of a KV head."""
    prompts: Tile | None = None
    few: Tile | None = None
    """For the singles of a step of at most FEW_ROWS."""
    many: Tile | None = None

    def singles(self, step_rows: int) -> Tile | None:
        return self.few if step_rows <= FEW_ROWS else self.many

    def cutting(self, step_rows: int, kv_heads: int, processors: int) -> Cutting:
        spare = _PROGRAMS_PER_PROCESSOR * processors // kv_heads
        if tile := self.singles(step_rows):
            return Cutting(spare, at_edges=True, rows_together=tile.rows_together(self.group))
        return Cutting(0 if self.fixed_order else spare)


def attend(
    q: Tensor,
    paging: TritonPaging,
    layer: int,
    window: int | None,
    scale: float,
    out: Tensor,
    kernels: Kernels,
    sinks: Tensor | None = None,
) -> None:
    """`paging` must have been cut as `kernels` asks."""
    arguments, fixed_order = (q, paging, layer, window, scale, out, sinks), kernels.fixed_order
    spans, first = partial(span_attention.attend, *arguments), partial(_launch, *arguments)
    if len(paging.prompts):
        if kernels.prompts:
            spans(kernels.prompts, prompts=True, folds=fixed_order)
        else:
            first(fixed_order, prompts=True)
    if len(paging.singles):
        if tile := kernels.singles(len(paging.positions)):
            spans(tile, prompts=False)
        else:
            first(fixed_order, prompts=False)


def _launch(
    q: Tensor,
    paging: TritonPaging,
    layer: int,
    window: int | None,
    scale: float,
    out: Tensor,
    sinks: Tensor | None,
    fixed_order: bool,
    *,
    prompts: bool,
) -> None:
    kv_heads, layers, _, block_size, head_dim = paging.cache.layout.block_shape
    cache, heads = as_operand(paging.cache.tensor), q.shape[1] // head_dim
    group = heads // kv_heads
    tile_d = max(16, triton.next_power_of_2(head_dim))
    shrink = shrinkage(head_dim, q.itemsize)
    tile_n = max(16, 64 // shrink)

    def launch(tasks: Tensor, rows: int, tile_m: int, partials: Tensor | None) -> None:
        tiles = triton.cdiv(rows * group, tile_m)
        _attend[(len(tasks) * tiles * kv_heads,)](
            *(q, cache, paging.positions, paging.tables, tasks, out, partials, sinks),
            *(
                tiles,
                layer,
                min(window or NO_WINDOW, NO_WINDOW),
                math.log2(math.e) * scale,
            ),
            *(group, kv_heads, layers, block_size, head_dim, tile_m, tile_n, tile_d),
            num_warps=8 if tile_m == 128 else 4,
            num_stages=3,
        )

    prompt_tile = max(16, (64 if fixed_order else 128) // shrink)
    if prompts:
        launch(paging.prompts, TASK_ROWS, prompt_tile, None)
    elif fixed_order:
        launch(paging.singles, 1, prompt_tile, None)
    else:
        # A partial is a head's output for a span, and then the log of that span's total weight.
        shape = (len(paging.singles), heads, head_dim + 4)
        partials = torch.empty(shape, dtype=torch.float32, device=q.device)
        launch(paging.singles, 1, 16, partials)
        if len(paging.merges):
            _merge[(len(paging.merges), heads)](
                partials, paging.merges, out, sinks, heads, head_dim, tile_d
            )


@triton.jit(do_not_specialize=["tiles", "layer", "window"])
def _attend(
    q,
    cache,
    positions,
    tables,
    tasks,
    out,
    partials,
    sinks,
    tiles,
    layer,
    window,
    SCALE: tl.constexpr,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    LAYERS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_D: tl.constexpr,
):
    """A task's (row, query head) pairs are numbered row by row, and cut into `tiles` tiles."""
    PLANE: tl.constexpr = BLOCK_SIZE * HEAD_DIM
    kv_head, tile = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS
    task = tasks + tile // tiles * 6
    first_pair, pairs = tile % tiles * TILE_M, tl.load(task + 1) * GROUP
    if first_pair >= pairs:
        return
    first_row, table = tl.load(task), tables + tl.load(task + 2)
    earliest = tl.load(positions + first_row + first_pair // GROUP)
    latest = tl.load(positions + first_row + (tl.minimum(first_pair + TILE_M, pairs) - 1) // GROUP)
    begin = tl.maximum(tl.load(task + 3), earliest - window + 1)
    end = tl.minimum(tl.load(task + 4), latest + 1)

    pair, d = first_pair + tl.arange(0, TILE_M), tl.arange(0, TILE_D)
    row, head = first_row + pair // GROUP, kv_head * GROUP + pair % GROUP
    position = tl.load(positions + row, pair < pairs, 0)[:, None]
    at = ((row.to(tl.int64) * KV_HEADS * GROUP + head) * HEAD_DIM)[:, None] + d[None, :]
    live = (pair < pairs)[:, None] & (d < HEAD_DIM)[None, :]
    queries = tl.load(q + at, live, 0.0)

    planes = cache + (kv_head * LAYERS + layer).to(tl.int64) * (2 * PLANE)
    peak = tl.full((TILE_M,), _LOWEST, tl.float32)
    total = tl.zeros((TILE_M,), tl.float32)
    weighted = tl.zeros((TILE_M, TILE_D), tl.float32)
    for step in range(begin // TILE_N, (end + TILE_N - 1) // TILE_N):
        n = step * TILE_N + tl.arange(0, TILE_N)
        # Keys lie along n, where a mask would stop wide loads. Those past the end are read from
        # the last block, and their scores dropped.
        block = tl.load(table + tl.minimum(n // BLOCK_SIZE, (end - 1) // BLOCK_SIZE))
        start, slot = block.to(tl.int64) * (KV_HEADS * LAYERS * 2 * PLANE), n % BLOCK_SIZE
        along = key_offsets(cache, start, slot, BLOCK_SIZE)[None, :]
        keys = tl.load(planes + along + d[:, None] * BLOCK_SIZE, (d < HEAD_DIM)[:, None], 0.0)
        keys = widen(keys, queries.dtype)
        scores = dot(queries, keys, tl.zeros((TILE_M, TILE_N), tl.float32)) * SCALE
        age = position - n[None, :]
        scores = tl.where((age >= 0) & (age < window), scores, -float("inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        fade, weights = tl.exp2(peak - new_peak), tl.exp2(scores - new_peak[:, None])
        values = tl.load(
            planes + (start + PLANE + slot * HEAD_DIM)[:, None] + d[None, :],
            (n < end)[:, None] & (d < HEAD_DIM)[None, :],
            0.0,
        )
        values = widen(values, queries.dtype)
        weighted = dot(weights.to(values.dtype), values, weighted * fade[:, None])
        peak, total = new_peak, total * fade + tl.sum(weights, 1)

    total = tl.where(total == 0, 1.0, total)  # A span may lie wholly before the window.
    result = weighted / total[:, None]
    if partials is not None:
        partial = tl.load(task + 5)
        if partial >= 0:
            line = partials + (partial * KV_HEADS * GROUP + head) * (HEAD_DIM + 4)
            tl.store(line[:, None] + d[None, :], result, live)
            tl.store(line + HEAD_DIM, peak + tl.log2(total), pair < pairs)
            return
    if sinks is not None:
        result = weighted / _with_sink(total, peak, tl.load(sinks + head))[:, None]
    tl.store(out + at, result, live)


@triton.jit
def _with_sink(total, peak, sink):
    """A whole context's `total`, plus its sink's weight, which is capped short of infinity."""
    return total + tl.exp2(tl.minimum(sink * _LOG2_E - peak, 120.0))


@triton.jit
def _merge(
    partials, merges, out, sinks, HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, TILE_D: tl.constexpr
):
    merge, head = merges + 3 * tl.program_id(0), tl.program_id(1)
    count = tl.load(merge + 2)
    if count == 0:
        return
    first, d = tl.load(merge + 1), tl.arange(0, TILE_D)
    peak = tl.full((), _LOWEST, tl.float32)
    total = tl.zeros((), tl.float32)
    weighted = tl.zeros((TILE_D,), tl.float32)
    for start in range(0, count, 16):
        part = start + tl.arange(0, 16)
        line = partials + ((first + part) * HEADS + head) * (HEAD_DIM + 4)
        logs = tl.load(line + HEAD_DIM, part < count, -float("inf"))
        results = tl.load(line[:, None] + d[None, :], (part < count)[:, None] & (d < HEAD_DIM), 0.0)
        new_peak = tl.maximum(peak, tl.max(logs, 0))
        fade, weights = tl.exp2(peak - new_peak), tl.exp2(logs - new_peak)
        weighted = weighted * fade + tl.sum(results * weights[:, None], 0)
        peak, total = new_peak, total * fade + tl.sum(weights, 0)
    if sinks is not None:
        total = _with_sink(total, peak, tl.load(sinks + head))
    at = (tl.load(merge).to(tl.int64) * HEADS + head) * HEAD_DIM + d
    tl.store(out + at, weighted / total, d < HEAD_DIM)
