"""Hear a Generation's tokens from the cluster, and turn them into events.

This runs as tokens arrive, not as the client reads, so a stop string ends generation at once. A
streamed and a whole reply are made of the same updates, which is why they agree.
"""

import asyncio
import logging
from collections.abc import Callable
from copy import copy

from kvrelay.frontend.errors import ApiError
from kvrelay.frontend.generation import End, Event, Generation, Text, Update, Usage
from kvrelay.frontend.limits import MAX_UNREAD_ENTRIES, MAX_UNREAD_ENTRIES_PER_CHOICE
from kvrelay.frontend.memory import Claim
from kvrelay.frontend.text import backlog
from kvrelay.frontend.text.formats import OutputParser, has_reasoning, markers_of
from kvrelay.frontend.text.stops import AnswerStops, SpecialStops, StopMatcher
from kvrelay.frontend.text.vocabulary import Detokenizer, Vocabulary
from kvrelay.protocol.sampling import Finish, Token

log = logging.getLogger(__name__)

_CLAIM_STEP_ENTRIES = 256
"""The queue grows by this, and by 16 for each choice, before its claim is renewed."""

WriteNow = Callable[[Update], bool]
"""Sends an update to the client, or returns False if it cannot now. Must not block or raise."""


class _Choice:
    """The stages that a choice's tokens pass: detokenizer, stops, parser, answer_stops."""

    __slots__ = (
        "answer_stops",
        "chars",
        "detokenizer",
        "min_tokens",
        "parser",
        "stand_ins",
        "stops",
    )

    def __init__(
        self,
        generation: Generation,
        prompt_index: int,
        vocabulary: Vocabulary,
        first: "_Choice | None",
    ) -> None:
        """`first` is the generation's first choice, whose tables of stops the others share."""
        prompt, markup = generation.prompts[prompt_index], generation.markup
        echoes = generation.echoes
        markers = markers_of(markup) if markup else frozenset()
        self.detokenizer = Detokenizer(
            vocabulary,
            () if generation.new_turn else prompt.tokens,
            skip_special=generation.skip_special,
            markers=markers,
        )
        if prompt.sampling.grammar and not echoes:
            # A grammar starts at a whole character, and so never completes one of the prompt's.
            self.detokenizer.forget_prompt()
        self.stops: StopMatcher | SpecialStops | None = None
        self.answer_stops: AnswerStops | None = None
        self.stand_ins: dict[int, str] = {}
        if first is not None:
            self._share_stops(first)
        elif generation.stops:
            self._add_stops(generation, vocabulary, markers)
        self.parser = OutputParser(markup) if markup else None
        self.min_tokens = prompt.sampling.min_tokens
        self.chars = len(echoes[prompt_index].text) if echoes else 0

    def sibling(self, generation: Generation) -> "_Choice":
        """Another choice of the same prompt, made without reading the prompt again."""
        other = copy(self)
        other.detokenizer = self.detokenizer.copy()
        other.parser = OutputParser(generation.markup) if generation.markup else None
        other._share_stops(self)
        return other

    def _share_stops(self, first: "_Choice") -> None:
        self.stops = first.stops and first.stops.fork()
        self.answer_stops = first.answer_stops and first.answer_stops.fork()
        self.stand_ins = first.stand_ins

    def _add_stops(
        self, generation: Generation, vocabulary: Vocabulary, markers: frozenset[str]
    ) -> None:
        stops, keep_stop = generation.stops, generation.keep_stop
        specials = {i: vocabulary.label(i) for i in generation.special_stop_ids}
        if generation.markup and has_reasoning(generation.markup):
            # A stop that spells a marker is meant for the model's own text, reasoning included.
            spellings = [*markers, *specials.values()]
            stops = tuple(stop for stop in stops if any(each in stop for each in spellings))
            if others := tuple(sorted(set(generation.stops).difference(stops))):
                self.answer_stops = AnswerStops(others, keep_stop=keep_stop)
        if skipped := {i: text for i, text in specials.items() if self.detokenizer.skips(i)}:
            self.stops = SpecialStops(stops, skipped, keep_stop=keep_stop)
            self.stand_ins = self.stops.stand_ins
        elif stops:
            self.stops = StopMatcher(stops, keep_stop=keep_stop)


