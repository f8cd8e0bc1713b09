"""Many prompts in one request, and the ways in which a request can end early."""

import json
import socket

import pytest
import redis

from harness.checkpoints import EOS_TOKEN_ID
from harness.cluster import frozen
from harness.requests import ANY, ENDLESS, NAN_TOKEN, SAMPLED, prompt
from harness.streams import Stream, answer_of
from harness.waiting import wait_until
from kvrelay.state.store import PREFIX


def states(record):
    return [subrequest["state"] for subrequest in record["subrequests"]]


def test_a_batch_is_its_prompts_answered_alone_in_prompt_major_order(pools):
    prompts = [prompt(length) for length in (1, 15, 16, 17, 300)]
    request = SAMPLED | {"n": 3, "max_tokens": 20}

    batch = pools.complete(prompt=prompts, **request)

    alone = [answer_of(pools.complete(prompt=each, **request)) for each in prompts]
    assert answer_of(batch)["choices"] == [choice for each in alone for choice in each["choices"]]
    assert [choice["index"] for choice in batch["choices"]] == list(range(15))
    assert answer_of(batch)["usage"] == (349, 300)
    assert len({choice["text"] for choice in batch["choices"]}) == 15


def test_a_late_reader_of_many_prompts_gets_each_token_once(pools):
    request = SAMPLED | {"prompt": [prompt(20) for _ in range(32)], "max_tokens": 60}

    with Stream(pools, **request) as stream:
        wait_until(lambda: pools.record(stream.id)["state"] == "done", "the request to end")
        assert stream.answer() == answer_of(pools.complete(**request))

    assert stream.events.count("[DONE]") == 1
    assert sum(not event["choices"] for event in stream.events[:-1]) == 1


@pytest.mark.parametrize("max_tokens", [1, 2, 3])
@pytest.mark.parametrize("length", [20, 40], ids=["on decode", "through prefill"])
def test_the_first_token_comes_once(pools, max_tokens, length):
    request = SAMPLED | {"prompt": prompt(length), "n": 2}
    longer = answer_of(pools.complete(**request, max_tokens=8, cache_salt="longer"))

    with Stream(pools, **request, max_tokens=max_tokens) as stream:
        answer = stream.answer()

    assert answer["usage"] == (length, 2 * max_tokens)
    for choice, whole in zip(answer["choices"], longer["choices"], strict=True):
        assert choice["logprobs"] == whole["logprobs"][:max_tokens]


@pytest.mark.parametrize("length", [20, 40], ids=["on decode", "through prefill"])
def test_an_eos_as_first_token_is_not_decoded_past(pools, length):
    answer = pools.complete(prompt=prompt(length), max_tokens=50, logit_bias={EOS_TOKEN_ID: 100})

    assert (answer["choices"][0]["text"], answer["choices"][0]["finish_reason"]) == ("", "stop")
    assert answer["usage"]["completion_tokens"] == 1


def test_each_prompt_has_its_own_room_and_a_record_in_redis(pools):
    answer = pools.complete(prompt=["a secret prompt"] * 8, max_tokens=4, **ANY)

    record = pools.record(answer["id"])
    subrequests = record["subrequests"]
    assert (record["state"], states(record)) == ("done", ["done"] * 8)
    assert [each["prompt_index"] for each in subrequests] == list(range(8))
    assert len({each["room"] for each in subrequests}) == 8
    with redis.Redis.from_url(pools.redis_url) as client:

        def stored():
            return client.get(f"{PREFIX}request:{answer['id']}") or b"{}"

        wait_until(lambda: json.loads(stored()).get("record") == record, "the record in Redis")
        assert b"secret" not in stored()
        assert client.ttl(f"{PREFIX}request:{answer['id']}") > 0


def test_a_batch_is_spread_over_the_workers(pools):
    answer = pools.complete(prompt=[prompt(30) for _ in range(16)], max_tokens=4, **ANY)

    subrequests = pools.record(answer["id"])["subrequests"]
    for role in ("prefill", "decode"):
        used = [each[role] for each in subrequests]
        assert [used.count(worker["id"]) for worker in pools.workers(role)] == [8, 8]


