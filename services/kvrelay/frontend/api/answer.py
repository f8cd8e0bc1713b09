"""Hear a job's tokens from the cluster, and turn them into pieces of text.

This runs as tokens arrive, not as the client reads, so a stop string ends generation at once. A
streamed and a whole response are made of the same pieces, which is why they agree.
"""

import asyncio
from collections.abc import Callable, Sequence
from typing import Literal

from msgspec import Struct, structs

from kvrelay.frontend.api.job import Job
from kvrelay.frontend.api.limits import MAX_UNREAD_ENTRIES, MAX_UNREAD_ENTRIES_PER_CHOICE
from kvrelay.frontend.api.stops import StopMatcher
from kvrelay.frontend.api.structure.reader import CallDelta, MessageReader
from kvrelay.frontend.api.vocabulary import Detokenizer, Vocabulary
from kvrelay.frontend.errors import ApiError
from kvrelay.protocol.sampling import Finish, Token


class Piece(Struct, frozen=True, gc=False):
    """What a token or an echoed prompt adds to a choice. It becomes one event of a stream."""

    index: int
    """The choice's index in the response: prompt_index * n + choice."""
    text: str
    finish: Finish | Literal["tool_calls"] | None
    generated: int
    """How many tokens the choice has generated, with this piece."""
    tokens: Sequence[Token] = ()
    """Empty unless logprobs were asked for."""
    offsets: Sequence[int] = ()
    """Where each of `tokens` starts in the choice's whole text."""
    reasoning: str = ""
    calls: Sequence[CallDelta] = ()


PassOn = Callable[[Piece], bool]
"""Says whether it has dealt with the piece. Must not block or raise."""


class _Choice:
    __slots__ = ("chars", "detokenizer", "generated", "min_tokens", "reader", "stops")

    def __init__(self, job: Job, prompt_index: int, vocabulary: Vocabulary) -> None:
        prompt = job.prompts[prompt_index]
        self.detokenizer = Detokenizer(
            vocabulary, prompt.tokens, skip_special=job.skip_special, keep_markers=bool(job.markup)
        )
        if prompt.sampling.grammar and not job.echoes:
            # A grammar starts at a whole character, and so never completes one of the prompt's.
            self.detokenizer.forget_prompt()
        self.reader = MessageReader(job.markup) if job.markup else None
        self.stops = StopMatcher(job.stops, keep_stop=job.keep_stop) if job.stops else None
        self.min_tokens = prompt.sampling.min_tokens
        self.generated = 0
        self.chars = len(job.echoes[prompt_index].text) if job.echoes else 0


class Answer:
    """The cluster's Listener for one job."""

    def __init__(self, job: Job, vocabulary: Vocabulary, when_ended: Callable[[], None]) -> None:
        self._job = job
        self._when_ended = when_ended
        self._choices = [
            _Choice(job, prompt_index, vocabulary)
            for prompt_index in range(len(job.prompts))
            for _ in range(job.n)
        ]
        self._pieces: list[Piece] = []
        self._has_news = False
        self._taker: asyncio.Future[None] | None = None
        self._pass_on: PassOn | None = None
        """Both are those of the `take` that waits, until there is news for it."""
        self._unread = 0
        self._max_unread = MAX_UNREAD_ENTRIES + MAX_UNREAD_ENTRIES_PER_CHOICE * len(self._choices)
        self._echo_entries = 0
        self.cached_tokens = [0] * len(job.prompts)
        self.ended = False
        self.error: ApiError | None = None

    @property
    def generated(self) -> int:
        return sum(choice.generated for choice in self._choices)

    async def take(self, pass_on: PassOn | None = None) -> tuple[list[Piece], int]:
        """Wait for news: any piece if streaming, else the end.

        Return the pieces not yet taken, and how many tokens and top logprobs are in them. While it
        waits, a token that ends nothing is offered to `pass_on`, which spares waking the caller.
        """
        if not self._has_news:
            self._taker, self._pass_on = asyncio.get_running_loop().create_future(), pass_on
            try:
                await self._taker
            finally:
                self._taker = self._pass_on = None
        taken = self._pieces, self._unread + self._echo_entries
        self._pieces, self._unread, self._echo_entries, self._has_news = [], 0, 0, False
        return taken

    def on_prompt(self, prompt_index: int, cached_tokens: int, scores: tuple[Token, ...]) -> None:
        job, prompt = self._job, self._job.prompts[prompt_index]
        self.cached_tokens[prompt_index] = cached_tokens
        finish: Finish | None = "length" if prompt.sampling.max_tokens == 0 else None
        if not job.echoes and finish is None:
            return
        first, text = prompt_index * job.n, ""
        tokens: tuple[Token, ...] = ()
        offsets: tuple[int, ...] = ()
        if job.echoes:
            echo = job.echoes[prompt_index]
            text = echo.text + (self._choices[first].detokenizer.flush() if finish else "")
            if job.logprobs:
                tokens, offsets = (Token(prompt.tokens[0]), *scores), echo.offsets
            # An echo arrives all at once and has a limit of its own, so it is not the reader's lag.
            self._echo_entries += job.n * len(prompt.tokens) * (1 + (prompt.sampling.logprobs or 0))
        for index in range(first, first + job.n):
            self._pieces.append(Piece(index, text, finish, 0, tokens, offsets))
        if job.stream:
            self._announce()

    def on_token(self, prompt_index: int, choice: int, token: Token, finish: Finish | None) -> bool:
        job = self._job
        if job.stream and self._unread >= self._max_unread:
            raise ApiError(408, "The client fell too far behind its stream.", code="slow_reader")
        index = prompt_index * job.n + choice
        state = self._choices[index]
        state.generated += 1

        text = "" if finish == "stop" else state.detokenizer.add(token.id)
        if finish is not None:
            text += state.detokenizer.flush()
        offset = state.chars
        state.chars += len(text)
        stopped = False
        if state.stops is not None and state.generated > state.min_tokens:
            text, stopped = state.stops.feed(text, last=finish is not None)
            if stopped:
                finish = "stop"

        if job.logprobs:
            piece = Piece(index, text, finish, state.generated, (token,), (offset,))
        else:
            piece = Piece(index, text, finish, state.generated)
        if state.reader is not None:
            piece = _read_markup(state.reader, piece)
            stopped = stopped or state.reader.full
        if piece.finish is None and self._pass_on and self._pass_on(piece):
            return stopped
        self._pieces.append(piece)
        self._unread += 1 + len(token.top)
        if job.stream:
            self._announce()
        return stopped

    def on_end(self, error: ApiError | None) -> None:
        self.ended, self.error = True, error
        self._announce()
        self._when_ended()

    def _announce(self) -> None:
        if self._taker and not self._taker.done():
            self._taker.set_result(None)
        self._has_news, self._pass_on = True, None


def _read_markup(reader: MessageReader, piece: Piece) -> Piece:
    reasoning, content, calls = reader.feed(piece.text, last=piece.finish is not None)
    ends_with_calls = reader.full or (reader.called and piece.finish == "stop")
    finish = "tool_calls" if ends_with_calls else piece.finish
    return structs.replace(piece, text=content, finish=finish, reasoning=reasoning, calls=calls)
