"""What a dialect implements."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kvrelay.frontend.errors import ApiError
from kvrelay.frontend.fields import Body, Json
from kvrelay.frontend.generation import Generation, Update, Usage
from kvrelay.frontend.text.model import ServedModel


class Encoder(ABC):
    """Writes one request's reply: `whole`, or else `start`, each `update` and `end`.

    It gets each update once and in order, so it may keep state. Calls never overlap, but may come
    on any thread. A stream's methods return any number of server-sent events, or none.
    """

    request_id: str
    stream: bool
    fingerprint: Callable[[], str | None] = staticmethod(lambda: None)
    """Gives that of the request's workers. Until there is a token, a retry may change it."""

    @abstractmethod
    def whole(self, updates: Sequence[Update], usage: Usage) -> bytes: ...

    def start(self, usage: Usage) -> bytes:
        """The request is on workers, and its prompts may not be computed yet."""
        return b""

    @abstractmethod
    def update(self, update: Update, usage: Usage) -> bytes:
        """Runs for every streamed token, so it has to be cheap."""

    def keep_alive(self) -> bytes:
        """The stream has been silent for `limits.KEEP_ALIVE_S`, or up to twice that."""
        return b""

    @abstractmethod
    def end(self, error: ApiError | None, usage: Usage) -> bytes:
        """SDKs take a clean close for success, so a failure has to be an event."""


@dataclass(frozen=True, slots=True)
class Dialect:
    path: str
    """Its POST route. Errors at this path, and at those below it, get its `error_body`."""
    parse: Callable[[ServedModel, Json], tuple[Generation, Encoder]]
    """May run on any thread."""
    needs_grammar: Callable[[Json], bool]
    """Whether `parse` may wait for a grammar to compile. It sees fields that are not checked."""
    error_body: Callable[[ApiError], Json]
    bodies: tuple[type[Body], ...] = ()
    """What `parse` reads the fields as. /openapi.json is made from them."""
    id_header: str = ""
    """Where its clients look for a reply's id, if not in x-request-id."""


def new_id(prefix: str, separator: str = "-") -> str:
    """Unguessable, because whoever knows a request's id can abort it."""
    return f"{prefix}{separator}{secrets.token_hex(16)}"
