"""One conversation in each dialect, on real workers."""

import json

import pytest

from harness.requests import prompt

BLOCK = 16
SCHEMA = {"type": "object", "properties": {"zone": {"enum": ["UTC", "CET"]}}, "required": ["zone"]}
ASK = {"role": "user", "content": "What time is it?"}


def chat_turn(endpoint, history, extra):
    """Adds a forced call and its result. Returns its arguments, and prompt and cached tokens."""
    tool = {"type": "function", "function": {"name": "clock", "parameters": SCHEMA}}
    reply = endpoint.openai.chat.completions.create(
        model=endpoint.model,
        messages=history,
        tools=[tool],
        tool_choice=tool,
        max_tokens=100,
        extra_body=extra,
    )
    message = reply.choices[0].message
    (call,) = message.tool_calls
    history += [message, {"role": "tool", "tool_call_id": call.id, "content": "Noon"}]
    cached = reply.usage.prompt_tokens_details.cached_tokens
    return json.loads(call.function.arguments), reply.usage.prompt_tokens, cached


def messages_turn(endpoint, history, extra):
    with endpoint.anthropic.messages.stream(
        model=endpoint.model,
        system=[{"type": "text", "text": f"x-anthropic-billing-header: cch={len(history)};"}],
        messages=history,
        tools=[{"name": "clock", "input_schema": SCHEMA}],
        tool_choice={"type": "tool", "name": "clock"},
        max_tokens=100,
        extra_body=extra,
    ) as stream:
        message = stream.get_final_message()
    (call,) = message.content
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Noon"}
    history += [
        {"role": "assistant", "content": message.content},
        {"role": "user", "content": [result]},
    ]
    cached = message.usage.cache_read_input_tokens
    return call.input, message.usage.input_tokens + cached, cached


def test_a_tool_loop_has_the_same_answers_in_each_dialect_and_finds_each_turn_cached(smol):
    answers = []
    for turn in (chat_turn, messages_turn):
        history = [ASK]
        extras = [
            {"seed": number, "temperature": 0.2, "cache_salt": turn.__name__}
            for number in range(10)
        ]
        arguments, prompts, cached = zip(
            *(turn(smol, history, each) for each in extras), strict=True
        )
        assert cached[0] == 0
        for before, hit in zip(prompts, cached[1:], strict=False):
            assert hit >= before // BLOCK * BLOCK
        answers.append((arguments, prompts))
    assert answers[0] == answers[1]


def test_messages_are_recorded_and_counted_like_any_request(smol):
    done = 'kvrelay_requests_total{state="done"}'
    before, sampling = smol.metric(done), {"seed": 5, "temperature": 0.8}
    ask = {"model": smol.model, "messages": [ASK], "max_tokens": 12, "extra_body": sampling}
    message = smol.anthropic.messages.create(**ask)
    assert (
        message.content[0].text
        == smol.openai.chat.completions.create(**ask).choices[0].message.content
    )
    assert smol.record(message.id)["state"] == "done"
    assert smol.metric(done) == before + 2


@pytest.mark.parametrize("length", [5, 600], ids=["one chunk", "several"])
def test_prompt_logprobs_are_an_echos_with_ranks(pools, length):
    request = {"prompt": prompt(length), "max_tokens": 0}
    echoed = pools.complete(**request, echo=True, logprobs=0)["choices"][0]["logprobs"]
    first, *scores = pools.complete(**request, prompt_logprobs=20)["choices"][0]["prompt_logprobs"]
    alone = pools.complete(**request, prompt_logprobs=0)["choices"][0]["prompt_logprobs"][1:]
    own = [each[str(token)] for token, each in zip(request["prompt"][1:], scores, strict=True)]
    assert [first, *(entry["logprob"] for entry in own)] == echoed["token_logprobs"]
    # Among the likeliest, a rank is a place in that list. Alone, it is the worker's count.
    assert own == [entry for each in alone for entry in each.values()]
    assert all(
        (entry["rank"] > 20) == (len(each) == 21) for entry, each in zip(own, scores, strict=True)
    )
