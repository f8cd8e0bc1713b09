"""Runs the scheduler's steps on the model: tokens in, KV blocks written, sampled tokens out."""

from collections.abc import Callable
from typing import Protocol

import torch

from kvrelay.loading.loader import LoadedModel, load_model
from kvrelay.protocol.sampling import Sampling
from kvrelay.runner.batch import Batcher, Layout, failure
from kvrelay.runner.grammar import Grammars
from kvrelay.runner.host_steps import HostSteps
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.settings import EngineSettings
from kvrelay.scheduling.step import Chunk, ChunkResult, Draw, Step


class _Steps(Protocol):
    def launch(self, layout: Layout, cache: torch.Tensor) -> Callable[[], list[ChunkResult]]: ...


class Runner:
    """Any thread may call `launch` or `run`, but only one at a time.

    What is wrong with a request is its chunk's error. What is raised means that the worker cannot
    go on: a lost rank, or a fault of the GPU.
    """

    def __init__(self, settings: EngineSettings, loaded: LoadedModel | None = None) -> None:
        """Load the model, unless it is given, and warm it up; or raise StartupError."""
        loaded = loaded or load_model(settings)
        self.backend = loaded.backend
        self.fingerprint = loaded.fingerprint
        """Equal between workers that can use each other's blocks."""
        self.tokenizer = loaded.tokenizer
        self.context_len = loaded.context_len
        self.vocab_size = loaded.vocab_size
        self.description = loaded.description
        self.cache = loaded.cache
        """The KV pool: contiguous, and indexed by block."""
        self.num_blocks = len(self.cache)
        self.block_bytes = self.cache[0].nbytes
        self.grammars = Grammars(loaded.folder, loaded.vocab_size)
        self._batcher = Batcher(
            settings.block_size,
            self.num_blocks,
            self.vocab_size,
            self.context_len,
            settings.max_num_seqs,
        )
        try:
            self._steps = self._choose_steps(settings, loaded)
            self._warm_up()
        except torch.OutOfMemoryError as error:
            raise StartupError(
                "not enough GPU memory is left beside the KV pool to run a step: "
                "lower --gpu-memory-utilization, --kv-blocks or --max-num-seqs"
            ) from error

    def launch(self, step: Step) -> Callable[[], list[ChunkResult]]:
        """Start a step. The function returned waits for its results, and may be called on any
        thread while the next step is launched. By then every block that the step writes is final.
        """
        if step.copies:
            with self.backend.queue():
                for source, destination in step.copies:
                    self.cache[destination] = self.cache[source]
        return self._steps.launch(self._batcher.lay_out(step.chunks), self.cache)

    def run(self, step: Step) -> list[ChunkResult]:
        """Return a result for each chunk. By then every block that the step writes is final."""
        return self.launch(step)()

    def _choose_steps(self, settings: EngineSettings, loaded: LoadedModel) -> _Steps:
        if not self.backend.asynchronous:
            return HostSteps(loaded.decoder, self._batcher, self.grammars)
        from kvrelay.runner.device.steps import DeviceSteps  # Only here is Triton needed.

        return DeviceSteps(settings, loaded, self.grammars)

    def _warm_up(self) -> None:
        """Run every kernel once, on spare blocks, which leaves the pool's pages untouched."""
        plain = Sampling(max_tokens=2, logprobs=1)
        narrowed = Sampling(
            max_tokens=2, top_k=2, top_p=0.5, repetition_penalty=2, presence_penalty=1
        )
        prompt = Chunk((0, 0), 0, (0, 1), plain, (Draw(0, (0, 0), ()),))
        answer = Chunk((0,), 1, (0, 1), narrowed, (Draw(0, (0,), (0,)),), follows=0)
        scratch = torch.empty_like(self.cache[:2])
        for chunk in (prompt, answer):
            (result,) = self._steps.launch(self._batcher.lay_out([chunk]), scratch)()
            # Logits that are not finite may be those of this token alone.
            if result.error and result.error.startswith(failure("")):
                raise StartupError(
                    f"the warm-up step failed: {result.error.removeprefix(failure(''))}"
                )
