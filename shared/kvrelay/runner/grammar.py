"""Which tokens a grammar allows next. The answer is a function of the tokens so far.

So a handoff, a preemption or a failover needs to carry nothing but the tokens. The caches here
only spare the usual step from reading them all again.
"""

import threading
import time
from collections import OrderedDict, deque
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from itertools import takewhile
from pathlib import Path

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from kvrelay.loading.tokenizer import tokenizer_json
from kvrelay.models.config import ModelCard
from kvrelay.protocol.sampling import Sampling
from kvrelay.runtime.recent import Recent
from kvrelay.runtime.settings import DEFAULT_MEMORY_BUDGET_MB
from kvrelay.scheduling.step import MAX_DRAFTS, Chunk, Draw

MAX_COMPILED = 256
MAX_CURSORS = 1024
"""More than the sequences of a step. Beyond it, each step would read all its tokens again."""
BYTES_PER_CPU_S = 400 * 2**20
"""llguidance builds a lexer's states as it meets them, and does not tell their size. So a grammar
is charged for its time, at twice the rate at which the fastest-growing regex that we know grows."""
_DRAFT_MASKS_S = 0.005
"""How long the masks of one chunk's drafts may take, since the other streams wait for them."""
_BOOKMARK_STEPS = 8
"""A bookmark grows with its answer, and nothing says when that has ended. So it lasts this many
steps, which lets a stream sit out a few."""
_IDLE_S = 2.0
_REBUILD_FACTOR = 4
"""A grammar in use is dropped only once its masks took this many times what rebuilding takes."""

# Verbose errors would quote the grammar and the answer. Precomputing walks the vocabulary, which
# the frontend's trial of the grammar has not timed. A whole vocabulary needs more fuel than the
# trial's single bytes, which get the default.
_LIMITS = LLParserLimits(
    verbose_errors=False, precompute_large_lexemes=False, step_lexer_fuel=2_000_000
)
_NO_FORCING = '%llguidance {"no_forcing": true}\n'
_DEAD_END = "no token continues it"


class GrammarError(Exception):
    """No token can be drawn, here or on any other worker."""


class _Compiled:
    """A grammar's matchers. They share one lexer, whose memory is freed only with them all."""

    def __init__(self, start: LLMatcher, built_s: float) -> None:
        self.start = start
        """It has read no token, and is only ever copied."""
        self.cursors: Recent[tuple[int, ...], LLMatcher] = Recent(MAX_CURSORS)
        """Tokens -> a matcher that has read them."""
        self.bookmarks: dict[tuple[int, ...], LLMatcher] = {}
        """The same, for copies that stay behind while a cursor reads drafts that may be wrong."""
        self.last_mask_s = 0.0
        self.built_s, self.masked_s = built_s, 0.0
        """CPU time spent on compiling and on reading whole answers, and on everything else."""
        self.used_at_s = time.monotonic()

    def advance(self, tokens: tuple[int, ...]) -> LLMatcher:
        """Take a matcher out of the cache, so that a failure leaves no half-moved one there."""
        if (matcher := self.cursors.pop(tokens, None)) is not None:
            return matcher
        if (matcher := self.cursors.pop(tokens[:-1], None)) is not None:
            return _read(matcher, tokens[-1:])
        for known in sorted({*map(len, self.bookmarks)}, reverse=True):
            near = 0 <= len(tokens) - known <= MAX_DRAFTS + 1
            if near and (matcher := self.bookmarks.get(tokens[:known])) is not None:
                # It stays, since another choice may have the same tokens.
                return _read(matcher.deep_copy(), tokens[known:])
        started_s = time.thread_time()
        matcher = _read(self.start.deep_copy(), tokens)
        spent_s = time.thread_time() - started_s
        self.built_s, self.masked_s = self.built_s + spent_s, self.masked_s - spent_s
        return matcher


