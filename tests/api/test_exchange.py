"""However a request ends, the client is told once and the cluster gets one release."""

import asyncio
import json

import httpx
import pytest

from kvrelay.frontend import limits
from kvrelay.frontend.dialects.completions import CompletionEncoder
from kvrelay.frontend.errors import ApiError
from kvrelay.frontend.http.generate import GenerationResponse
from kvrelay.frontend.text.answer import Answer
from kvrelay.protocol.sampling import Token
from tests.api.scripted import completion_generation, events, forever, wait_until

# About 50 MB of events: more than the sockets and the allowance for a slow reader hold together.
FLOOD = {"stream": True, "n": 128, "max_tokens": 2000}


def raising(error: Exception):
    async def fail() -> None:
        raise error

    return fail


@pytest.mark.parametrize("stream", [False, True])
def test_a_refusal_is_a_status_and_opens_no_stream(server, stream):
    server.cluster.before_placing = raising(ApiError(429, "Full.", code="overloaded"))
    response = server.complete(stream=stream)
    assert (response.status_code, response.headers["retry-after"]) == (429, "1")
    assert "x-should-retry" not in response.headers
    assert response.json() == {
        "error": {
            "message": "Full.",
            "type": "rate_limit_error",
            "param": None,
            "code": "overloaded",
        }
    }


def test_a_late_failure_is_one_error_in_either_form(server):
    server.cluster.after_step = raising(ApiError(500, "NaN.", code="generation_failed"))
    whole = server.complete()
    assert (whole.status_code, whole.headers["x-should-retry"]) == (500, "false")
    assert whole.headers["x-request-id"] in server.cluster.submitted
    token, error = events(server.complete(stream=True, stream_options={"include_usage": True}))
    assert token["choices"][0]["finish_reason"] is None
    assert error == whole.json()


def test_an_unexpected_exception_is_a_500_that_reveals_nothing(server):
    server.cluster.before_placing = raising(RuntimeError("a secret"))
    response = server.complete()
    assert (response.status_code, response.json()["error"]["type"]) == (500, "server_error")
    assert "secret" not in response.text
    assert response.headers["connection"] == "close"


def test_tokens_that_come_one_by_one_do_not_wake_the_streams_task(server, monkeypatch):
    by_task, encode = [], GenerationResponse._encode_backlog

    def noting(response, updates, usage):
        by_task.extend(updates)
        return encode(response, updates, usage)

    monkeypatch.setattr(GenerationResponse, "_encode_backlog", noting)

    assert len(events(server.complete(stream=True, max_tokens=50))) == 50
    assert 0 < len(by_task) < 5


def test_no_token_overtakes_one_that_could_not_be_passed_on(model):
    generation = completion_generation(model, {"prompt": "Hello", "stream": True})
    answer, passed = Answer(generation, model.vocabulary, stream=True, when_ended=lambda: None), []

    def all_but_the_second(update):
        passed.append(update.generated)
        return update.generated != 2

    async def three_tokens():
        taking = asyncio.create_task(answer.take(all_but_the_second))
        await asyncio.sleep(0)
        for _ in range(3):
            answer.on_token(0, 0, Token(70), None)
        return await taking

    updates, _ = asyncio.run(three_tokens())
    assert (passed, [update.generated for update in updates]) == ([1, 2], [2, 3])


@pytest.mark.parametrize("position", [1, 10])
def test_a_fault_while_encoding_a_token_ends_the_stream(server, monkeypatch, position):
    def encode(encoder, update, usage):
        return 1 / 0 if update.generated == position else b": a token\n\n"

    cluster = server.cluster
    monkeypatch.setattr(CompletionEncoder, "update", encode)
    cluster.after_step = lambda: forever() if cluster.steps == position else asyncio.sleep(0)
    with pytest.raises(httpx.RemoteProtocolError):
        server.complete(stream=True)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stalls", ["before_placing", "after_step"])
def test_a_disconnect_is_noticed_while_no_token_flows(server, stream, stalls):
    cluster = server.cluster
    setattr(cluster, stalls, forever)
    with server.send_and_never_read(stream=stream):
        wait_until(lambda: cluster.steps if stalls == "after_step" else cluster.submitted)
        assert not cluster.released
    wait_until(lambda: cluster.released)


def test_a_running_request_can_be_shown_and_aborted(server):
    server.cluster.after_step = forever
    body = {"prompt": "Hello", "stream": True}
    with server.http.stream("POST", "/v1/completions", json=body) as response:
        lines = (line.removeprefix("data: ") for line in response.iter_lines() if line)
        path = f"/v1/requests/{json.loads(next(lines))['id']}"
        assert server.http.get(path).json()["subrequests"][0]["room"] == str(2**62)
        assert server.http.delete(path).status_code == 200
        assert json.loads(next(lines))["error"]["code"] == "aborted"
        assert list(lines) == ["[DONE]"]
    assert server.http.get("/v1/requests/cmpl-0").status_code == 404
    assert server.http.delete("/v1/requests/cmpl-0").status_code == 404


def test_a_stop_string_ends_generation(server, model):
    server.cluster.script = lambda *_: [model.vocabulary.token_bytes.index(b"x")]
    answer = server.complete(stop="xxx", max_tokens=100).json()
    assert server.cluster.steps == answer["usage"]["completion_tokens"] == 3


def test_a_client_that_stops_reading_is_cut_off_and_then_let_go(server, monkeypatch):
    monkeypatch.setattr(limits, "READ_TIMEOUT_S", 0.05)
    with server.send_and_never_read(**FLOOD):
        wait_until(lambda: server.cluster.released)
        assert [error.code for error in server.cluster.ended.values()] == ["slow_reader"]
        monkeypatch.undo()
        assert server.complete().status_code == 200


def test_a_whole_response_may_be_longer_than_a_stream_may_lag(server):
    answer = server.complete(n=64, max_tokens=1000).json()
    assert answer["usage"]["completion_tokens"] == 64_000
