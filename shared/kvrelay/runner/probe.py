"""A few made-up decode steps, on which two ways of running a step are compared at start-up.

Their streams are planned ahead and cross into a new block. They draw plainly, then with penalties,
filters and a bias, and then two of them carry drafts. Last comes a prompt, which replays no graph
of the forward pass, and so is compared but not timed.
"""

import math
from collections.abc import Callable, Sequence
from time import perf_counter

from msgspec.structs import replace

from kvrelay.loading.loader import LoadedModel
from kvrelay.protocol.sampling import Sampling, Token
from kvrelay.runner.graphs import buckets
from kvrelay.scheduling.step import Chunk, ChunkResult, Draw, Save, Step

Answers = list[list[ChunkResult]]
"""By step."""
Run = Callable[[Step], list[ChunkResult]]

_MOST_STREAMS = 256
_STEPS, _DRAFTS, _PROMPT_TOKENS = 5, 3, 3
_DRAFTED = 1
"""The token that is drafted. A bias makes it right, however the logits are rounded."""
_ROUNDING, _STRAY_SHARE = 0.25, 0.25
"""Two steps of a large bf16 logit; and the tokens that may differ by more, as when a near tie
between experts falls the other way."""

_PLAIN = Sampling(_STEPS + _DRAFTS, logprobs=0)
_ADJUSTED = replace(
    _PLAIN,
    temperature=4,
    top_k=4,
    top_p=0.9,
    repetition_penalty=1.5,
    frequency_penalty=-2,
    presence_penalty=-40,
    logit_bias=((0, 40.0),),
)
_DRAFTING = replace(_PLAIN, logit_bias=((_DRAFTED, 1e4),))


class Probe:
    """It uses the pool's first blocks, and so must run before any request does."""

    def __init__(self, model: LoadedModel, max_seqs: int) -> None:
        self._model = model
        self._footprint = footprint = model.cache.layout.footprint(model.step_tokens)
        end = min(footprint.block_size - 2 + _STEPS + _DRAFTS, model.context_len)
        self._start = max(0, end - _STEPS - _DRAFTS)
        rows = footprint.rows(self._start + _STEPS + _DRAFTS)
        self._blocks_each = rows * footprint.groups + 2 * footprint.state_blocks
        most = min(max_seqs, _MOST_STREAMS, model.cache.num_blocks // self._blocks_each)
        # With no padding, both ways multiply matrices of the same shapes, and so round alike.
        self.streams = max((size for size in buckets(max_seqs) if size <= most), default=0)
        """0 if the pool or the context is too small."""
        if model.context_len < _STEPS + _DRAFTS:
            self.streams = 0
        by_stream = [self._chunks(stream) for stream in range(self.streams)]
        self._steps = [
            Step(chunks if index < _STEPS - 1 else chunks[:2])
            for index, chunks in enumerate(zip(*by_stream, strict=True))
        ]

    def answers(self, run: Run) -> Answers:
        return self._run(run, self._steps)

    def seconds(self, run: Run) -> float:
        """The host's time and the device's, since each step is waited for. Infinite on failure."""
        started_s = perf_counter()
        answers = self._run(run, self._steps[:_STEPS])
        elapsed_s = perf_counter() - started_s
        return math.inf if first_error(answers) else elapsed_s

    def _run(self, run: Run, steps: Sequence[Step]) -> Answers:
        """The blocks are left as the pool began, so that every run finds the same."""
        try:
            return [run(step) for step in steps]
        finally:
            self._model.cache.tensor[: self.streams * self._blocks_each].zero_()

    def _chunks(self, stream: int) -> list[Chunk]:
        footprint, vocab_size = self._footprint, self._model.card.vocab_size
        own = tuple(range(stream * self._blocks_each, (stream + 1) * self._blocks_each))
        size = footprint.state_blocks
        states, table = (own[:size], own[size : 2 * size]), own[2 * size :]
        ids = tuple((7 + 11 * stream + 3 * at) % vocab_size for at in (0, 1, 1, *range(_STEPS)))
        prompt, chunks = ids[:1], []
        plain, adjusted = replace(_PLAIN, seed=stream), replace(_ADJUSTED, seed=stream)
        for step, sampling in enumerate((plain, plain, adjusted, adjusted, _DRAFTING)):
            drafts = (_DRAFTED,) * _DRAFTS if sampling is _DRAFTING else ()
            start = self._start + step
            end = start + 1 + len(drafts)
            chunk = Chunk(
                (ids[3 + step],),
                start,
                table[: footprint.rows(end) * footprint.groups],
                sampling,
                (Draw(0, prompt, ids[1 : 4 + step]),),
                follows=stream if step and not drafts else None,
                drafts=drafts,
                state=states[step % 2],
                saves=(Save(end, states[1 - step % 2]),) if size else (),
            )
            chunks.append(chunk)
        prompt = ids[:_PROMPT_TOKENS]
        blocks = table[::-1][: footprint.rows(len(prompt)) * footprint.groups]
        return [*chunks, Chunk(prompt, 0, blocks, plain, (Draw(0, prompt, ()),))]


def first_error(answers: Answers) -> str | None:
    return next((result.error for step in answers for result in step if result.error), None)


def same_bits(expected: Answers, found: Answers) -> bool:
    return expected == found and not first_error(found)


def close(expected: Answers, found: Answers) -> bool:
    if first_error(found):
        return False
    for steps in zip(expected, found, strict=True):
        theirs, ours = ([token for result in step for token in result.drawn] for step in steps)
        if len(ours) != len(theirs):
            return False
        if sum(map(_strays, theirs, ours)) > _STRAY_SHARE * len(ours):
            return False
    return True


def _strays(expected: Token, found: Token) -> bool:
    return (
        expected.id != found.id or abs((expected.logprob or 0) - (found.logprob or 0)) > _ROUNDING
    )
