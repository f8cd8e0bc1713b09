"""A small model that drafts for the chunks which ask, just before their step runs.

It draws with each request's own seed, choice and positions, so where the two models agree on the
odds they also agree on the token. Whatever it does or fails to do changes only the speed.
"""

import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq

import numpy as np
import torch
from msgspec.structs import replace

from kvrelay.kernels.ops import Indices
from kvrelay.loading.draft_model import ROWS_PER_STREAM, DraftModel
from kvrelay.protocol.sampling import Sampling, Token
from kvrelay.runner.arrays import indices
from kvrelay.runner.draft_odds import Kind, Odds, Pace
from kvrelay.runner.draft_slots import Slot, Slots
from kvrelay.runner.grammar import Grammars
from kvrelay.runner.runner import Runner
from kvrelay.scheduling.step import Ask, Chunk, Draw, Save, Step

log = logging.getLogger(__name__)

_GUESS_ROWS = ROWS_PER_STREAM // 2
"""How much of the lookup's guess the first pass checks. So few rows cost it next to nothing."""
_PROBE_STEPS = 16
"""While drafts do not pay, every so many steps still try one, to notice when they do."""
_CATCH_UP_PER_ANSWER = 2
"""Catching up may take this many times the arithmetic of the rest of the answer, and no more.
Its rows come many to a pass, where the answer's each wait for all the model's weights."""


@dataclass(slots=True)
class _Stream:
    """What is remembered of the stream in a slot."""

    key: tuple[int, int]
    sampling: Sampling
    """The request's, with each token's logprob and without a grammar."""
    failed: bool = False
    step: int = 0
    length: int = 0
    """The step of its last ask, and how many tokens it had then."""
    drawn: list[tuple[int, Kind | None]] = field(default_factory=list)
    """What was drawn for that ask, with the last token even if it was too unlikely to send. What a
    grammar forced has no kind."""


@dataclass(slots=True)
class _Draft:
    """One chunk's, as it grows."""

    index: int
    chunk: Chunk
    ask: Ask
    slot: Slot
    stream: _Stream
    view: Indices
    most: int
    tokens: tuple[int, ...] = ()
    chances: list[float] = field(default_factory=lambda: [1.0])
    """That the first so many of `tokens` are accepted, from none to all."""
    read: int = 0
    """How many of `tokens` the model has read."""
    passes: int = 0


