"""Runs a step that has failed again, in halves, and those in halves. Pure.

Running a chunk twice is harmless: it writes the same KV to the same place, and a run leaves the
state that it reads as it was. An answer does not depend on its batch or its chunks, so the parts
give the results of the whole. The scheduler, and a step planned behind this one, see no difference.

Any fault parts the chunks from each other, so that only the guilty ones fail. Lack of memory also
divides a chunk. If its smallest part fails too, its request is left to another worker.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from kvrelay.scheduling.step import Chunk, ChunkResult, Save

MOST_PIECES = 64
"""Tokens that are at most this fraction of their step are not divided further. That bounds the runs
of a step to a few for each chunk, draw and piece, and so the pause of the streams in it."""


@dataclass(frozen=True, slots=True)
class Fault:
    """Why a run gave no results."""

    reason: str
    out_of_memory: bool


Run = Callable[[Sequence[Chunk]], list[ChunkResult] | Fault]
Copy = Callable[[Iterable[tuple[int, int]]], None]
"""Takes (source, destination) blocks."""


def run_in_parts(chunks: Sequence[Chunk], fault: Fault, run: Run, copy: Copy) -> list[ChunkResult]:
    """Return a result for each chunk of a step that has failed with `fault`."""
    least_tokens = -(-sum(len(chunk.tokens) for chunk in chunks) // MOST_PIECES)
    return _Splitter(run, copy, max(1, least_tokens)).after(fault, chunks)


@dataclass(frozen=True, slots=True)
class _Splitter:
    run: Run
    copy: Copy
    least_tokens: int

    def after(self, fault: Fault, chunks: Sequence[Chunk]) -> list[ChunkResult]:
        if middle := len(chunks) // 2:
            return self._results(chunks[:middle]) + self._results(chunks[middle:])
        if not fault.out_of_memory:
            return [ChunkResult(error=fault.reason) for _ in chunks]
        return [self._divide(chunk, fault) for chunk in chunks]

    def _results(self, chunks: Sequence[Chunk]) -> list[ChunkResult]:
        outcome = self.run(chunks)
        return self.after(outcome, chunks) if isinstance(outcome, Fault) else outcome

    def _divide(self, chunk: Chunk, fault: Fault) -> ChunkResult:
        if chunk.drafts:
            return self._results([chunk.with_drafts(())])[0]
        if len(chunk.tokens) > self.least_tokens:
            first, second = _halve_tokens(chunk)
        elif len(chunk.draws) > 1:
            first, second = _halve_draws(chunk)
        else:
            return ChunkResult(error=fault.reason, retry=True)
        (early,) = self._results([first])
        if early.error:
            return early
        if first.saves and second.start > first.start:
            self.copy(zip(first.saves[-1].blocks, second.state, strict=True))
        (late,) = self._results([second])
        if late.error:
            return late
        return ChunkResult(early.drawn + late.drawn, early.scores + late.scores)


def _halve_tokens(chunk: Chunk) -> tuple[Chunk, Chunk]:
    """A recurrent state has no blocks to spare for the middle. The first half leaves it in those
    of the last save, from where it has to be copied to those that the second half reads."""
    count = len(chunk.tokens) // 2
    middle = chunk.start + count
    early_saves = [save for save in chunk.saves if save.length <= middle]
    early_saves += [Save(middle, save.blocks) for save in chunk.saves[-1:]]
    first = replace(
        chunk,
        tokens=chunk.tokens[:count],
        draws=(),
        scored=chunk.scored[:count],
        saves=tuple(early_saves),
    )
    second = replace(
        chunk,
        tokens=chunk.tokens[count:],
        start=middle,
        scored=chunk.scored[count:],
        saves=tuple(save for save in chunk.saves if save.length > middle),
    )
    return first, second


def _halve_draws(chunk: Chunk) -> tuple[Chunk, Chunk]:
    """Both halves compute the same tokens."""
    count = len(chunk.draws) // 2
    first = replace(chunk, draws=chunk.draws[:count])
    return first, replace(chunk, draws=chunk.draws[count:], scored=())
