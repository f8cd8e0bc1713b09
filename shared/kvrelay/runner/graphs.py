"""The forward pass on Triton. The host launches it, and does not wait for it.

A batch of one row for each sequence is padded to one of a few sizes, and replayed from a CUDA
graph. Any other is launched op by op.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from kvrelay.kernels.ops import Indices, Placement, StatePlacement
from kvrelay.kernels.triton import TritonBackend, sampling, stream
from kvrelay.kernels.triton.delta_net import TritonStates
from kvrelay.kernels.triton.paging import Plan, TritonPaging, extend
from kvrelay.kv.layout import KvCache
from kvrelay.loading.loader import LoadedModel
from kvrelay.models.decoder import Inputs, Rows

_NONE = np.empty(0, np.int32)
_PLAN_ARRAYS = len(Plan._fields) - 1
"""Those of one group. All groups share the last, the tables."""
_LINES_PER_ROW = 3
"""A token reads its sequence's state and writes the next, and may save one to the cache."""


def buckets(most_rows: int) -> list[int]:
    """Ascending, and finer where a row of padding would be a larger share of the batch."""
    sizes = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, most_rows, 32))
    return [size for size in sizes if size < most_rows] + [most_rows] * (most_rows > 0)


@dataclass(frozen=True, slots=True)
class _Graph:
    tokens: Tensor
    replay: Callable[[], object]


class Graphs:
    def __init__(self, model: LoadedModel, graph_rows: int) -> None:
        """Capture graphs on the model's cache for batches of up to `graph_rows`, which may be 0."""
        assert isinstance(model.backend, TritonBackend)
        self._ops = ops = model.backend
        self._decoder = decoder = model.decoder
        self._cache = cache = model.cache
        self._buckets = buckets(graph_rows)
        self._groups, state = len(cache.layout.windows), cache.layout.state
        nowhere = Placement(np.zeros((1, self._groups), np.int32), _NONE, _NONE)
        no_lines = _NONE.reshape(0, 1 + state.blocks) if state else _NONE
        no_states = StatePlacement(np.zeros(1, np.int32), no_lines) if state else None
        self._no_rows = Rows(_NONE, nowhere, _NONE, _NONE, no_states)
        table_rows = np.arange(model.context_len + (decoder.spec.long_rope_after or 0))
        most_blocks = min(cache.num_blocks, -(-model.context_len // cache.layout.block_size))
        with ops.stream.current():
            self._cos_sin = [
                ops.upload(rotary.cos_sin(table_rows.astype(np.int32)))
                for rotary in decoder.rotaries
            ]
            # Every graph reads its inputs from this one buffer. A step's are copied in behind the
            # step before, on the same stream. Block tables come last, and only the bytes in use.
            self._table_room = graph_rows * most_blocks * self._groups
            size = stream.offsets(self._padded(self._no_rows, graph_rows))[-1]
            size += 4 * self._table_room
            self._buffer = torch.zeros(size, dtype=torch.uint8, device=ops.device)
            # The largest goes first, so that the others' temporaries fit where its own were.
            self._graphs = {rows: self._capture(rows) for rows in reversed(self._buckets)}
            if not graph_rows:  # This compiles attention's merge kernel, which short prompts skip.
                self._compute(cache, *ops.stream.send(self._padded(self._no_rows, 1)))

    def forward(self, rows: Rows, cache: KvCache, drawn_before: Tensor | None) -> Tensor:
        """As `Decoder.forward`. Stand-ins are filled in on the device."""
        with self._ops.stream.current():
            count, tables = len(rows.tokens), rows.placement.tables
            index = bisect_left(self._buckets, count)
            if (
                _one_row_each(rows)
                and index < len(self._buckets)
                and cache is self._cache
                and tables.size <= self._table_room
                and (not rows.states or len(rows.states.lines) <= _LINES_PER_ROW * count)
            ):
                return self._replay(self._graphs[self._buckets[index]], rows, drawn_before)
            return self._launch_ops(rows, cache, drawn_before)

    def _replay(self, graph: _Graph, rows: Rows, drawn_before: Tensor | None) -> Tensor:
        self._ops.stream.write(self._padded(rows, len(graph.tokens)), self._buffer)
        if drawn_before is not None:
            sampling.fill_in(graph.tokens, drawn_before)
        graph.replay()
        states: Tensor = self._decoder.states(len(rows.tokens))
        return states

    def _launch_ops(self, rows: Rows, cache: KvCache, drawn_before: Tensor | None) -> Tensor:
        ops, placements = self._ops, rows.placement.by_group(self._groups)
        arrays = [rows.tokens, rows.rotary_rows, *(rows.states or ()), *self._plans(placements)]
        if len(rows.wanted) < len(rows.tokens):
            wanted = placements[self._decoder.last_group].select(rows.wanted)
            arrays += [rows.wanted, *ops.plan(cache, wanted)]
        tensors = ops.stream.send(arrays)
        if drawn_before is not None:
            sampling.fill_in(tensors[0], drawn_before)
        return self._compute(cache, *tensors)

    def _padded(self, rows: Rows, count: int) -> list[Indices]:
        """A row of padding is token 0. It is stored in no block, and attends to nothing."""
        arrays = [extend(rows.tokens, count), extend(rows.rotary_rows, count)]
        if rows.states:
            bounds, lines = rows.states
            arrays += [extend(bounds, count + 1, len(lines)), extend(lines, _LINES_PER_ROW * count)]
        return arrays + self._plans(rows.placement.by_group(self._groups), count)

    def _plans(self, placements: list[Placement], padded_rows: int | None = None) -> list[Indices]:
        plans = [self._ops.plan(self._cache, each, padded_rows) for each in placements]
        return [*(array for plan in plans for array in plan[:_PLAN_ARRAYS]), plans[0].tables]

    def _capture(self, count: int) -> _Graph:
        padding = self._padded(self._no_rows, count)
        self._ops.stream.write(padding, self._buffer)
        tensors = stream.views(self._buffer, padding)
        replay = self._ops.stream.capture(lambda: self._compute(self._cache, *tensors))
        return _Graph(tensors[0], replay)

    def _compute(
        self, cache: KvCache, tokens: Tensor, rotary_rows: Tensor, *rest: Tensor
    ) -> Tensor:
        """`rest` is the states' placement, if there are states, and then `_plans`.

        If not every row is wanted, those that are and their plan follow.
        """
        arrays = iter(rest)
        recurrent = [TritonStates(cache, next(arrays), next(arrays))] if cache.layout.state else []
        plans = [[*islice(arrays, _PLAN_ARRAYS)] for _ in range(self._groups)]
        tables, *selection = arrays
        cos_sin = [table.index_select(0, rotary_rows) for table in self._cos_sin]
        pagings = [TritonPaging(cache, *(*plan, tables)) for plan in plans]
        inputs = Inputs(tokens, cos_sin, [*pagings, *recurrent])
        if selection:
            wanted_paging = TritonPaging(cache, *selection[1:])
            inputs = inputs._replace(wanted=selection[0], wanted_paging=wanted_paging)
        states: Tensor = self._decoder.compute(inputs)
        return states


def _one_row_each(rows: Rows) -> bool:
    """Whether every row is wanted, and is the only one of its sequence."""
    sequences = rows.placement.sequences
    return len(rows.wanted) == len(sequences) and bool((sequences[1:] != sequences[:-1]).all())
