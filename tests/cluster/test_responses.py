"""The Responses API on real workers, with Redis and more than one frontend."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.background import Follower
from harness.cluster import Cluster
from harness.requests import ANY
from harness.waiting import wait_until

BLOCK_SIZE = 16
CLOCK = {"type": "function", "name": "clock", "description": "Tells the time."}


@pytest.fixture
def second(pools, tiny_model, tmp_path):
    """Another frontend of the same cluster."""
    with Cluster(tmp_path, model=tiny_model, redis_url=pools.redis_url) as cluster:
        frontend = cluster.frontend(served_model_name=pools.model)
        frontend.wait_for_pools(prefill=2, decode=2)
        yield frontend


def test_a_conversation_has_the_answer_that_it_has_in_chat(pools):
    messages = [{"role": "user", "content": "Hello"}]
    shared = {"model": pools.model, "extra_body": ANY | {"seed": 5}}
    chat = pools.openai.chat.completions.create(messages=messages, max_tokens=40, **shared)
    response = pools.openai.responses.create(input=messages, max_output_tokens=40, **shared)

    assert response.output_text == chat.choices[0].message.content
    assert pools.record(response.id)["state"] == "done"


def test_each_turn_of_a_tool_loop_hits_the_cache_for_the_prompt_before(pools, second):
    """The turns tell their history in each of the three ways. What they refer to was stored by
    the other frontend."""
    history, response = [{"role": "user", "content": "What time is it? " * 8}], None
    fields = {"input": history}
    for turn in range(10):
        before, frontend = response, (pools, second)[turn % 2]
        response = frontend.openai.responses.create(
            model=pools.model,
            tools=[CLOCK],
            tool_choice="required",
            extra_body={"seed": turn, "logit_bias": ANY["logit_bias"]},
            **fields,
        )
        if before:
            full_blocks = before.usage.input_tokens // BLOCK_SIZE
            assert response.usage.input_tokens_details.cached_tokens >= full_blocks * BLOCK_SIZE
        (call,) = response.output
        result = {"type": "function_call_output", "call_id": call.call_id, "output": str(turn)}
        history = [*history, {"id": call.id} if turn % 3 else call.to_dict(), result]
        chained = {"input": [result], "previous_response_id": response.id}
        fields = chained if turn % 3 == 1 else {"input": history}


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGTERM], ids=["kill", "drain"])
def test_a_background_response_outlives_its_frontend(pools, tiny_model, tmp_path, fault):
    body = ANY | {"input": "Hello", "seed": 11, "repetition_penalty": 1.1, "top_logprobs": 1}
    before = pools.metric("kvrelay_takeovers_total")
    with (
        Cluster(tmp_path, model=tiny_model, redis_url=pools.redis_url) as cluster,
        ThreadPoolExecutor() as threads,
    ):
        doomed = cluster.frontend(drain_timeout_s=0)
        ports = doomed.service.port, pools.http.base_url.port
        stream = Follower(body | {"max_output_tokens": 30000}, *ports)
        reading = threads.submit(stream.run)
        wait_until(lambda: len(stream.events) > 20 or reading.done(), "some tokens")
        doomed.service.send(fault)
        wait_until(lambda: pools.metric("kvrelay_takeovers_total") > before, "the takeover")
        wait_until(lambda: pools.record(stream.id)["state"] == "decoding", "more tokens")
        enough = len(stream.events) + 20
        wait_until(lambda: len(stream.events) > enough or reading.done(), "the client to get them")
        cancelled = pools.openai.responses.cancel(stream.id)
        reading.result()

    assert [event["sequence_number"] for event in stream.events] == [*range(len(stream.events))]
    assert stream.events[-1]["response"]["status"] == cancelled.status == "cancelled"
    deltas = [(e["delta"], e["logprobs"]) for e in stream.events if "delta" in e]
    calm = Follower(body | {"max_output_tokens": cancelled.usage.output_tokens + 9}, ports[1], 0)
    undisturbed = [(e["delta"], e["logprobs"]) for e in calm.run().events if "delta" in e]
    assert deltas == undisturbed[: len(deltas)]
