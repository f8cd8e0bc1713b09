"""From a step's chunks to arrays: the rows of its forward pass, and the picks to sample.

This runs for every sequence in every step, so it takes one field of all the chunks at a time.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, pairwise

import numpy as np

from kvrelay.kernels.ops import Indices, Placement, StatePlacement
from kvrelay.kv.footprint import NO_BLOCK
from kvrelay.kv.layout import KvCache
from kvrelay.models.decoder import Rows
from kvrelay.models.spec import ModelSpec
from kvrelay.runner.arrays import check, indices
from kvrelay.runner.tables import OUTSIDE_THE_POOL, PackedTables, StepTables
from kvrelay.scheduling.step import Chunk, Draw


@dataclass(frozen=True, slots=True)
class Batch:
    """A pick is a token to score or to draw. A chunk's picks are adjacent, scores first."""

    chunks: Sequence[Chunk]
    """Those with an error have been emptied."""
    errors: dict[int, str]
    """By chunk."""
    decoding: bool
    """Whether every chunk is one token and one draw. Chunks, rows and picks are then the same."""
    rows: Rows
    draws: Sequence[tuple[Draw, ...]]
    """[chunks]: its own, and one more after each draft."""
    pick_bounds: Indices
    """[chunks + 1]: where each chunk's picks start."""
    pick_chunks: Indices
    """[picks]: which chunk."""
    pick_rows: Indices
    """[picks]: which of the wanted rows."""
    scored: Indices
    """[picks]: the token to score, or -1 for a draw."""
    followers: Indices
    """The rows whose token the step before draws."""
    followed: Indices
    """For each of those, the chunk of that step which draws it."""


def failure(cause: object) -> str:
    return f"the model failed on this request: {cause}"


