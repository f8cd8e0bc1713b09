"""Drive a Runner by hand, as the scheduler would."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from harness.checkpoints import VOCAB_SIZE
from harness.gpu.sampling import agree
from kvrelay.protocol.sampling import Sampling, Token
from kvrelay.runner.runner import Runner
from kvrelay.runtime.settings import EngineSettings
from kvrelay.scheduling.step import Chunk, Draw, Save, Step

SAMPLING = Sampling(max_tokens=99, seed=5, logprobs=3)


def start(model: Path | str, **settings: Any) -> Runner:
    return Runner(EngineSettings(model=str(model), **({"threads": 1, "kv_blocks": 400} | settings)))


def random_tokens(count: int, seed: int = 0) -> tuple[int, ...]:
    """Ids from 10 up, which leaves the lower ones for a test's special purposes."""
    return tuple(np.random.default_rng(seed).integers(10, VOCAB_SIZE, count).tolist())


def whole_prompt(prompt: tuple[int, ...], blocks: Sequence[int], **fields: Any) -> Chunk:
    defaults = {"sampling": SAMPLING, "draws": (Draw(0, prompt, ()),)}
    return Chunk(prompt, 0, tuple(blocks), **(defaults | fields))


def follower(chunk: Chunk, follows: int | None, token: int = 0) -> Chunk:
    """The next token after a chunk: what chunk `follows` of the step before draws, or `token`."""
    (draw,) = chunk.draws
    draws = (Draw(draw.choice, draw.prompt, (*draw.generated, token)),)
    start = chunk.start + len(chunk.tokens)
    return Chunk((token,), start, chunk.blocks, chunk.sampling, draws, follows=follows)


def is_long(runner: Runner, tokens: tuple[int, ...]) -> bool:
    limit = runner.model.decoder.spec.long_rope_after
    return limit is not None and len(tokens) > limit


class Held:
    """A table, and two states that steps write in turn, out of these blocks."""

    def __init__(self, runner: Runner, blocks: range) -> None:
        footprint = runner.cache.layout.footprint(0)
        size, spare = footprint.state_blocks, blocks[2 * footprint.state_blocks :]
        self.table = tuple(spare[: len(spare) // footprint.groups * footprint.groups])
        self._states = tuple(blocks[:size]), tuple(blocks[size : 2 * size])

    def with_state(self, chunk: Chunk) -> Chunk:
        source, target = self._states
        self._states = target, source
        saves = (Save(chunk.start + len(chunk.tokens), target),)
        return replace(chunk, state=source, saves=saves) if target else chunk


def score(
    runner: Runner, tokens: tuple[int, ...], chunk_size: int, crowd: tuple[Chunk, ...] = ()
) -> list[Token]:
    """Score every token but the first, in the upper half of the pool. `crowd` joins every step."""
    held = Held(runner, range(runner.cache.num_blocks - 1, runner.cache.num_blocks // 2, -1))
    scores: list[Token] = []
    for at in range(0, len(tokens) - 1, chunk_size):
        end = at + chunk_size
        chunk = Chunk(
            tokens[at:end],
            at,
            held.table,
            SAMPLING,
            scored=tokens[at + 1 : end + 1],
            long_rope=is_long(runner, tokens),
        )
        results = runner.run(Step((*crowd[:1], held.with_state(chunk), *crowd[1:])))
        assert not any(result.error for result in results)
        scores += results[len(crowd[:1])].scores
    return scores


def generate(
    runner: Runner, prompt: tuple[int, ...], count: int, sampling: Sampling = SAMPLING
) -> list[Token]:
    held = Held(runner, range(runner.cache.num_blocks))
    drawn: list[Token] = []
    for _ in range(count):
        ids = tuple(token.id for token in drawn)
        new = ids[-1:] or prompt
        chunk = Chunk(
            new,
            len(prompt + ids) - len(new),
            held.table,
            sampling,
            (Draw(0, prompt, ids),),
            long_rope=is_long(runner, prompt),
        )
        (result,) = runner.run(Step((held.with_state(chunk),)))
        (token,) = result.drawn
        drawn.append(token)
    return drawn


def check_drafts(runner: Runner, sampling: Sampling, lengths: Sequence[int]) -> None:
    """A step gives a token for each right draft, up to the first wrong one, and then one more."""
    prompt = random_tokens(14)
    answer = generate(runner, prompt, max(lengths) + 2, sampling)
    ids = tuple(token.id for token in answer)

    def run(*chunks: Chunk) -> list[tuple[Any, ...]]:
        results = runner.run(Step(chunks))
        assert not any(result.error for result in results), results
        return [result.drawn for result in results]

    def same(tokens: Sequence[Token], expected: Sequence[Token]) -> bool:
        if "native" in runner.model.description:
            return list(tokens) == expected
        return all(agree(*pair) for pair in zip(tokens, expected, strict=True))

    neighbour = whole_prompt(random_tokens(3, seed=1), (0,))
    for right in lengths:
        for wrong in ((), (ids[right] ^ 1, ids[right + 1])):
            chunk = whole_prompt(prompt, (2, 1), sampling=sampling, drafts=ids[:right] + wrong)
            assert same(run(neighbour, chunk)[1], answer[: right + 1])
        # The wrong drafts' KV is still in the blocks.
        draw = Draw(0, prompt, ids[: right + 1])
        after = Chunk(ids[right : right + 1], len(prompt) + right, (2, 1), sampling, (draw,))
        assert same(run(after)[0], answer[right + 1 : right + 2])
