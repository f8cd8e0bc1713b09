"""The Python client, in both forms, against a real cluster."""

import asyncio
import contextlib
import http.server
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from harness.requests import ANY, ENDLESS, NAN_TOKEN, SAMPLED, prompt
from harness.waiting import wait_until
from kvrelay import client as kv

OPTIONS = SAMPLED | {"max_tokens": 6}
PIECES = [kv.Piece("Once upon", max_tokens=0), " a time", (9, 10), kv.Piece("", seed=3)]


@pytest.fixture
def client(pools):
    with kv.Client(pools.url) as client:
        yield client


def summary(items):
    """Each piece's text, finish, token counts and logprobs, from completions or from chunks."""
    pieces, text, logprobs = [], "", ()
    for item in items:
        text, logprobs = text + item.text, logprobs + item.logprobs.token_logprobs
        if item.finish_reason:
            counts = item.usage.prompt_tokens, item.usage.completion_tokens
            pieces.append((text, item.finish_reason, counts, logprobs))
            text, logprobs = "", ()
    return pieces


def test_every_way_of_feeding_gives_the_same(pools, client):
    async def arriving():
        for piece in PIECES:
            yield piece

    async def feed(method, pieces):
        async with kv.AsyncClient(pools.url) as other, await other.create_session() as session:
            items = [item async for item in getattr(session, method)(pieces, **OPTIONS)]
            return summary(items), await other.session(session.id).token_ids()

    with client.create_session(model="tiny") as session:
        answers, tokens = summary(session.feed(iter(PIECES), **OPTIONS)), session.token_ids()
    with client.create_session() as session:
        assert summary(session.feed_stream(PIECES, **OPTIONS)) == answers
    for method, pieces in [("feed", arriving()), ("feed_stream", arriving()), ("feed", PIECES)]:
        assert asyncio.run(feed(method, pieces)) == (answers, tokens)

    assert [counts[1] for _, _, counts, _ in answers] == [0, 6, 6, 6]
    (last,) = pools.complete(prompt=tokens[:-6], **OPTIONS | {"seed": 3})["choices"]
    assert answers[-1][::3] == (last["text"], tuple(last["logprobs"]["token_logprobs"]))


def test_many_threads_share_one_client_and_one_session(client):
    shared = client.create_session()

    def work(token):
        with client.create_session(keep_output="none") as own:
            tokens = prompt(5)
            list(own.feed_stream([tokens[:2], tokens[2:]], max_tokens=3, **ANY))
            shared.send([token] * 2, max_tokens=0)
            return own.token_ids() == tokens

    with ThreadPoolExecutor(24) as threads:
        assert all(threads.map(work, range(10, 58)))
    tokens = shared.token_ids()
    assert tokens[::2] == tokens[1::2]
    assert sorted(tokens[::2]) == list(range(10, 58))


def test_inspecting_aborting_and_closing_a_stream(client):
    session = client.create_session()
    chunks = session.stream([5], **ENDLESS)
    request_id = next(chunks).id

    (subrequest,) = client.get_request(request_id).subrequests
    assert subrequest.decode and subrequest.state in ("transferring", "decoding")
    assert client.abort(request_id).state == "aborted"
    with pytest.raises(kv.Aborted) as caught:
        list(chunks)
    assert (caught.value.status, caught.value.request_id) == (None, request_id)

    for chunk in session.feed_stream([[6]], **ENDLESS):
        request_id = chunk.id
        break
    wait_until(lambda: client.get_request(request_id).state == "aborted", "the abort")
    assert session.token_ids() == []


def test_the_same_in_the_async_form(pools):
    async def main():
        async with kv.AsyncClient(pools.url) as client:
            session = await client.create_session()
            chunks = session.stream([5], **ENDLESS)
            request_id = (await anext(chunks)).id
            assert (await client.abort(request_id)).state == "aborted"
            with pytest.raises(kv.Aborted):
                _ = [chunk async for chunk in chunks]

            async with contextlib.aclosing(session.feed_stream([[6]], **ENDLESS)) as chunks:
                request_id = (await anext(chunks)).id
            await session.send([7], max_tokens=0)
            assert (await client.get_request(request_id)).state == "aborted"
            assert await session.token_ids() == [7]
            with pytest.raises(kv.InvalidRequest, match="top_p"):
                await anext(session.stream("a", top_p=2))

    asyncio.run(main())


