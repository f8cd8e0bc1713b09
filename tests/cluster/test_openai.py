"""The official client against real workers: grammars and tools, across a handoff and a failover."""

import asyncio
import json
import os
import signal
from typing import Literal

import jsonschema
import openai
import pytest
from pydantic import BaseModel, Field

from harness.checkpoints import EOS_TOKEN_ID
from harness.requests import ANY, NAN_TOKEN, prompt
from harness.streams import Stream, answer_of

ASK = [{"role": "user", "content": "What is the weather in Paris?"}]
TINY = {"model": "tiny", "seed": 3, "logit_bias": ANY["logit_bias"]}


class Weather(BaseModel):
    city: str = Field(max_length=12)
    unit: Literal["C", "F"]


class Clock(BaseModel):
    zone: Literal["UTC", "CET"]


TOOLS = [openai.pydantic_function_tool(Weather), openai.pydantic_function_tool(Clock)]


def calls_of(choice):
    return [(c.function.name, c.function.parsed_arguments) for c in choice.message.tool_calls]


def test_parse_and_the_stream_helper_give_the_same_object(smol):
    request = {"model": smol.model, "messages": ASK, "response_format": Weather, "seed": 1, "n": 2}
    whole = smol.openai.chat.completions.parse(**request)
    with smol.openai.chat.completions.stream(**request) as stream:
        done = [event.parsed for event in stream if event.type == "content.done"]
        final = stream.get_final_completion()

    parsed = [choice.message.parsed for choice in whole.choices]
    assert [type(value) for value in parsed] == [Weather] * 2
    assert [choice.message.parsed for choice in final.choices] == parsed
    assert done in (parsed, parsed[::-1])


def test_the_async_client_gets_required_calls_from_a_model_that_only_babbles(pools):
    request = TINY | {"messages": ASK, "tools": TOOLS, "tool_choice": "required", "n": 2}
    request |= {"max_tokens": 20000, "parallel_tool_calls": True}
    request["logit_bias"] = TINY["logit_bias"] | {str(EOS_TOKEN_ID): 1}

    async def ask():
        async with openai.AsyncOpenAI(base_url=f"{pools.url}/v1", api_key="-") as client:
            whole = await client.chat.completions.parse(**request)
            async with client.chat.completions.stream(**request) as stream:
                kinds = [event.type async for event in stream]
                return whole, kinds, await stream.get_final_completion()

    whole, kinds, final = asyncio.run(ask())

    calls = [calls_of(choice) for choice in whole.choices]
    assert [calls_of(choice) for choice in final.choices] == calls
    assert kinds.count("tool_calls.function.arguments.done") == sum(map(len, calls))
    assert all(name == type(value).__name__ for own in calls for name, value in own)
    for choice in (*whole.choices, *final.choices):
        assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")


def test_a_named_call_can_be_answered_with_the_clients_own_objects(pools):
    named = {"type": "function", "function": {"name": "Clock"}}
    request = TINY | {"tools": TOOLS, "max_tokens": 400}
    first = pools.openai.chat.completions.parse(messages=ASK, tool_choice=named, **request)
    message = first.choices[0].message
    (call,) = message.tool_calls
    messages = [*ASK, message, {"role": "tool", "tool_call_id": call.id, "content": "noon"}]
    second = pools.openai.chat.completions.create(messages=messages, **request)

    assert isinstance(call.function.parsed_arguments, Clock)
    assert second.usage.prompt_tokens > first.usage.prompt_tokens


