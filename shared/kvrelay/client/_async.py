"""The asyncio form of the client."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterable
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

_Pieces = Iterable[Prompt | Piece] | AsyncIterable[Prompt | Piece]


class AsyncClient:
    """As `Client`, for the tasks of one event loop."""

    def __init__(
        self, base_url: str | None = None, api_key: str | None = None, *, timeout_s: float = 600.0
    ) -> None:
        self._http = httpx.AsyncClient(**_wire.http_options(base_url, api_key, timeout_s))

    async def create_session(self, **options: Unpack[SessionOptions]) -> "AsyncSession":
        reply = await self._call(_wire.create_call(options))
        return AsyncSession(self, _wire.parse(reply, _wire.Named).id)

    def session(self, session_id: str) -> "AsyncSession":
        """A session that exists, made through this frontend or another. This sends nothing."""
        return AsyncSession(self, session_id)

    async def get_request(self, request_id: str) -> RequestRecord:
        """Where a completion, a chat request or a piece is, or how it ended."""
        return _wire.parse(await self._call(_wire.request_call("GET", request_id)), RequestRecord)

    async def abort(self, request_id: str) -> RequestRecord:
        """End a request. One that has already ended stays as it is."""
        reply = await self._call(_wire.request_call("DELETE", request_id))
        return _wire.parse(reply, RequestRecord)

    async def close(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    async def _call(self, call: _wire.Call) -> bytes:
        with _wire.transport_errors(self._http.base_url):
            reply = await self._http.request(call.method, call.path, content=call.body)
        _wire.check(reply)
        return reply.content

    async def _stream(self, call: _wire.Call) -> AsyncGenerator[Chunk, None]:
        with _wire.transport_errors(self._http.base_url):
            async with self._http.stream(call.method, call.path, content=call.body) as reply:
                if not reply.is_success:
                    await reply.aread()
                    _wire.check(reply)
                events = _wire.Events(reply)
                async for data in reply.aiter_bytes():
                    for chunk in events.feed(data):
                        yield chunk
                events.end()


class AsyncSession:
    """A context on the server. As a context manager, it is deleted at the end of the block."""

    def __init__(self, client: AsyncClient, session_id: str) -> None:
        self._client = client
        self.id = session_id

    async def send(self, piece: Prompt | Piece, **options: Unpack[Options]) -> Completion:
        """Add a piece and generate after it. With `max_tokens=0`, only add it."""
        call = _wire.input_call(self.id, piece, options, stream=False)
        return _wire.completion(await self._client._call(call))

    def stream(
        self, piece: Prompt | Piece, **options: Unpack[Options]
    ) -> AsyncGenerator[Chunk, None]:
        """As `send`, a token at a time. Closing it before generation ends takes the piece back."""
        return self._client._stream(_wire.input_call(self.id, piece, options, stream=True))

    async def feed(
        self, pieces: _Pieces, **options: Unpack[Options]
    ) -> AsyncGenerator[Completion, None]:
        """Send each piece, and yield its answer before the next is asked for."""
        async for piece in _each(pieces):
            yield await self.send(piece, **options)

    async def feed_stream(
        self, pieces: _Pieces, **options: Unpack[Options]
    ) -> AsyncGenerator[Chunk, None]:
        """As `feed`, a token at a time."""
        async for piece in _each(pieces):
            async with contextlib.aclosing(self.stream(piece, **options)) as chunks:
                async for chunk in chunks:
                    yield chunk

    async def token_ids(self) -> list[int]:
        """The context, as the last applied piece left it."""
        reply = await self._client._call(_wire.session_call("GET", self.id))
        return _wire.parse(reply, _wire.Context).token_ids

    async def delete(self) -> None:
        await self._client._call(_wire.session_call("DELETE", self.id))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *details: object) -> None:
        # A failure to clean up must not hide the error that ended the block.
        with contextlib.suppress(KvrelayError if kind else NotFound):
            await self.delete()


async def _each(pieces: _Pieces) -> AsyncIterator[Prompt | Piece]:
    _wire.check_pieces(pieces)
    if isinstance(pieces, AsyncIterable):
        async for piece in pieces:
            yield piece
    else:
        for piece in pieces:
            yield piece
