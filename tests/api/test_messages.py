"""Anthropic's Messages API, through its SDK, on scripted tokens."""

import asyncio
import json
import re
from dataclasses import replace

import anthropic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, TypeAdapter

from harness.checkpoints import EOS_TOKEN_ID, VOCAB_SIZE, write_tiny_checkpoint
from kvrelay.frontend import limits
from kvrelay.frontend.dialects import messages
from kvrelay.frontend.errors import ApiError
from tests.api.scripted import CACHED_TOKENS, forever, serve, wait_until
from tests.grammar.models import Model

EVENT = TypeAdapter(RawMessageStreamEvent)
USER = {"role": "user", "content": "Hello"}
ASK = {"model": "claude", "max_tokens": 500, "messages": [USER]}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [{"name": "weather", "description": "By city", "input_schema": SCHEMA}]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"days": 2, "city": "Zürich"}}\n</tool_call>'


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    base = write_tiny_checkpoint(tmp_path_factory.mktemp("base"), vocab_size=VOCAB_SIZE + 8)
    return Model(base, tmp_path_factory.mktemp("qwen") / "model", "qwen")


@pytest.fixture(scope="module")
def running_server(qwen):
    with serve(replace(qwen.served, names=("qwen", "claude")), api_key="key") as running:
        running.http.headers["x-api-key"] = "key"
        yield running


@pytest.fixture(scope="module")
def client(running_server):
    url = f"http://127.0.0.1:{running_server.port}"
    with anthropic.Anthropic(base_url=url, api_key="key", max_retries=0) as client:
        yield client


def post(server, **fields):
    return server.http.post("/v1/messages?beta=true", json=ASK | fields)


def events(text):
    """Each has an `event:` line that names its type, and fits the SDK's type for it."""
    found = []
    for block in text.removesuffix("\n\n").split("\n\n"):
        kind, data = re.fullmatch(r"event: (\w+)\ndata: (.+)", block).groups()
        found.append(json.loads(data))
        assert found[-1]["type"] == kind
        if kind == "error":
            ErrorResponse.model_validate_json(data, strict=True)
        elif kind != "ping":
            EVENT.validate_json(data, strict=True)
    return found


def summary(message):
    blocks = [block.to_dict() for block in message.content]
    kept = ("type", "text", "thinking", "name", "input")
    content = [tuple(block[key] for key in kept if key in block) for block in blocks]
    return content, message.stop_reason, message.stop_sequence


def prompt_of(server, response):
    assert response.status_code == 200, response.text
    return server.cluster.last_prompts[0]


WEATHER = ("tool_use", "weather", {"days": 2, "city": "Zürich"})


@pytest.mark.parametrize(
    ("said", "fields", "expected"),
    [
        ("Hi 🙂", {}, ([("text", "Hi 🙂")], "end_turn", None)),
        ("", {}, ([], "end_turn", None)),
        ("Hi", {"max_tokens": 0}, ([], "max_tokens", None)),
        ("QXZ", {"max_tokens": 2}, ([("text", "QX")], "max_tokens", None)),
        ("Q, X", {"stop_sequences": [", "]}, ([("text", "Q")], "stop_sequence", ", ")),
        ("<think>Hm</think>Hi", {}, ([("thinking", "Hm"), ("text", "Hi")], "end_turn", None)),
        (CALL, {"tools": TOOLS}, ([WEATHER], "tool_use", None)),
        (
            f"<think>Hm</think>Wait.{CALL}\n{CALL}",
            {"tools": TOOLS},
            ([("thinking", "Hm"), ("text", "Wait."), WEATHER, WEATHER], "tool_use", None),
        ),
        (
            CALL[: CALL.index("rich")],
            {"tools": TOOLS},
            ([("tool_use", "weather", {"days": 2})], "end_turn", None),
        ),
    ],
)
def test_a_message_its_events_and_the_stream_helper_agree(
    server, client, qwen, said, fields, expected
):
    server.cluster.script = lambda *_: qwen.spell(said)
    whole = Message.model_validate_json(post(server, **fields).content, strict=True)
    with client.messages.stream(**ASK | fields) as stream:
        joined = stream.get_final_message()
    assert summary(whole) == summary(joined) == expected
    assert whole.usage == joined.usage
    assert all(b.signature for b in whole.content + joined.content if b.type == "thinking")

    start, *blocks, delta, stop = events(post(server, **fields, stream=True).text)
    order = "".join(
        f"{each['type'].removeprefix('content_block_')}{each['index']} " for each in blocks
    )
    pattern = "".join(f"start{i} (delta{i} )+stop{i} " for i in range(len(expected[0])))
    assert re.fullmatch(pattern, order)
    assert (delta["type"], stop["type"]) == ("message_delta", "message_stop")
    prompt_tokens = len(server.cluster.last_prompts[0].tokens)
    for usage in (start["message"]["usage"], delta["usage"], whole.usage.to_dict()):
        assert usage["cache_read_input_tokens"] == CACHED_TOKENS
        assert sum(count for name, count in usage.items() if "input" in name) == prompt_tokens


