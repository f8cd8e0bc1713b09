"""Cuts a batch's attention into tasks, on the host and once for all layers."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from kvrelay.kernels.ops import Indices, Placement
from kvrelay.kv.footprint import NO_BLOCK
from kvrelay.kv.layout import KvCache

TASK_ROWS = 128
SPAN_STEP = 128
"""A context is split at multiples of this, which every tile of keys divides."""
_WHOLE = -1


class Plan(NamedTuple):
    """A task is (first row, rows, start in `tables`, first position, end position, partial).

    Its rows, of one sequence, attend to that span of positions. A partial of -1 says that this is
    their whole context. A task or a merge of all zeros is padding.
    """

    positions: Indices
    """[rows]."""
    blocks: Indices
    """[rows]: where a row's key and value go. Padding has NO_BLOCK."""
    prompts: Indices
    """Tasks of the sequences that have several rows."""
    singles: Indices
    """Tasks of those that have one."""
    merges: Indices
    """(row, first partial, partials) for each row whose context was split."""
    tables: Indices
    """Last, as the only one whose size a padded plan does not fix."""


@dataclass(frozen=True, slots=True)
class TritonPaging:
    """The cache, and a `Plan` on the device."""

    cache: KvCache
    positions: Tensor
    blocks: Tensor
    prompts: Tensor
    singles: Tensor
    merges: Tensor
    tables: Tensor


def plan(placement: Placement, block_size: int, spare_tasks: int) -> Plan:
    """Splitting long contexts adds at most `spare_tasks`, and makes fewer merges than that."""
    tables, sequences, positions = placement.tables, placement.sequences, placement.positions
    starts = sequences * tables.shape[1]
    edges = np.ones(len(sequences) + 1, np.bool_)
    edges[1:-1] = sequences[1:] != sequences[:-1]
    bounds = edges.nonzero()[0].astype(np.int32)
    firsts, lengths = bounds[:-1], bounds[1:] - bounds[:-1]

    prompts = np.empty((0, 6), np.int32)
    if len(firsts) < len(sequences):
        run, skipped = _cut(np.where(lengths > 1, lengths, 0), TASK_ROWS)
        rows, counts = firsts[run] + skipped, np.minimum(lengths[run] - skipped, TASK_ROWS)
        ends = positions[rows + counts - 1] + 1
        # The longest go first, so that the short ones fill the end of the launch.
        prompts = _table(rows, counts, starts[rows], 0, ends, _WHOLE)[np.argsort(-ends)]
        firsts = firsts[lengths == 1]

    singles, merges = _split(firsts, starts[firsts], positions[firsts] + 1, spare_tasks)
    blocks = tables[sequences, positions // block_size]
    return Plan(positions, blocks, prompts, singles, merges, tables)


def pad(decoding: Plan, rows: int, spare_tasks: int) -> Plan:
    """Give a plan without prompts the shapes of every other that is padded to `rows`."""
    return Plan(
        extend(decoding.positions, rows),
        extend(decoding.blocks, rows, NO_BLOCK),
        decoding.prompts,
        extend(decoding.singles, rows + spare_tasks),
        extend(decoding.merges, min(rows, spare_tasks)),
        decoding.tables,
    )


def extend(array: Indices, length: int, filler: int = 0) -> Indices:
    longer = np.full((length, *array.shape[1:]), filler, np.int32)
    longer[: len(array)] = array
    return longer


def _split(rows: Indices, starts: Indices, ends: Indices, spare: int) -> tuple[Indices, Indices]:
    """Share the contexts out evenly, so that neither a small batch nor a long one idles the GPU."""
    span = SPAN_STEP * (1 + int(ends.sum()) // (SPAN_STEP * spare)) if spare else None
    if span is None or ends.max(initial=0) <= span:
        return _table(rows, 1, starts, 0, ends, _WHOLE), np.empty((0, 3), np.int32)
    owner, begins = _cut(ends, span)
    is_part = ends[owner] > span
    partials = np.where(is_part, is_part.cumsum() - 1, _WHOLE)
    tasks = _table(
        rows[owner], 1, starts[owner], begins, np.minimum(begins + span, ends[owner]), partials
    )
    leading = is_part & (begins == 0)
    split = owner[leading]
    return tasks, _table(rows[split], partials[leading], -(-ends[split] // span))


def _cut(lengths: Indices, size: int) -> tuple[Indices, Indices]:
    """Cut each length into parts of at most `size`: whose each part is, and where it begins."""
    counts = -(-lengths // size)
    owner = np.arange(len(lengths), dtype=np.int32).repeat(counts)
    return owner, (np.arange(len(owner)) - (counts.cumsum() - counts)[owner]) * size


def _table(first: Indices, *others: ArrayLike) -> Indices:
    table = np.empty((len(first), 1 + len(others)), np.int32)
    for index, column in enumerate((first, *others)):
        table[:, index] = column
    return table
