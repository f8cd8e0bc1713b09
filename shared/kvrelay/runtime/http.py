"""Serves an ASGI app on a port that was claimed before the slow part of start-up."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Iterator
from functools import partial
from typing import Any, cast

import httptools
import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.process import join_host_port, resolve

BACKLOG = 4096
UNREAD_TIMEOUT_S = 300
"""The kernel drops a client that has taken none of the bytes waiting for it in this long."""
KEEP_ALIVE_S = 75
"""Longer than clients and proxies keep an idle connection, so that they close it first."""
MAX_HEAD_BYTES = 256 * 1024
MAX_HEADERS = 1024
HEADER_BYTES = 128
"""What a header takes in memory beyond its text."""
MAX_ARRIVING_HEAD_BYTES = 32 * 2**20
"""Of all connections together."""
DISCARD_BYTES_PER_S = 128 * 2**20
"""For the bodies of all refused requests. Many clients read no reply until they have sent all."""
MAX_PIPELINED = 64
MAX_CONNECTIONS = 4096
HEAD_TIMEOUT_S = KEEP_ALIVE_S
"""For a request's line and headers. Proxies open connections well before they use them."""
TICK_S = 1
"""How often an idle server wakes, to renew its Date header."""
WRITE_SOON = "kvrelay.write_soon"
"""A scope's key for `_Streaming.write_soon`, where the connection allows it."""
MAX_GATHERED_BYTES = 64 * 1024
"""For one connection in one turn of the loop."""


