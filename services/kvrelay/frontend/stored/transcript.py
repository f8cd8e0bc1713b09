"""Reads a background response's entries as the events of the Responses API."""

from kvrelay.frontend.dialects.responses.encoder import ResponseEncoder
from kvrelay.frontend.errors import ApiError
from kvrelay.frontend.stored.log import Computed, Drawn, Ending, Entry, Head, Waiting
from kvrelay.frontend.text.answer import Answer
from kvrelay.frontend.text.vocabulary import Vocabulary
from kvrelay.protocol.sampling import Finish, Token


class Transcript:
    """The holder has one, to know where the answer ends, and so does each reader."""

    def __init__(self, head: Head, vocabulary: Vocabulary, starting_after: int | None) -> None:
        """With `starting_after` None, it writes no events."""
        assert head.plan
        generation = head.plan.generation
        self._answer = Answer(generation, vocabulary, stream=False, when_ended=lambda: None)
        self._encoder = ResponseEncoder(
            head.id,
            bytes(head.fields),
            head.plan.style,
            vocabulary,
            stream=starting_after is not None,
            background=True,
            starting_after=-1 if starting_after is None else starting_after,
        )
        self._events = bytearray(self._encoder.start(self._answer.usage))
        self.ended = False

    def add(self, entry: Entry) -> bool:
        """True if the answer ends with this entry."""
        match entry:
            case int():
                return self._add_token(Token(entry), None)
            case Drawn():
                return self._add_token(entry.token, entry.finish)
            case Computed():
                self._answer.on_prompt(0, entry.cached_tokens, ())
                self._events += self._encoder.begin()
            case Waiting():
                self._events += self._encoder.keep_alive()
            case Ending():
                self._events += self._encoder.last_event(entry.fields)
                self.ended = True
        return False

    def ending(self, error: ApiError | None) -> Ending:
        return Ending(fields=self._encoder.final_state(error, self._answer.usage))

    def take_events(self) -> bytes:
        events, self._events = self._events, bytearray()
        return bytes(events)

    def _add_token(self, token: Token, finish: Finish | None) -> bool:
        cut = self._answer.on_token(0, 0, token, finish)
        for update in self._answer.take_now()[0]:
            self._events += self._encoder.update(update, self._answer.usage)
        return cut or finish is not None
