"""Tool calls and reasoning: into the prompt, under a grammar, and out of the text."""

import json

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay.frontend.errors import ApiError
from kvrelay.frontend.generation import (
    CallArguments,
    CallStart,
    ExpectedCalls,
    Markup,
    Reasoning,
    Text,
)
from kvrelay.frontend.http.tokenizing import tokenize
from kvrelay.frontend.text.formats import OutputParser
from kvrelay.frontend.text.template import ChatTemplate
from tests.grammar.models import LLAMA_TEMPLATE, USER, answer, tool

WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 4}, "unit": {"$ref": "#/$defs/Unit"}},
    "required": ["city"],
    "$defs": {"Unit": {"enum": ["C", "F"]}},
}
TOOLS = [tool("weather", WEATHER), tool("weather.now")]
STRICT = [tool("weather", WEATHER, strict=True), tool("weather.now")]
OSLO = '{"city": "Oslo"}'
TRICKY = '{"city": "}\\"</tool_call>\\\\", "at": {"x": [{}]}}'


def allowed_tools(mode, *names):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [*map(tool, names)]}}


def two_calls(model, arguments=OSLO):
    separator = "; " if model.flavour == "llama" else "\n"
    return model.call("weather", arguments) + separator + model.call("weather.now", "{}")


def test_parallel_calls_are_streamed_with_id_and_name_only_at_first(any_model):
    result = any_model.respond(any_model.spell(two_calls(any_model, TRICKY) + "\n"), tools=TOOLS)

    assert result == answer(None, ("weather", TRICKY), ("weather.now", "{}"))
    deltas = [call for delta in any_model.deltas for call in delta.get("tool_calls", ())]
    indices = [delta["index"] for delta in deltas]
    assert indices == sorted(indices) and indices.count(0) > 10
    firsts = [indices.index(0), indices.index(1)]
    assert [i for i, delta in enumerate(deltas) if "id" in delta] == firsts
    assert [i for i, delta in enumerate(deltas) if "name" in delta["function"]] == firsts
    assert len({deltas[i]["id"] for i in firsts}) == 2


def test_without_parallel_calls_the_first_ends_the_answer(any_model):
    tokens = any_model.spell(two_calls(any_model))
    result = any_model.respond(tokens, tools=TOOLS, parallel_tool_calls=False)
    assert result == answer(None, ("weather", OSLO))


def test_calls_are_parallel_by_default_only_if_the_template_knows_tools(any_model):
    fields = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": None}
    assert any_model.allows(two_calls(any_model), **fields) == (any_model.flavour != "plain")


def test_a_call_that_is_cut_short_does_not_finish_as_one(any_model):
    text = any_model.call("weather", OSLO)
    for fields, finish in (({}, "length"), ({"stop": "Os"}, "stop")):
        tokens = any_model.spell(text if fields else text[: text.index("Os")])[:-1]
        result = any_model.respond(tokens, tools=TOOLS, **fields)
        assert result == answer("", ("weather", '{"city": "'), finish=finish)
    tokens = any_model.spell(text[: text.index("weather")])[:-1]
    assert any_model.respond(tokens, tools=TOOLS, tool_choice="required") == answer(
        "", finish="length"
    )


def test_text_that_is_no_call_of_a_known_tool_is_content(any_model):
    texts = [
        "",
        " a < b <tool_ \n",
        '{"name": "Ann"} ok',
        '{"name": "weather", "is": "fine"}',
        '{"a": 1}',
        any_model.call("other", OSLO),
    ]
    for text in [*texts, "<tool_call>weather(Oslo)</tool_call>", '<tool_call>{"name": "weat']:
        assert any_model.respond(any_model.spell(text), tools=TOOLS) == answer(text)


