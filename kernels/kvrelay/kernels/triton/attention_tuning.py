"""Chooses a model's attention kernels, among the first one and the span kernel's tiles.

With a fixed order the clock must not decide any bits, or two workers could answer differently. So
whether the span kernel is used follows from the card and the model alone, and only tiles that have
been seen to give the same bits are timed against each other. Workers that still differ in that
choice do not pair, because it is in their fingerprints.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvrelay.kernels.ops import Placement
from kvrelay.kernels.search import Candidate
from kvrelay.kernels.triton import attention, paging
from kvrelay.kernels.triton.attention import FEW_ROWS, Kernels
from kvrelay.kernels.triton.paging import MOST_DECODING_ROWS, TritonPaging
from kvrelay.kernels.triton.span_attention import NO_WINDOW, Tile, shrinkage
from kvrelay.kernels.triton.stream import Stream
from kvrelay.kernels.triton.trials import PROBE_BYTES, close, noise, same_bits, stopwatch
from kvrelay.kernels.tuner import Tuner
from kvrelay.kv.layout import KvCache, KvLayout
from kvrelay.runtime.errors import StartupError

log = logging.getLogger(__name__)

_FIRST = "the first kernel"
_LEAST_IDLE_SHARE = 3 / 4
"""Of the processors, under one stream that is not split. With less, a split may gain nothing."""
_REMATCHES = 3
"""Before a worker gives up. Another that shares its card may have disturbed the times."""
_WAY_OUT = "start every worker with --kernel-tuning off"

Runs = Sequence[tuple[int, int]]
"""A batch: for each sequence, the first of its rows' positions and how many there are."""


@dataclass(frozen=True, slots=True)
class Model:
    """What one rank's attention is called with."""

    layout: KvLayout
    dtype: torch.dtype
    heads: int
    windows: tuple[int | None, ...]
    sinks: Tensor | None

    def __str__(self) -> str:
        return (
            f"{self.heads} heads of {self.layout.head_dim} {self.dtype}, {len(self.layout.heads)} "
            f"KV heads of {self.layout.dtype} in blocks of {self.layout.block_size}, windows "
            f"{self.windows}{'' if self.sinks is None else ', sinks'}"
        )


class Loads(NamedTuple):
    compared: Runs = ((0, 70), (1500, 90), (7990, 40), (17_390, 40))
    """Each has rows enough to be a prompt. Most cross an edge, and the last has longer spans."""
    prompts: Runs = ((0, 4096),)
    few: Runs = ((7999, 1),)
    many: Runs = ((327, 1),) * 128 + ((2047, 1),) * 8
    pool_bytes: int = PROBE_BYTES


