"""What one client can make a frontend hold or do is bounded, and leaves room for the others."""

import asyncio
import contextlib
import gzip
import json
import random
import socket

import pytest

from kvrelay.frontend import limits
from kvrelay.frontend.errors import ApiError
from kvrelay.frontend.http import app
from kvrelay.frontend.http.lanes import Lane
from kvrelay.frontend.memory import Claim, MemoryBudget
from kvrelay.frontend.text import answer, vocabulary, windows
from kvrelay.frontend.text.formats import OutputParser
from kvrelay.frontend.text.stops import StopMatcher
from tests.api.scripted import events, serve, wait_until

MB = 2**20
OTHER = {"authorization": "Bearer other"}


@pytest.fixture(scope="module")
def small_server(model):
    budget = MemoryBudget(64 * MB)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(app, "MemoryBudget", lambda _: budget)
        with serve(model, api_key="own,other") as server:
            server.http.headers["authorization"], server.budget = "Bearer own", budget
            yield server


@pytest.fixture
def small(small_server):
    """After every test, all that was claimed has come back."""
    small_server.cluster.reset()
    yield small_server
    wait_until(lambda: small_server.budget.free_bytes == small_server.budget.total_bytes)


def fill(budget, tenant, size_bytes):
    claims = []
    with contextlib.suppress(ApiError):
        while True:
            claims.append(Claim(budget, tenant))
            claims[-1].hold("body", size_bytes)
    return claims


def upload(server, declared_bytes, sent=b"{"):
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=30)
    head = (
        "POST /v1/completions HTTP/1.1\r\nauthorization: Bearer own\r\ncontent-length: %d\r\n\r\n"
    )
    connection.sendall((head % declared_bytes).encode() + sent)
    return connection


def test_however_tenants_press_on_the_budget_the_next_has_room():
    budget, claims = MemoryBudget(512 * MB), []
    claims += fill(budget, "first", MB)
    assert 0.74 < 1 - budget.free_bytes / budget.total_bytes < 0.75
    for tenant in ("second", "third", "fourth"):
        claims += fill(budget, tenant, 2**15)
    Claim(budget, "last").hold("body", MB)
    for claim in claims:
        claim.release()
    assert budget.free_bytes == 511 * MB


def test_a_tenants_large_requests_leave_room_for_its_small_ones():
    budget = MemoryBudget(512 * MB)
    for size_bytes in (MB * 16, MB * 3):
        fill(budget, "anyone", size_bytes)
        Claim(budget, "anyone").hold("body", size_bytes // 8)


def test_a_claim_that_is_handed_over_is_released_once():
    budget = MemoryBudget(100)
    claim = Claim(budget, "a")
    claim.hold("answer", 10)
    kept = claim.hand_over()
    claim.release()
    assert budget.free_bytes == 90
    kept.release()
    assert budget.free_bytes == 100


def test_stalled_uploads_count_and_keep_no_one_else_out(small):
    with contextlib.ExitStack() as stack:
        for count in (1, 2):
            stack.enter_context(upload(small, 15 * MB))
            wait_until(lambda: small.budget.free_bytes < (64 - 15 * count) * MB)  # noqa: B023
        refused = stack.enter_context(upload(small, 15 * MB)).recv(999)
        assert refused.startswith(b"HTTP/1.1 429")
        assert small.complete().status_code == 200
        body = {"prompt": "Hello", "user": "x" * 20_000}
        assert small.http.post("/v1/completions", json=body, headers=OTHER).status_code == 200


@pytest.mark.parametrize("limit", ["BODY_SILENCE_S", "BODY_TIMEOUT_S"])
def test_a_body_that_stalls_times_out(small, monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 0.05)
    with upload(small, 100) as connection:
        reply = connection.makefile("rb").read()
    assert reply.startswith(b"HTTP/1.1 408")
    assert b"slow_body" in reply


def test_a_reply_counts_until_it_is_read(small):
    body = json.dumps({"prompt": "a " * 1000, "n": 128, "echo": True, "logprobs": 0}).encode()
    with upload(small, len(body), body) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"
        assert small.budget.free_bytes < 54 * MB


def test_an_unstreamed_answer_that_outgrows_the_budget_fails_early(small):
    fields = {"n": 32, "logprobs": True, "top_logprobs": 3, "max_tokens": 1300}
    error = small.chat(**fields).json()["error"]
    assert error["code"] == "memory_budget_exceeded"
    assert small.cluster.steps < 1300
    assert small.chat(**fields | {"max_tokens": 20}).status_code == 200


def test_what_a_reply_must_repeat_is_refused_before_any_work(small):
    reply = small.complete(prompt=[70] * 1000, n=64, echo=True, logprobs=20)
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, "memory_budget_exceeded")
    assert not small.cluster.submitted