@pytest.mark.parametrize(
    ("flavour", "text", "content"),
    [
        ("qwen", f'Hm.\n\n<tool_call>{{"name":"weather","arguments":{OSLO}}}</tool_call>', "Hm."),
        ("qwen", f'<tool_call>{{"arguments": {OSLO}, "name": "weather"}}</tool_call>Ok', "Ok"),
        ("qwen", f'<tool_call>{{"name": "weather", "arguments": {json.dumps(OSLO)}}}', None),
        ("qwen", f'<tool_call>{{"name": "weather", "arguments": {OSLO}\n</tool_call>', None),
        ("llama", f'<|python_tag|>{{"name": "weather", "parameters": {OSLO}}}', None),
        ("llama", f'\n{{"type": "function", "name": "weather", "parameters": {OSLO}}}', None),
    ],
)
@pytest.mark.parametrize("skip", [True, False])
def test_calls_as_models_really_write_them(models, flavour, text, content, skip):
    model = models[flavour]
    result = model.respond(model.spell(text), tools=TOOLS, skip_special_tokens=skip)
    ((name, arguments),) = result["calls"]
    assert (name, json.loads(arguments)) == ("weather", {"city": "Oslo"})
    assert (result["content"], result["finish"]) == (content, "tool_calls")


def test_tool_choice_none_keeps_the_prompt_and_reads_no_call(any_model):
    fields, text = {"tools": STRICT, "tool_choice": "none"}, any_model.call("weather", OSLO)
    assert any_model.prompt(**fields) == any_model.prompt(tools=STRICT)
    assert any_model.respond(any_model.spell(text), skip_special_tokens=False, **fields) == answer(
        text
    )
    sampling = any_model.generation(**fields).prompts[0].sampling
    opener = any_model.tokenizer.token_to_id(any_model.served.template.call_opener)
    assert (sampling.grammar, dict(sampling.logit_bias)) == ("", {opener: -100} if opener else {})


@pytest.mark.parametrize(
    ("fields", "names", "several"),
    [
        ({"tool_choice": "required"}, {"weather", "weather.now"}, True),
        (
            {"tool_choice": "required", "parallel_tool_calls": False},
            {"weather", "weather.now"},
            False,
        ),
        ({"tool_choice": tool("weather"), "regex": "a"}, {"weather"}, False),
        ({"tool_choice": allowed_tools("required", "weather.now")}, {"weather.now"}, True),
    ],
)
def test_whatever_the_model_does_a_required_call_is_made(any_model, fields, names, several):
    fields, counts, seen = fields | {"tools": TOOLS, "reasoning_effort": "none"}, set(), set()
    for seed in range(6):
        tokens = any_model.improvise(seed, **fields)
        result = any_model.respond(tokens, **fields)
        assert (result["content"], result["finish"]) == (None, "tool_calls")
        for name, arguments in result["calls"]:
            jsonschema.validate(
                json.loads(arguments), WEATHER if name == "weather" else {"const": {}}
            )
            seen.add(name)
        counts.add(len(result["calls"]))
    assert seen <= names and (several or counts == {1})
    assert any_model.allows(two_calls(any_model), **fields) == (several and len(names) == 2)


@pytest.mark.parametrize(
    "header", [{}, {"$id": "urn:tree", "$schema": "http://json-schema.org/draft-07/schema#"}]
)
def test_parameters_may_refer_to_themselves(any_model, header):
    properties = {"left": {"$ref": "#"}, "leaf": {"$ref": "#/definitions/leaf"}}
    tree = header | {"properties": properties, "definitions": {"leaf": {"const": 1}}}
    fields = {"tools": [tool("f", tree, strict=True)]}
    assert any_model.allows(any_model.call("f", '{"left": {"leaf": 1}}'), **fields)
    assert not any_model.allows(any_model.call("f", '{"left": {"leaf": 2}}'), **fields)


def test_in_auto_mode_only_strict_or_allowed_tools_bind_calls_and_text_stays_free(any_model):
    assert not any_model.generation(tools=TOOLS).prompts[0].sampling.grammar
    narrowed = {"tools": TOOLS, "tool_choice": allowed_tools("auto", "weather")}
    assert any_model.prompt(**narrowed) == any_model.prompt(tools=TOOLS)
    for fields in ({"tools": STRICT}, narrowed):
        assert any_model.allows("It is <b>cold</b>.", **fields)
        assert any_model.allows(any_model.call("weather", OSLO), **fields)
        assert not any_model.allows(any_model.call("weather", '{"city": 5}'), **fields)
        assert any_model.allows(two_calls(any_model), **fields) == (fields is not narrowed)
    if any_model.flavour != "llama":
        assert any_model.allows("I will look.\n" + two_calls(any_model), tools=STRICT)