class Grammars:
    """`allowed`, `drafts` and `on_step` belong to one thread at a time, and the rest to any."""

    def __init__(
        self, folder: Path, card: ModelCard, budget_bytes: int = DEFAULT_MEMORY_BUDGET_MB * 2**20
    ) -> None:
        """`folder` is the checkpoint's."""
        self._vocab_size = card.vocab_size
        self._eos = card.eos_token_ids
        # Not left until it is needed: it holds the GIL for long enough to miss heartbeats.
        self._tokenizer = _read_tokenizer(folder / "tokenizer.json", card.vocab_size, self._eos)
        self._lock = threading.Lock()
        self._compiled: OrderedDict[str, _Compiled] = OrderedDict()
        """The one that was used longest ago comes first."""
        self._budget_s = budget_bytes / BYTES_PER_CPU_S
        self._unchecked_s = 0.0
        self._drafted: list[tuple[_Compiled, tuple[int, ...]]] = []
        """The cursors that the last step has left at the end of its drafts."""
        self._bookmarked: deque[list[tuple[_Compiled, tuple[int, ...]]]] = deque()
        """By step, the oldest first."""

    @property
    def problem(self) -> str | None:
        """Why no grammar works with this tokenizer, if that is so."""
        return self._tokenizer if isinstance(self._tokenizer, str) else None

    def is_prepared(self, grammar: str) -> bool:
        return self._find(grammar) is not None

    def prepare(self, grammar: str) -> None:
        """Compile a grammar, on any thread. If it is bad, `allowed` raises later."""
        if isinstance(self._tokenizer, LLTokenizer) and not self.is_prepared(grammar):
            self._compile(grammar)

    def allowed(self, sampling: Sampling, draw: Draw) -> NDArray[np.bool_]:
        """[vocab_size], for a draw whose `sampling` has a grammar. May raise GrammarError.

        Every EOS and stop token is allowed where the grammar may end. After an EOS that the
        request ignores, nothing else is.
        """
        grammar, tokens = sampling.grammar, draw.generated
        if tokens and tokens[-1] in self._eos:
            mask, may_end = np.zeros(self._vocab_size, np.bool_), True
        else:
            compiled = self._find(grammar) or self._compile(grammar)
            matcher, mask = self._next(compiled, tokens)
            if "lexer" in matcher.get_error():
                # Copies share a lexer and its budget, which another request may have used up.
                compiled = self._compile(grammar)
                matcher, mask = self._next(compiled, tokens)
            if self._forces_wrong_token(matcher, mask):
                unforced = _NO_FORCING + grammar
                mask = self._next(self._find(unforced) or self._compile(unforced), tokens)[1]
            if matcher.is_error():
                cause = matcher.get_error().partition("\n")[0]
                cause = _DEAD_END if cause.startswith("NoExtension") else cause
                raise GrammarError(f"the grammar cannot go on: {cause:.200}")
            if not matcher.is_stopped():
                compiled.cursors[tokens] = matcher
            may_end = matcher.is_accepting()
        if may_end:
            mask[[*self._eos, *sampling.stop_token_ids]] = True
        if not mask.any():
            raise GrammarError(f"the grammar cannot go on: {_DEAD_END}")
        return mask

    def drafts(
        self,
        grammar: str,
        tokens: tuple[int, ...],
        guesses: tuple[int, ...],
        most: int,
        checked: int = 0,
    ) -> tuple[int, ...]:
        """The leading guesses that may follow `tokens`, and then what the grammar forces.

        The first `checked` of them have come out of an earlier call.
        """
        if not (found := self._cursor(grammar, tokens)):
            return ()
        compiled, matcher = found[0], found[1].deep_copy()
        started_s = time.thread_time()
        if compiled.last_mask_s * most > _DRAFT_MASKS_S:
            most = int(_DRAFT_MASKS_S / compiled.last_mask_s)
        drafts = [*guesses[: matcher.try_consume_tokens([*guesses[:checked]])]]
        for token in takewhile(self._is_text, guesses[len(drafts) : most]):
            # The mask is stricter than the matcher, which takes any spelling of a forced text.
            allowed = matcher.compute_bitmask()[token // 8] >> token % 8 & 1
            if not (allowed and matcher.try_consume_tokens([token])):
                break
            drafts.append(token)
            if time.thread_time() - started_s > _DRAFT_MASKS_S:  # A quick mask foretells nothing.
                most = len(drafts)
                break
        if len(drafts) < most:
            drafts += takewhile(self._is_text, matcher.compute_ff_tokens())
        compiled.masked_s += time.thread_time() - started_s
        return tuple(drafts[:most])

    def on_step(self, chunks: Iterable[Chunk]) -> None:
        """Call this before a step's masks, so that a wrong draft leaves a matcher to go on from."""
        while self._drafted:
            compiled, tokens = self._drafted.pop()
            compiled.cursors.pop(tokens, None)
        if len(self._bookmarked) >= _BOOKMARK_STEPS:
            for compiled, tokens in self._bookmarked.popleft():
                compiled.bookmarks.pop(tokens, None)
        self._bookmarked.append([])
        for chunk in chunks:
            if chunk.drafts and chunk.sampling.grammar and chunk.draws:
                tokens = chunk.draws[0].generated
                if found := self._cursor(chunk.sampling.grammar, tokens):
                    compiled, matcher = found
                    compiled.bookmarks[tokens] = matcher.deep_copy()
                    self._bookmarked[-1].append((compiled, tokens))
                    self._drafted.append((compiled, tokens + chunk.drafts))

    def _is_text(self, token: int) -> bool:
        return token < self._vocab_size and token not in self._eos

    def _cursor(self, grammar: str, tokens: tuple[int, ...]) -> tuple[_Compiled, LLMatcher] | None:
        """A matcher that has read the tokens, and stays cached. What is wrong, `allowed` says."""
        if (compiled := self._find(grammar)) is None or (tokens and tokens[-1] in self._eos):
            return None
        try:
            matcher = compiled.advance(tokens)
        except GrammarError:
            return None
        if matcher.is_error():
            return None
        compiled.cursors[tokens] = matcher
        return compiled, matcher

    def _next(
        self, compiled: _Compiled, tokens: tuple[int, ...]
    ) -> tuple[LLMatcher, NDArray[np.bool_]]:
        started_s = time.thread_time()
        matcher = compiled.advance(tokens)
        masking_s = time.thread_time()
        mask = self._mask(matcher)
        compiled.last_mask_s = time.thread_time() - masking_s
        spent_s = masking_s + compiled.last_mask_s - started_s
        compiled.masked_s += spent_s
        self._unchecked_s += spent_s
        if self._unchecked_s > self._budget_s / 64:
            self._unchecked_s = 0.0
            self._trim()
        return matcher, mask

    def _trim(self) -> None:
        """Drop grammars until the rest fit: idle ones, and then those that have grown most.

        A grammar that is dropped while in use is built again, and gives the same masks.
        """
        with self._lock:
            held, idle_before_s = self._compiled.items(), time.monotonic() - _IDLE_S
            excess_s = sum(each.built_s + each.masked_s for _, each in held) - self._budget_s
            if excess_s <= 0:
                return
            idle = [grammar for grammar, each in held if each.used_at_s < idle_before_s]
            grown = sorted(
                (-each.masked_s, grammar)
                for grammar, each in held
                if each.masked_s > _REBUILD_FACTOR * each.built_s
            )
            for grammar in (*idle, *(grammar for _, grammar in grown)):
                if excess_s > 0 and (dropped := self._compiled.pop(grammar, None)):
                    excess_s -= dropped.built_s + dropped.masked_s

    def _mask(self, matcher: LLMatcher) -> NDArray[np.bool_]:
        """The tokens that continue the text."""
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        mask = np.unpackbits(bits, bitorder="little").view(np.bool_)
        assert isinstance(self._tokenizer, LLTokenizer)
        mask[self._tokenizer.eos_tokens] = False
        return mask[: self._vocab_size]

    def _forces_wrong_token(self, matcher: LLMatcher, mask: NDArray[np.bool_]) -> bool:
        """Where only one text can follow, llguidance allows only the tokenizer's token for it.

        If the text spells an added token, such as `<filename>`, that is one which it then rejects.
        """
        return np.count_nonzero(mask) == 1 and not matcher.validate_tokens([int(mask.argmax())])

    def _find(self, grammar: str) -> _Compiled | None:
        with self._lock:
            if compiled := self._compiled.get(grammar):
                self._compiled.move_to_end(grammar)
                compiled.used_at_s = time.monotonic()
            return compiled

    def _compile(self, grammar: str) -> _Compiled:
        if isinstance(self._tokenizer, str):
            raise GrammarError(f"grammars do not work with this tokenizer: {self._tokenizer:.200}")
        started_s = time.thread_time()
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)
        compiled = _Compiled(matcher, time.thread_time() - started_s)
        with self._lock:
            self._compiled[grammar] = compiled
            if len(self._compiled) > MAX_COMPILED:
                self._compiled.popitem(last=False)
        self._trim()
        return compiled


def _read(matcher: LLMatcher, tokens: tuple[int, ...]) -> LLMatcher:
    if matcher.try_consume_tokens(list(tokens)) < len(tokens) and not matcher.is_error():
        raise GrammarError("the grammar cannot go on: it does not match the answer so far")
    return matcher


def _read_tokenizer(file: Path, vocab_size: int, eos: tuple[int, ...]) -> LLTokenizer | str:
    """The tokenizer, or why there is none. Requests without a grammar must work all the same."""
    if not file.is_file():
        return f"the model has no {file.name}"
    read = partial(LLTokenizer, tokenizer_json(file), eos_token=list(eos) or None)
    with suppress(ValueError):
        return read(n_vocab=vocab_size)
    try:
        return read()  # It may have more tokens than the model, as Gemma 3 1B's has.
    except ValueError as error:
        return str(error)