class Batcher:
    def __init__(
        self, spec: ModelSpec, cache: KvCache, context_len: int, tables: PackedTables
    ) -> None:
        self._block_size = cache.layout.block_size
        self._num_blocks = cache.num_blocks
        self._groups = len(cache.layout.windows)
        self._state_blocks = cache.layout.state.blocks if cache.layout.state else 0
        self._vocab_size = spec.vocab_size
        self._long_rope_after = spec.long_rope_after
        self._context_len = context_len
        self._tables = tables

    def build(self, chunks: Sequence[Chunk]) -> Batch:
        """Every index in the result is within bounds: on a GPU, a bad one ends the process.

        It must be launched before the next is built, which may reuse its tables.
        """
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
            Chunk((), 0, (), chunk.sampling) if index in errors else chunk
            for index, chunk in enumerate(chunks)
        ]
        return self._build(emptied, errors)

    def _build(self, chunks: Sequence[Chunk], errors: dict[int, str]) -> Batch:
        starts = indices([chunk.start for chunk in chunks])
        followed = indices([-1 if chunk.follows is None else chunk.follows for chunk in chunks])
        tokens = [
            chunk.tokens[0]
            for chunk in chunks
            if len(chunk.tokens) == 1 == len(chunk.draws) and not (chunk.scored or chunk.drafts)
        ]
        if decoding := len(tokens) == len(chunks):
            draws = [chunk.draws for chunk in chunks]
            first_rows = bounds = np.arange(len(chunks) + 1, dtype=np.int32)
            sequences = wanted = pick_chunks = pick_rows = first_rows[:-1]
            positions, scored = starts, np.full(len(chunks), -1, np.int32)
        else:
            lengths = indices([len(chunk.tokens) for chunk in chunks])
            scores = indices([len(chunk.scored) for chunk in chunks])
            drafts = indices([len(chunk.drafts) for chunk in chunks])
            if np.count_nonzero(lengths) + len(errors) < len(chunks) or (scores > lengths).any():
                raise ValueError("a chunk has too few tokens")
            tokens = [*chain.from_iterable([chunk.tokens + chunk.drafts for chunk in chunks])]
            first_rows, sequences, offsets = _spread(lengths + drafts)
            positions = starts[sequences] + offsets

            draws = [_draws(chunk) if chunk.drafts else chunk.draws for chunk in chunks]
            bounds, pick_chunks, places = _spread(scores + indices([*map(len, draws)]))
            nth_draw = places - scores[pick_chunks]  # Negative for a score.
            scored = np.full(len(pick_chunks), -1, np.int32)
            scored[nth_draw < 0] = indices([token for chunk in chunks for token in chunk.scored])
            check(
                scored[nth_draw < 0], self._vocab_size, "a scored token is outside the vocabulary"
            )
            # Choices all draw from the last token's row. Each draw after a draft has that draft's.
            draw_rows = lengths[pick_chunks] - 1 + np.minimum(nth_draw, drafts[pick_chunks])
            rows = first_rows[pick_chunks] + np.where(nth_draw < 0, places, draw_rows)
            wanted = np.unique(rows)
            pick_rows = wanted.searchsorted(rows).astype(np.int32)

        ids = indices(tokens)
        check(ids, self._vocab_size, "a token is outside the vocabulary")
        check(positions, self._context_len, "a position is outside the context")
        tables = [chunk.blocks for chunk in chunks]
        placement = self._place(StepTables(tables, starts, followed, sequences, positions))
        rotary_rows = self._rotary_rows(chunks, sequences, positions)
        states = self._place_states(chunks, first_rows) if self._state_blocks else None
        followers = (followed >= 0).nonzero()[0]
        return Batch(
            chunks=chunks,
            errors=errors,
            decoding=decoding,
            rows=Rows(ids, placement, rotary_rows, wanted, states),
            draws=draws,
            pick_bounds=bounds,
            pick_chunks=pick_chunks,
            pick_rows=pick_rows,
            scored=scored,
            followers=first_rows[followers],
            followed=followed[followers],
        )

    def _rotary_rows(
        self, chunks: Sequence[Chunk], sequences: Indices, positions: Indices
    ) -> Indices:
        if (limit := self._long_rope_after) is None:
            return positions
        long = indices([chunk.long_rope for chunk in chunks])[sequences]
        check(positions[long == 0], limit, "a position is outside the short context")
        return positions + limit * long

    def _place(self, step: StepTables) -> Placement:
        rows = indices([*map(len, step.tables)]) // self._groups
        if (step.positions // self._block_size >= rows[step.sequences]).any():
            raise ValueError("a chunk has too few blocks")
        return self._tables.place(step)

    def _place_states(self, chunks: Sequence[Chunk], first_rows: Indices) -> StatePlacement:
        rows: list[int] = []
        states: list[tuple[int, ...]] = []
        bounds = [0]
        for chunk, (first, end) in zip(chunks, pairwise(first_rows.tolist()), strict=True):
            if chunk.tokens:
                own = [first, *(first + save.length - chunk.start for save in chunk.saves), end]
                if own != sorted(own) or (chunk.start and not chunk.state):
                    raise ValueError("a chunk's state is missing, or is saved outside its rows")
                states += [chunk.state if chunk.start else (), *(s.blocks for s in chunk.saves)]
                if own[-2] < end:  # Drafts may follow the last save.
                    states.append(())
                rows += own[: len(states) - len(rows)]
            bounds.append(len(rows))
        given = [index for index, blocks in enumerate(states) if blocks]
        if any(len(states[index]) != self._state_blocks for index in given):
            raise ValueError("a state has the wrong number of blocks")
        packed = b"".join([self._tables.pack(states[index]) for index in given])
        blocks = np.frombuffer(packed, np.int32).reshape(-1, self._state_blocks)
        check(blocks, self._num_blocks, OUTSIDE_THE_POOL)
        lines = np.full((len(rows), 1 + self._state_blocks), NO_BLOCK, np.int32)
        lines[:, 0], lines[given, 1:] = rows, blocks
        return StatePlacement(indices(bounds), lines)


def _draws(chunk: Chunk) -> tuple[Draw, ...]:
    """The chunk's draw, and the draw that would come next if each draft were right."""
    if len(chunk.draws) != 1 or chunk.follows is not None:
        raise ValueError("drafts must continue one choice, from a token that is known")
    (draw,) = chunk.draws
    return tuple(
        Draw(draw.choice, draw.prompt, draw.generated + chunk.drafts[:count], draw.left_out)
        for count in range(len(chunk.drafts) + 1)
    )


def _spread(counts: Indices) -> tuple[Indices, Indices, Indices]:
    """For runs of these lengths: their bounds, and each item's run and place within it."""
    bounds = np.zeros(len(counts) + 1, np.int32)
    counts.cumsum(out=bounds[1:])
    runs = np.arange(len(counts), dtype=np.int32).repeat(counts)
    return bounds, runs, np.arange(len(runs), dtype=np.int32) - bounds[runs]
