"""What a request to the Responses API becomes, and what comes back."""

import asyncio

import pytest
from openai.types.chat import ChatCompletion
from pydantic import BaseModel

from kvrelay.frontend import limits
from kvrelay.frontend.errors import ApiError
from tests.api.scripted import CACHED_TOKENS, events
from tests.responses.api import WEATHER, outline

OSLO = '{"city": "Oslo"}'
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "+" /[a-z"\\n]+/'},
}
FILES = {"type": "namespace", "name": "files", "description": "Disk.", "tools": [WEATHER, PATCH]}


def test_reasoning_text_and_calls_are_items_in_order(api):
    call = api.model.call("weather", OSLO)
    api.say(f"<think>Hm, é.</think>Let me see.{call}\n{call}")
    response = api.both(tools=[WEATHER])

    assert outline(response) == [
        ("reasoning", "Hm, é."),
        ("message", "Let me see."),
        ("weather", OSLO),
        ("weather", OSLO),
    ]
    assert len({item["call_id"] for item in response["output"][2:]}) == 2
    assert {item["status"] for item in response["output"]} == {response["status"]} == {"completed"}
    usage, thought = response["usage"], len(api.model.spell("<think>Hm, é.")) - 1
    assert usage["input_tokens"] == len(api.cluster.last_prompts[0].tokens)
    assert usage["input_tokens_details"]["cached_tokens"] == CACHED_TOKENS
    assert usage["output_tokens_details"]["reasoning_tokens"] == thought


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\n\n{call}\n", [("weather", OSLO)]),
        ("", [("message", "")]),
        (" \n", [("message", " \n")]),
        ("  Hi", [("message", "  Hi")]),
        ("<think>Hm</think>", [("reasoning", "Hm"), ("message", "")]),
    ],
)
def test_only_an_answer_with_no_call_has_an_empty_message(api, text, expected):
    api.say(text.format(call=api.model.call("weather", OSLO)))

    assert outline(api.both(tools=[WEATHER] if "call" in text else [])) == expected


def test_wherever_an_answer_is_cut_it_and_its_last_item_are_incomplete(api):
    text = "<think>Hm</think>So" + api.model.call("weather", "{}")
    api.say(text)
    for length in range(1, len(api.model.spell(text))):
        *_, last = api.streamed(tools=[WEATHER], max_output_tokens=length, store=False)

        response = last["response"]
        assert (last["type"], response["status"]) == ("response.incomplete", "incomplete")
        assert response["incomplete_details"] == {"reason": "max_output_tokens"}
        *earlier, cut = (item["status"] for item in response["output"])
        assert cut == "incomplete" and set(earlier) <= {"completed"}


def test_the_sdks_helpers_stream_and_parse(api):
    class Place(BaseModel):
        city: str

    api.say(OSLO)
    with api.sdk.stream(model=api.model.served.name, input="Hi", text_format=Place) as stream:
        deltas = [event for event in stream if event.type == "response.output_text.delta"]
        response = stream.get_final_response()

    assert deltas[-1].snapshot == OSLO and response.output_parsed == Place(city="Oslo")
    assert '"city"' in api.cluster.last_prompts[0].sampling.grammar
    assert (response.text.format.name, response.text.format.strict) == ("Place", True)


def test_one_history_gives_the_prompt_and_grammar_that_it_gives_in_chat(api):
    function = {key: WEATHER[key] for key in ("name", "description", "parameters")}
    calls = [
        {"id": call_id, "type": "function", "function": {"name": "weather", "arguments": OSLO}}
        for call_id in "ab"
    ]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Oslo?\nTwice."},
        {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": call_id, "content": "Cold"} for call_id in "ab"),
        {"role": "assistant", "content": "Cold."},
        {"role": "developer", "content": "Again."},
    ]
    parts = [{"type": "input_text", "text": text} for text in ("Oslo?", "Twice.")]
    items = [
        {"role": "user", "content": parts},
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm"}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
        *({"type": "function_call", "call_id": c["id"]} | c["function"] for c in calls),
        *({"type": "function_call_output", "call_id": c["id"], "output": "Cold"} for c in calls),
        {"role": "assistant", "content": "Cold."},
        {"role": "developer", "content": "Again."},
    ]
    shared = {"seed": 3, "temperature": 0.5, "top_k": 9, "tool_choice": "required"}
    tools = [{"type": "function", "function": function}]
    api.server.chat(messages=messages, tools=tools, max_tokens=2, **shared).raise_for_status()
    in_chat = api.cluster.last_prompts

    tools = [WEATHER, {"type": "web_search"}]
    api.whole(input=items, instructions="Be brief.", tools=tools, max_output_tokens=2, **shared)
    assert api.cluster.last_prompts == in_chat


