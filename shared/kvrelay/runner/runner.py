"""Runs the scheduler's steps on the model: tokens in, KV blocks written, sampled tokens out."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from msgspec.structs import replace

from kvrelay.kernels.ops import Indices
from kvrelay.kernels.sampling import Picked
from kvrelay.kv.layout import KvCache
from kvrelay.loading.loader import LoadedModel, load_model
from kvrelay.protocol.sampling import Sampling
from kvrelay.runner.arrays import indices
from kvrelay.runner.batch import Batch, Batcher, failure
from kvrelay.runner.grammar import Grammars
from kvrelay.runner.picks import PickPlanner, read_results
from kvrelay.runner.stages import Stages
from kvrelay.runner.tables import PackedTables
from kvrelay.runtime.errors import StartupError, first_line
from kvrelay.runtime.settings import EngineSettings
from kvrelay.scheduling.splitting import Fault, run_in_parts
from kvrelay.scheduling.step import Chunk, ChunkResult, Draw, Save, Step

log = logging.getLogger(__name__)

OUT_OF_MEMORY = "a worker ran out of memory"
_NO_TOKEN = np.zeros(1, np.int32)

Results = Callable[[], list[ChunkResult]]


@dataclass(frozen=True, slots=True)
class _Launched:
    picked: Picked
    last_picks: Indices
    """[chunks]: where each chunk's draw is among the picked tokens. Without one, anywhere."""
    results: Results