def test_a_conversation_is_the_same_request_as_in_chat(server, client):
    cached = {"cache_control": {"type": "ephemeral"}}
    use = {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {"city": "Oslo"}}
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": [text("Rain")]}
    thought = {"type": "thinking", "thinking": "Hm", "signature": "any"}
    history = [
        USER,
        {
            "role": "assistant",
            "content": [thought, {"type": "redacted_thinking"}, text("Wait."), use],
        },
        {"role": "user", "content": [result | cached, text("And"), text("now?") | cached]},
        {"role": "system", "content": "Be brief."},
        USER,
    ]
    call = {"id": "toolu_1", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    chat = [
        {"role": "system", "content": "Be kind."},
        USER,
        {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "toolu_1", "content": "Rain"},
        {"role": "user", "content": "And\nnow?"},
        *history[3:],
    ]
    function = {"name": "weather", "description": "By city", "parameters": SCHEMA}
    shared = {"max_tokens": 3, "seed": 1, "temperature": 0.5, "top_k": 9, "top_p": 0.9}
    for ours, theirs in [
        ({"type": "auto"}, "auto"),
        ({"type": "none"}, "none"),
        ({"type": "any"}, "required"),
        ({"type": "tool", "name": "weather"}, {"function": {"name": "weather"}}),
    ]:
        reply = server.chat(
            messages=chat, tools=[{"function": function}], tool_choice=theirs, **shared
        )
        expected = prompt_of(server, reply)
        system = [text(f"x-anthropic-billing-header: cch={ours};"), text("Be kind.") | cached]
        asked = {
            "system": system,
            "messages": history,
            "tools": [TOOLS[0] | cached],
            "tool_choice": ours,
        }
        assert prompt_of(server, post(server, **asked, **shared)) == expected
        counted = client.beta.messages.count_tokens(model="claude", **asked)
        assert counted.input_tokens == len(expected.tokens)


def text(words):
    return {"type": "text", "text": words}


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({"thinking": {"type": "adaptive"}}, "[assistant]"),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, "[assistant]<think>"),
        ({"thinking": {"type": "disabled"}}, "[assistant]<think></think>"),
        ({"output_config": {"effort": "none"}}, "[assistant]<think></think>"),
        ({"messages": [USER, {"role": "assistant", "content": "It is"}]}, "[assistant]It is"),
        ({"messages": [USER, {"role": "assistant", "content": []}]}, "Hello[assistant]"),
    ],
)
def test_how_the_prompt_ends(server, qwen, fields, ending):
    tokens = prompt_of(server, post(server, **fields, max_tokens=1)).tokens
    assert qwen.tokenizer.decode(tokens, False).endswith(ending)


def test_the_sdk_parses_structured_output(server, client, qwen):
    class Place(BaseModel):
        city: str

    server.cluster.script = lambda *_: qwen.spell('{"city": "Oslo"}')
    assert client.messages.parse(**ASK, output_format=Place).parsed_output == Place(city="Oslo")
    assert "city" in server.cluster.last_prompts[0].sampling.grammar


def test_max_tokens_shrinks_to_fit_and_the_reply_says_so(server):
    server.cluster.fits = 3
    reply = post(server, max_tokens=64000).json()
    assert (reply["stop_reason"], reply["usage"]["output_tokens"]) == (
        "model_context_window_exceeded",
        3,
    )


