"""The sampling op replayed from CUDA graphs: the output layer, penalties, filters and the draw.

These graphs are apart from the forward pass's, because a grammar's mask is made between the two,
while the device is busy. They launch the kernels of `TritonSampler`, and so draw its tokens.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kvrelay.kernels.ops import Indices
from kvrelay.kernels.sampling import (
    GIVEN,
    RULE_WIDTH,
    TERMS_WIDTH,
    TOP_P,
    Head,
    Picked,
    Picks,
)
from kvrelay.kernels.triton import resident, stream
from kvrelay.kernels.triton import sampling as kernels
from kvrelay.kernels.triton.sampler import TritonSampler, edit, edits_of, filters_of


@dataclass(frozen=True, slots=True)
class _Graphs:
    """For one number of picks. A step replays either the first graph or the other two."""

    size: int
    draw: Callable[[], object]
    penalize: Callable[[], object]
    filter_and_draw: Callable[[], object]
    rules: Tensor
    rows: Tensor


class GraphSampler:
    """Implements `Sampler`, for the one head that it has captured."""

    def __init__(
        self,
        eager: TritonSampler,
        head: Head,
        hidden_size: int,
        sizes: Sequence[int],
        history_tokens: int,
    ) -> None:
        """It works in `eager`'s logits. `sizes` ascend, up to as many rows as those have."""
        self._eager, self._stream, self._head = eager, eager.stream, head
        self._sizes, most = sizes, len(eager.logits)
        self._spare_rules = np.zeros((most, RULE_WIDTH))
        self._spare_rules[:, [TOP_P, GIVEN]] = 1, 0  # Padding scores token 0, which costs least.
        self._spare_rows = np.zeros(most, np.int32)
        self._spare_terms = np.zeros((most, TERMS_WIDTH))
        with self._stream.current():
            self._states = eager.logits.new_zeros(most, hidden_size)
            self._tokens = eager.logits.new_zeros(most, dtype=torch.int32)
            self._histories = self._tokens.new_zeros(history_tokens)
            self._tallies = torch.zeros_like(eager.logits, dtype=torch.int32)
            size = stream.offsets(self._padding(most))[-1]
            self._buffer = self._tokens.new_zeros(size, dtype=torch.uint8)
            self._graphs = [self._capture(size) for size in reversed(sizes)][::-1]

    def sample(self, states: Tensor, head: Head, picks: Picks, drawn_before: Tensor) -> Picked:
        with self._stream.current():
            if picks.penalties:
                (patches,) = self._stream.send([picks.penalties.changes.packed()])
                kernels.fill_in(patches, drawn_before)
                resident.patch(self._histories, patches)
                picks.penalties.changes.clear()
            # These are the step's own, since a later step may need them after other replays.
            outputs = self._eager.outputs(picks)
            for group in self._eager.groups(picks):
                rules = self._draw(states, picks, group, drawn_before)
                outputs[0][group] = self._tokens[: group.stop - group.start]
                self._eager.report(picks, group, rules, outputs)
            return Picked(outputs[0], self._stream.receive(outputs))

    def hold(self, tokens: Indices) -> Picked:
        return self._eager.hold(tokens)

    def _draw(self, states: Tensor, picks: Picks, group: slice, drawn_before: Tensor) -> Tensor:
        """Leave the group's tokens in `_tokens`, and return its rules on the device."""
        count, edits = group.stop - group.start, edits_of(picks, group)
        graphs = self._graphs[bisect_left(self._sizes, count)]
        adjusts = bool(edits or picks.penalties or any(filters_of(picks, group)))
        terms = picks.penalties.terms[group] if picks.penalties else self._spare_terms[:count]
        arrays: stream.Arrays = (picks.rules[group], picks.rows[group], terms)[: 2 + adjusts]
        if count < graphs.size:
            padding = self._padding(graphs.size - count)
            arrays = [np.concatenate(pair) for pair in zip(arrays, padding, strict=False)]
        self._stream.write(arrays, self._buffer)
        torch.index_select(states, 0, graphs.rows, out=self._states[: graphs.size])
        if adjusts:
            graphs.penalize()
            if edits:
                edit(self._eager.adjusted[:count], edits, self._stream, drawn_before)
            graphs.filter_and_draw()
        else:
            graphs.draw()
        return graphs.rules

    def _padding(self, count: int) -> stream.Arrays:
        return [self._spare_rules[:count], self._spare_rows[:count], self._spare_terms[:count]]

    def _capture(self, size: int) -> _Graphs:
        self._stream.write(self._padding(size), self._buffer)
        rules, rows, terms = stream.views(self._buffer, self._padding(size))
        states, tokens, head = self._states[:size], self._tokens[:size], self._head
        logits, adjusted = self._eager.logits[:size], self._eager.adjusted[:size]
        histories, tallies = self._histories, self._tallies

        def draw() -> None:
            head(states, logits)
            kernels.choose(logits, logits, rules, tokens)

        def penalize() -> None:
            head(states, logits)
            resident.penalize(adjusted.copy_(logits), terms, histories, tallies)

        def filter_and_draw() -> None:
            kernels.narrow(adjusted, rules, by_mass=False)
            kernels.narrow(adjusted, rules, by_mass=True)
            kernels.choose(logits, adjusted, rules, tokens)

        first, second, third = map(self._stream.capture, (draw, penalize, filter_and_draw))
        return _Graphs(size, first, second, third, rules, rows)