def listen(host: str, port: int) -> socket.socket:
    address = resolve(host)
    family = socket.AF_INET6 if address.version == 6 else socket.AF_INET
    try:
        listener = socket.create_server((str(address), port), family=family, backlog=BACKLOG)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise StartupError(f"cannot listen on {join_host_port(host, port)}: {cause}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, UNREAD_TIMEOUT_S * 1000)
    return listener


def free_port() -> int:
    """A port for a process that is about to start, and that will bind it with SO_REUSEADDR."""
    with listen("127.0.0.1", 0) as probe, socket.create_connection(probe.getsockname()):
        # Closing first leaves it in TIME_WAIT, so for a minute the kernel picks it for no one.
        probe.accept()[0].close()
        port: int = probe.getsockname()[1]
    return port


class _NoUpgrade(HttpToolsProtocol):
    """Answers over HTTP/1.1 a request that offers another protocol, as Java's client and curl do.

    The parser skips such a request's body. So its head is parsed again without the offer.
    """

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        try:
            while (body_at := self._feed(data)) is not None:
                if (method := self.parser.get_method()) == b"CONNECT":
                    raise httptools.HttpParserError
                version = self.parser.get_http_version().encode()
                lines = [b"%b %b HTTP/%b" % (method, self.url, version)]
                lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
                data = b"\r\n".join([*lines, b"", data[body_at:]])
                self.parser = httptools.HttpRequestParser(self)
        except httptools.HttpParserError:
            self.send_400_response("This is not a valid HTTP/1.1 request.")

    def _feed(self, data: bytes) -> int | None:
        """If the parser has stopped at an offer, say where that request's head ends."""
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            return int(upgrade.args[0])
        return None

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()


class _BoundedHead(_NoUpgrade):
    """Uvicorn buffers a request's head without limit, and that is before any key is checked."""

    _head_timer: asyncio.TimerHandle | None = None
    """Set while a head is awaited."""
    _head_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_head()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_awaiting_head()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._head_timer and not self.transport.is_closing():
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES:
                self.send_400_response(f"The request's headers are over {MAX_HEAD_BYTES} bytes.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._await_head()

    def on_headers_complete(self) -> None:
        self._stop_awaiting_head()
        super().on_headers_complete()

    def _await_head(self) -> None:
        self._stop_awaiting_head()
        self._head_timer = self.loop.call_later(HEAD_TIMEOUT_S, self.transport.close)

    def _stop_awaiting_head(self) -> None:
        if self._head_timer:
            self._head_timer.cancel()
        self._head_timer, self._head_bytes = None, 0


class _Crowd:
    """A server's connections. Past a limit, the one that has been between requests longest goes.

    No key has been checked on such a connection, so refusing the newest would let anyone lock
    everyone out.
    """

    def __init__(self, max_connections: int) -> None:
        self._max_connections = max_connections
        self.open: set[asyncio.Transport] = set()
        self.idle: dict[asyncio.Transport, None] = {}
        self._heads: dict[asyncio.Transport, int] = {}
        """The bytes of each head that is arriving."""
        self._head_bytes = 0
        self._discarded_until_s = 0.0

    def join(self, transport: asyncio.Transport) -> None:
        self.open.add(transport)
        self.idle[transport] = None
        if len(self.open) > self._max_connections:
            self._drop(next(iter(self.idle)))

    def note_head(self, transport: asyncio.Transport, size_bytes: int) -> None:
        self._head_bytes += size_bytes - self._heads.get(transport, 0)
        self._heads[transport] = size_bytes
        while self._head_bytes > MAX_ARRIVING_HEAD_BYTES:
            self._drop(next(iter(self._heads)))

    def discard_delay_s(self, size_bytes: int, now_s: float) -> float:
        """How long a connection waits for its next turn, after this much was read and dropped."""
        start_s = max(now_s, self._discarded_until_s)
        self._discarded_until_s = start_s + size_bytes / DISCARD_BYTES_PER_S
        return self._discarded_until_s - now_s

    def note_busy(self, transport: asyncio.Transport) -> None:
        self.idle.pop(transport, None)
        self._head_bytes -= self._heads.pop(transport, 0)

    def leave(self, transport: asyncio.Transport) -> None:
        self.note_busy(transport)
        self.open.discard(transport)

    def _drop(self, transport: asyncio.Transport) -> None:
        self.leave(transport)
        transport.abort()


class _Counted(_BoundedHead):
    def __init__(self, crowd: _Crowd, **uvicorns: Any) -> None:
        super().__init__(**uvicorns)
        self._crowd = crowd

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._crowd.join(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._crowd.leave(self.transport)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._head_timer and not self.transport.is_closing():
            size_bytes = self._head_bytes + HEADER_BYTES * len(self.headers or ())
            self._crowd.note_head(self.transport, size_bytes)
        elif self.cycle and self.cycle.response_complete and not self.transport.is_closing():
            # Unpaced, the loop would read megabytes from each such connection in one turn.
            self.flow.pause_reading()
            delay_s = self._crowd.discard_delay_s(len(data), self.loop.time())
            self.loop.call_later(delay_s, self._resume)

    def _resume(self) -> None:
        if not self.transport.is_closing():
            self.flow.resume_reading()

    def on_headers_complete(self) -> None:
        if len(self.headers) > MAX_HEADERS or len(self.pipeline) >= MAX_PIPELINED:
            raise httptools.HttpParserError
        self._crowd.note_busy(self.transport)
        super().on_headers_complete()

    def on_response_complete(self) -> None:
        if not self.pipeline and self.transport in self._crowd.open:
            self._crowd.idle[self.transport] = None
        super().on_response_complete()


class _Gatherer:
    """Holds a turn's parts and writes them all at the next, each connection's as one chunk.

    With many streams, that is about a tenth cheaper than going to the kernel after each one.
    """

    def __init__(self) -> None:
        self._parts: dict[asyncio.Transport, bytes] = {}

    def add(self, transport: asyncio.Transport, part: bytes) -> bool:
        if not self._parts:
            asyncio.get_running_loop().call_soon(self._write)
        held = self._parts.get(transport, b"")
        if len(held) >= MAX_GATHERED_BYTES:
            return False
        self._parts[transport] = held + part
        return True

    def _write(self) -> None:
        parts, self._parts = self._parts, {}
        for transport, part in parts.items():
            if part and not transport.is_closing():
                transport.write(b"%x\r\n%b\r\n" % (len(part), part))


class _Streaming(_Counted):
    """Writes tokens without ASGI's `send`, which has to wake a task for each.

    docs/performance.md has the measured gain, which is the reason to rely on uvicorn's internals.
    """

    def __init__(self, crowd: _Crowd, gatherer: _Gatherer, **uvicorns: Any) -> None:
        super().__init__(crowd, **uvicorns)
        self._gatherer = gatherer

    def on_headers_complete(self) -> None:
        if self.parser.get_http_version() == "1.1":
            cast("dict[str, Any]", self.scope)[WRITE_SOON] = self.write_soon
        super().on_headers_complete()

    def write_soon(self, part: bytes) -> bool:
        """Add to a response that has started with no length. False if it has to go by `send`.

        The part goes out at the loop's next turn. A task that is woken from now on runs after that.
        """
        if self.flow.write_paused or self.transport.is_closing():
            return False
        return self._gatherer.add(self.transport, part)


class _Uvicorn(uvicorn.Server):
    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.finishing = asyncio.Event()

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The service decides what a signal means."""
        yield

    async def main_loop(self) -> None:
        """Uvicorn's own wakes ten times a second, which is much of an idle cluster's CPU time."""
        while not await self.on_tick(0):  # At 0 it renews the Date header.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(TICK_S):
                    await self.finishing.wait()


class HttpServer:
    def __init__(
        self, app: ASGIApp, listener: socket.socket, max_connections: int = MAX_CONNECTIONS
    ) -> None:
        self._listener = listener
        self.port: int = listener.getsockname()[1]
        config = uvicorn.Config(
            app,
            http=cast(
                "type[_Streaming]", partial(_Streaming, _Crowd(max_connections), _Gatherer())
            ),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            backlog=BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_S,
        )
        self._server = _Uvicorn(config)

    async def run(self) -> None:
        await self._server.serve([self._listener])

    def hang_up(self) -> None:
        """Break every open connection, so that no client takes its response for complete."""
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()

    def finish(self) -> None:
        """Accept no more connections. `run` returns when the open responses have ended."""
        self._server.should_exit = True
        self._server.finishing.set()