@pytest.mark.parametrize("over", [0, 1, 30000])
def test_a_prompt_past_the_context_is_refused_in_anthropics_words(server, client, over):
    def ask(length):
        return {"model": "claude", "messages": [USER | {"content": "\x01" * length}]}

    frame = client.messages.count_tokens(**ask(1)).input_tokens - 1
    with pytest.raises(anthropic.BadRequestError) as caught:
        client.messages.create(**ask(2048 - frame + over), max_tokens=1)
    words = f"prompt is too long: {2048 + over} tokens > {2048 if over else 2047} maximum"
    assert caught.value.body["error"] == {"type": "invalid_request_error", "message": words}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "system", "content": ""}]}, "messages"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "messages[0].role"),
        ({"messages": [USER | {"content": [{"type": "image"}]}]}, "messages[0].content[0].type"),
        (
            {"messages": [USER | {"content": [{"type": "tool_result"}]}]},
            "messages[0].content[0].tool_use_id",
        ),
        ({"system": [{"type": "text"}]}, "system[0].text"),
        ({"tools": [{"name": "f"}]}, "tools[0].input_schema"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type"),
        ({"tools": TOOLS * 2}, "tools[1].name"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "f"}}, "tool_choice.name"),
        ({"tool_choice": {"type": "any"}}, "tool_choice"),
        ({"stop_sequences": ["x"] * 257}, "stop_sequences"),
        ({"mcp_servers": [{}]}, "mcp_servers"),
    ],
)
def test_bad_input_is_named_in_anthropics_envelope(server, fields, param):
    reply = post(server, **fields)
    error = ErrorResponse.model_validate_json(reply.content).error
    assert (reply.status_code, error.type) == (400, "invalid_request_error")
    assert error.message.startswith(f"{param}: ")


ODD = st.sampled_from([None, "", "a", 1, {}, {"a": 1}, [], [text("a")], [{"type": "image"}]])
BLOCKS = st.fixed_dictionaries(
    {"type": st.sampled_from(["text", "thinking", "tool_use", "tool_result"])},
    optional=dict.fromkeys(
        ["text", "thinking", "id", "name", "tool_use_id"], st.sampled_from(["", "a"])
    )
    | {"content": ODD, "input": ODD},
)
TURNS = st.fixed_dictionaries(
    {
        "role": st.sampled_from(["system", "user", "assistant"]),
        "content": st.lists(BLOCKS, max_size=2) | ODD,
    }
)


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(history=st.lists(TURNS, min_size=1, max_size=2))
def test_any_history_is_refused_by_name_or_is_counted_as_it_is_sent(qwen, history):
    fields = ASK | {"model": None, "messages": history}
    try:
        generation, _ = messages.DIALECT.parse(qwen.served, fields)
    except ApiError as error:
        assert error.status == 400 and error.param.startswith("messages")
    else:
        counted = messages.count_tokens(qwen.served, fields)
        assert counted == {"input_tokens": len(generation.prompts[0].tokens)}


def test_keys_and_routes_fail_in_that_envelope_too(server, client):
    with pytest.raises(anthropic.AuthenticationError) as caught:
        client.with_options(api_key="wrong").messages.count_tokens(model="claude", messages=[USER])
    assert caught.value.body["error"]["type"] == "authentication_error"
    assert caught.value.request_id
    for reply in (post(server, model="other"), server.http.get("/v1/messages/batches")):
        assert ErrorResponse.model_validate_json(reply.content).error.type == "not_found_error"
    server.cluster.script = lambda *_: [EOS_TOKEN_ID]
    both = client.with_options(
        api_key="for another server", default_headers={"authorization": "Bearer key"}
    )
    assert both.messages.create(**ASK).model == "qwen"


def test_a_silent_stream_is_pinged_and_an_abort_is_an_error_event(server, monkeypatch):
    monkeypatch.setattr(limits, "KEEP_ALIVE_S", 0.01)
    server.cluster.after_step = forever
    with server.http.stream("POST", "/v1/messages", json=ASK | {"stream": True}) as reply:
        received, chunks = "", reply.iter_text()
        while "event: ping" not in received or "message_start" not in received:
            received += next(chunks)
        assert server.http.delete(f"/v1/requests/{reply.headers['request-id']}").is_success
        *earlier, last = events(received + "".join(chunks))
    assert "aborted" in last["error"]["message"]
    assert "message_stop" not in [event["type"] for event in earlier]


def test_a_client_that_leaves_releases_its_request(server, client):
    server.cluster.after_step = lambda: asyncio.sleep(0.01)
    with client.messages.stream(**ASK | {"max_tokens": 2000}) as stream:
        request_id = next(iter(stream)).message.id
    wait_until(lambda: request_id in server.cluster.released)
    assert request_id not in server.cluster.ended


def test_priority_reaches_the_cluster(running_server):
    running_server.cluster.reset()
    assert post(running_server, priority=-3, max_tokens=1).status_code == 200
    assert running_server.cluster.last_prompts[0].priority == -3
