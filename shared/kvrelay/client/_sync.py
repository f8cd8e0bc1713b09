"""The blocking form of the client."""

import contextlib
import threading
from collections.abc import Generator, Iterable, Iterator
from typing import Self, Unpack

import httpx

from kvrelay.client import _wire
from kvrelay.client._errors import KvrelayError, NotFound
from kvrelay.client._values import (
    Chunk,
    Completion,
    Options,
    Piece,
    Prompt,
    RequestRecord,
    SessionOptions,
)


class Client:
    """A frontend's sessions and requests. Any number of threads may share one, and its sessions.

    The URL and key default to OPENAI_BASE_URL and OPENAI_API_KEY. `timeout_s` is the longest
    silence to bear. No call is ever repeated, since a piece must not be applied twice.
    """

    def __init__(
        self, base_url: str | None = None, api_key: str | None = None, *, timeout_s: float = 600.0
    ) -> None:
        self._options = _wire.http_options(base_url, api_key, timeout_s)
        self._lock = threading.Lock()
        self._idle: list[httpx.Client] = []
        self._closed = False

    def create_session(self, **options: Unpack[SessionOptions]) -> "Session":
        return Session(self, _wire.parse(self._call(_wire.create_call(options)), _wire.Named).id)

    def session(self, session_id: str) -> "Session":
        """A session that exists, made through this frontend or another. This sends nothing."""
        return Session(self, session_id)

    def get_request(self, request_id: str) -> RequestRecord:
        """Where a completion, a chat request or a piece is, or how it ended."""
        return _wire.parse(self._call(_wire.request_call("GET", request_id)), RequestRecord)

    def abort(self, request_id: str) -> RequestRecord:
        """End a request. One that has already ended stays as it is."""
        return _wire.parse(self._call(_wire.request_call("DELETE", request_id)), RequestRecord)

    def close(self) -> None:
        """Calls that are under way run to their end."""
        with self._lock:
            self._closed, idle, self._idle = True, self._idle, []
        for http in idle:
            http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _call(self, call: _wire.Call) -> bytes:
        with self._borrow() as http:
            reply = http.request(call.method, call.path, content=call.body)
        _wire.check(reply)
        return reply.content

    def _stream(self, call: _wire.Call) -> Generator[Chunk, None, None]:
        with (
            self._borrow() as http,
            http.stream(call.method, call.path, content=call.body) as reply,
        ):
            if not reply.is_success:
                reply.read()
                _wire.check(reply)
            events = _wire.Events(reply)
            for data in reply.iter_bytes():
                yield from events.feed(data)
            events.end()

    @contextlib.contextmanager
    def _borrow(self) -> Iterator[httpx.Client]:
        """A connection pool for one call alone.

        A shared pool closes the connections that look idle or stale to one thread, and another
        thread may just have been given one of them.
        """
        with self._lock:
            if self._closed:
                raise RuntimeError("the client is closed")
            http = self._idle.pop() if self._idle else None
        http = http or httpx.Client(**self._options)
        try:
            with _wire.transport_errors(http.base_url):
                yield http
        finally:
            # No lock here: the collector may finish a dropped stream in a thread that holds it.
            self._idle.append(http)
            if self._closed:
                http.close()


class Session:
    """A context on the server. As a context manager, it is deleted at the end of the block."""

    def __init__(self, client: Client, session_id: str) -> None:
        self._client = client
        self.id = session_id

    def send(self, piece: Prompt | Piece, **options: Unpack[Options]) -> Completion:
        """Add a piece and generate after it. With `max_tokens=0`, only add it."""
        call = _wire.input_call(self.id, piece, options, stream=False)
        return _wire.completion(self._client._call(call))

    def stream(
        self, piece: Prompt | Piece, **options: Unpack[Options]
    ) -> Generator[Chunk, None, None]:
        """As `send`, a token at a time. Closing it before generation ends takes the piece back."""
        return self._client._stream(_wire.input_call(self.id, piece, options, stream=True))

    def feed(
        self, pieces: Iterable[Prompt | Piece], **options: Unpack[Options]
    ) -> Generator[Completion, None, None]:
        """Send each piece, and yield its answer before the next is asked for."""
        _wire.check_pieces(pieces)
        for piece in pieces:
            yield self.send(piece, **options)

    def feed_stream(
        self, pieces: Iterable[Prompt | Piece], **options: Unpack[Options]
    ) -> Generator[Chunk, None, None]:
        """As `feed`, a token at a time."""
        _wire.check_pieces(pieces)
        for piece in pieces:
            yield from self.stream(piece, **options)

    def token_ids(self) -> list[int]:
        """The context, as the last applied piece left it."""
        reply = self._client._call(_wire.session_call("GET", self.id))
        return _wire.parse(reply, _wire.Context).token_ids

    def delete(self) -> None:
        self._client._call(_wire.session_call("DELETE", self.id))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        # A failure to clean up must not hide the error that ended the block.
        with contextlib.suppress(KvrelayError if kind else NotFound):
            self.delete()
