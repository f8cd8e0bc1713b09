"""Each chat format is found from its template, streams, and agrees with its own grammar."""

import json

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from kvrelay.frontend.errors import ApiError
from kvrelay.frontend.generation import (
    CallArguments,
    CallEnd,
    CallStart,
    ExpectedCalls,
    Markup,
    Reasoning,
    Text,
)
from kvrelay.frontend.text.formats import FORMATS, OutputParser
from tests.grammar.families import FAMILIES
from tests.grammar.models import USER, answer, tool

TRIP = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 24},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "note": {"anyOf": [{"type": "string", "maxLength": 4}, {"type": "null"}]},
        "unit": {"$ref": "#/$defs/Unit"},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/Unit"}, "maxItems": 2},
        "fast": {"type": "boolean"},
    },
    "required": ["city", "days"],
    "$defs": {"Unit": {"enum": ["C", "F"]}},
}
TOOLS = [tool("trip", TRIP), tool("trip.now")]
STRICT = [tool("trip", TRIP, strict=True), tool("trip.now")]
OSLO = {
    "city": '7 "a",\n<b>)]} é',
    "days": 3,
    "note": None,
    "unit": "C",
    "stops": ["F"],
    "fast": True,
}
FINAL = "<|channel|>final<|message|>"
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
THOUGHTS = {
    "qwen3": "<think>Hm.</think>\n\n",
    "qwen3_5": "<think>Hm.</think>\n\n",
    "r1": "<think>Hm.</think>\n\n",
    "granite3": "<think>Hm.</think>\n\n",
    "magistral": "[THINK]Hm.[/THINK]",
    "gpt_oss": ANALYSIS,
}
every_family = pytest.mark.parametrize("name", FAMILIES)


def respond(model, text, **fields):
    result = model.respond(model.spell(text), **{"parallel_tool_calls": True} | fields)
    return result | {"calls": [(name, json.loads(text)) for name, text in result["calls"]]}


def said(name, text):
    return FINAL + text if name == "gpt_oss" else text


def test_every_format_has_a_family_whose_template_shows_it(family_model):
    for name, family in FAMILIES.items():
        assert list(family_model(name).served.template.formats) == family.formats
    assert {each for family in FAMILIES.values() for each in family.formats} == set(FORMATS)


@every_family
def test_calls_are_read_and_fit_the_grammar(family_model, name):
    model, family = family_model(name), FAMILIES[name]
    calls = [("trip", OSLO), ("trip.now", {})][: 1 + family.parallel]
    text, reasoning = THOUGHTS.get(name, "") + family.write(calls), THOUGHTS.get(name) and "Hm."
    for fields in ({"tools": STRICT}, {"tools": TOOLS, "tool_choice": "required"}):
        assert model.allows(text, parallel_tool_calls=True, **fields)
        assert respond(model, text, **fields) == answer(None, *calls, reasoning=reasoning)
    assert respond(model, text, tools=TOOLS) == answer(None, *calls, reasoning=reasoning)
    streamed = [delta for delta in model.deltas if "tool_calls" in delta]
    assert len(streamed) > (1 if name == "pythonic" else 10)
    first = respond(model, text, tools=TOOLS, parallel_tool_calls=False)
    assert first == answer(None, calls[0], reasoning=reasoning)

    for wrong in ({"days": 3}, OSLO | {"days": 10}, OSLO | {"unit": "K"}, OSLO | {"note": "long!"}):
        assert not model.allows(family.write([("trip", wrong)]), tools=STRICT)
    assert not model.allows(
        family.write([("trip", OSLO)]), tools=TOOLS, tool_choice=tool("trip.now")
    )
    assert model.allows(said(name, "No [call] here."), tools=STRICT)
    assert respond(model, said(name, "No [call] here."), tools=TOOLS) == answer("No [call] here.")


