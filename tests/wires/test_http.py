"""What the HTTP server bounds before a request reaches the app, and its way to stream.

Each override of uvicorn's internals has a test here that fails if uvicorn stops calling it.
"""

import asyncio
import contextlib
import re
import signal

import pytest
import uvicorn
import uvloop
from starlette.requests import Request
from starlette.responses import PlainTextResponse

from kvrelay.runtime import http


def talk(client, answer_after_s=0, app=None, **options):
    async def answer(scope, receive, send):
        while (await receive()).get("more_body"):
            pass
        await asyncio.sleep(answer_after_s)
        await PlainTextResponse("answered")(scope, receive, send)

    async def run():
        server = http.HttpServer(app or answer, http.listen("127.0.0.1", 0), **options)
        serving = asyncio.create_task(server.run())
        reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
        try:
            return await asyncio.wait_for(client(reader, writer), 60)
        finally:
            writer.close()
            server.finish()
            await serving

    return uvloop.run(run())


@pytest.mark.parametrize(
    "framing",
    [b"Content-Length: 2\r\n\r\nhi", b"Transfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\n\r\n"],
)
@pytest.mark.parametrize("bytes_at_once", [1, 1000])
def test_an_offer_to_upgrade_is_answered_over_http_1(framing, bytes_at_once):
    offer = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AA\r\n"
    sent = 2 * (b"POST /path?q HTTP/1.1\r\n" + offer + framing)

    async def echo(scope, receive, send):
        body = await Request(scope, receive).body()
        await PlainTextResponse(f"{scope['path']} {body.decode()}!")(scope, receive, send)

    async def client(reader, writer):
        for at in range(0, len(sent), bytes_at_once):
            writer.write(sent[at : at + bytes_at_once])
            await asyncio.sleep(0)
        return [await reader.readuntil(b"!") for _ in range(2)]

    for reply in talk(client, app=echo):
        assert reply.startswith(b"HTTP/1.1 200") and reply.endswith(b"/path hi!")


