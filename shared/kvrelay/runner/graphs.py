"""The forward pass on Triton. The host launches it, and does not wait for it.

A batch of one row for each sequence is padded to one of a few sizes, and replayed from a CUDA
graph. With resident tables, so is one whose sequences have a few rows each, such as drafts. Any
other is launched op by op.
"""

from bisect import bisect_left
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from kvrelay.kernels.ops import Indices, Placement, StatePlacement
from kvrelay.kernels.triton import TritonBackend, resident, sampling, stream
from kvrelay.kernels.triton.delta_net import TritonStates
from kvrelay.kernels.triton.paging import Plan, TritonPaging, extend
from kvrelay.kv.layout import KvCache
from kvrelay.loading.loader import LoadedModel
from kvrelay.models.decoder import Inputs, Rows
from kvrelay.runner.tables import ResidentPlacement
from kvrelay.scheduling.step import MAX_DRAFTS

_NONE = np.empty(0, np.int32)
_PLAN_ARRAYS = len(Plan._fields) - 1
"""Those of one group. All groups share the last, the tables."""
_LINES_PER_ROW = 3
"""A token reads its sequence's state and writes the next, and may save one to the cache."""
_MOST_ROWS_EACH = 1 + MAX_DRAFTS
"""A token and its drafts. A graph attends with decode's small tile, which a prompt would waste."""
_PATCH_ROOM = 1 << 18
"""In int32. A step that changes more of the resident tables than fits here replays no graph."""


def buckets(most_rows: int) -> list[int]:
    """Ascending, and finer where a row of padding would be a larger share of the batch."""
    sizes = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, most_rows, 32))
    return [size for size in sizes if size < most_rows] + [most_rows] * (most_rows > 0)


@dataclass(frozen=True, slots=True)
class _Graph:
    tokens: Tensor
    replay: Callable[[], object]