@every_family
def test_whatever_the_grammar_allows_is_a_valid_call(family_model, name):
    model, fields = family_model(name), {"tools": STRICT, "tool_choice": tool("trip")}
    for seed in range(4):
        result = model.respond(model.improvise(seed, **fields), **fields)
        ((called, arguments),) = result["calls"]
        assert (called, result["content"], result["finish"]) == ("trip", None, "tool_calls")
        jsonschema.validate(json.loads(arguments), TRIP)


@every_family
def test_a_format_binds_the_answer_beside_reasoning_and_calls(family_model, name):
    model, thought = family_model(name), THOUGHTS.get(name, "")
    for fields in ({}, {"tools": TOOLS}):
        fields |= {"response_format": {"type": "json_object"}}
        text = thought + said(name, '{"a": 1}')
        assert model.allows(text, **fields)
        assert not model.allows(thought + said(name, "Hello"), **fields)
        assert respond(model, text, **fields) == answer(
            '{"a": 1}', reasoning=(thought and "Hm.") or None
        )
    assert model.allows(thought + FAMILIES[name].write([("trip", OSLO)]), **fields)


TRIP_CALL = '{"name": "trip", "arguments": {"days": 3}}'
TO_TRIP, DAYS = "to=functions.trip", '<|message|>{"days": 3}'


@pytest.mark.parametrize(
    ("name", "text", "content", "reasoning"),
    [
        ("qwen3", f"Sure.\n```json\n{TRIP_CALL}\n```", "Sure.", None),
        ("qwen3", f"<tools>\n{TRIP_CALL}\n</tools>", None, None),
        ("qwen3", f"<think>Ask.\n<tool_call>{TRIP_CALL}</tool_call>", None, "Ask."),
        ("qwen3_5", "<function=trip>\n<parameter=days>3</parameter></function>", None, None),
        ("qwen3_5", "Ok\n<tool_call><function=trip><parameter=days>\n3\n</parameter>", "Ok", None),
        (
            "qwen3_5",
            "<tool_call><function=trip><parameter=days>\n3\n</function>\n</tool_call>",
            None,
            None,
        ),
        ("nemo", f'Ok[TOOL_CALLS] [{TRIP_CALL[:-1]}, "id": "a1b2c3d4e"}}]', "Ok", None),
        ("magistral", '[TOOL_CALLS]trip[CALL_ID]a1b2c3d4e[ARGS]{"days": 3}', None, None),
        ("magistral", '[TOOL_CALLS]trip{"days": 3}', None, None),
        ("magistral", f"[TOOL_CALLS][{TRIP_CALL}]", None, None),
        ("llama3", "[trip(days=3)]", None, None),
        ("llama3", "<|python_tag|>[ trip( days = 3, ) ]\n", None, None),
        ("granite3", f"<tool_call>[{TRIP_CALL}]", None, None),
        ("granite3", f"[{TRIP_CALL}]", None, None),
        ("phi4", f"functools[{TRIP_CALL}]", None, None),
        ("gpt_oss", f" {TO_TRIP}<|channel|>commentary json{DAYS}<|call|>more", None, None),
        ("gpt_oss", f"<|channel|>analysis {TO_TRIP}<|channel|>commentary{DAYS}", None, None),
        (
            "gpt_oss",
            f"<|channel|>commentary to=assistant<|constrain|>{TO_TRIP}json{DAYS}",
            None,
            None,
        ),
        ("gpt_oss", f'<|channel|>commentary {TO_TRIP} {{"days": 3}}', None, None),
        (
            "gpt_oss",
            f"{ANALYSIS}<|channel|>commentary<|message|>Ok<|channel|>final {TO_TRIP}{DAYS}",
            "Ok",
            "Hm.",
        ),
    ],
)
def test_calls_as_models_really_write_them(family_model, name, text, content, reasoning):
    expected = answer(content, ("trip", {"days": 3}), reasoning=reasoning)
    assert respond(family_model(name), text, tools=TOOLS) == expected