def test_ids_and_options_may_come_from_numpy(client):
    with client.create_session() as session:
        session.send(np.array([5, 6]), max_tokens=np.int64(0), stop_token_ids=range(7, 9))
        assert session.token_ids() == [5, 6]


def test_errors_name_their_cause(client):
    with client.create_session() as session:
        with pytest.raises(kv.InvalidRequest) as caught:
            next(session.stream("a", extra_body={"n": 2}))
        assert (caught.value.status, caught.value.param) == (400, "n")
        with pytest.raises(kv.ApiError, match="failed") as caught:
            session.send([NAN_TOKEN])
        assert client.get_request(caught.value.request_id).state == "failed"
        with pytest.raises(kv.InvalidRequest, match="temperature"):
            session.send("a", temperature=float("nan"))
        with pytest.raises(TypeError, match="max_token"):
            session.send("a", max_token=1)
        with pytest.raises(TypeError, match="bytes"):
            session.send(b"a")
        with pytest.raises(TypeError, match="iterable of pieces"):
            next(session.feed("text"))

    with pytest.raises(kv.NotFound, match="No session"), session:
        session.token_ids()
    with pytest.raises(kv.NotFound, match="No request"):
        client.abort("what?#")
    client.close()
    with pytest.raises(RuntimeError, match="closed"):
        client.create_session()


@pytest.fixture
def canned():
    """A server that gives one fixed reply, as a proxy or a dying frontend would."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            server.seen = self.path, self.headers["authorization"]
            self.send_response(server.status)
            self.end_headers()
            self.wfile.write(server.body.encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        server.url = f"http://127.0.0.1:{server.server_port}"
        yield server
        server.shutdown()


def test_a_stream_that_is_cut_short_is_an_error(canned):
    canned.status = 200
    canned.body = (
        ': a comment\r\ndata: {"id":"c","choices":[{"text":"a\u2028b\x85","finish_reason":null,'
        '"logprobs":null}],"usage":{"prompt_tokens":1,"completion_tokens":1,'
        '"prompt_tokens_details":{"cached_tokens":0}}}\r\n\r\ndata: {"id'
    )
    chunks = kv.Client(canned.url).session("s").stream("a")

    assert next(chunks).text == "a\u2028b\x85"
    with pytest.raises(kv.ConnectionFailed, match="closed before its end"):
        next(chunks)


@pytest.mark.parametrize(
    ("status", "kind", "words"),
    [
        (502, kv.ApiError, "HTTP 502: <html>"),
        (429, kv.Overloaded, "429"),
        (401, kv.Unauthorized, "401"),
        (200, kv.KvrelayError, "not one of kvrelay's"),
    ],
)
def test_a_reply_from_something_else(canned, monkeypatch, status, kind, words):
    canned.status, canned.body = status, "<html>"
    monkeypatch.setenv("OPENAI_BASE_URL", f"{canned.url}/llm/v1/")
    monkeypatch.setenv("OPENAI_API_KEY", "key\n")

    with pytest.raises(kind, match=words):
        kv.Client().create_session()
    assert canned.seen == ("/llm/v1/sessions", "Bearer key")


def test_a_server_that_is_not_there(canned):
    canned.shutdown()
    canned.server_close()

    with pytest.raises(kv.ConnectionFailed, match=str(canned.server_port)):
        kv.Client(canned.url).create_session()
    with pytest.raises(ValueError, match="http://"):
        kv.Client(canned.url.removeprefix("http://"))


def test_importing_it_loads_nothing_of_the_server():
    code = "import sys, kvrelay.client; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()

    assert "kvrelay.client" in loaded
    assert not {"torch", "nixl", "transformers", "fastapi", "redis", "zmq"} & set(loaded)
