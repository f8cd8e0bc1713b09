"""Runs the scheduler's steps on the model: tokens in, KV blocks written, sampled tokens out."""

import logging
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from kvrelay.engine.grammar import Grammars
from kvrelay.engine.loading import LoadedModel, load_model
from kvrelay.engine.sampler import Distribution, SamplingError
from kvrelay.kernels.backend import Floats, Placement
from kvrelay.models.decoder import Batch
from kvrelay.protocol.sampling import Sampling, Token
from kvrelay.runtime.settings import EngineSettings
from kvrelay.scheduling.step import Chunk, ChunkResult, Draw, Step

log = logging.getLogger(__name__)


class Runner:
    """Any thread may call `run`, but only one at a time."""

    def __init__(self, settings: EngineSettings, loaded: LoadedModel | None = None) -> None:
        """Load the model, unless it is given, and warm it up; or raise StartupError."""
        loaded = loaded or load_model(settings)
        self._decoder = loaded.decoder
        self._block_size = settings.block_size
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
        self._last_results: list[ChunkResult] = []
        self._warm_up()

    def launch(self, step: Step) -> Callable[[], list[ChunkResult]]:
        """Start a step. The function returned waits for its results, and may be called on any
        thread while the next step is launched. By then every block that the step writes is final.
        """
        chunks = tuple(map(self._resolve, step.chunks))
        results = self._last_results = self.run(Step(chunks, step.copies))
        return lambda: results

    def _resolve(self, chunk: Chunk) -> Chunk:
        if chunk.follows is None or not (drawn := self._last_results[chunk.follows].drawn):
            return chunk
        token, (draw,) = (drawn[0].id,), chunk.draws
        draw = Draw(draw.choice, draw.prompt, draw.generated[:-1] + token)
        return Chunk(token, chunk.start, chunk.blocks, chunk.sampling, (draw,))

    def run(self, step: Step) -> list[ChunkResult]:
        """Return a result for each chunk. By then every block that the step writes is final."""
        with self.backend.queue():
            for source, destination in step.copies:
                self.cache[destination] = self.cache[source]
        return self._run_or_isolate(step.chunks) if step.chunks else []

    def _run_or_isolate(self, chunks: Sequence[Chunk]) -> list[ChunkResult]:
        try:
            return self._compute(chunks, self.cache)
        except Exception as error:
            if len(chunks) > 1:
                # Running a chunk twice is harmless: it writes the same KV to the same place.
                return [self._run_or_isolate([chunk])[0] for chunk in chunks]
            log.exception("a chunk failed")
            cause = str(error).partition("\n")[0] or type(error).__name__
            return [ChunkResult(error=f"the model failed on this request: {cause}")]

    def _compute(self, chunks: Sequence[Chunk], cache: torch.Tensor) -> list[ChunkResult]:
        batch = _batch(chunks, self._block_size)
        self._decoder.forward(batch, cache)
        logits = self._decoder.logits(batch)
        return [_sample(chunk, logits, self.grammars) for chunk in chunks]

    def _warm_up(self) -> None:
        """Run one token in a block of its own, which leaves the pool's pages untouched."""
        sampling = Sampling(max_tokens=1, top_p=0.5, logprobs=1)
        chunk = Chunk((0,), 0, (0,), sampling, (Draw(0, (0,), ()),))
        self._compute([chunk], torch.empty_like(self.cache[:1]))


def _wanted_rows(chunk: Chunk) -> list[int]:
    """The rows of a chunk whose logits are needed."""
    rows = list(range(len(chunk.scored)))
    if chunk.draws and len(rows) < len(chunk.tokens):
        rows.append(len(chunk.tokens) - 1)
    return rows


def _batch(chunks: Sequence[Chunk], block_size: int) -> Batch:
    widths = [-(-(chunk.start + len(chunk.tokens)) // block_size) for chunk in chunks]
    tables = np.zeros((len(chunks), max(widths)), np.int32)
    tokens: list[int] = []
    sequences: list[int] = []
    positions: list[int] = []
    wanted: list[int] = []
    for index, (chunk, width) in enumerate(zip(chunks, widths, strict=True)):
        if not chunk.tokens or len(chunk.scored) > len(chunk.tokens):
            raise ValueError("a chunk has too few tokens")
        if len(chunk.blocks) < width:
            raise ValueError("a chunk has too few blocks")
        tables[index, :width] = chunk.blocks[:width]
        wanted += [len(tokens) + row for row in _wanted_rows(chunk)]
        tokens += chunk.tokens
        sequences += [index] * len(chunk.tokens)
        positions += range(chunk.start, chunk.start + len(chunk.tokens))
    placement = Placement(tables, np.array(sequences, np.int32), np.array(positions, np.int32))
    return Batch(np.array(tokens, np.int32), placement, np.array(wanted, np.int32))


def _sample(chunk: Chunk, logits: Iterator[Floats], grammars: Grammars) -> ChunkResult:
    """Take all of this chunk's rows from `logits`, even after an error: the next chunk's follow."""
    scores: list[Token] = []
    drawn: list[Token] = []
    error = None
    for row in _wanted_rows(chunk):
        try:
            distribution = Distribution(next(logits))
            if row < len(chunk.scored):
                scores.append(distribution.score(chunk.scored[row], chunk.sampling.logprobs or 0))
            if row == len(chunk.tokens) - 1:
                sampling = chunk.sampling
                for draw in chunk.draws:
                    allowed = grammars.allowed(sampling, draw) if sampling.grammar else None
                    drawn.append(distribution.draw(sampling, draw, allowed))
        except SamplingError as failure:
            error = str(failure)
    return ChunkResult(error=error) if error else ChunkResult(tuple(drawn), tuple(scores))
