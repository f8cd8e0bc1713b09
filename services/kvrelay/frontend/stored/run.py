"""One frontend's time as the holder of a background response. Pure."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Literal, Protocol

from kvrelay.frontend.dispatch.prompt import Prompt, Resume
from kvrelay.frontend.errors import ApiError
from kvrelay.frontend.stored.keeper import Lease
from kvrelay.frontend.stored.log import Computed, Drawn, Ending, Entry
from kvrelay.protocol.sampling import MIN_LOGPROB, Finish, Token


class Reader(Protocol):
    """Makes an answer of a log's entries."""

    def add(self, entry: Entry) -> bool:
        """True if the answer ends with this entry."""

    def ending(self, error: ApiError | None) -> Ending: ...


class Run:
    """The cluster's Listener for the response. It adds what it hears to the log."""

    def __init__(
        self,
        lease: Lease,
        prompt: Prompt,
        reader: Reader,
        earlier: Iterable[Entry],
        fingerprint: Callable[[], str | None],
    ) -> None:
        """This replays `earlier`, and touches nothing but `reader`: any thread may call it.

        `fingerprint` gives that of the workers that have just computed the prompt.
        """
        self._lease = lease
        self._reader = reader
        self._fingerprint = fingerprint
        computed, generated, over = None, [], False
        for entry in earlier:
            over |= reader.add(entry)
            if isinstance(entry, Computed):
                computed = entry
            elif isinstance(entry, int | Drawn):
                generated.append(entry if isinstance(entry, int) else entry.token.id)
        if computed:
            prompt = replace(prompt, resume=Resume(tuple(generated), computed.fingerprint))
        self.prompt = None if over else prompt
        """What to submit. None if all that the log lacks is `on_end`."""

    @property
    def ended(self) -> bool:
        return self._lease.ending_at is not None

    def stop(self, order: Literal["cancel", "full"]) -> None:
        """Once the table has the ending, the lease is dropped, and the request with it."""
        if order == "cancel":
            self.on_end(ApiError(409, "The response was cancelled.", code="aborted"))
        else:
            self.on_end(no_room())

    def on_prompt(self, prompt_index: int, cached_tokens: int, scores: tuple[Token, ...]) -> None:
        self._add(Computed(cached_tokens, self._fingerprint()))

    def on_token(self, prompt_index: int, choice: int, token: Token, finish: Finish | None) -> bool:
        if token.logprob is None:
            return self._add(token.id if finish is None else Drawn(token, finish))
        top = tuple((rival, max(logprob, MIN_LOGPROB)) for rival, logprob in token.top)
        return self._add(Drawn(Token(token.id, max(token.logprob, MIN_LOGPROB), top), finish))

    def on_drafts(self, accepted: int, rejected: int) -> None:
        """They stay out of the log, whose events are a function of the tokens."""

    def on_end(self, error: ApiError | None) -> None:
        if not self.ended:
            self._lease.append(self._reader.ending(error))

    def _add(self, entry: Entry) -> bool:
        self._lease.append(entry)
        return self._reader.add(entry)


def no_room() -> ApiError:
    message = "There is no room to store the response: see --response-store-mb."
    return ApiError(429, message, code="response_store_full")