def test_with_a_response_format_the_answer_is_either_json_or_calls(any_model):
    fields = {"tools": TOOLS, "response_format": {"type": "json_object"}}
    for text in ('{"name": "Ann", "age": 3}', '{"a":1}', '{\n  "name": "weather2"\n}'):
        assert any_model.allows(text, **fields)
        assert any_model.respond(any_model.spell(text), **fields) == answer(text)
    assert any_model.allows(two_calls(any_model), **fields)
    assert not any_model.allows("Hello", **fields)
    # Each kind keeps its own rules, though in Llama's format they start alike.
    fields = {"tools": STRICT, "guided_json": {"properties": {"name": {"const": "Ann"}}}}
    assert any_model.allows('{"name": "Ann"}', **fields)
    assert any_model.allows(two_calls(any_model), **fields)
    assert not any_model.allows('{"name": "Ann", "parameters": {}}', **fields)


@pytest.mark.parametrize("flavour", ["qwen", "special", "textual"])
def test_reasoning_is_set_apart(models, flavour):
    model = models[flavour]

    def respond(text, **fields):
        return model.respond(model.spell(text), **fields)

    assert respond("<think>\nA\n\nB\n</think>\n\n C\n") == answer(" C\n", reasoning="A\n\nB")
    assert respond("<think>\n\n</think>\n\nC") == answer("C")
    assert respond("<think>A </thi") == answer("", reasoning="A </thi")
    assert respond(" C <think>") == answer(" C <think>")
    begun = {"messages": [USER, {"role": "assistant", "content": "<think>A"}]}
    assert respond("B</think>C", continue_final_message=True, **begun) == answer("C", reasoning="B")
    text = "<think>\nAsk.\n</think>\n\n" + model.call("weather", OSLO)
    for fields in ({"tools": STRICT}, {"tools": TOOLS, "tool_choice": "required"}):
        assert model.allows(text, **fields)
        assert respond(text, **fields) == answer(None, ("weather", OSLO), reasoning="Ask.")


def test_a_model_that_does_not_reason_keeps_think_tags_in_its_content(models):
    model, text = models["plain"], "<think>A</think>B"
    assert model.respond(model.spell(text)) == answer(text)


FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", "<", ";", "\n", " "),
    *('{"name": "f", "arguments": ', '{"name": "f"', '{"a": ', "{}", "}", '"', "\\", "x"),
    '<tool_call>\n{"name": "f", "arguments": {"a": "<"}}',
]


@st.composite
def markups(draw):
    thought = draw(st.sampled_from([(), (("think", "possible"),), (("think", "open"),)]))
    if not (name := draw(st.sampled_from([None, "hermes", "llama_json"]))):
        return Markup(thought, None)
    required, parallel, free_text = (draw(st.booleans()) for _ in range(3))
    calls = ExpectedCalls({"f": {}}, required, parallel, free_text and not required)
    return Markup((*thought, (name, "possible")), calls)


@settings(derandomize=True, deadline=None, database=None, max_examples=500)
@given(
    text=st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join),
    markup=markups(),
    size=st.integers(1, 5),
)
def test_where_tokens_begin_changes_nothing_and_plain_text_is_kept(text, markup, size):
    def read(pieces):
        parser, texts, arguments = OutputParser(markup), {Reasoning: "", Text: ""}, {}
        for i, piece in enumerate(pieces):
            for event in parser.feed(piece, last=i == len(pieces) - 1):
                if type(event) in texts:
                    texts[type(event)] += event.text
                elif type(event) is CallStart:
                    arguments[event.index] = ""
                elif type(event) is CallArguments:
                    arguments[event.index] += event.text
        return *texts.values(), arguments, parser.called

    reasoning, content, arguments, _ = whole = read([text])
    assert read([*(text[i : i + size] for i in range(0, len(text), size)), ""]) == whole
    if not (
        "think" in dict(markup.formats) or arguments or (markup.calls and markup.calls.required)
    ):
        assert (reasoning, content) == ("", text)