class ModelDrafter:
    """It belongs to the thread that launches steps."""

    def __init__(self, model: DraftModel, clock: Callable[[], float] = time.perf_counter) -> None:
        """Load the model, or raise StartupError."""
        self.runner = Runner(model.settings)
        log.info("drafting with %s: %s", model.settings.model, self.runner.model.description)
        self._model, self._clock = model, clock
        cache, context_len = self.runner.cache, self.runner.model.context_len
        self._slots = Slots(cache.layout.footprint(0), cache.num_blocks, context_len)
        self._streams: dict[Slot, _Stream] = {}
        self._odds, self._pace = Odds(), Pace()
        self._step = 0
        self._began_s, self._chunks_before = 0.0, 0
        """Of the last step that asked."""

    @property
    def held_bytes(self) -> int:
        """For sizing the KV pool. A host's free memory shows all but its KV, which is untouched."""
        cache = self.runner.cache.tensor
        return torch.cuda.memory_reserved(cache.device) if cache.is_cuda else cache.nbytes

    def fill(self, step: Step, grammars: Grammars) -> Step:
        """Answer the asks. A chunk for which nothing could be drawn keeps the lookup's guess."""
        self._step += 1
        if not any(chunk.ask for chunk in step.chunks):
            return step
        drafts = self._begin(step.chunks)
        pass_tokens = self._pace.pass_tokens()
        if self._gain(drafts) >= pass_tokens or self._step % _PROBE_STEPS == 0:
            growing = self._run(self._first_pass(drafts, step.chunks), grammars)
            while growing and self._gain(growing) >= pass_tokens:
                growing = self._run([(each, self._next_chunk(each)) for each in growing], grammars)
        chunks = [replace(chunk, ask=None) if chunk.ask else chunk for chunk in step.chunks]
        for draft in drafts:
            if draft.stream.drawn:
                open_rows = draft.chunk.draft_rows - len(draft.tokens)
                chunks[draft.index] = replace(
                    chunks[draft.index], drafts=draft.tokens, open_rows=open_rows
                )
        return replace(step, chunks=tuple(chunks))

    def _begin(self, chunks: Sequence[Chunk]) -> list[_Draft]:
        """Find each ask's slot, and learn how the last drafts fared."""
        drafts, advances = [], []
        for index, chunk in enumerate(chunks):
            if (ask := chunk.ask) is None:
                continue
            view = self._slots.view(ask.tokens)
            if (slot := self._slots.claim(ask, view, self._step)) is None:
                continue
            stream = self._streams.get(slot)
            if stream is None or stream.key != ask.stream:
                sampling = replace(chunk.sampling, logprobs=0, grammar="")
                stream = self._streams[slot] = _Stream(ask.stream, sampling)
            elif stream.step == self._step - 1:
                advances.append(len(ask.tokens) - stream.length - 1)
            for (token, kind), real in zip(stream.drawn, ask.tokens[stream.length :], strict=False):
                if kind:
                    self._odds.learn(kind, token == real)
                if token != real:
                    break
            stream.step, stream.length, stream.drawn = self._step, len(ask.tokens), []
            most = min(chunk.draft_rows, self._slots.context_len + 1 - len(view))
            if most and not stream.failed:
                drafts.append(_Draft(index, chunk, ask, slot, stream, view, most))
        now_s = self._clock()
        if advances:
            self._pace.add_step(now_s - self._began_s, self._chunks_before + sum(advances))
        self._began_s, self._chunks_before = now_s, len(chunks)
        if self._slots.copies:
            self.runner.run(Step((), tuple(self._slots.copies)))
            self._slots.copies.clear()
        return drafts

    def _gain(self, drafts: Sequence[_Draft]) -> float:
        """The tokens that one more pass is expected to add, less the cost of verifying them."""
        return sum(
            max(
                0,
                self._odds.of_next(each.chunk.sampling.greedy) * each.chances[-1]
                - each.ask.least_chance,
            )
            for each in drafts
        )

    def _first_pass(
        self, drafts: list[_Draft], step: Sequence[Chunk]
    ) -> list[tuple[_Draft, Chunk]]:
        """Read the tokens that each slot lacks, and draw a first draft where that is all of them.

        Catching up shares the pause that the step's prompts may cause, the shortest backlog first.
        """
        settings, cheapness = self._model.settings, self._model.cheapness
        prompt_rows = sum(len(chunk.tokens) for chunk in step if len(chunk.tokens) > 1)
        spare = settings.max_num_batched_tokens - settings.max_num_seqs * ROWS_PER_STREAM
        spare = max(0, spare - int(prompt_rows * cheapness))
        planned = []
        for draft in sorted(drafts, key=lambda each: len(each.view) - len(each.slot.tokens)):
            slot, start = draft.slot, len(draft.slot.tokens)
            backlog, own_rows = len(draft.view) - start, ROWS_PER_STREAM - _GUESS_ROWS
            to_come = draft.chunk.sampling.max_tokens - draft.chunk.draws[0].position
            if backlog > own_rows + _CATCH_UP_PER_ANSWER * cheapness * to_come:
                continue
            end = start + min(backlog, own_rows + spare)
            spare -= max(0, end - start - own_rows)
            tokens = tuple(draft.view[start:end].tolist())
            chunk = Chunk(tokens, start, slot.table, draft.stream.sampling)
            if end == len(draft.view):
                guess = (
                    () if slot.states else draft.chunk.drafts[: min(_GUESS_ROWS, draft.most - 1)]
                )
                chunk = replace(chunk, draws=draft.chunk.draws, drafts=guess)
            if slot.states:
                slot.states[:2] = written, read = slot.states[1::-1]
                chunk = replace(chunk, state=read, saves=(Save(end, written),))
            slot.tokens = draft.view[:end]
            planned.append((draft, chunk))
        return planned

    def _next_chunk(self, draft: _Draft) -> Chunk:
        slot, count, (first,) = draft.slot, draft.passes, draft.chunk.draws
        draw = Draw(first.choice, first.prompt, first.generated + draft.tokens, first.left_out)
        start, end = len(draft.view) + draft.read, len(draft.view) + len(draft.tokens)
        chunk = Chunk(draft.tokens[draft.read :], start, slot.table, draft.stream.sampling, (draw,))
        if not slot.states:
            return chunk
        # The first state stays at the known tokens, since any of the drafts may be wrong.
        read = slot.states[1 + count % 2] if count > 1 else slot.states[0]
        return replace(chunk, state=read, saves=(Save(end, slot.states[2 - count % 2]),))

    def _run(self, planned: list[tuple[_Draft, Chunk]], grammars: Grammars) -> list[_Draft]:
        """One pass. Returns the drafts that may grow further."""
        if not planned:
            return []
        began_s = self._clock()
        results = self.runner.run(Step(tuple(chunk for _, chunk in planned)))
        if all(len(chunk.tokens) <= 2 for _, chunk in planned):
            self._pace.passes_s.append(self._clock() - began_s)
        growing = []
        for (draft, chunk), result in zip(planned, results, strict=True):
            slot = draft.slot
            if result.error:
                log.info("the draft model failed on a stream: %s", result.error)
                draft.stream.failed, slot.tokens = not result.retry, slot.tokens[:0]
            elif result.drawn:
                known = len(draft.tokens)
                read = draft.tokens + chunk.drafts[: len(result.drawn) - 1]
                draft.read, draft.passes = len(read), draft.passes + 1
                grows = all(self._extend(draft, token) for token in result.drawn)
                if draft.chunk.sampling.grammar:
                    grows = _obey(draft, grammars, known, grows=grows)
                if not slot.states:
                    slot.tokens = np.concatenate((draft.view, indices(read)))
                if grows:
                    growing.append(draft)
        return growing

    def _extend(self, draft: _Draft, token: Token) -> bool:
        """Add a token if it is worth its row. Returns whether another may follow."""
        sampling, tokens = draft.chunk.sampling, (*draft.tokens, token.id)
        looked_up = tokens == draft.chunk.drafts[: len(tokens)]
        kind = Kind.of(math.exp(token.logprob or 0), greedy=sampling.greedy, looked_up=looked_up)
        draft.stream.drawn.append((token.id, kind))
        chance = draft.chances[-1] * self._odds.of(kind)
        # No row need follow a stop token, and one from the draft model's padding has no row at all.
        usable = token.id not in sampling.stop_token_ids and token.id < self._model.vocab_size
        if not usable or chance < draft.ask.least_chance:
            return False
        draft.tokens = tokens
        draft.chances.append(chance)
        return len(tokens) < draft.most


def _obey(draft: _Draft, grammars: Grammars, checked: int, *, grows: bool) -> bool:
    """Cut what the grammar forbids, and add what it forces. Returns whether more may follow."""
    guesses, grammar, (draw,) = draft.tokens, draft.chunk.sampling.grammar, draft.chunk.draws
    draft.tokens = grammars.drafts(grammar, draw.generated, guesses, draft.most, checked)
    if draft.tokens == guesses:
        return grows
    kept = sum(takewhile(bool, map(eq, guesses, draft.tokens)))
    forced = draft.tokens[kept:]
    draft.chances[kept + 1 :] = [draft.chances[kept]] * len(forced)
    draft.stream.drawn[kept:] = [(token, None) for token in forced]
    draft.read = min(draft.read, kept)
    return bool(forced) and len(draft.tokens) < min(draft.most, draft.read + ROWS_PER_STREAM + 1)