def tiles_for(model: Model, hopper: bool, prompts: bool) -> list[Tile]:
    """The first is as tall as the first kernel's fixed tile, and defines the bits of all."""
    tiles = [Tile(64, 4, 3)]
    if prompts:
        tiles += [Tile(128, 8, 3), *(Tile(64, 4, 5), Tile(128, 8, 5)) * hopper]
    else:
        tiles += [Tile(16, 4, 3), Tile(16, 4, 5), *(Tile(64, 4, 5), Tile(16, 4, 7)) * hopper]
    shrink = shrinkage(model.layout.head_dim, model.dtype.itemsize)
    if shrink > 1:  # With fewer warps, their sums would not fit in the registers.
        tiles = [Tile(max(16, tile.pairs // shrink), 8, tile.stages) for tile in tiles]
    return list(dict.fromkeys(tiles))


class Probe:
    """Runs attention over one layer of random keys and values, which are made when first needed."""

    def __init__(self, model: Model, device: torch.device, loads: Loads | None = None) -> None:
        self.model, self.device, self.loads = model, device, loads or Loads()
        self.stream = Stream(device)
        self._layout = replace(model.layout, layers=1, windows=(None,), state=None)
        self._blocks = max(1, self.loads.pool_bytes // self._layout.block_bytes)

    def result(self, kernels: Kernels, batch_rows: int | None) -> Tensor:
        """The compared rows, in each window: as prompts, or as steps padded to `batch_rows`."""
        placement, results = self._place(self.loads.compared), []
        q = self._queries(len(placement.positions))
        # Steps of few rows are split at nearly every edge. So every other step is not split, as in
        # a full batch, where one program folds the spans.
        step = min(batch_rows, FEW_ROWS) if batch_rows else len(q)
        for window in self.model.windows:
            for first in range(0, len(q), step):
                rows = np.arange(first, min(first + step, len(q)), dtype=np.int32)
                own = q[first : first + step].clone()
                results.append(out := torch.full_like(own, torch.nan))
                part, splits = placement.select(rows), first // step % 2 == 0
                self._launcher(kernels, part, own, out, batch_rows, window, splits=splits)()
        return torch.vstack(results)

    def seconds(self, kernels: Kernels, runs: Runs, padded: bool) -> Callable[[], float]:
        """Of that batch on one part of the pool after another, until all of it has been read."""
        window = max(self.model.windows, key=lambda window: window or NO_WINDOW)
        rows, tokens = sum(count for _, count in runs), sum(map(sum, runs))
        blocks = -(-tokens // self._layout.block_size)

        @cache
        def watch() -> Callable[[], float]:
            q, padded_rows = self._queries(rows), rows if padded else None
            out = torch.empty_like(q)
            launches = [
                self._launcher(kernels, self._place(runs, first), q, out, padded_rows, window)
                for first in range(0, self._blocks, blocks)[:16]
            ]
            return stopwatch(self.device, lambda: [launch() for launch in launches])

        return lambda: watch()()

    def compile(self, kernels: Kernels) -> None:
        """For the model's own cache, so that no step waits for a build."""
        layout = self.model.layout
        zeros = torch.zeros(1, *layout.block_shape, dtype=layout.dtype, device=self.device)
        for rows, padded_rows in ((MOST_DECODING_ROWS + 1, None), (1, 1), (1, FEW_ROWS + 1)):
            placement = self._place([(0, rows)])
            placement.tables[:] = 0
            q, cache = self._queries(rows), KvCache(layout, zeros)
            self._launcher(kernels, placement, q, torch.empty_like(q), padded_rows, None, cache)()

    @cached_property
    def _cache(self) -> KvCache:
        shape = (self._blocks, *self._layout.block_shape)
        return KvCache(self._layout, noise(shape, self._layout.dtype, self.device))

    def _queries(self, rows: int) -> Tensor:
        shape = rows, self.model.heads * self._layout.head_dim
        return noise(shape, self.model.dtype, self.device)

    def _place(self, runs: Runs, first_block: int = 0) -> Placement:
        """Sequences take scattered blocks one after another, and start over when none is left."""
        lengths = np.array([-(-sum(run) // self._layout.block_size) for run in runs])
        numbers = first_block + (lengths.cumsum() - lengths)[:, None] + np.arange(lengths.max())
        blocks = np.random.default_rng(0).permutation(self._blocks).astype(np.int32)
        return Placement(
            blocks[numbers % self._blocks],
            np.arange(len(runs), dtype=np.int32).repeat([count for _, count in runs]),
            np.concatenate([np.arange(first, first + n, dtype=np.int32) for first, n in runs]),
        )

    def _launcher(
        self,
        kernels: Kernels,
        placement: Placement,
        q: Tensor,
        out: Tensor,
        padded_rows: int | None,
        window: int | None,
        cache: KvCache | None = None,
        splits: bool = True,
    ) -> Callable[[], None]:
        cache, layout = cache or self._cache, self._layout
        rows = padded_rows or len(q)
        cutting = kernels.cutting(rows, len(layout.heads), self.stream.processors * splits)
        plan = paging.plan(placement, layout.block_size, cutting, padded_rows)
        sent, scale = TritonPaging(cache, *self.stream.send(plan)), 2 * layout.head_dim**-0.5
        return partial(attention.attend, q, sent, 0, window, scale, out, kernels, self.model.sinks)


def tune(tuner: Tuner, probe: Probe, fixed_order: bool, hopper: bool) -> Kernels:
    """May raise StartupError, with `fixed_order`."""
    model, loads = probe.model, probe.loads
    first = Kernels(fixed_order, model.heads // len(model.layout.heads))
    tile = tiles_for(model, hopper, prompts=True)[0]
    spans = replace(first, prompts=tile, few=tile, many=tile)
    if fixed_order and not _spans_take_over(tuner, probe, first, spans):
        return first
    incumbent = spans if fixed_order else first

    def choose(job: str, runs: Runs, batch_rows: int | None) -> Tile | None:
        defining = cache(partial(probe.result, spans, batch_rows))

        def candidate(tile: Tile | None) -> Candidate[Tensor]:
            kernels = replace(incumbent, prompts=tile, few=tile, many=tile)
            seconds = probe.seconds(kernels, runs, padded=batch_rows is not None)
            return Candidate(
                str(tile or _FIRST), partial(probe.result, kernels, batch_rows), seconds
            )

        def agree(expected: Tensor, found: Tensor) -> bool:
            return close(expected, found) and same_bits(defining(), found)

        tiles = tiles_for(model, hopper, prompts=batch_rows is None)
        challengers = [candidate(each) for each in tiles if each != incumbent.prompts]
        subject = f"{'deterministic ' * fixed_order}attention for {job}, {model}"
        winner = tuner.choose(subject, candidate(incumbent.prompts), challengers, agree)
        return next((each for each in tiles if str(each) == winner), None)

    return replace(
        first,
        prompts=choose("prompts", loads.prompts, None),
        few=choose("few streams", loads.few, FEW_ROWS),
        many=choose("many streams", loads.many, FEW_ROWS + 1),
    )


def _spans_take_over(tuner: Tuner, probe: Probe, first: Kernels, spans: Kernels) -> bool:
    """The answer is the same for every worker on this kind of card, or else there is none.

    A build can fail and a time can be disturbed in one worker alone. With bits of its own, that
    worker would pair with no other, so it does not start.
    """
    processors, model = probe.stream.processors, probe.model
    if (
        probe.device.type == "cuda"
        and len(model.layout.heads) > (1 - _LEAST_IDLE_SHARE) * processors
    ):
        return False

    def candidate(name: str, kernels: Kernels) -> Candidate[tuple[Tensor, Tensor]]:
        def result() -> tuple[Tensor, Tensor]:
            return probe.result(kernels, None), probe.result(kernels, FEW_ROWS)

        return Candidate(name, result, probe.seconds(kernels, probe.loads.few, padded=True))

    def agree(expected: tuple[Tensor, Tensor], found: tuple[Tensor, Tensor]) -> bool:
        return close(expected[0], found[0]) and same_bits(*found)

    incumbent, challenger = candidate(_FIRST, first), candidate("fixed spans", spans)
    subject = f"the order of attention's sums, {model}"

    def wins() -> bool:
        winner = tuner.choose(subject, incumbent, [challenger], agree, required=True)
        return winner == challenger.name

    if wins():
        return True
    try:
        found = challenger.result()
    except Exception as error:
        raise StartupError(
            f"--deterministic could not run its attention kernel ({type(error).__name__}): "
            f"try again, or {_WAY_OUT}"
        ) from error
    if agree(incumbent.result(), found):
        if any(wins() for _ in range(_REMATCHES)):
            return True
        raise StartupError(
            "--deterministic found splitting a context no faster on this GPU, which may be busy: "
            f"try again, or {_WAY_OUT}"
        )
    log.warning("The split attention kernel is wrong on this GPU, so contexts are not split")
    return False