def past_call(call_id, name, arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


HISTORY = [
    USER,
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [
            past_call("1", "weather", '{"city":"Ås"}'),
            past_call("2", "weather.now", ""),
        ],
    },
    {"role": "tool", "tool_call_id": "2", "content": "noon"},
    {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "cold"}]},
]
PROMPT_ENDINGS = {
    "qwen": '[user]Hello[assistant]<tool_call>{"name": "weather", "arguments": {"city": "Ås"}}'
    '</tool_call><tool_call>{"name": "weather.now", "arguments": {}}</tool_call>'
    "[tool]noon[tool]cold[assistant]",
    "llama": '[user]Hello[assistant]{"name": "weather.now", "parameters": {}}[tool]noon'
    '[assistant]{"name": "weather", "parameters": {"city": "Ås"}}[tool]cold[assistant]',
    "plain": "Hello<|im_end|>\n<|im_start|>assistant\n"
    '<tool_call>\n{"name": "weather", "arguments": {"city": "Ås"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "weather.now", "arguments": {}}\n</tool_call><|im_end|>\n'
    "<|im_start|>user\n<tool_response>\nnoon\n</tool_response>\n"
    "<tool_response>\ncold\n</tool_response><|im_end|>\n<|im_start|>assistant\n",
}


@pytest.mark.parametrize("flavour", PROMPT_ENDINGS)
@pytest.mark.parametrize("tools", [TOOLS, None])
def test_tools_calls_and_results_reach_the_prompt(models, flavour, tools):
    model, fields = models[flavour], {"messages": HISTORY, "tools": tools}
    prompt = model.prompt(**fields)
    assert prompt.endswith(PROMPT_ENDINGS[flavour])
    assert (json.dumps(WEATHER) in prompt) == bool(tools)
    assert (
        tuple(tokenize(model.served, fields)["tokens"])
        == model.generation(**fields).prompts[0].tokens
    )


def test_broken_arguments_can_be_sent_back(any_model):
    said = {"role": "assistant", "tool_calls": [past_call("1", "weather", "{city: Oslo")]}
    assert '"{city: Oslo"' in any_model.prompt(messages=[USER, said], tools=TOOLS)


def test_a_separate_template_for_tools_is_used(tmp_path):
    templates = [("default", "{{ messages[0].content }}"), ("tool_use", LLAMA_TEMPLATE)]
    config = {"chat_template": [{"name": name, "template": text} for name, text in templates]}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    assert list(ChatTemplate(tmp_path, None).formats) == ["llama_json"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"tools": [{"type": "custom", "name": "f"}]}, "tools[0].custom"),
        (
            {"tools": [{"type": "custom", "custom": {"name": "f", "format": {"type": "grammar"}}}]},
            "tools[0].custom.format.grammar.definition",
        ),
        ({"tools": [{"type": "function", "name": "f"}]}, "tools[0].function"),
        ({"tools": [tool("f"), tool("")]}, "tools[1].function.name"),
        ({"tools": [tool("f"), tool("f")]}, "tools[1].function.name"),
        ({"tools": [tool("f", {"type": "string"}, strict=True)]}, "tools[0].function.parameters"),
        (
            {"tools": [*TOOLS, tool("f", {"properties": {"a": {"not": {}}}}, strict=True)]},
            "tools[2].function.parameters",
        ),
        ({"tools": STRICT, "regex": "("}, "regex"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": tool("other")}, "tool_choice.function.name"),
        ({"tools": TOOLS, "tool_choice": {"type": "allowed_tools"}}, "tool_choice.allowed_tools"),
        (
            {"tools": TOOLS, "tool_choice": allowed_tools("auto", "weather", "other")},
            "tool_choice.allowed_tools.tools[1].function.name",
        ),
        (
            {"messages": [USER | {"tool_calls": [past_call("1", "f", "")]}]},
            "messages[0].tool_calls",
        ),
    ],
)
def test_bad_tools_are_refused_by_their_path(models, fields, param):
    with pytest.raises(ApiError) as caught:
        models["qwen"].generation(**fields)
    assert (caught.value.status, caught.value.param) == (400, param)