class Runner:
    """Any thread may call `launch` or `run`, but only one at a time.

    What is wrong with a request is its chunk's error. What is raised means that the worker cannot
    go on: a lost rank, or a fault of the GPU.
    """

    def __init__(self, settings: EngineSettings, loaded: LoadedModel | None = None) -> None:
        """Load the model, unless it is given, and warm it up; or raise StartupError."""
        self.model = model = loaded or load_model(settings)
        self.cache = model.cache
        self.grammars = Grammars(model.folder, model.card, settings.memory_budget_bytes)
        self._short_steps = 0
        """How many have run out of memory."""
        max_seqs = min(settings.max_num_seqs, model.step_tokens)
        try:
            self._start_with(stages := self._make_stages(max_seqs, settings.enforce_eager))
            self._warm_up()
            if model.backend.asynchronous and not settings.enforce_eager:
                from kvrelay.runner.whole_steps import choose_stages  # This needs Triton.

                exact, run = settings.deterministic, self._try_with
                self._start_with(choose_stages(model, self.grammars, max_seqs, exact, stages, run))
        except torch.OutOfMemoryError as error:
            raise StartupError(
                "not enough GPU memory is left beside the KV pool to run a step: "
                "lower --gpu-memory-utilization, --kv-blocks or --max-num-seqs"
            ) from error

    def launch(self, step: Step) -> Results:
        """Start a step. The function returned waits for its results, and may be called on any
        thread while the next step is launched. By then every block that the step writes is final.
        """
        if step.copies:
            self._copy(step.copies)
        self.grammars.on_step(step.chunks)
        launched = self._attempt(step.chunks)
        if isinstance(launched, Fault):
            launched = self._run_in_parts(step.chunks, launched)
        self._before = launched
        return self._before.results

    def run(self, step: Step) -> list[ChunkResult]:
        """Return a result for each chunk. By then every block that the step writes is final."""
        return self.launch(step)()

    def _make_stages(self, max_seqs: int, eager: bool) -> Stages:
        model, vocab_size = self.model, self.model.card.vocab_size
        tables = PackedTables(model.cache, max_seqs)
        stages = Stages(
            Batcher(model.decoder.spec, model.cache, model.context_len, tables),
            model.decoder.forward,
            PickPlanner(vocab_size, max_seqs, self.grammars),
            model.backend.sampler(vocab_size, model.step_tokens, max_seqs),
        )
        if not model.backend.asynchronous:
            return stages
        from kvrelay.runner.graphs import Graphs  # This needs Triton.

        return stages._replace(forward=Graphs(model, 0 if eager else max_seqs).forward)

    def _start_with(self, stages: Stages) -> None:
        """This waits for the device, and so raises if that has been broken."""
        self._batcher, self._forward, self._planner, self._sampler = stages
        self._before = self._settled([])
        self._before.results()

    def _try_with(self, stages: Stages, step: Step) -> list[ChunkResult]:
        """A step of the check at start-up. What goes wrong is every chunk's error, and the next
        step can still follow it, as it does on the other ranks.
        """
        self._batcher, self._forward, self._planner, self._sampler = stages
        try:
            self._before = self._launch(self._batcher.build(step.chunks), self.cache)
            return self._before.results()
        except StartupError:
            raise
        except Exception as error:
            failed = ChunkResult(error=first_line(error))
        self._before = self._settled([failed] * len(step.chunks))
        return self._before.results()

    def _launch(self, batch: Batch, cache: KvCache) -> _Launched:
        """On a GPU this waits for nothing, unless a grammar or bad word needs the last token."""
        before, rows = self._before, batch.rows
        # A token that the step before is still drawing is written as ~(its index among the picks).
        rows.tokens[batch.followers] = ~before.last_picks[batch.followed]
        if len(rows.tokens):
            drawn = before.picked.tokens if len(batch.followers) else None
            states = self._forward(rows, cache, drawn)
        # This comes after the forward pass's launch, so that a GPU has work while grammars run.
        picks, errors = self._planner.plan(batch, before.picked, before.last_picks)
        if len(picks.rows):
            head = self.model.decoder.head
            picked = self._sampler.sample(states, head, picks, before.picked.tokens)
        else:
            picked = self._sampler.hold(_NO_TOKEN)
        last_picks = np.maximum(batch.pick_bounds[1:] - 1, 0)
        return _Launched(picked, last_picks, partial(read_results, batch, picks, errors, picked))

    def _copy(self, pairs: Iterable[tuple[int, int]]) -> None:
        with self.model.backend.queue():
            for source, destination in pairs:
                self.cache.tensor[destination] = self.cache.tensor[source]

    def _attempt(self, chunks: Sequence[Chunk]) -> _Launched | Fault:
        """The exception is not kept, since its frames hold the memory that a retry needs."""
        try:
            return self._launch(self._batcher.build(chunks), self.cache)
        except Exception as error:
            # A rank that tried again on its own would sum with the wrong step of the others.
            if self.model.decoder.sharded or not self.model.backend.survives(error):
                raise
            if isinstance(error, torch.OutOfMemoryError | MemoryError):
                return Fault(OUT_OF_MEMORY, out_of_memory=True)
            if len(chunks) == 1:
                log.exception("a chunk failed")
            return Fault(failure(first_line(error)), out_of_memory=False)

    def _run_in_parts(self, chunks: Sequence[Chunk], fault: Fault) -> _Launched:
        def run(part: Sequence[Chunk]) -> list[ChunkResult] | Fault:
            launched = self._attempt(part)
            return launched if isinstance(launched, Fault) else launched.results()

        self._short_steps += fault.out_of_memory
        if fault.out_of_memory and self._short_steps.bit_count() == 1:  # Ever more seldom.
            log.warning(
                "a step ran out of memory, and runs in parts (%d so far): lower "
                "--gpu-memory-utilization, --max-num-batched-tokens or --max-num-seqs",
                self._short_steps,
            )
        return self._settled(run_in_parts(chunks, fault, run, self._copy))

    def _settled(self, results: list[ChunkResult]) -> _Launched:
        """A step whose results the host has already. What it launched is still waited for."""
        tokens = [result.drawn[-1].id if result.drawn else 0 for result in results]
        picked = self._sampler.hold(indices(tokens or [0]))

        def wait() -> list[ChunkResult]:
            picked.wait()
            return results

        return _Launched(picked, np.arange(len(results), dtype=np.int32), wait)

    def _warm_up(self) -> None:
        """Run every kernel once, on spare blocks, which leaves the pool's pages untouched."""
        plain = Sampling(max_tokens=2, logprobs=1)
        narrowed = Sampling(
            max_tokens=2, top_k=2, top_p=0.5, repetition_penalty=2, presence_penalty=1
        )
        footprint = self.cache.layout.footprint(step_tokens=2)
        table, size = tuple(range(2 * footprint.groups)), footprint.state_blocks
        first, second = (tuple(range(len(table) + at, len(table) + at + size)) for at in (0, size))
        prompt = Chunk((0, 0), 0, table, plain, (Draw(0, (0, 0), ()),), saves=(Save(1, first),))
        answer = Chunk((0,), 1, table, narrowed, (Draw(0, (0,), (0,)),), follows=0)
        answer = replace(answer, state=first, saves=(Save(2, second),))
        spare = KvCache(
            self.cache.layout, torch.empty_like(self.cache.tensor[: len(table) + 2 * size])
        )
        for chunk in (prompt, answer):
            try:
                self._before = self._launch(self._batcher.build([chunk]), spare)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                if self.model.decoder.sharded or not self.model.backend.survives(error):
                    raise
                raise StartupError(f"the warm-up step failed: {first_line(error)}") from error
            self._before.results()
