"""Keeps on the device the tokens that penalties read, so that a step uploads only the newest.

All histories share one array. Each gets a stretch of twice its length, and a new one when it has
outgrown that. No stretch is reused until the array is half full, and most of that is left over
from other steps. Then all start afresh.
"""

from dataclasses import dataclass
from itertools import count

from kvrelay.kernels.changes import Changes
from kvrelay.protocol.sampling import Sampling
from kvrelay.runner.arrays import indices
from kvrelay.scheduling.step import Draw

_MOST_TOKENS = 1 << 24
_LEAST_GROWTH = 64


@dataclass(slots=True)
class _History:
    sampling: Sampling
    prompt: tuple[int, ...]
    """Both are held so that their identities, by which this is found, are not reused."""
    start: int
    answer_start: int
    end: int
    """Of its stretch."""
    written: tuple[int, ...] = ()
    """The answer as the latest draw has it, with a stand-in or drafts."""
    settled: tuple[int, ...] = ()
    """The part of that which the next step can be expected to share."""


class Histories:
    def __init__(self, max_seqs: int, context_len: int) -> None:
        self.size = min(_MOST_TOKENS, 4 * max_seqs * (context_len + _LEAST_GROWTH))
        self.changes = Changes()
        self._used = 0
        self._now: dict[tuple[int, int, int], _History] = {}
        """Those that this step has needed."""
        self._before = self._now.copy()

    def begin_step(self) -> None:
        # Changes that are left belong to a step that failed, whose stand-ins mean nothing now.
        if self.changes or self._is_littered():
            self.changes.clear()
            self._now, self._used = {}, 0
        self._before, self._now = self._now, {}

    def place(self, sampling: Sampling, draw: Draw) -> tuple[int, int, int] | None:
        """Where a draw's history starts, where its answer does, and where it ends.

        None if there is no room for it.
        """
        key, generated = (id(sampling), id(draw.prompt), draw.choice), draw.generated
        if history := self._now.get(key):  # A draft. What earlier draws read has to stay.
            kept = history.written
        elif history := self._before.pop(key, None):
            kept, history.settled = history.settled, generated[:-1]
        if (
            history is None
            or history.answer_start + len(generated) > history.end
            or generated[: len(kept)] != kept
        ):
            if (history := self._add(sampling, draw)) is None:
                return None
            kept = generated
        self.changes.update(zip(count(history.answer_start + len(kept)), generated[len(kept) :]))
        history.written, self._now[key] = generated, history
        return history.start, history.answer_start, history.answer_start + len(generated)

    def _is_littered(self) -> bool:
        """Starting afresh uploads every history, so it must free at least as much."""
        if self._used <= self.size // 2:
            return False
        return self._used >= 2 * sum(each.end - each.start for each in self._now.values())

    def _add(self, sampling: Sampling, draw: Draw) -> _History | None:
        prompt = draw.prompt if sampling.repetition_penalty != 1 else ()
        start = self._used
        end = start + 2 * (len(prompt) + len(draw.generated)) + _LEAST_GROWTH
        if end > self.size:
            return None
        self._used = end
        self.changes.runs.append((start, indices(prompt + draw.generated)))
        settled = draw.generated[:-1]
        return _History(sampling, draw.prompt, start, start + len(prompt), end, settled=settled)