def test_a_namespaces_calls_carry_it_and_a_custom_call_is_raw_text(api):
    patch = api.model.call("files__patch", '{"input": "+a\\"\\nb"}')
    api.say(api.model.call("files__weather", OSLO) + "\n" + patch)
    response = api.both(tools=[WEATHER, FILES])

    assert outline(response) == [("weather", OSLO), ("patch", '+a"\nb')]
    kinds = [(item["type"], item["namespace"]) for item in response["output"]]
    assert kinds == [("function_call", "files"), ("custom_tool_call", "files")]
    assert response["tools"] == [WEATHER, FILES] and api.prompt.count("Disk.") == 1

    results = [
        {"type": f"{item['type']}_output", "call_id": item["call_id"], "output": "Done"}
        for item in response["output"]
    ]
    api.whole(input=results, previous_response_id=response["id"], tools=[WEATHER, FILES])
    history = api.prompt.partition("[assistant]")[2]
    assert "files__weather" in history and '+a\\"\\nb' in history and history.count("Done") == 2


def test_an_answer_with_text_around_a_call_gives_one_next_prompt_in_every_dialect(api):
    api.say(f"<think>Hm</think>Before.\n{api.model.call('weather', OSLO)}\nAfter.")
    user, prompts = {"role": "user", "content": "Hello"}, []

    def ask(path, **fields):
        reply = api.http.post(f"/v1/{path}", json=fields | {"max_tokens": 300})
        prompts.append(api.prompt)
        return reply.raise_for_status().json()

    tools = [{"type": "function", "function": WEATHER}]
    said = ask("chat/completions", messages=[user], tools=tools)["choices"][0]["message"]
    ask("chat/completions", messages=[user, said, user], tools=tools)
    said = ask("responses", input=[user], tools=[WEATHER])["output"]
    ask("responses", input=[user, *said, user], tools=[WEATHER])
    tools = [WEATHER | {"type": None, "input_schema": WEATHER["parameters"]}]
    said = ask("messages", messages=[user], tools=tools)
    assert [block["type"] for block in said["content"]] == ["thinking", "text", "tool_use", "text"]
    ask("messages", messages=[user, said, user], tools=tools)
    assert prompts == prompts[:2] * 3


def test_chat_has_custom_tools_too(api):
    patch = api.model.call("patch", '{"input": "+a\\nb"}')
    api.say(f"{patch}\n{api.model.call('weather', OSLO)}")
    custom = {"name": "patch", "format": {"type": "grammar", "grammar": PATCH["format"]}}
    tools = [{"type": "custom", "custom": custom}, {"type": "function", "function": WEATHER}]
    whole = ChatCompletion.model_validate_json(api.server.chat(tools=tools).text, strict=True)
    said = whole.choices[0].message
    call, other = said.tool_calls
    assert (call.custom.name, call.custom.input, other.function.arguments) == (
        "patch",
        "+a\nb",
        OSLO,
    )
    chunks = events(api.server.chat(tools=tools, stream=True))
    deltas = [each for c in chunks for each in c["choices"][0]["delta"].get("tool_calls", ())]
    assert (deltas[0]["type"], deltas[0]["custom"]["name"]) == ("custom", "patch")
    assert "".join(each["custom"]["input"] for each in deltas if not each["index"]) == "+a\nb"

    messages = [{"role": "user", "content": "?"}, said.to_dict() | {"tool_calls": [call.to_dict()]}]
    choice = {"type": "custom", "custom": {"name": "patch"}}
    api.server.chat(messages=messages, tools=tools, tool_choice=choice, seed=1).raise_for_status()
    in_chat = api.cluster.last_prompts
    items = [messages[0], {"type": "custom_tool_call", "call_id": call.id} | call.custom.to_dict()]
    api.whole(input=items, tools=[PATCH, WEATHER], tool_choice=PATCH, seed=1)
    assert api.cluster.last_prompts == in_chat


@pytest.mark.parametrize(
    ("choice", "allowed"),
    [
        ({"type": "function", "name": "weather"}, {"weather"}),
        ({"type": "function", "name": "weather", "namespace": "files"}, {"files__weather"}),
        ({"type": "custom", "name": "patch"}, {"files__patch"}),
        (
            {"type": "allowed_tools", "mode": "required", "tools": [{"type": "web_search"}, FILES]},
            {"files__weather", "files__patch"},
        ),
    ],
)
def test_tool_choice_binds_the_grammar(api, choice, allowed):
    api.whole(tools=[WEATHER, FILES], tool_choice=choice, max_output_tokens=1)

    grammar = api.cluster.last_prompts[0].sampling.grammar.replace("\\", "")
    names = ("weather", "files__weather", "files__patch")
    assert {name for name in names if f'"{name}"' in grammar} == allowed


