"""Steps on a backend whose ops end with their queue. Logits are sampled on the host, row by row."""

import logging
from collections.abc import Callable, Iterator

import torch

from kvrelay.kernels.ops import Floats
from kvrelay.models.decoder import Decoder
from kvrelay.protocol.sampling import Token
from kvrelay.runner.batch import Batcher, Layout, failure
from kvrelay.runner.grammar import Grammars
from kvrelay.runner.sampler import Distribution, SamplingError
from kvrelay.scheduling.step import Chunk, ChunkResult, Draw

log = logging.getLogger(__name__)


class HostSteps:
    def __init__(self, decoder: Decoder, batcher: Batcher, grammars: Grammars) -> None:
        self._decoder = decoder
        self._batcher = batcher
        self._grammars = grammars
        self._before: list[ChunkResult] = []

    def launch(self, layout: Layout, cache: torch.Tensor) -> Callable[[], list[ChunkResult]]:
        results = self._before = self._run_or_isolate(layout, cache)
        return lambda: results

    def _run_or_isolate(self, layout: Layout, cache: torch.Tensor) -> list[ChunkResult]:
        try:
            return self._run(layout, cache)
        except Exception as error:
            # A rank that tried again on its own would sum with the wrong step of the others.
            if self._decoder.sharded or isinstance(error, torch.AcceleratorError):
                raise
            if len(layout.chunks) == 1:
                log.exception("a chunk failed")
                return [_failed(error)]
        # Running a chunk twice is harmless: it writes the same KV to the same place.
        return [
            ChunkResult(error=layout.errors[index])
            if index in layout.errors
            else self._run_or_isolate(self._batcher.lay_out([chunk]), cache)[0]
            for index, chunk in enumerate(layout.chunks)
        ]

    def _run(self, layout: Layout, cache: torch.Tensor) -> list[ChunkResult]:
        batch, before = layout.batch, self._before
        batch.tokens[layout.followers] = [
            drawn[0].id if (drawn := before[index].drawn) else 0
            for index in layout.followed.tolist()
        ]
        states = self._decoder.forward(batch, cache) if len(batch.tokens) else ()
        logits = self._decoder.logits(states)
        if layout.decoding:
            return [*map(self._sample_one, layout.chunks, logits)]
        results = [self._sample(chunk, logits) for chunk in layout.chunks]
        for index, error in layout.errors.items():
            results[index] = ChunkResult(error=error)
        return results

    def _sample_one(self, chunk: Chunk, logits: Floats) -> ChunkResult:
        try:
            return ChunkResult((self._draw(Distribution(logits), chunk, chunk.draws[0]),))
        except (SamplingError, IndexError) as error:
            return _undrawn(error)

    def _sample(self, chunk: Chunk, logits: Iterator[Floats]) -> ChunkResult:
        """Take all of this chunk's rows from `logits`, even after an error: the next's follow."""
        scored, last = len(chunk.scored), len(chunk.tokens) - 1
        scores: list[Token] = []
        drawn: list[Token] = []
        failed = None
        for row in (*range(scored), last) if chunk.draws and scored <= last else range(scored):
            row_logits = next(logits)
            try:
                distribution = Distribution(row_logits)
                if row < scored:
                    scores.append(
                        distribution.score(chunk.scored[row], chunk.sampling.logprobs or 0)
                    )
                if row == last:
                    for draw in chunk.draws:
                        drawn.append(self._draw(distribution, chunk, draw))
            except (SamplingError, IndexError) as error:
                failed = _undrawn(error)
        return failed or ChunkResult(tuple(drawn), tuple(scores))

    def _draw(self, distribution: Distribution, chunk: Chunk, draw: Draw) -> Token:
        sampling = chunk.sampling
        if chunk.follows is not None and sampling.reads_history:
            last = tuple(token.id for token in self._before[chunk.follows].drawn[:1]) or (0,)
            draw = Draw(draw.choice, draw.prompt, draw.generated[:-1] + last)
        allowed = self._grammars.allowed(sampling, draw) if sampling.grammar else None
        return distribution.draw(sampling, draw, allowed)


def _undrawn(error: SamplingError | IndexError) -> ChunkResult:
    if isinstance(error, IndexError):
        return ChunkResult(error=failure("a token is outside the vocabulary"))
    return ChunkResult(error=str(error))


def _failed(error: Exception) -> ChunkResult:
    return ChunkResult(error=failure(str(error).partition("\n")[0] or type(error).__name__))
