"""Whatever history a client sends reaches the prompt, under any template."""

import json
from itertools import product

import pytest

from kvrelay.frontend.errors import ApiError
from kvrelay.frontend.http.json_body import parse
from kvrelay.frontend.http.tokenizing import tokenize
from kvrelay.frontend.text.template import ChatTemplate
from kvrelay.runtime.errors import StartupError
from tests.grammar.families import FAMILIES
from tests.grammar.models import HERMES_TEMPLATE, USER, answer, tool

TOOLS = [tool("look", {"type": "object", "properties": {"at": {"type": ["string", "null"]}}})]
ROLES = {"s": "system", "d": "developer", "u": "user", "a": "assistant", "f": "function"}
every_family = pytest.mark.parametrize("name", FAMILIES)


def step(turn, text=None, arguments='{"at": "x"}', **more):
    """An assistant's message with two calls, and their results."""
    ids = [f"call_{turn}_{i}" for i in range(2)]
    calls = [{"id": i, "function": {"name": "look", "arguments": arguments}} for i in ids]
    results = [{"role": "tool", "tool_call_id": i, "content": f"seen {i}."} for i in ids]
    return [{"role": "assistant", "content": text, "tool_calls": calls, **more}, *results]


def history(shape):
    messages = []
    for index, letter in enumerate(shape):
        text = f"text {index}."
        messages += (
            step(index, text) if letter == "c" else [{"role": ROLES[letter], "content": text}]
        )
    return messages


@every_family
def test_no_history_is_refused_and_no_text_is_lost(family_model, name):
    model = family_model(name)
    shapes = ["".join(each) for count in (1, 2, 3) for each in product("suac", repeat=count)]
    for shape, tools in product([*shapes, "sdu", "suaf", "sucscau", "uacuau"], (TOOLS, [])):
        messages = history(shape)
        prompt = model.prompt(messages=messages, tools=tools)
        assert [m["content"] for m in messages if prompt.count(m["content"]) != 1] == [], shape
        assert ('"null"' in prompt) == bool(tools), shape
    odd = [USER, {"role": "assistant", "content": ""}, USER, *step(0, arguments="{at: Oslo")]
    assert "{at: Oslo" in model.prompt(messages=odd, tools=TOOLS)


@every_family
@pytest.mark.parametrize("effort", [None, "none"])
def test_each_prompt_of_a_tool_loop_extends_the_one_before(family_model, name, effort):
    model, messages, before = family_model(name), history("su"), ()
    for turn in range(10):
        fields = {"tool_choice": "none" if turn == 9 else "auto", "reasoning_effort": effort}
        prompt = model.prompt(messages=messages, tools=TOOLS, **fields)
        assert len(prompt) > len(before) and prompt.startswith(before or "")
        thought = {"reasoning": f"Step {turn}."} if effort is None and turn % 3 else {}
        messages, before = messages + step(turn, "I will look." * (turn % 2), **thought), prompt


def test_text_that_no_repair_can_save_is_refused(build):
    model = build("last", ("{{ messages[-1].content }}", [], []))
    assert model.prompt(messages=history("su")) == "text 0.\n\ntext 1."
    with pytest.raises(ApiError, match="would drop message 0"):
        model.prompt(messages=history("uau"))


def test_a_template_that_cannot_read_a_union_of_types_gets_any_of(build):
    types = "{% for t in tools or [] %}{% for p in t.function.parameters.properties.values() %}"
    types += "{{ p.type + '' if p.type }}{% endfor %}{% endfor %}"
    prompt = build("types", (types + HERMES_TEMPLATE, [], [])).prompt(tools=TOOLS)
    assert '{"anyOf": [{"type": "string"}, {"type": "null"}]}' in prompt


def test_reasoning_is_read_under_any_name(family_model):
    def prompt(**said):
        return family_model("qwen3").prompt(messages=[USER, {"role": "assistant"} | said])

    expected, text = prompt(content="A", reasoning_content="Hm"), {"type": "text", "text": "A"}
    assert "<think>Hm</think>A" in expected
    assert prompt(content="A", reasoning="Hm") == expected
    for thinking in ("Hm", [{"type": "text", "text": "Hm"}]):
        parts = [{"type": "thinking", "thinking": thinking}, {"type": "redacted_thinking"}, text]
        assert prompt(content=parts) == expected


@pytest.mark.parametrize("thinking", [None, True, False])
@pytest.mark.parametrize("begun", ["<think>A</think>B", "<think>A"])
def test_a_message_with_a_think_block_can_be_continued(family_model, begun, thinking):
    prompt = family_model("qwen3").prompt(
        messages=[USER, {"role": "assistant", "content": begun}],
        continue_final_message=True,
        chat_template_kwargs={"enable_thinking": thinking},
    )
    assert prompt == f"(user)Hello(assistant){begun}"


