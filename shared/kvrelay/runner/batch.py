"""From a step's chunks to arrays.

This runs for every sequence in every step, so it takes a field of all chunks at a time.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from msgspec.structs import replace

from kvrelay.kernels.ops import Indices, Placement
from kvrelay.models.decoder import Batch
from kvrelay.scheduling.step import Chunk


@dataclass(frozen=True, slots=True)
class Layout:
    """A pick is a token to score or to draw. A chunk's are adjacent, with the scores first."""

    chunks: Sequence[Chunk]
    """Those with an error have been emptied."""
    errors: dict[int, str]
    """By chunk."""
    decoding: bool
    """Whether every chunk is one token and one draw. Chunks, rows and picks are then the same."""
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
    return struct.pack(f"{len(ids)}i", *ids)


class Batcher:
    def __init__(
        self, block_size: int, num_blocks: int, vocab_size: int, context_len: int, max_seqs: int
    ) -> None:
        self._block_size = block_size
        self._num_blocks = num_blocks
        self._vocab_size = vocab_size
        self._context_len = context_len
        self._most_tables = 4 * max_seqs
        # A table changes once in a block's worth of steps, and is quicker to compare than to pack.
        self._tables: dict[int, tuple[tuple[int, ...], bytes]] = {}
        """By last block."""

    def lay_out(self, chunks: Sequence[Chunk]) -> Layout:
        """Every index in the result is within bounds: on a GPU, a bad one ends the process."""
        try:
            return self._build(chunks, {})
        except (ValueError, struct.error):
            errors = {}
            for index, chunk in enumerate(chunks):
                try:
                    self._build([chunk], {})
                except (ValueError, struct.error) as error:
                    errors[index] = failure(error)
        emptied = [
            replace(chunk, tokens=(), start=0, blocks=(), draws=(), scored=(), follows=None)
            if index in errors
            else chunk
            for index, chunk in enumerate(chunks)
        ]
        return self._build(emptied, errors)

    def _build(self, chunks: Sequence[Chunk], errors: dict[int, str]) -> Layout:
        starts = indices([chunk.start for chunk in chunks])
        followed = indices([-1 if chunk.follows is None else chunk.follows for chunk in chunks])
        tokens = [
            c.tokens[0] for c in chunks if len(c.tokens) == 1 == len(c.draws) and not c.scored
        ]
        if decoding := len(tokens) == len(chunks):
            first_rows = bounds = np.arange(len(chunks) + 1, dtype=np.int32)
            sequences = wanted = owners = sources = first_rows[:-1]
            positions, given = starts, np.full(len(chunks), -1, np.int32)
        else:
            lengths = indices([len(chunk.tokens) for chunk in chunks])
            scoring = indices([len(chunk.scored) for chunk in chunks])
            if np.count_nonzero(lengths) + len(errors) < len(chunks) or (scoring > lengths).any():
                raise ValueError("a chunk has too few tokens")
            tokens = [*chain.from_iterable([chunk.tokens for chunk in chunks])]
            first_rows, sequences, offsets = _spread(lengths)
            positions = starts[sequences] + offsets

            bounds, owners, ranks = _spread(scoring + indices([len(c.draws) for c in chunks]))
            is_score, given = ranks < scoring[owners], np.full(len(owners), -1, np.int32)
            given[is_score] = indices([token for chunk in chunks for token in chunk.scored])
            _check(given[is_score], self._vocab_size, "a scored token is outside the vocabulary")
            rows = np.where(is_score, first_rows[owners] + ranks, first_rows[owners + 1] - 1)
            wanted = np.unique(rows)
            sources = wanted.searchsorted(rows).astype(np.int32)

        ids = indices(tokens)
        _check(ids, self._vocab_size, "a token is outside the vocabulary")
        _check(positions, self._context_len, "a position is outside the context")
        batch = Batch(ids, self._place(chunks, sequences, positions), wanted)
        followers = (followed >= 0).nonzero()[0]
        picks = (bounds, owners, sources, given)
        return Layout(
            chunks, errors, decoding, batch, *picks, first_rows[followers], followed[followers]
        )

    def _place(self, chunks: Sequence[Chunk], sequences: Indices, positions: Indices) -> Placement:
        if len(self._tables) > self._most_tables:
            self._tables.clear()
        find = self._tables.get
        packed = [
            known[1]
            if (blocks := chunk.blocks) and (known := find(blocks[-1])) and known[0] == blocks
            else self._pack_table(blocks)
            for chunk in chunks
        ]
        sizes = [*map(len, packed)]
        if (positions // self._block_size >= indices(sizes)[sequences] // 4).any():
            raise ValueError("a chunk has too few blocks")
        size = max(sizes, default=0) or 4
        joined = bytearray().join([table.ljust(size, b"\0") for table in packed])
        tables = np.frombuffer(joined, np.int32).reshape(-1, size // 4)
        _check(tables, self._num_blocks, "a block is outside the pool")
        return Placement(tables, sequences, positions)

    def _pack_table(self, blocks: tuple[int, ...]) -> bytes:
        packed = pack_ids(blocks)
        if blocks:
            self._tables[blocks[-1]] = blocks, packed
        return packed


def indices(values: Sequence[int]) -> Indices:
    """Quicker than numpy's own conversion."""
    return np.frombuffer(bytearray(pack_ids(values)), np.int32)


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
