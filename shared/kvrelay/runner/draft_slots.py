"""The draft model's KV: a fixed run of blocks for each of a few streams.

It is only a cache of tokens that every ask repeats. So it never leaves the worker, nothing has to
release it, and a stream that arrives from anywhere just catches up.
"""

from dataclasses import dataclass, field

import numpy as np

from kvrelay.kernels.ops import Indices
from kvrelay.kv.footprint import Footprint
from kvrelay.runner.arrays import indices
from kvrelay.scheduling.step import Ask

_IDLE_STEPS = 8
"""A stream keeps its slot for so long after an ask, or too many streams would evict each other."""
_OPENING_SHARE = 32
_STATES = 3


@dataclass(eq=False, slots=True)
class Slot:
    table: tuple[int, ...]
    """With every row of every group: a sliding window lets nothing go."""
    states: list[tuple[int, ...]]
    """If the model is recurrent: its state after `tokens`, and two that drafts write in turn."""
    tokens: Indices = field(default_factory=lambda: indices(()))
    """Those whose KV it holds. Without a state, the last of them may be wrong drafts."""
    stream: tuple[int, int] | None = None
    cache_salt: str = ""
    used_step: int = -_IDLE_STEPS


class Slots:
    def __init__(self, footprint: Footprint, num_blocks: int, context_len: int) -> None:
        self._footprint = footprint
        self.context_len = context_len
        table, state = footprint.rows(context_len) * footprint.groups, footprint.state_blocks
        size = table + _STATES * state
        self._slots = []
        for first in range(0, num_blocks - size + 1, size):
            blocks = tuple(range(first, first + size))
            states = [blocks[table + k * state :][:state] for k in range(_STATES if state else 0)]
            self._slots.append(Slot(blocks[:table], states))
        self.copies: list[tuple[int, int]] = []
        """(source, destination) blocks. They must be copied, in order, before any slot is read."""

    def view(self, tokens: tuple[int, ...]) -> Indices:
        """What the model reads of a sequence: all that fits, or else its opening and its end.

        The cut moves by half a context at a time, so that KV is computed again only that often.
        """
        if (excess := len(tokens) - self.context_len) <= 0:
            return indices(tokens)
        opening, stride = self.context_len // _OPENING_SHARE, self.context_len // 2
        return indices(tokens[:opening] + tokens[opening + excess + -excess % stride :])

    def claim(self, ask: Ask, view: Indices, step: int) -> Slot | None:
        """The stream's slot, whose tokens now start `view` and stop short of its last."""
        slot = next((each for each in self._slots if each.stream == ask.stream), None)
        if slot is None:
            slot = min(self._slots, key=lambda each: each.used_step)
            if step - slot.used_step < _IDLE_STEPS:
                return None
            self._inherit(slot, ask, view)
        slot.tokens, slot.used_step = view[: _reusable(slot, view)], step
        return slot

    def _inherit(self, slot: Slot, ask: Ask, view: Indices) -> None:
        """Start from the slot that has most in common: an earlier turn, or another choice."""
        related = [each for each in self._slots if each.cache_salt == ask.cache_salt]
        source = max(related, key=lambda each: _reusable(each, view), default=None)
        length = _reusable(source, view) if source else 0
        if source and length and source is not slot:
            count = self._footprint.rows(length) * self._footprint.groups
            self.copies += zip(source.table[:count], slot.table, strict=False)
            if slot.states:
                self.copies += zip(source.states[0], slot.states[0], strict=True)
        slot.stream, slot.cache_salt, slot.tokens = ask.stream, ask.cache_salt, view[:length]


def _reusable(slot: Slot, view: Indices) -> int:
    """A draw needs the last token's logits, and a recurrent state cannot be rolled back."""
    most = min(len(slot.tokens), len(view) - 1)
    differing = np.flatnonzero(slot.tokens[:most] != view[:most])
    common = int(differing[0]) if len(differing) else most
    return 0 if slot.states and common < len(slot.tokens) else common