@pytest.mark.parametrize(
    "sent", [b"CONNECT a:1 HTTP/1.1\r\n\r\n", b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"]
)
def test_another_protocol_is_refused(sent):
    async def client(reader, writer):
        writer.write(sent)
        return await reader.read()

    assert talk(client).startswith(b"HTTP/1.1 400")


def test_endless_headers_are_refused():
    async def client(reader, writer):
        writer.write(b"GET / HTTP/1.1\r\nCookie: " + b"a" * http.MAX_HEAD_BYTES)
        return await reader.read()

    assert b"headers are over" in talk(client)


def test_long_headers_and_bodies_are_served_again_and_again_on_one_connection():
    size = 4 * http.MAX_HEAD_BYTES
    head = f"POST / HTTP/1.1\r\nCookie: {'a' * 100_000}\r\nContent-Length: {size}\r\n\r\n"

    async def client(reader, writer):
        for _ in range(4):
            writer.write(head.encode() + b"b" * size)
            assert (await reader.readuntil(b"answered")).startswith(b"HTTP/1.1 200")

    talk(client)


@pytest.mark.parametrize("sent", [b"", b"GET / HTTP/1.1\r\nHo", b"GET / HTTP/1.1\r\n\r\nGET /"])
def test_a_connection_that_never_finishes_a_head_is_closed(monkeypatch, sent):
    monkeypatch.setattr(http, "HEAD_TIMEOUT_S", 0.1)

    async def client(reader, writer):
        writer.write(sent)
        with contextlib.suppress(ConnectionResetError):
            await reader.read()
        return reader.at_eof() or reader.exception()

    assert talk(client)


def test_a_slow_answer_is_not_cut_short_by_that_timeout(monkeypatch):
    monkeypatch.setattr(http, "HEAD_TIMEOUT_S", 0.5)

    async def client(reader, writer):
        writer.write(b"GET / HTTP/1.1\r\nConnection: close\r\n\r\n")
        return await reader.read()

    assert talk(client, answer_after_s=1).endswith(b"answered")


def chunks_of(app, version="1.1"):
    async def client(reader, writer):
        writer.write(f"GET / HTTP/{version}\r\nConnection: close\r\n\r\n".encode())
        return await reader.read()

    return talk(client, app=app).partition(b"\r\n\r\n")[2].split(b"\r\n")[1::2]


@pytest.mark.parametrize("version", ["1.0", "1.1"])
def test_parts_written_with_no_task_keep_their_order_and_stop_when_the_client_lags(version):
    parts = []

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        write_soon = scope.get(http.WRITE_SOON)
        assert (write_soon is None) == (version == "1.0")
        assert write_soon is None or write_soon(b"")
        await asyncio.sleep(0)
        # Far more in a turn than the client can read in one.
        while write_soon and write_soon(part := b"%09999999d" % len(parts)):
            parts.append(part)
            await asyncio.sleep(0)
        await send({"type": "http.response.body", "body": b"end"})

    assert chunks_of(app, version) == [*parts, b"end", b""]
    assert bool(parts) == (version == "1.1")


def test_the_parts_of_one_turn_are_one_chunk_of_bounded_size():
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        for _ in range(1000):
            scope[http.WRITE_SOON](b"x" * 1024)
        await asyncio.sleep(0)
        await send({"type": "http.response.body", "body": b"end"})

    assert chunks_of(app) == [b"x" * http.MAX_GATHERED_BYTES, b"end", b""]


def test_no_part_is_taken_for_a_client_that_has_left():
    """With a request pipelined behind it, nothing else tells a stream so."""
    refused = asyncio.Event()

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        while scope[http.WRITE_SOON](b"part"):
            await asyncio.sleep(0.01)
        refused.set()

    async def client(reader, writer):
        writer.write(b"GET / HTTP/1.1\r\n\r\n")
        await reader.readuntil(b"part")
        writer.close()
        return await refused.wait()

    assert talk(client, app=app)


def test_the_server_leaves_signals_to_the_service():
    async def client(reader, writer):
        writer.write(b"GET / HTTP/1.1\r\n\r\n")
        await reader.readuntil(b"answered")
        return signal.getsignal(signal.SIGTERM)

    assert talk(client) == signal.getsignal(signal.SIGTERM)


def test_every_tick_of_the_server_renews_the_date(monkeypatch):
    """Uvicorn's own loop would count its ticks, and renew the date at every tenth."""
    monkeypatch.setattr(http, "TICK_S", 0.01)
    counters, on_tick = [], uvicorn.Server.on_tick
    monkeypatch.setattr(
        uvicorn.Server, "on_tick", lambda self, n: counters.append(n) or on_tick(self, n)
    )

    async def client(reader, writer):
        dates = set()
        while len(dates) < 2:
            writer.write(b"GET / HTTP/1.1\r\n\r\n")
            dates.add(re.search(rb"date: (.+)", await reader.readuntil(b"answered"))[1])
            await asyncio.sleep(0.05)

    talk(client)
    assert set(counters) == {0}


def test_finishing_does_not_wait_for_a_tick(monkeypatch):
    monkeypatch.setattr(http, "TICK_S", 3600)

    async def run():
        server = http.HttpServer(PlainTextResponse(""), http.listen("127.0.0.1", 0))
        asyncio.get_running_loop().call_later(0.1, server.finish)
        await asyncio.wait_for(server.run(), 60)
        with pytest.raises(ConnectionRefusedError):
            await asyncio.open_connection("127.0.0.1", server.port)

    uvloop.run(run())


def test_a_free_port_is_not_handed_out_again_and_can_be_listened_on():
    ports = [http.free_port() for _ in range(300)]

    assert len(set(ports)) == len(ports)
    with http.listen("127.0.0.1", ports[0]) as listener:
        assert listener.getsockname()[1] == ports[0]


GET = b"GET / HTTP/1.1\r\n\r\n"


async def is_dropped(reader):
    with contextlib.suppress(ConnectionResetError):
        return not await reader.read()
    return True


@pytest.mark.parametrize("limit", ["connections", "heads"])
def test_past_a_limit_the_longest_idle_connection_makes_room(monkeypatch, limit):
    monkeypatch.setattr(http, "MAX_ARRIVING_HEAD_BYTES", 1500 if limit == "heads" else 10**6)
    begun = b"GET /" + b"a" * 1000

    async def client(reader, writer):
        writer.write(GET + begun)
        await reader.readuntil(b"answered")
        new_reader, new_writer = await asyncio.open_connection(*writer.get_extra_info("peername"))
        new_writer.write(begun)
        assert await is_dropped(reader)
        new_writer.write(b" HTTP/1.1\r\n\r\n")
        await new_reader.readuntil(b"answered")
        new_writer.close()

    talk(client, max_connections=1 if limit == "connections" else 9)


def test_a_connection_with_a_request_in_progress_never_makes_room():
    begun = asyncio.Event()

    async def app(scope, receive, send):
        begun.set()
        await PlainTextResponse(await Request(scope, receive).body())(scope, receive, send)

    async def client(reader, writer):
        writer.write(b"POST / HTTP/1.1\r\ncontent-length: 8\r\n\r\n")
        await begun.wait()
        new_reader, new_writer = await asyncio.open_connection(*writer.get_extra_info("peername"))
        assert await is_dropped(new_reader)
        new_writer.close()
        writer.write(b"answered")
        await reader.readuntil(b"answered")

    talk(client, app=app, max_connections=1)


@pytest.mark.parametrize(
    "sent", [GET * 100, GET[:-2] + b"a:\r\n" * 2000 + b"\r\n"], ids=["requests", "headers"]
)
def test_too_many_headers_or_pipelined_requests_are_refused(sent):
    async def client(reader, writer):
        writer.write(sent)
        return await reader.readline()

    assert b" 400 " in talk(client)


def test_the_body_of_a_refused_request_is_dropped_at_a_pace(monkeypatch):
    paced = []
    monkeypatch.setattr(http._Crowd, "discard_delay_s", lambda _, n, now_s: paced.append(n) or 0)

    async def client(reader, writer):
        writer.write(b"POST / HTTP/1.1\r\ncontent-length: 1000000\r\n\r\n")
        await reader.readuntil(b"refused")
        writer.write(b"x" * 1_000_000 + GET)
        await reader.readuntil(b"refused")

    talk(client, app=PlainTextResponse("refused"))
    assert sum(paced) > 500_000
