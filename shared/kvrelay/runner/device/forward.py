"""The forward pass on the device. A step that only decodes is padded to a bucket, and replayed."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kvrelay.kernels.ops import Indices, Placement
from kvrelay.kernels.triton import TritonBackend, link, sampling
from kvrelay.kernels.triton.paging import Plan, TritonPaging, extend
from kvrelay.models.decoder import Decoder, Inputs
from kvrelay.runner.batch import Layout

_NONE = np.empty(0, np.int32)
_NOWHERE = Placement(np.zeros((1, 1), np.int32), _NONE, _NONE)


def buckets(most_rows: int) -> list[int]:
    """Ascending, and finer where a row of padding would be a larger share of the batch."""
    sizes = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, most_rows, 32))
    return [size for size in sizes if size < most_rows] + [most_rows] * (most_rows > 0)


@dataclass(frozen=True, slots=True)
class _Graph:
    tokens: Tensor
    replay: Callable[[], object]


class Forward:
    def __init__(
        self, decoder: Decoder, ops: TritonBackend, cache: Tensor, context_len: int, graph_rows: int
    ) -> None:
        """Capture graphs on `cache` for batches of up to `graph_rows`, which may be 0."""
        self._decoder = decoder
        self._ops = ops
        self._cache = cache
        self._cos_sin = ops.upload(decoder.rotary.cos_sin(np.arange(context_len, dtype=np.int32)))
        self._buckets = buckets(graph_rows)
        # Every graph reads its inputs from this one buffer. A step's are copied in behind the step
        # before, on the same stream. Tables come last, and only as many bytes as are in use.
        self._table_room = graph_rows * min(len(cache), -(-context_len // cache.shape[-2]))
        size = link.offsets(self._padded(_NONE, _NOWHERE, graph_rows))[-1] + 4 * self._table_room
        self._buffer = torch.zeros(size, dtype=torch.uint8, device=ops.device)
        # The largest goes first, so that the others' temporaries fit where its own were.
        self._graphs = {rows: self._capture(rows) for rows in reversed(self._buckets)}
        if not graph_rows:  # Only padding runs the kernel that merges, short of a long context.
            self._compute(cache, *ops.link.send(self._padded(_NONE, _NOWHERE, 1)))

    def run(self, layout: Layout, cache: Tensor, drawn: Tensor | None) -> Tensor:
        """Return the wanted rows' last states. With `drawn`, a token ~i stands for drawn[i]."""
        ops, batch = self._ops, layout.batch
        placement, rows = batch.placement, len(batch.tokens)
        index = bisect_left(self._buckets, rows)
        if (
            layout.decoding
            and index < len(self._buckets)
            and cache is self._cache
            and placement.tables.size <= self._table_room
        ):
            graph = self._graphs[self._buckets[index]]
            ops.link.write(self._padded(batch.tokens, placement, len(graph.tokens)), self._buffer)
            if drawn is not None:
                sampling.fill_in(graph.tokens, drawn)
            graph.replay()
            states: Tensor = self._decoder.states(rows)
            return states

        arrays = [batch.tokens, *ops.plan(cache, placement)]
        if len(batch.wanted) < rows:
            arrays += [batch.wanted, *ops.plan(cache, placement.select(batch.wanted))]
        tensors = ops.link.send(arrays)
        if drawn is not None:
            sampling.fill_in(tensors[0], drawn)
        return self._compute(cache, *tensors)

    def _padded(self, tokens: Indices, placement: Placement, rows: int) -> list[Indices]:
        """A row of padding is token 0. It is stored in no block, and attends to nothing."""
        return [extend(tokens, rows), *self._ops.plan(self._cache, placement, rows)]

    def _capture(self, rows: int) -> _Graph:
        padding = self._padded(_NONE, _NOWHERE, rows)
        self._ops.link.write(padding, self._buffer)
        tensors = link.views(self._buffer, padding)
        replay = self._ops.link.capture(lambda: self._compute(self._cache, *tensors))
        return _Graph(tensors[0], replay)

    def _compute(self, cache: Tensor, tokens: Tensor, *rest: Tensor) -> Tensor:
        """`rest` is a plan. If not every row is wanted, those that are and their plan follow."""
        plan, selection = rest[: len(Plan._fields)], rest[len(Plan._fields) :]
        paging = TritonPaging(cache, *plan)
        inputs = Inputs(tokens, self._cos_sin.index_select(0, paging.positions), paging)
        if selection:
            wanted_paging = TritonPaging(cache, *selection[1:])
            inputs = inputs._replace(wanted=selection[0], wanted_paging=wanted_paging)
        states: Tensor = self._decoder.compute(inputs)
        return states