def test_reasoning_can_be_turned_off_and_sent_back_opaque(api):
    api.say("<think>Hm</think>Yes")
    reasoning, _ = api.both(include=["reasoning.encrypted_content"])["output"]
    prompts = []
    for kept in ("content", "encrypted_content"):
        item = {"type": "reasoning", kept: reasoning[kept]}
        api.whole(input=[item], reasoning={"effort": "none"})
        prompts.append(api.prompt)

    assert prompts[0] == prompts[1] and prompts[0].endswith("<think></think>")


def test_logprobs_spell_the_text(api):
    api.say("Café")
    (message,) = api.both(include=["message.output_text.logprobs"], top_logprobs=3)["output"]

    entries = message["content"][0]["logprobs"]
    assert bytes(byte for entry in entries for byte in entry["bytes"]).decode() == "Café"
    assert [rival["logprob"] for rival in entries[0]["top_logprobs"]] == [-0.5, -0.75, -9999]


@pytest.mark.parametrize("background", [False, True])
def test_a_failure_ends_the_stream_and_finishes_no_call(api, background):
    async def fail():
        if api.cluster.steps == 40:
            raise ApiError(503, "No worker is left.")

    api.say(api.model.call("weather", OSLO))
    api.cluster.after_step = fail
    events = api.streamed(tools=[WEATHER], background=background)

    response = events[-1]["response"]
    assert response["error"] == {"code": "server_error", "message": "No worker is left."}
    assert [item["status"] for item in response["output"]] == ["incomplete"]
    assert api.http.get(f"/v1/responses/{response['id']}").json() == response


def test_a_silence_is_filled_with_events(api, monkeypatch):
    monkeypatch.setattr(limits, "KEEP_ALIVE_S", 0.001)
    go_on, loops = asyncio.Event(), []

    async def pause():
        loops.append(asyncio.get_running_loop())
        await go_on.wait()

    api.say("Hi")
    api.cluster.after_step = pause
    with api.sdk.stream(model=api.model.served.name, input="Hi") as stream:
        for number, _ in enumerate(each for each in stream if each.type == "response.in_progress"):
            if number == 3:
                loops[0].call_soon_threadsafe(go_on.set)
        assert stream.get_final_response().output_text == "Hi"


IMAGE = {"type": "input_image", "image_url": "data:,"}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": None}, "input"),
        ({"input": []}, "input"),
        ({"input": "a " * 5000}, "input"),
        ({"input": [{"role": "user"}]}, "input[0].content"),
        ({"input": [{"content": "Hi"}]}, "input[0].role"),
        ({"input": [{"role": "user", "content": [IMAGE]}]}, "input[0].content[0].type"),
        ({"input": [{"type": "web_search_call"}]}, "input[0].type"),
        ({"input": [{"type": "function_call_output", "output": ""}]}, "input[0].call_id"),
        ({"input": [{"type": "item_reference", "id": f"msg_{'0' * 32}o0"}]}, "input[0].id"),
        ({"input": [{"id": ["a"]}]}, "input[0].id"),
        ({"previous_response_id": "resp_*"}, "previous_response_id"),
        ({"previous_response_id": {}}, "previous_response_id"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools[0].name"),
        ({"tools": [WEATHER, WEATHER]}, "tools[1].name"),
        ({"tools": [FILES | {"tools": [FILES]}]}, "tools[0].tools[0].type"),
        ({"tools": [PATCH | {"format": {"type": "grammar"}}]}, "tools[0].format.definition"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
        ({"tools": [WEATHER], "tool_choice": {"type": "web_search"}}, "tool_choice.type"),
        ({"tools": [WEATHER], "tool_choice": {"name": "rain"}}, "tool_choice.name"),
        ({"text": {"format": {"type": "json_schema", "json_schema": {}}}}, "text.format.schema"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"max_output_tokens": 10**6}, "max_output_tokens"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"reasoning": {"effort": "some"}}, "reasoning.effort"),
        ({"background": True, "store": False}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"truncation": "auto"}, "truncation"),
        ({"n": 2}, "n"),
    ],
)
def test_bad_input_is_refused_by_name(api, fields, param):
    reply = api.post(**fields)

    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param), reply.text
    assert not api.cluster.submitted


def test_a_long_integer_in_a_tool_keeps_its_digits(api):
    long = 123456789012345678901
    tools = [WEATHER | {"parameters": {"type": "object", "properties": {"a": {"default": long}}}}]
    api.say("Hi")
    assert api.both(tools=tools)["tools"] == tools
    assert str(long) in api.prompt


@pytest.mark.parametrize("background", [False, True])
def test_priority_reaches_the_cluster(api, background):
    api.say("Hi")
    api.streamed(priority=-3, background=background)
    assert api.cluster.last_prompts[0].priority == -3