def test_a_long_unstreamed_answer_is_merged_as_it_waits_and_equals_its_stream(small):
    small.cluster.script = lambda _, choice: [70 + choice, 80, 90]
    whole = small.complete(n=2, max_tokens=700).json()["choices"]
    chunks = [
        each["choices"][0] for each in events(small.complete(n=2, max_tokens=700, stream=True))
    ]
    for choice in whole:
        assert choice["text"] == "".join(c["text"] for c in chunks if c["index"] == choice["index"])
        assert choice["finish_reason"] == "length"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"prompt":[%b1]}' % (b"1," * 8_000_000), "commas"),
        (
            b'{"messages":[{"tool_calls":[{"function":{"arguments":"[%b]"}}]}]}' % (b"1," * 5 * MB),
            "commas",
        ),
        (b'{%b"":1}' % (b'"a":1,' * MB), "strings"),
        (b'{"messages":"%b"}' % (b"\\ud83d" * 2**18), "not valid JSON"),
    ],
    ids=["ids", "arguments", "keys", "surrogates"],
)
def test_a_body_of_too_many_values_is_refused_unparsed(server, content, cause):
    for headers, sent in (({}, content), ({"content-encoding": "gzip"}, gzip.compress(content, 1))):
        reply = server.http.post("/v1/completions", content=sent, headers=headers)
        assert reply.status_code == 400
        assert cause in reply.json()["error"]["message"]


def test_one_tenants_work_leaves_a_thread_for_another():
    async def main():
        lane, entered, go_on = Lane("test", 2), [], asyncio.Event()

        async def work(tenant):
            async with lane.turn(tenant):
                entered.append(tenant)
                await go_on.wait()

        tasks = [asyncio.create_task(work(tenant)) for tenant in "aaab"]
        await asyncio.sleep(0)
        assert entered == ["a", "b"]
        go_on.set()
        await asyncio.gather(*tasks)

    asyncio.run(main())


@pytest.mark.parametrize("which", ["model", "sentencepiece_model"])
def test_windows_give_the_tokens_of_the_whole_text(which, request, monkeypatch):
    own, generator = request.getfixturevalue(which).vocabulary, random.Random(0)
    monkeypatch.setattr(windows, "OVERLAP_CHARS", 128)
    parts = ["the ", " user", "ab", "a", " ", "\n", "é", "🙂", "1", "<|im_end|>", "</s>", "<s>"]
    for _ in range(30):
        text = "".join(
            generator.choice(parts) * generator.choice((1, 1, 1, 3, 200)) for _ in range(60)
        )
        encodings = []
        for size in (10**9, 512):
            for module in (windows, vocabulary):
                monkeypatch.setattr(module, "WINDOW_CHARS", size)
            encodings.append(own.encode(text, add_special=True, limit=10**6))
        whole, joined = encodings
        assert (joined.ids, joined.tokens) == (whole.ids, whole.tokens)
        assert list(joined.offsets) == whole.offsets
        assert own.encode(text, add_special=True, limit=len(whole) - 1) is None


def test_a_text_is_refused_before_it_is_all_tokenized(model, monkeypatch):
    sizes, encode = [], model.vocabulary._encode
    monkeypatch.setattr(
        model.vocabulary, "_encode", lambda t, s: sizes.append(len(t)) or encode(t, s)
    )
    assert model.vocabulary.encode("1,2;" * 2 * MB, add_special=True, limit=40_000) is None
    assert max(sizes) == windows.WINDOW_CHARS
    assert len(sizes) <= 3


class Unscannable(tuple):
    def __iter__(self):
        raise AssertionError("a token went through all the stops")


def test_a_token_costs_no_pass_over_the_stops():
    stops = tuple(sorted("a" * k + "b" + "a" * 400 for k in range(256)))
    matcher = StopMatcher(stops, keep_stop=False)
    matcher._stops = Unscannable(stops)
    sent = "".join(matcher.feed(text, last=False)[0] for text in "a" * 600 + "b" + "a" * 399)
    matcher._stops = stops
    assert (sent, matcher.feed("aa", last=False)) == ("a" * 345, ("", stops[0]))


@pytest.mark.parametrize(
    ("owner", "method"),
    [(vocabulary.Detokenizer, "add"), (OutputParser, "feed"), (answer.Answer, "_add_prompt")],
)
def test_a_fault_in_reading_an_answer_fails_that_request_alone(server, monkeypatch, owner, method):
    tools = [{"type": "function", "function": {"name": "f"}}]
    with monkeypatch.context() as patch:
        patch.setattr(owner, method, lambda *_, **__: 1 / 0)
        reply = server.chat(tools=tools, max_tokens=2)
    assert (reply.status_code, reply.json()["error"]["code"]) == (500, "generation_failed")
    assert server.chat(tools=tools, max_tokens=2).status_code == 200


def with_property(schema, **rest):
    return {"guided_json": {"type": "object", "properties": {"a": schema}, **rest}}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"regex": r"(\p{L}{1,20}\s?){1,30}"}, "too complex"),
        (with_property({"type": "string", "pattern": r"^(\p{L}{1,20}\s?){1,30}$"}), "too complex"),
        (with_property({"$ref": "#/properties/a"}), "back to itself"),
        (with_property({"anyOf": [{"$ref": "#/properties/a/anyOf/0"}]}), "back to itself"),
        (
            with_property(
                {"$ref": "#/$defs/b"}, **{"$defs": {"b": {"allOf": [{"$ref": "#/properties/a"}]}}}
            ),
            "back to itself",
        ),
        (with_property({"anyOf": [{"$ref": "#"}, {"type": "null"}]}), None),
        ({"regex": r"(\w{1,20}\s?){1,30}"}, None),
    ],
)
def test_a_grammar_that_would_fail_on_a_worker_is_refused_at_the_start(server, fields, cause):
    reply = server.complete(max_tokens=1, **fields)
    assert reply.status_code == (400 if cause else 200)
    assert (cause or "choices") in reply.text