class Graphs:
    def __init__(
        self,
        model: LoadedModel,
        graph_rows: int,
        no_tables: ResidentPlacement | None = None,
        capturing: Callable[[int], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        """Capture graphs on the model's cache for batches of up to `graph_rows`, which may be 0.

        Given a resident placement of no rows, the graphs are for resident tables. A step then
        uploads their changes in place of the tables. `capturing` encloses each size's capture.
        """
        assert isinstance(model.backend, TritonBackend)
        self._ops = ops = model.backend
        self._decoder = decoder = model.decoder
        self._cache = cache = model.cache
        self._buckets = buckets(graph_rows)
        self._groups, state = len(cache.layout.windows), cache.layout.state
        nowhere = no_tables or Placement(np.zeros((1, self._groups), np.int32), _NONE, _NONE)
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
            self._resident: Tensor | None = None
            if no_tables:
                self._table_room = _PATCH_ROOM
                self._resident = torch.tensor(no_tables.tables, device=ops.device)
            size = stream.offsets(self._padded(self._no_rows, graph_rows))[-1]
            size += 4 * self._table_room
            self._buffer = torch.zeros(size, dtype=torch.uint8, device=ops.device)
            # The largest goes first, so that the others' temporaries fit where its own were.
            self._graphs = {}
            for rows in reversed(self._buckets):
                with capturing(rows):
                    self._graphs[rows] = self._capture(rows)
            if not graph_rows:  # This compiles attention's merge kernel, which short prompts skip.
                self._compute(cache, None, *ops.stream.send(self._padded(self._no_rows, 1)))

    def forward(self, rows: Rows, cache: KvCache, drawn_before: Tensor | None) -> Tensor:
        """As `Decoder.forward`. Stand-ins are filled in on the device."""
        with self._ops.stream.current():
            placement, graph = rows.placement, self._graph_for(rows, cache)
            if graph:
                states = self._replay(graph, rows, drawn_before)
            else:
                states = self._launch_ops(rows, cache, drawn_before)
            if isinstance(placement, ResidentPlacement):
                placement.changes.clear()  # Not sooner, since a step that fails is run again.
            return states

    def _graph_for(self, rows: Rows, cache: KvCache) -> _Graph | None:
        count, placement = len(rows.tokens), rows.placement
        index = bisect_left(self._buckets, count)
        if index == len(self._buckets) or cache is not self._cache:
            return None
        if rows.states:
            bounds, lines = rows.states  # A chunk that has failed has a bound, but no row.
            if len(bounds) > self._buckets[index] + 1 or len(lines) > _LINES_PER_ROW * count:
                return None
        if isinstance(placement, ResidentPlacement):
            fits = _few_rows_each(rows) and 2 * len(placement.changes) < self._table_room
        else:
            fits = self._resident is None and _one_row_each(rows)
            fits &= placement.tables.size <= self._table_room
        return self._graphs[self._buckets[index]] if fits else None

    def _replay(self, graph: _Graph, rows: Rows, drawn_before: Tensor | None) -> Tensor:
        self._ops.stream.write(self._padded(rows, len(graph.tokens)), self._buffer)
        if drawn_before is not None:
            sampling.fill_in(graph.tokens, drawn_before)
        graph.replay()
        states: Tensor = self._decoder.states(len(rows.tokens))
        if len(rows.wanted) < len(rows.tokens):
            self._ops.keep_rows(states, rows.wanted)
            return states[: len(rows.wanted)]
        return states

    def _launch_ops(self, rows: Rows, cache: KvCache, drawn_before: Tensor | None) -> Tensor:
        ops, placement = self._ops, rows.placement
        placements = placement.by_group(self._groups)
        arrays = [rows.tokens, rows.rotary_rows, *(rows.states or ())]
        arrays += self._plans(placement, placements)
        if len(rows.wanted) < len(rows.tokens):
            wanted = placements[self._decoder.last_group].select(rows.wanted)
            arrays += [rows.wanted, *ops.plan(cache, wanted)[:_PLAN_ARRAYS]]
        tensors = ops.stream.send(arrays)
        if drawn_before is not None:
            sampling.fill_in(tensors[0], drawn_before)
        patched = self._resident if isinstance(placement, ResidentPlacement) else None
        return self._compute(cache, patched, *tensors)

    def _padded(self, rows: Rows, count: int) -> list[Indices]:
        """A row of padding is token 0. It is stored in no block, and attends to nothing."""
        arrays = [extend(rows.tokens, count), extend(rows.rotary_rows, count)]
        if rows.states:
            bounds, lines = rows.states
            arrays += [extend(bounds, count + 1, len(lines)), extend(lines, _LINES_PER_ROW * count)]
        return arrays + self._plans(rows.placement, rows.placement.by_group(self._groups), count)

    def _plans(
        self, whole: Placement, by_group: list[Placement], padded_rows: int | None = None
    ) -> list[Indices]:
        """Each group's plan, and then the tables or their changes."""
        plans = [self._ops.plan(self._cache, each, padded_rows) for each in by_group]
        last = whole.changes.packed() if isinstance(whole, ResidentPlacement) else plans[0].tables
        return [*(array for plan in plans for array in plan[:_PLAN_ARRAYS]), last]

    def _capture(self, count: int) -> _Graph:
        padding = self._padded(self._no_rows, count)
        self._ops.stream.write(padding, self._buffer)
        tensors = stream.views(self._buffer, padding)
        work = partial(self._compute, self._cache, self._resident, *tensors)
        return _Graph(tensors[0], self._ops.stream.capture(work))

    def _compute(
        self,
        cache: KvCache,
        patched: Tensor | None,
        tokens: Tensor,
        rotary_rows: Tensor,
        *rest: Tensor,
    ) -> Tensor:
        """`rest` is the states' placement, if there are states, and then `_plans`.

        If not every row is wanted, those that are and their plan follow. `patched` is the
        resident tables, if the step brings changes to those.
        """
        arrays = iter(rest)
        recurrent = [TritonStates(cache, next(arrays), next(arrays))] if cache.layout.state else []
        plans = [[*islice(arrays, _PLAN_ARRAYS)] for _ in range(self._groups)]
        tables, *selection = arrays
        if patched is not None:
            resident.patch(patched, tables)
            tables = patched
        cos_sin = [table.index_select(0, rotary_rows) for table in self._cos_sin]
        pagings = [TritonPaging(cache, *(*plan, tables)) for plan in plans]
        inputs = Inputs(tokens, cos_sin, [*pagings, *recurrent])
        if selection:
            wanted_paging = TritonPaging(cache, *(*selection[1:], tables))
            inputs = inputs._replace(wanted=selection[0], wanted_paging=wanted_paging)
        states: Tensor = self._decoder.compute(inputs)
        return states


def _few_rows_each(rows: Rows) -> bool:
    """Whether no sequence has many rows, and at least half of all are wanted."""
    sequences = rows.placement.sequences
    many = sequences[_MOST_ROWS_EACH:] == sequences[:-_MOST_ROWS_EACH]
    return len(sequences) <= 2 * len(rows.wanted) and not many.any()


def _one_row_each(rows: Rows) -> bool:
    """Whether every row is wanted, and is the only one of its sequence."""
    sequences = rows.placement.sequences
    return len(rows.wanted) == len(sequences) and bool((sequences[1:] != sequences[:-1]).all())