@pytest.mark.parametrize(
    ("name", "text", "content", "reasoning"),
    [
        ("qwen3", '```json\n{"name": "Ann"}\n```\n```py\nx\n```', ..., None),
        (
            "qwen3",
            f"<think>Try <tool_call>{TRIP_CALL}</think>No",
            "No",
            f"Try <tool_call>{TRIP_CALL}",
        ),
        ("qwen3", "<think>The <tool_call> tag", "", "The <tool_call> tag"),
        ("qwen3_5", "<tool_call>\n<function=other>\n</function>\n</tool_call>", ..., None),
        ("magistral", "[TOOL_CALLS]other[ARGS]{}", ..., None),
        ("llama3", "[trip(3)] [1]", ..., None),
        ("llama3", "[trip(days=x + 1)]", ..., None),
        ("llama3", "<|python_tag|>print(1)", "print(1)", None),
        ("gpt_oss", "No header", ..., None),
        ("gpt_oss", f"{ANALYSIS}<|channel|>final No message", "No message", "Hm."),
        ("gpt_oss", "<|channel|>commentary to=browser.open<|message|>{}", "{}", None),
        ("gpt_oss", f"<|channel|>commentary {TO_TRIP}<|message|>Oslo", "Oslo", None),
    ],
)
def test_what_is_no_call_stays_text(family_model, name, text, content, reasoning):
    expected = answer(text if content is ... else content, reasoning=reasoning)
    assert respond(family_model(name), text, tools=TOOLS) == expected


@pytest.mark.parametrize(
    ("name", "text"), [("qwen3", f"```\n{TRIP_CALL}\n```"), ("llama3", "[trip(days=3)]")]
)
def test_a_slip_cannot_get_around_a_strict_schema(family_model, name, text):
    assert respond(family_model(name), text, tools=STRICT) == answer(text)


def test_granites_answer_comes_without_its_response_tags(family_model):
    model, thought, tagged = (
        family_model("granite3"),
        "<think>Hm.</think>",
        "<response>A</response>",
    )
    assert "<response>" in model.prompt(chat_template_kwargs={"enable_thinking": True})
    for text in (tagged, "\n<response>\nA\n</response>\n", "<response>A"):
        for fields in ({}, {"tools": TOOLS}):
            assert respond(model, thought + text, **fields) == answer("A", reasoning="Hm.")
    called = respond(model, f"{thought}{tagged}<|tool_call|>[{TRIP_CALL}]", tools=TOOLS)
    assert called == answer("A", ("trip", {"days": 3}), reasoning="Hm.")
    assert respond(model, tagged) == answer(tagged)
    assert respond(model, f"{thought}\n\n{tagged}", regex=tagged) == answer(tagged, reasoning="Hm.")


def test_values_get_the_types_of_their_schema_or_of_python(family_model):
    texts = {"city": "12", "code": "34", "days": "x", "note": "None", "fast": "True", "more": "[1]"}
    values = texts | {"note": None, "fast": True, "more": [1]}
    text = FAMILIES["qwen3_5"].write([("trip", texts)])
    assert respond(family_model("qwen3_5"), text, tools=TOOLS)["calls"] == [("trip", values)]
    text = f"[trip(a='it\\'s', b='''x'),\n''', c=(True, None), from={{'k': -{10**21}}})]"
    values = {"a": "it's", "b": "x'),\n", "c": [True, None], "from": {"k": -(10**21)}}
    assert respond(family_model("pythonic"), text, tools=TOOLS)["calls"] == [("trip", values)]


def events_of(markup, pieces, cut):
    """With neighbours joined, as a client joins them."""
    parser, joined = OutputParser(markup), []
    for index, piece in enumerate(pieces):
        for event in parser.feed(piece, last=index == len(pieces) - 1, cut=cut):
            if joined and type(event) is type(joined[-1]) and hasattr(event, "text"):
                event = structs.replace(event, text=joined.pop().text + event.text)
            joined.append(event)
        if parser.finished:
            break
    return joined


