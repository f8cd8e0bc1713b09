"""Which tokens a grammar allows next. The answer is a function of the tokens so far.

So a handoff, a preemption or a failover needs to carry nothing but the tokens. The caches here
only spare the usual step from reading them all again.
"""

import threading
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from kvrelay.loading.tokenizer import tokenizer_json
from kvrelay.models.config import ModelCard
from kvrelay.protocol.sampling import Sampling
from kvrelay.runtime.recent import Recent
from kvrelay.scheduling.step import Draw

MAX_COMPILED = 256
MAX_CURSORS = 1024
"""More than the sequences of a step. Beyond it, each step would read all its tokens again."""

# Verbose errors would quote the grammar and the answer. Precomputing walks the vocabulary, which
# the frontend's trial of the grammar has not timed.
_LIMITS = LLParserLimits(verbose_errors=False, precompute_large_lexemes=False)
_NO_FORCING = '%llguidance {"no_forcing": true}\n'
_DEAD_END = "no token continues it"


class GrammarError(Exception):
    """No token can be drawn, here or on any other worker."""


class Grammars:
    """`allowed` belongs to one thread at a time. The rest may be called on any."""

    def __init__(self, folder: Path, card: ModelCard) -> None:
        """`folder` is the checkpoint's."""
        self._vocab_size = card.vocab_size
        self._eos = card.eos_token_ids
        # Not left until it is needed: it holds the GIL for long enough to miss heartbeats.
        self._tokenizer = _read_tokenizer(folder / "tokenizer.json", card.vocab_size, self._eos)
        self._lock = threading.Lock()
        self._compiled: Recent[str, LLMatcher] = Recent(MAX_COMPILED)
        """Matchers that have read no token. They are only ever copied."""
        self._cursors: Recent[tuple[str, tuple[int, ...]], LLMatcher] = Recent(MAX_CURSORS)
        """(grammar, tokens) -> a matcher that has read those tokens."""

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
            matcher = self._advance(grammar, tokens)
            mask = self._mask(matcher)
            if "lexer" in matcher.get_error():
                # Copies share a lexer and its budget, which another request may have used up.
                matcher = _read(self._compile(grammar).deep_copy(), tokens)
                mask = self._mask(matcher)
            if self._forces_wrong_token(matcher, mask):
                unforced = _NO_FORCING + grammar
                fresh = (self._find(unforced) or self._compile(unforced)).deep_copy()
                mask = self._mask(_read(fresh, tokens))
            if matcher.is_error():
                cause = matcher.get_error().partition("\n")[0]
                cause = _DEAD_END if cause.startswith("NoExtension") else cause
                raise GrammarError(f"the grammar cannot go on: {cause:.200}")
            if not matcher.is_stopped():
                self._cursors[grammar, tokens] = matcher
            may_end = matcher.is_accepting()
        if may_end:
            mask[[*self._eos, *sampling.stop_token_ids]] = True
        if not mask.any():
            raise GrammarError(f"the grammar cannot go on: {_DEAD_END}")
        return mask

    def _advance(self, grammar: str, tokens: tuple[int, ...]) -> LLMatcher:
        """Take a matcher out of the cache, so that a failure leaves no half-moved one there."""
        if (matcher := self._cursors.pop((grammar, tokens), None)) is not None:
            return matcher
        if (matcher := self._cursors.pop((grammar, tokens[:-1]), None)) is not None:
            return _read(matcher, tokens[-1:])
        return _read((self._find(grammar) or self._compile(grammar)).deep_copy(), tokens)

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

    def _find(self, grammar: str) -> LLMatcher | None:
        with self._lock:
            if grammar in self._compiled:
                self._compiled.move_to_end(grammar)
            return self._compiled.get(grammar)

    def _compile(self, grammar: str) -> LLMatcher:
        if isinstance(self._tokenizer, str):
            raise GrammarError(f"grammars do not work with this tokenizer: {self._tokenizer:.200}")
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)
        with self._lock:
            self._compiled[grammar] = matcher
        return matcher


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
