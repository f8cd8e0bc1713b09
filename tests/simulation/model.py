"""A toy model whose every KV slot depends on the whole prefix, and its answers with no cache.

Its first group of layers attends to everything. Other groups, and the blocks of its state, hold
values that follow from the first group's, and a wrong one spoils all that is computed from it.
Values are hashes of tuples of integers, which are the same in every process.
"""

from itertools import accumulate

from msgspec.structs import replace

from kvrelay.kv.footprint import NO_BLOCK
from kvrelay.protocol.sampling import Token
from kvrelay.scheduling.step import ChunkResult
from tests.simulation import drafts
from tests.simulation.violation import Violation

VOCAB_SIZE = 12
POISON = VOCAB_SIZE - 1
"""A chunk with this token gives an error. It is never drawn."""
_SPOILED = 1_000_003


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

    def __init__(self, num_blocks, footprint):
        self._footprint = footprint
        self._before = self._last = []
        self.memory = [[0] * footprint.block_size for _ in range(num_blocks)]

    def run(self, step):
        for source, target in step.copies:
            self.memory[target][:] = self.memory[source]
        self._before = self._last
        return self.rerun(step)

    def rerun(self, step):
        self._last = [self._run_any(self._resolve(self._fill(chunk))) for chunk in step.chunks]
        return self._last

    def _fill(self, chunk):
        def next_token(tokens, position):
            kv = _true_kv(chunk.sampling, tokens, chunk.long_rope)
            return _draw(kv, chunk.sampling, chunk.draws[0].choice, position).id

        return drafts.fill(chunk, next_token)

    def _run_any(self, chunk):
        if chunk.drafts:
            return drafts.verify(chunk, self._run_chunk, self._spoil)
        return self._run_chunk(chunk)

    def _spoil(self, chunk):
        row, slot = divmod(chunk.start, self._footprint.block_size)
        for group in range(self._footprint.groups):
            self._block(chunk, row, group)[slot] = drafts.REJECTED
        for block in (block for save in chunk.saves for block in save.blocks):
            self.memory[block][0] = drafts.REJECTED

    def _resolve(self, chunk):
        if chunk.follows is None:
            return chunk
        token, (draw,) = (self._before[chunk.follows].drawn[0].id,), chunk.draws
        if chunk.sampling.reads_history:
            draw = replace(draw, generated=draw.generated[:-1] + token)
        return replace(chunk, tokens=token, draws=(draw,))

    def _run_chunk(self, chunk):
        if POISON in chunk.tokens:
            return ChunkResult(error="the logits are not finite")
        sampling = chunk.sampling
        size, groups = self._footprint.block_size, self._footprint.groups
        kv = [value for block in chunk.blocks[::groups] for value in self.memory[block]]
        del kv[chunk.start :]
        value = kv[-1] if kv else _root(sampling, chunk.long_rope)
        if kv and any(self.memory[b][0] != _extend(value, i) for i, b in enumerate(chunk.state)):
            value = _SPOILED
        for token in chunk.tokens:
            kv.append(value := _extend(value, token))
            row, slot = divmod(len(kv) - 1, size)
            for group in range(groups):
                self._block(chunk, row, group)[slot] = _extend(value, group) if group else value
        if not self._windows_are_intact(chunk, kv):
            kv[-1] = self._block(chunk, row, 0)[slot] = _SPOILED
        for save in chunk.saves:
            for part, block in enumerate(save.blocks):
                self.memory[block][:] = [_extend(kv[save.length - 1], part)] * size
        if chunk.draws:
            tokens = chunk.draws[0].prompt + chunk.draws[0].generated
            # A chunk planned behind one that failed reads garbage. No client may get its token.
            known = kv if sampling.reads_history else kv[: len(tokens)]
            if POISON not in tokens and known != _true_kv(sampling, tokens, chunk.long_rope):
                raise Violation(f"wrong KV was read from blocks {chunk.blocks}")
        drawn = tuple(_draw(kv, sampling, d.choice, d.position) for d in chunk.draws)
        return ChunkResult(drawn, tuple(map(_score, kv[chunk.start :], chunk.scored)))

    def _windows_are_intact(self, chunk, kv):
        size = self._footprint.block_size
        return all(
            self._block(chunk, at // size, group)[at % size] == _extend(kv[at], group)
            for group, window in enumerate(self._footprint.windows)
            if window
            for at in range(max(0, chunk.start - window + 1), len(kv))
        )

    def _block(self, chunk, row, group):
        block = chunk.blocks[row * self._footprint.groups + group]
        if block == NO_BLOCK:
            raise Violation(f"a chunk at {chunk.start} has no block in row {row}")
        return self.memory[block]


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