NOISE = [
    *(
        "\n",
        " ",
        "x",
        '"',
        "'",
        "\\",
        "\\ud83d",
        "{",
        "}",
        "[",
        "]",
        ",",
        "<",
        "(",
        ")",
        "null",
        "```",
    ),
    *("trip", TRIP_CALL, "<function=trip>", "<parameter=note>", "</parameter>", "final", TO_TRIP),
    *("</think><response>", "</response>"),
]


@every_family
@settings(derandomize=True, deadline=None, database=None, max_examples=80)
@given(data=st.data(), random=st.randoms(use_true_random=True))
def test_however_the_output_is_damaged_and_cut_the_stream_is_the_whole(name, data, random):
    family = FAMILIES[name]
    calls = [("trip", OSLO), ("edit", {"input": 'a\n"🙂\\'})]
    random.shuffle(calls)
    text = THOUGHTS.get(name, "") * random.randrange(2) + family.write(calls[: 1 + family.parallel])
    for noise in data.draw(st.lists(st.sampled_from(["", *NOISE, *family.tokens]), max_size=4)):
        start = random.choice([0, len(text), *random.choices(range(len(text) + 1), k=3)])
        text = text[:start] + noise + text[start + random.choice([0, 0, 1, 9, 999]) :]
    parallel, free_text, cut = (random.random() < 0.7 for _ in range(3))
    required = not free_text and random.random() < 0.5
    schemas = {"trip": TRIP, "edit": {"properties": {"input": {"type": "string"}}}}
    expected = ExpectedCalls(schemas, required, parallel, free_text, not free_text, ("edit",))
    state = "header" if name == "gpt_oss" else "possible"
    markup = Markup(tuple((each, state) for each in family.formats), expected)

    whole = events_of(markup, [text], cut)
    cuts = sorted(random.choices(range(len(text) + 1), k=12))
    for pieces in (
        [*text, ""],
        [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)],
    ):
        assert events_of(markup, pieces, cut) == whole
    letters = {Reasoning: "t", Text: "t", CallStart: "(", CallArguments: "a", CallEnd: ")"}
    order = "".join(letters[type(event)] for event in whole)
    assert order.replace("(a)", "").replace("()", "").lstrip("t") in ("", "(", "(a")
    assert all(event.text.encode() for event in whole if hasattr(event, "text"))


def test_a_continued_harmony_message_goes_on_in_its_channel(family_model):
    model = family_model("gpt_oss")
    fields = {
        "messages": [USER, {"role": "assistant", "content": "A"}],
        "continue_final_message": True,
    }
    assert respond(model, " final word", **fields) == answer(" final word")
    assert model.allows("bc", regex="bc", **fields)


@every_family
def test_an_odd_tool_is_refused_or_can_be_called(family_model, name):
    odd = [
        {"properties": [], "required": "a"},
        {"properties": {"d": True, "b": False}, "required": ["c", 5]},
        {"properties": {"a": {"anyOf": [{"$ref": "#/properties/a"}, {"const": ""}]}}},
        {"properties": {"a": {"anyOf": [{"type": "string"}], "maxLength": 1}}, "required": ["a"]},
        {"properties": {"a": {"type": [[]], "enum": []}}},
    ]
    model, called = family_model(name), 0
    for each in [tool("a (b>{"), *(tool("f", schema) for schema in odd)]:
        fields = {"tools": [each], "tool_choice": each, "reasoning_effort": "none"}
        try:
            tokens = model.improvise(1, **fields)
        except ApiError as error:
            assert (error.status, error.param[:5]) == (400, "tools")
            continue
        ((callee, arguments),) = model.respond(tokens, **fields)["calls"]
        assert callee == each["function"]["name"] and len(json.loads(arguments).get("a", "")) < 2
        called += 1
    assert called