def test_a_decode_worker_killed_within_a_json_answer_changes_nothing(pools):
    schema = {"type": "array", "items": Weather.model_json_schema(), "minItems": 12, "maxItems": 12}
    request = TINY | {"prompt": prompt(50), "n": 2, "max_tokens": 20000, "logprobs": 1}
    request["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
    pids = {worker["id"]: worker["pid"] for worker in pools.workers()}

    with Stream(pools, **request) as stream:
        victim = pids[pools.record(stream.id)["subrequests"][0]["decode"]]
        stream.read(20)
        os.kill(victim, signal.SIGKILL)
        answer = stream.answer()

    assert pools.record(stream.id)["subrequests"][0]["attempt"] > 1
    assert answer == answer_of(pools.complete(**request))
    for choice in answer["choices"]:
        jsonschema.validate(json.loads(choice["text"]), schema)


def test_a_grammar_binds_the_first_token_and_outranks_the_length_options(pools):
    def complete(**fields):
        reply = pools.complete(prompt="a", regex="q[xz]", **TINY | {"max_tokens": 9} | fields)
        (choice,) = reply["choices"]
        return choice["text"].replace("x", "z"), choice["finish_reason"]

    assert complete(max_tokens=1) == ("q", "length")
    assert complete() == complete(min_tokens=9) == ("qz", "stop")
    assert complete(ignore_eos=True) == ("qz", "length")
    assert complete(ignore_eos=True, stop_token_ids=[5], logit_bias={"5": 100}) == ("qz", "stop")


def test_a_character_that_the_prompt_leaves_unfinished_stays_out_of_a_grammars_answer(pools):
    tokens = pools.http.post("/tokenize", json={"prompt": "a\U00012a17"}).json()["tokens"]
    assert len(tokens) > 2

    reply = pools.complete(prompt=tokens[:-1], regex="q", **TINY | {"max_tokens": 9})

    assert reply["choices"][0]["text"] == "q"


def test_a_dead_end_is_one_final_error_that_the_client_raises(pools):
    # The frontend refuses such a loop of pointers, but does not follow an $id.
    never = {"$id": "urn:never", "$ref": "urn:never"}
    items = [{"enum": [1, 2]}, {"$ref": "urn:never"}]
    schema = {"type": "array", "prefixItems": items, "minItems": 2, "$defs": {"never": never}}
    request = TINY | {"prompt": "a", "max_tokens": 200, "extra_body": {"guided_json": schema}}

    texts = []
    with pytest.raises(openai.APIError, match="grammar cannot go on") as caught:
        for chunk in pools.openai.completions.create(stream=True, **request):
            texts.append(chunk.choices[0].text)

    assert (caught.value.code, texts[0][0]) == ("generation_failed", "[")
    assert pools.record(chunk.id)["subrequests"][0]["attempt"] == 1


def test_seeded_choices_differ_and_repeat_and_greedy_ones_agree(pools):
    def texts(**fields):
        reply = pools.complete(prompt="Hello", n=3, max_tokens=12, **ANY, **fields)
        return [choice["text"] for choice in reply["choices"]]

    assert texts(seed=5) == texts(seed=5) != texts(seed=6)
    assert len(set(texts(seed=5))) == 3
    assert len({*texts(temperature=0), *texts(top_p=0), *texts(temperature=1e-30)}) == 1


def test_a_cached_prompt_is_scored_in_full_and_shared_only_within_a_salt(smol):
    tokens = [token + NAN_TOKEN for token in prompt(40)]

    def complete(salt, **fields):
        return smol.openai.completions.create(
            model=smol.model, prompt=tokens, max_tokens=1, extra_body={"cache_salt": salt}, **fields
        )

    def scores():
        return complete("a", echo=True, logprobs=0, seed=0).choices[0].logprobs.token_logprobs

    cold = scores()
    cached = [complete(salt).usage.prompt_tokens_details.cached_tokens for salt in "ab"]

    assert cached == [32, 0]
    assert (scores(), len(cold), cold.count(None)) == (cold, 41, 1)


def test_a_prediction_is_drafted_and_counted_and_changes_no_answer(pools):
    request = {**TINY, "messages": ASK, "max_tokens": 300, "logprobs": True, "top_logprobs": 2}
    request["extra_body"] = {"guided_regex": "[0-9]{300}"}
    (expected,) = pools.openai.chat.completions.create(**request).choices
    text = expected.message.content
    prediction = {"type": "content", "content": f"{text[:150]}an edit{text[160:]}"}

    answer = pools.openai.chat.completions.create(**request, prediction=prediction)

    assert answer.choices == [expected]
    details = answer.usage.completion_tokens_details
    assert 0 < details.accepted_prediction_tokens < answer.usage.completion_tokens == 300