def test_one_failed_prompt_aborts_its_siblings_in_mid_stream(pools):
    prompts = [prompt(10), [*prompt(2000), NAN_TOKEN], prompt(10)]

    with Stream(pools, prompt=prompts, **ENDLESS) as stream:
        stream.read()

    assert [error["code"] for error in stream.errors] == ["generation_failed"]
    record = pools.record(stream.id)
    assert (record["state"], states(record)) == ("failed", ["aborted", "failed", "aborted"])
    assert "logits" in record["subrequests"][1]["reason"]
    assert record["subrequests"][1]["attempt"] == 1


def test_a_failed_prompt_is_one_error_when_not_streaming(pools):
    body = {"prompt": [prompt(10), [NAN_TOKEN]], **ENDLESS}

    reply = pools.http.post("/v1/completions", json=body)

    assert (reply.status_code, reply.json()["error"]["code"]) == (500, "generation_failed")
    assert pools.complete(prompt=prompt(10), max_tokens=3, **ANY)["usage"]["completion_tokens"] == 3


def test_closing_a_stream_aborts_it(pools):
    with Stream(pools, prompt=[prompt(10), prompt(10)], n=2, **ENDLESS) as stream:
        stream.read(10)

    wait_until(lambda: pools.record(stream.id)["state"] == "aborted", "the abort")


def test_leaving_before_an_unstreamed_answer_aborts_it(pools):
    aborted = 'kvrelay_requests_total{state="aborted"}'
    before = pools.metric(aborted)
    body = json.dumps({"prompt": prompt(10), **ENDLESS})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"

    with socket.create_connection(("127.0.0.1", pools.service.port)) as connection:
        connection.sendall((head + body).encode())
        wait_until(lambda: any(w["running"] for w in pools.workers("decode")), "it to run")

    wait_until(lambda: pools.metric(aborted) == before + 1, "the abort")


def test_delete_aborts_a_request_and_its_client_gets_one_error(pools):
    with Stream(pools, prompt=[prompt(10), prompt(10)], **ENDLESS) as stream:
        stream.read(5)
        record = pools.http.delete(f"/v1/requests/{stream.id}").json()
        stream.read()

    assert (record["state"], states(record)) == ("aborted", ["aborted"] * 2)
    assert [error["code"] for error in stream.errors] == ["aborted"]


@pytest.mark.parametrize(
    ("held_up", "length", "state"),
    [("prefill", 100, "queued"), (None, 30000, "prefilling"), ("decode", 100, "transferring")],
)
def test_an_abort_before_decoding_returns_every_block(pools, held_up, length, state):
    pids = [worker["pid"] for worker in pools.workers() if worker["role"] == held_up]

    def reached():
        subrequest = pools.record(stream.id)["subrequests"][0]
        # On a very slow machine, the stopped workers are given up first.
        return subrequest["state"] == state or subrequest["attempt"] > 1

    with frozen(pids), Stream(pools, prompt=prompt(length), n=2, max_tokens=2000, **ANY) as stream:
        wait_until(reached, f"the state {state}")
        if not held_up:
            wait_until(lambda: any(w["blocks"]["held"] for w in pools.workers("decode")), "a grant")
        assert pools.http.delete(f"/v1/requests/{stream.id}").json()["state"] == "aborted"
        assert [error["code"] for error in stream.read().errors] == ["aborted"]

    pools.wait_for_pools(prefill=2, decode=2)


def test_one_bad_prompt_keeps_the_whole_batch_from_the_workers(pools):
    before = pools.metric("kvrelay_subrequests_total")

    reply = pools.http.post("/v1/completions", json={"prompt": [prompt(5), [10**6]]})

    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "prompt")
    assert pools.metric("kvrelay_subrequests_total") == before
