"""From a step's chunks to arrays.

This runs for every sequence in every step, so loops over chunks are left to `map` and to numpy.
"""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, repeat
from operator import attrgetter

import numpy as np
from msgspec.structs import replace

from kvrelay.kernels.backend import Indices, Placement
from kvrelay.models.decoder import Batch
from kvrelay.scheduling.step import Chunk

_FIELDS = attrgetter("tokens", "start", "blocks", "draws", "scored", "follows")


@dataclass(frozen=True, slots=True)
class Layout:
    """A pick is a token to score or to draw. A chunk's are adjacent, with the scores first."""

    chunks: Sequence[Chunk]
    """Those with an error have been emptied."""
    errors: dict[int, str]
    """By chunk."""
    batch: Batch
    bounds: Indices
    """[chunks + 1]: where each chunk's picks start."""
    owners: Indices
    """[picks]: which chunk."""
    sources: Indices
    """[picks]: which of the batch's wanted rows."""
    given: Indices
    """[picks]: the token to score, or -1 for a draw."""
    followers: Indices
    """The rows whose token is a stand-in."""
    followed: Indices
    """For each of those, the chunk of the step before that draws it."""


def failure(cause: object) -> str:
    return f"the model failed on this request: {cause}"


def pack_ids(ids: Sequence[int]) -> bytes:
    """As int32."""
    return array("i", ids).tobytes()


class Batcher:
    def __init__(
        self, block_size: int, num_blocks: int, vocab_size: int, context_len: int, max_seqs: int
    ) -> None:
        self._block_size = block_size
        self._num_blocks = num_blocks
        self._vocab_size = vocab_size
        self._context_len = context_len
        # A table changes once in a block's worth of steps, and is quicker to find than to convert.
        self._pack_table = lru_cache(2 * max_seqs)(pack_ids)

    def lay_out(self, chunks: Sequence[Chunk]) -> Layout:
        """Every index in the result is within bounds: on a GPU, a bad one ends the process."""
        try:
            return self._build(chunks, {})
        except (ValueError, OverflowError):
            errors = {}
            for index, chunk in enumerate(chunks):
                try:
                    self._build([chunk], {})
                except (ValueError, OverflowError) as error:
                    errors[index] = failure(error)
        emptied = [
            replace(chunk, tokens=(), start=0, blocks=(), draws=(), scored=(), follows=None)
            if index in errors
            else chunk
            for index, chunk in enumerate(chunks)
        ]
        return self._build(emptied, errors)

    def _build(self, chunks: Sequence[Chunk], errors: dict[int, str]) -> Layout:
        columns = zip(*map(_FIELDS, chunks), strict=True) if chunks else repeat((), 6)
        tokens, starts, blocks, draws, scored, follows = columns
        start = _indices(starts)
        lengths, widths, drawing, scoring = (
            _indices(map(len, column)) for column in (tokens, blocks, draws, scored)
        )
        if np.count_nonzero(lengths) + len(errors) < len(chunks) or (scoring > lengths).any():
            raise ValueError("a chunk has too few tokens")
        if (start + lengths > widths * self._block_size).any():
            raise ValueError("a chunk has too few blocks")

        width = int(widths.max(initial=1))
        padded = map(bytes.ljust, map(self._pack_table, blocks), repeat(4 * width), repeat(b"\0"))
        tables = np.frombuffer(bytearray().join(padded), np.int32).reshape(-1, width)
        ids = _indices(chain.from_iterable(tokens))
        first_rows, sequences, offsets = _spread(lengths)
        positions = start[sequences] + offsets
        _check(tables, self._num_blocks, "a block is outside the pool")
        _check(ids, self._vocab_size, "a token is outside the vocabulary")
        _check(positions, self._context_len, "a position is outside the context")

        bounds, owners, ranks = _spread(scoring + drawing)
        rows, given = first_rows[owners + 1] - 1, np.full(len(owners), -1, np.int32)
        if scoring.any():
            is_score = ranks < scoring[owners]
            rows[is_score] = (first_rows[owners] + ranks)[is_score]
            given[is_score] = scored_ids = _indices(chain.from_iterable(scored))
            _check(scored_ids, self._vocab_size, "a scored token is outside the vocabulary")
        is_new = np.ones(len(rows), np.bool_)
        is_new[1:] = rows[1:] != rows[:-1]

        followed = _indices([-1 if index is None else index for index in follows])
        follower = followed >= 0
        return Layout(
            chunks,
            errors,
            Batch(ids, Placement(tables, sequences, positions), rows[is_new]),
            bounds,
            owners,
            is_new.cumsum(dtype=np.int32) - 1,
            given,
            first_rows[:-1][follower],
            followed[follower],
        )


def _indices(values: Iterable[int]) -> Indices:
    return np.fromiter(values, np.int32)


def _spread(counts: Indices) -> tuple[Indices, Indices, Indices]:
    """For runs of these lengths: their bounds, and each item's run and place within it."""
    bounds = np.zeros(len(counts) + 1, np.int32)
    counts.cumsum(out=bounds[1:])
    runs = np.arange(len(counts), dtype=np.int32).repeat(counts)
    return bounds, runs, np.arange(len(runs), dtype=np.int32) - bounds[runs]


def _check(values: Indices, limit: int, problem: str) -> None:
    # Read as unsigned, a negative number is a large one.
    if values.view(np.uint32).max(initial=0) >= limit:
        raise ValueError(problem)
