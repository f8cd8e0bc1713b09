"""Workers that are killed, frozen or drained under a request change nothing for its client."""

import os
import re
import signal

import pytest

from harness.cluster import frozen
from harness.requests import SAMPLED, prompt
from harness.streams import Stream, answer_of
from harness.waiting import wait_until
from tests.support.tiers import exhaustive

# The stop strings never match in full, but their beginnings do, so text is held back.
REQUEST = SAMPLED | {"n": 2, "max_tokens": 1500, "stop": ["the\0\0\0\0", "e\1\2\3\4"]}


def pid_of(pools, stream, role):
    worker_id = pools.record(stream.id)["subrequests"][0][role]
    return next(worker["pid"] for worker in pools.workers() if worker["id"] == worker_id)


def signal_all(pids, number):
    for pid in pids:
        os.kill(pid, number)


@pytest.mark.parametrize(
    "fault", [signal.SIGKILL, exhaustive(signal.SIGSTOP)], ids=["killed", "frozen"]
)
def test_a_decode_worker_lost_in_mid_stream(pools, fault):
    request = REQUEST | {"prompt": prompt(100), "echo": True}

    with Stream(pools, **request) as stream:
        victim = pid_of(pools, stream, "decode")
        stream.read(20)
        os.kill(victim, fault)
        answer = stream.answer()
    if fault == signal.SIGSTOP:
        os.kill(victim, signal.SIGCONT)
        pools.wait_for_pools(prefill=2, decode=2)

    assert pools.record(stream.id)["subrequests"][0]["attempt"] > 1
    assert answer == answer_of(pools.complete(**request))
    # The retries found the prompt in a cache, but the client's request did not.
    assert stream.events[-2]["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


@pytest.mark.exhaustive
def test_allowed_tokens_and_bad_words_carry_over_a_failover_that_the_record_explains(pools):
    letters = [pools.http.post("/tokenize", json={"prompt": c}).json()["tokens"][0] for c in "QXZ"]
    request = SAMPLED | {"prompt": "Hello", "max_tokens": 1500, "allowed_token_ids": letters}
    assert "QX" in pools.complete(**request | {"max_tokens": 200})["choices"][0]["text"]
    request |= {"bad_words": ["QX", "ZZZ"]}

    with Stream(pools, **request) as stream:
        first = pools.record(stream.id)["subrequests"][0]
        victim = pid_of(pools, stream, "decode")
        stream.read(20)
        with frozen([victim]):
            answer = stream.answer()

    text = answer["choices"][0]["text"]
    assert set(text) == set("QXZ") and "ZZ" in text and not re.search("QX|ZZZ", text)
    assert answer == answer_of(pools.complete(**request))
    last = pools.record(stream.id)["subrequests"][0]
    left = last["left"][0]
    assert (left["attempt"], left["state"], left["decode"]) == (1, "decoding", first["decode"])
    assert first["decode"] in left["reason"]
    assert last["stage_ms"]["decoding"] > 0 and "queued" in last["stage_ms"]
    pools.wait_for_pools(prefill=2, decode=2)


def test_a_grammar_and_a_half_matched_stop_string_carry_over_a_failover(pools):
    pattern = "A[B-Z]{500}[0-9]{500}"
    request = SAMPLED | {"prompt": "Hello", "max_tokens": 1001, "guided_regex": pattern}
    text = pools.complete(**request)["choices"][0]["text"]
    assert re.fullmatch(pattern, text)
    request |= {"stop": text[10:990], "n": 6}

    with Stream(pools, **request) as stream:
        victim = pid_of(pools, stream, "decode")
        stream.read(20 * request["n"])
        with frozen([victim]):
            answer = stream.answer()

    assert pools.record(stream.id)["subrequests"][0]["attempt"] > 1
    assert (answer["choices"][0]["text"], answer["choices"][0]["finishes"]) == (text[:10], ["stop"])
    assert answer == answer_of(pools.complete(**request))
    pools.wait_for_pools(prefill=2, decode=2)


@pytest.mark.parametrize(
    ("held_up", "state", "killed"),
    [
        ("prefill", "queued", "prefill"),
        ("prefill", "queued", "decode"),
        ("decode", "transferring", "prefill"),
        ("decode", "transferring", "decode"),
    ],
)
def test_a_worker_killed_before_decoding(pools, held_up, state, killed):
    request = REQUEST | {"prompt": prompt(1000), "max_tokens": 50}
    pids = {worker["id"]: worker["pid"] for worker in pools.workers()}
    stopped = [worker["pid"] for worker in pools.workers(held_up)]

    with frozen(stopped), Stream(pools, **request) as stream:

        def reached():
            subrequest = pools.record(stream.id)["subrequests"][0]
            return (subrequest["state"] == state or subrequest["attempt"] > 1) and subrequest

        victim = pids.get(wait_until(reached, f"the state {state}")[killed])
        signal_all([victim] if victim else [], signal.SIGKILL)
        signal_all(set(stopped) - {victim}, signal.SIGCONT)
        answer = stream.answer()

    assert pools.record(stream.id)["subrequests"][0]["attempt"] > 1
    assert answer == answer_of(pools.complete(**request))


def test_a_prefill_worker_killed_while_it_writes_gives_back_the_granted_blocks(pools):
    request = REQUEST | {"prompt": prompt(20000), "max_tokens": 5}

    with Stream(pools, **request) as stream:
        victim = pid_of(pools, stream, "prefill")
        wait_until(lambda: any(w["blocks"]["held"] for w in pools.workers("decode")), "a grant")
        os.kill(victim, signal.SIGKILL)
        answer = stream.answer()

    assert pools.record(stream.id)["subrequests"][0]["attempt"] > 1
    assert answer == answer_of(pools.complete(**request))


def test_blocks_granted_to_a_frozen_worker_stay_in_quarantine_until_it_settles(pools):
    def quarantined():
        return sum(worker["blocks"]["quarantined"] for worker in pools.workers("decode"))

    request = REQUEST | {"prompt": prompt(20000), "max_tokens": 5}
    with Stream(pools, **request) as stream:
        victim = pid_of(pools, stream, "prefill")
        wait_until(lambda: any(w["blocks"]["held"] for w in pools.workers("decode")), "a grant")
        with frozen([victim]):
            answer = stream.answer()
            assert quarantined() > 20000 // 16

    wait_until(lambda: quarantined() == 0, "the quarantine to end")
    assert answer == answer_of(pools.complete(**request))


def test_requests_wait_while_a_whole_pool_restarts(pools):
    request = REQUEST | {"prompt": prompt(100)}

    with Stream(pools, **request) as stream:
        victims = [worker["pid"] for worker in pools.workers("decode")]
        stream.read(20)
        signal_all(victims, signal.SIGKILL)
        answer = stream.answer()

    assert answer == answer_of(pools.complete(**request))


def test_drained_workers_hand_on_their_requests_at_no_cost(cluster):
    # With one attempt, a heartbeat that a busy machine delays must not count as a loss.
    patient = {"heartbeat_timeout_s": 10}
    draining = [cluster.start(role, drain_timeout_s=0, **patient) for role in ("prefill", "decode")]
    front = cluster.frontend(max_attempts=1, pool_wait_s=200, **patient)
    front.wait_for_pools(prefill=1, decode=1)
    request = REQUEST | {"prompt": [prompt(100), prompt(3000)]}

    with Stream(front, **request) as stream:
        stream.read(20)
        for worker in draining:
            worker.send(signal.SIGTERM)
        assert [worker.process.wait(60) for worker in draining] == [0, 0]
        cluster.start("prefill", **patient)
        last = cluster.start("decode", **patient)
        answer = stream.answer()
    assert [each["attempt"] for each in front.record(stream.id)["subrequests"]] == [1, 1]
    assert front.metric('kvrelay_retries_total{cause="moved"}') >= 2

    # With nobody to hand on to, and time to spare, a worker finishes what it has.
    with Stream(front, **request) as stream:

        def decoding():
            return {each["state"] for each in front.record(stream.id)["subrequests"]} == {
                "decoding"
            }

        wait_until(decoding, "both prompts to decode")
        last.send(signal.SIGTERM)
        assert stream.answer() == answer
    assert last.process.wait(60) == 0


def test_a_request_fails_with_its_reason_when_its_attempts_run_out(cluster):
    cluster.start("prefill")
    decodes = [cluster.start("decode") for _ in range(2)]
    front = cluster.frontend(max_attempts=1)
    front.wait_for_pools(prefill=1, decode=2)

    with Stream(
        front, **REQUEST | {"prompt": [prompt(9), prompt(9)], "max_tokens": 30000}
    ) as stream:
        victim = pid_of(front, stream, "decode")
        stream.read(20)
        next(worker for worker in decodes if worker.pid == victim).kill()
        stream.read()

    assert [error["code"] for error in stream.errors] == ["attempts_exhausted"]
    failed, sibling = front.record(stream.id)["subrequests"]
    assert (failed["state"], sibling["state"]) == ("failed", "aborted")
    assert failed["decode"] in failed["reason"]
    front.wait_for_pools(prefill=1, decode=1)
    front.wait_until_idle()