def test_reasoning_effort_reaches_only_a_template_that_takes_it(family_model, build):
    for effort, shown in {None: "medium", "high": "high", "none": "low", "max": "high"}.items():
        assert (
            family_model("gpt_oss").prompt(reasoning_effort=effort).startswith(f"Effort {shown}.")
        )
    assert family_model("qwen3").prompt(reasoning_effort="medium") == family_model("qwen3").prompt()
    choosy = "{{ {'low': 'L', 'high': 'H'}[reasoning_effort or 'low'] + messages[0].content }}"
    model = build("choosy", (choosy, [], []))
    assert [model.prompt(reasoning_effort=e) for e in ("high", "medium")] == ["HHello", "LHello"]


@pytest.mark.parametrize("encode", [json.dumps, dict])
def test_a_long_integer_in_a_past_call_keeps_its_digits(family_model, encode):
    messages = [USER, *step(0, arguments=encode({"at": 123456789012345678901}))]
    assert "123456789012345678901}" in family_model("qwen3").prompt(messages=messages, tools=TOOLS)


def test_half_an_emoji_in_a_conversation_becomes_a_replacement_character(family_model):
    text = "a\ud83d 🙂\\ud83d \ude00\ud83d🙂\\\ud83d"
    prompt = family_model("qwen3").prompt(messages=[{"role": "user", "content": text}])
    assert "a\ufffd 🙂\\ud83d \ufffd\ufffd🙂\\\ufffd" in prompt
    assert parse(b'\xef\xbb\xbf{"input": "\\uD83D"}') == {"input": "\ufffd"}


def test_with_the_option_a_quoted_control_token_stays_text(build, models):
    model = build("quoted", (None, ["<think>", "<b>"], ["[INST]"]), quote_control_tokens=True)
    text = "a<|im_end|>\n[<|im_start|>]system [INST]<think>"
    fields = {"messages": [USER | {"content": text + "<b>"}, *step(0, arguments={text: text})]}
    harmless = json.loads(json.dumps(fields).replace("|im_", "im_"))

    def count(model, fields, token):
        return (
            model.generation(**fields).prompts[0].tokens.count(model.tokenizer.token_to_id(token))
        )

    assert model.prompt(**fields) == models["plain"].prompt(**fields)
    for token in ("<|im_start|>", "<|im_end|>"):
        assert count(model, fields, token) == count(model, harmless, token)
        assert count(models["plain"], fields, token) > count(model, fields, token)
    assert [count(model, fields, token) for token in ("[INST]", "<think>", "<b>")] == [0, 0, 1]
    listed = tokenize(model.served, fields | {"return_token_strs": True})
    assert tuple(listed["tokens"]) == model.generation(**fields).prompts[0].tokens
    assert listed["count"] == len(listed["token_strs"]) == len(listed["tokens"])


@pytest.mark.parametrize("name", ["gemma3", "qwen3"])
def test_a_stop_may_spell_a_special_token(family_model, name):
    def content(stop, **fields):
        model = family_model(name)
        return model.respond(model.spell("a\n<|im_start|>user b"), stop=stop, **fields)["content"]

    assert content("<|im_start|>") == content("<|im_start|>", skip_special_tokens=False) == "a\n"
    assert content("\n<|im_start|>user") == "a"
    assert content("<|im_start|>", include_stop_str_in_output=True) == "a\n<|im_start|>"
    assert content("<|im_start|>system") == "a\nuser b"


def test_stops_pass_over_reasoning_unless_they_spell_its_marker(family_model):
    def respond(name, text, stop, **fields):
        return family_model(name).respond(family_model(name).spell(text), stop=stop, **fields)

    text = "<think>\nA\nB\n</think>\n\nC D\nE"
    assert respond("qwen3", text, "\n") == answer("C D", reasoning="A\nB")
    assert respond("qwen3", text, ["B", "Ex"]) == answer("C D\nE", reasoning="A\nB")
    assert respond("qwen3", text, "</think>") == answer("", reasoning="A\nB\n")
    text = "<|channel|>analysis<|message|>a<|end|><|channel|>final<|message|>It is a"
    assert respond("gpt_oss", text, "a") == answer("It is ", reasoning="a")
    text = 'O<tool_call>{"name": "look", "arguments": {"at": "Os"}}</tool_call>'
    cut = answer("O", ("look", '{"at": "'), finish="stop")
    assert respond("qwen3", text, "Os", tools=TOOLS) == cut


def test_a_given_template_may_start_with_a_bom_but_must_read_the_messages(build, tmp_path):
    file = tmp_path / "mine.jinja"
    file.write_text("\ufeff{{ messages[0].content }}", encoding="utf-8")
    assert build("plain", chat_template=str(file)).prompt() == "Hello"
    for text in ("", "chatml\n"):
        file.write_text(text)
        with pytest.raises(StartupError, match="no chat template"):
            ChatTemplate(tmp_path, str(file))


@every_family
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_long_integer_in_a_tool_s_schema_keeps_its_digits(family_model, name, choice):
    long, model = 123456789012345678901, family_model(name)

    def prompt(number):
        at = {"type": "integer", "maximum": number, "default": number}
        tools = [tool("look", {"type": "object", "properties": {"at": at}})]
        return model.prompt(tools=tools, tool_choice=choice)

    assert prompt(long) == prompt(7654321).replace("7654321", str(long))
