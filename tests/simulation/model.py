"""A toy model whose every KV slot depends on the whole prefix, and its answers with no cache.

Values are hashes of tuples of integers, which are the same in every process.
"""

from itertools import accumulate

from msgspec.structs import replace

from kvrelay.protocol.sampling import Token
from kvrelay.scheduling.step import ChunkResult
from tests.simulation.violation import Violation

VOCAB_SIZE = 12
POISON = VOCAB_SIZE - 1
"""A chunk with this token gives an error. It is never drawn."""


def _extend(value, token):
    return hash((value, token))


def _root(sampling, long_rope):
    # Scenarios set top_k from the cache salt, so KV that crosses salts is wrong KV.
    return 2 * sampling.top_k + long_rope


def _true_kv(sampling, tokens, long_rope):
    return list(accumulate(tokens, _extend, initial=_root(sampling, long_rope)))[1:]


def _draw(kv, sampling, choice, position):
    value = hash((*kv, sampling.seed, choice, position))
    return Token(value % POISON, -float(value % 1009))


def _score(value, token):
    return Token(token, -float(_extend(value, token) % 1009))


class Model:
    """One worker's KV memory, and the forward pass over it."""

    def __init__(self, num_blocks, block_size):
        self._block_size = block_size
        self._last = []
        self.memory = [[0] * block_size for _ in range(num_blocks)]

    def run(self, step):
        for source, target in step.copies:
            self.memory[target][:] = self.memory[source]
        self._last = [self._run_chunk(self._resolve(chunk)) for chunk in step.chunks]
        return self._last

    def _resolve(self, chunk):
        if chunk.follows is None:
            return chunk
        token, (draw,) = (self._last[chunk.follows].drawn[0].id,), chunk.draws
        if chunk.sampling.reads_history:
            draw = replace(draw, generated=draw.generated[:-1] + token)
        return replace(chunk, tokens=token, draws=(draw,))

    def _run_chunk(self, chunk):
        if POISON in chunk.tokens:
            return ChunkResult(error="the logits are not finite")
        sampling = chunk.sampling
        kv = [value for block in chunk.blocks for value in self.memory[block]][: chunk.start]
        for token in chunk.tokens:
            index, slot = divmod(len(kv), self._block_size)
            kv.append(_extend(kv[-1] if kv else _root(sampling, chunk.long_rope), token))
            self.memory[chunk.blocks[index]][slot] = kv[-1]
        if chunk.draws:
            tokens = chunk.draws[0].prompt + chunk.draws[0].generated
            # A chunk planned behind one that failed reads garbage. No client may get its token.
            known = kv if sampling.reads_history else kv[: len(tokens)]
            if POISON not in tokens and known != _true_kv(sampling, tokens, chunk.long_rope):
                raise Violation(f"wrong KV was read from blocks {chunk.blocks}")
        drawn = tuple(_draw(kv, sampling, d.choice, d.position) for d in chunk.draws)
        return ChunkResult(drawn, tuple(map(_score, kv[chunk.start :], chunk.scored)))


def _fresh_kv(sampling, tokens, long_rope_after):
    return _true_kv(sampling, tokens, len(tokens) > (long_rope_after or len(tokens)))


def reference_scores(prompt, long_rope_after):
    if not prompt.sampling.score_prompt:
        return ()
    return tuple(
        map(_score, _fresh_kv(prompt.sampling, prompt.tokens, long_rope_after), prompt.tokens[1:])
    )


def reference_answer(prompt, choice, long_rope_after):
    """Each token of a choice, with its finish reason."""
    sampling, answer = prompt.sampling, []
    tokens = list(prompt.tokens)
    for position in range(sampling.max_tokens):
        token = _draw(_fresh_kv(sampling, tokens, long_rope_after), sampling, choice, position)
        if token.id in sampling.stop_token_ids:
            return [*answer, (token, "stop")]
        answer.append((token, "length" if position == sampling.max_tokens - 1 else None))
        tokens.append(token.id)
    return answer