class Answer:
    """The cluster's Listener for one Generation. It queues updates for one reader to `take`.

    The queue is measured in entries: a token is one, and so is each of its top logprobs.
    """

    def __init__(
        self,
        generation: Generation,
        vocabulary: Vocabulary,
        *,
        stream: bool,
        when_ended: Callable[[], None],
    ) -> None:
        self._generation = generation
        self._n, self._with_tokens = generation.n, generation.logprobs or generation.keep_tokens
        self._stream = stream
        self._when_ended = when_ended
        prompts = generation.prompts
        self._choices: list[_Choice] = []
        for index in range(len(prompts)):
            choice = _Choice(generation, index, vocabulary, self._choices[0] if index else None)
            self._choices += [choice, *(choice.sibling(generation) for _ in range(1, self._n))]
        self._queue: list[Update] = []
        self._token_entries = self._echo_entries = 0
        self._max_entries = MAX_UNREAD_ENTRIES + MAX_UNREAD_ENTRIES_PER_CHOICE * len(self._choices)
        self._claim: Claim | None = None
        self._admitted_bytes = 0
        self._claimed_entries = self._step = _CLAIM_STEP_ENTRIES + 16 * len(self._choices)
        self._merged_updates = self._merged_entries = 0
        """How many updates at the queue's start are merged, and how many entries they were."""
        self._ready = False
        """Whether `take` would return at once."""
        self._wakeup: asyncio.Future[None] | None = None
        self._write_now: WriteNow | None = None
        """Set only while the reader waits at an empty queue, so that no update overtakes one."""
        self.usage = Usage(
            [len(prompt.tokens) for prompt in prompts], [0] * len(prompts), [0] * len(self._choices)
        )
        self.ended = False
        self.error: ApiError | None = None

    def draw_on(self, claim: Claim) -> None:
        """From now on the request fails with the claim's ApiError if it outgrows its share."""
        self._claim, self._admitted_bytes = claim, backlog.admitted_bytes(self._generation)
        claim.hold("answer", self._admitted_bytes)

    async def take(self, write_now: WriteNow | None = None) -> tuple[list[Update], int]:
        """Wait for any update if streaming, else for the end. Return the queue and its entries.

        Meanwhile a token that ends nothing goes to `write_now`, which costs less than waking the
        reader. An update that it refuses is the first of those returned.
        """
        if not self._ready:
            self._wakeup, self._write_now = asyncio.get_running_loop().create_future(), write_now
            try:
                await self._wakeup
            finally:
                self._wakeup = self._write_now = None
        return self.take_now()

    def take_now(self) -> tuple[list[Update], int]:
        taken = self._queue, self._token_entries + self._echo_entries
        self._queue, self._token_entries, self._echo_entries, self._ready = [], 0, 0, False
        return taken

    def interrupt(self) -> None:
        """Make `take` return, with nothing if need be."""
        self._wake_reader()

    def on_prompt(self, prompt_index: int, cached_tokens: int, scores: tuple[Token, ...]) -> None:
        self.usage.cached_tokens[prompt_index] = cached_tokens
        try:
            self._add_prompt(prompt_index, scores)
        except Exception as fault:
            raise _failed(fault) from None

    def _add_prompt(self, prompt_index: int, scores: tuple[Token, ...]) -> None:
        prompt, echoes = self._generation.prompts[prompt_index], self._generation.echoes
        ends = prompt.sampling.max_tokens == 0
        ranked = scores if prompt.sampling.rank_prompt else ()
        if not (echoes or ends or ranked):
            return
        first, text = prompt_index * self._n, ""
        tokens: tuple[Token, ...] = ()
        offsets: tuple[int, ...] = ()
        if echoes:
            echo = echoes[prompt_index]
            text = echo.text + (self._choices[first].detokenizer.flush() if ends else "")
            if self._with_tokens:
                tokens, offsets = (Token(prompt.tokens[0]), *scores), echo.offsets
        if echoes or ranked:
            # An echo arrives all at once and has a limit of its own, so it is not the reader's lag.
            entries_per_token = 1 + (prompt.sampling.logprobs or 0)
            self._echo_entries += self._n * len(prompt.tokens) * entries_per_token
        events: list[Event] = [Text(text)] if text else []
        if ends:
            events.append(End("length"))
        for index in range(first, first + self._n):
            self._queue.append(Update(index, events, 0, tokens, offsets, ranked))
        if self._stream:
            self._wake_reader()

    def on_token(self, prompt_index: int, choice: int, token: Token, finish: Finish | None) -> bool:
        if self._token_entries >= self._claimed_entries:
            self._make_room()
        index = prompt_index * self._n + choice
        state, counts = self._choices[index], self.usage.generated_tokens
        generated = counts[index] = counts[index] + 1

        try:
            text = "" if finish == "stop" else state.detokenizer.add(token.id)
            if finish is not None:
                text += state.detokenizer.flush()
            offset = state.chars
            state.chars += len(text)
            stop_string = None
            if state.stops is not None and generated > state.min_tokens:
                if token.id in state.stand_ins and finish != "stop":
                    text += state.stand_ins[token.id]
                text, stop_string = state.stops.feed(text, last=finish is not None)
                if stop_string:
                    finish = "stop"

            parser, end = state.parser, finish and End(finish, stop_string)
            cut_here = stop_string is not None
            if parser is None:
                events: list[Event] = [Text(text)] if text else []
            else:
                events = parser.feed(
                    text, last=finish is not None, cut=cut_here or finish == "length"
                )
                if parser.finished or (parser.called and finish == "stop"):
                    end, cut_here = End("calls", stop_string), cut_here or parser.finished
                if state.answer_stops is not None:
                    active = generated > state.min_tokens
                    events, stopped = state.answer_stops.feed(events, last=bool(end), active=active)
                    if stopped:
                        end, cut_here = stopped, True
        except Exception as fault:
            raise _failed(fault) from None
        if end:
            events.append(end)

        if self._with_tokens:
            update = Update(index, events, generated, (token,), (offset,))
        else:
            update = Update(index, events, generated)
        if end is None and self._write_now and self._write_now(update):
            return False
        self._queue.append(update)
        self._token_entries += 1 + len(token.top)
        if self._stream:
            self._wake_reader()
        return cut_here

    def on_drafts(self, accepted: int, rejected: int) -> None:
        self.usage.accepted_drafts += accepted
        self.usage.rejected_drafts += rejected

    def on_end(self, error: ApiError | None) -> None:
        self.ended, self.error = True, error
        self._wake_reader()
        self._when_ended()

    def _make_room(self) -> None:
        entries = self._token_entries
        self._claimed_entries = entries + self._step
        if self._stream:
            if entries >= self._max_entries:
                raise ApiError(
                    408, "The client fell too far behind its stream.", code="slow_reader"
                )
            self._claimed_entries = min(self._claimed_entries, self._max_entries)
        elif not (self._with_tokens or self._echo_entries):
            self._queue[self._merged_updates :] = backlog.merged(
                self._queue[self._merged_updates :]
            )
            self._merged_updates, self._merged_entries = len(self._queue), entries
        if self._claim:
            size_bytes = backlog.MERGED_TOKEN_BYTES * self._merged_entries
            size_bytes += backlog.ENTRY_BYTES * (self._claimed_entries - self._merged_entries)
            self._claim.hold("answer", self._admitted_bytes + size_bytes)

    def _wake_reader(self) -> None:
        if self._wakeup and not self._wakeup.done():
            self._wakeup.set_result(None)
        self._ready, self._write_now = True, None


def _failed(fault: Exception) -> ApiError:
    """Any other exception would escape the cluster's callback, and stop the frontend."""
    log.error("cannot read an answer", exc_info=fault)
    return ApiError(500, "The server failed to read the model's answer.", code="generation_failed")
