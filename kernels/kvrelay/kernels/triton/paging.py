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
MOST_DECODING_ROWS = 32
"""A sequence with no more rows than this is verifying drafts, or is as well off as if it were."""
SPAN_STEP = 128
"""A context is split at multiples of this, which every tile of keys divides."""
SHORTEST_SPAN, SPANS_PER_DOUBLING = 512, 16
_WHOLE = -1


def _span_edges() -> Indices:
    edges = [0]
    while (last := edges[-1]) < 2**30:
        doubled_at = 1 << last.bit_length() >> 1
        edges.append(last + max(SHORTEST_SPAN, doubled_at // SPANS_PER_DOUBLING))
    return np.array(edges, np.int32)


SPAN_EDGES = _span_edges()
"""Where the fixed spans of every context begin. To move one is to change the bits of answers.

From position 16,384 on, spans double as positions do, so that the longest context has few.
"""


class Cutting(NamedTuple):
    """How the kernel that takes a plan's singles wants them."""

    spare_tasks: int
    """Splitting contexts adds at most this many tasks."""
    at_edges: bool = False
    """Whether contexts are split at `SPAN_EDGES`, or wherever the load suggests."""
    rows_together: int = 1
    """The most rows of a task."""


class Plan(NamedTuple):
    """A task is (first row, rows, start in `tables`, first position, end position, partial).

    Its rows, of one sequence, attend to that span of positions. A partial of -1 says that this is
    their whole context. Otherwise its rows' results go to the lines from partial * rows_together
    on. A task or a merge of all zeros is padding.
    """

    positions: Indices
    """[rows]."""
    blocks: Indices
    """[rows]: where a row's key and value go. Padding has NO_BLOCK."""
    prompts: Indices
    """Tasks of the sequences that have many rows. Their contexts are never split."""
    singles: Indices
    """Tasks of those that decode: one row, or a few with drafts."""
    merges: Indices
    """(row, first line, partials) for each row whose context was split."""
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


class _Parts(NamedTuple):
    """Of contexts, in order: whose each is, and its span."""

    owner: Indices
    begins: Indices
    ends: Indices


def plan(
    placement: Placement, block_size: int, cutting: Cutting, padded_rows: int | None = None
) -> Plan:
    """A padded plan has no prompts, and the shapes of every other with as many `padded_rows`."""
    tables, sequences, positions = placement.tables, placement.sequences, placement.positions
    starts = sequences * tables.shape[1]
    edges = np.ones(len(sequences) + 1, np.bool_)
    edges[1:-1] = sequences[1:] != sequences[:-1]
    bounds = edges.nonzero()[0].astype(np.int32)
    firsts, lengths = bounds[:-1], bounds[1:] - bounds[:-1]

    def tasks(own: Indices, most_rows: int) -> Indices:
        """For the first `own` rows of each sequence."""
        run, skipped = _cut(own, most_rows)
        rows, counts = firsts[run] + skipped, np.minimum(own[run] - skipped, most_rows)
        return _table(rows, counts, starts[rows], 0, positions[rows + counts - 1] + 1, _WHOLE)

    if len(firsts) == len(sequences):
        prompts = np.empty((0, 6), np.int32)
        singles = _table(firsts, 1, starts, 0, positions + 1, _WHOLE)
    else:
        most_decoding = padded_rows or (MOST_DECODING_ROWS if cutting.at_edges else 1)
        of_prompts = np.where(lengths > most_decoding, lengths, 0)
        prompts = _longest_first(tasks(of_prompts, TASK_ROWS))
        singles = tasks(lengths - of_prompts, cutting.rows_together)

    singles, merges = _split(singles, cutting)
    blocks = tables[sequences, positions // block_size]
    if padded_rows is None:
        return Plan(positions, blocks, prompts, singles, merges, tables)
    return Plan(
        extend(positions, padded_rows),
        extend(blocks, padded_rows, NO_BLOCK),
        prompts,
        extend(singles, padded_rows + cutting.spare_tasks),
        extend(merges, min(padded_rows, cutting.spare_tasks * cutting.rows_together)),
        tables,
    )


def extend(array: Indices, length: int, filler: int = 0) -> Indices:
    longer = np.full((length, *array.shape[1:]), filler, np.int32)
    longer[: len(array)] = array
    return longer


def _split(tasks: Indices, cutting: Cutting) -> tuple[Indices, Indices]:
    """Share the contexts out, so that neither a small batch nor a long one idles the GPU."""
    (spare, at_edges, together), ends = cutting, tasks[:, 4]
    parts = (_at_edges if at_edges else _evenly)(ends, spare) if spare and len(ends) else None
    if parts is None:
        return tasks, np.empty((0, 3), np.int32)
    counts = np.bincount(parts.owner)
    split, is_part = tasks[parts.owner], counts[parts.owner] > 1
    split[:, 3], split[:, 4] = parts.begins, parts.ends
    split[:, 5] = np.where(is_part, is_part.cumsum() - 1, _WHOLE)
    leading = is_part & (parts.begins == 0)
    heads = split[leading]
    task, row = _cut(heads[:, 1], 1)
    lines = heads[task, 5] * together + row
    merges = _table(heads[task, 0] + row, lines, counts[parts.owner[leading]][task])
    return _longest_first(split) if at_edges else split, merges


def _evenly(ends: Indices, spare: int) -> _Parts | None:
    span = SPAN_STEP * (1 + int(ends.sum()) // (SPAN_STEP * spare))
    if ends.max() <= span:
        return None
    owner, begins = _cut(ends, span)
    return _Parts(owner, begins, np.minimum(begins + span, ends[owner]))


def _at_edges(ends: Indices, spare: int) -> _Parts | None:
    """A context's first part keeps several spans, and each later part has one.

    Spans are folded from the first on, so only the first part may fold any before the merge.
    """
    spans = SPAN_EDGES.searchsorted(ends)
    # No first part is shorter than a fair share of the whole load.
    least_kept = max(1, int(SPAN_EDGES.searchsorted(int(ends.sum()) // spare)))
    choices = np.arange(least_kept, spans.max())
    fitting = choices[np.maximum(spans[:, None] - choices, 0).sum(0) <= spare]
    if not len(fitting):
        return None
    kept = fitting[0]
    owner, index = _cut(1 + np.maximum(spans - kept, 0), 1)
    begins = np.where(index > 0, SPAN_EDGES[kept + index - 1], 0)
    return _Parts(owner, begins, np.minimum(SPAN_EDGES[kept + index], ends[owner]))


def _longest_first(tasks: Indices) -> Indices:
    """So that the short ones fill the end of the launch."""
    return tasks[np.argsort(tasks[:, 3] - tasks[:, 4], kind="stable")]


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
