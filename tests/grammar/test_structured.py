"""Whatever a model does under a grammar fits the request, and a bad grammar is a 400."""

import json
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from kvrelay.frontend import limits
from kvrelay.frontend.dialects.chat import parse_conversation
from kvrelay.frontend.errors import ApiError
from kvrelay.frontend.sessions.context import Piece
from kvrelay.frontend.text.grammar import grammar_for
from kvrelay.frontend.text.grammar_check import GrammarChecker
from kvrelay.protocol.sampling import Sampling
from tests.api.scripted import completion_generation, serve
from tests.grammar.models import USER, answer, tool

PET = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 5},
        "legs": {"type": "integer", "minimum": 0, "maximum": 8},
        "friend": {"anyOf": [{"$ref": "#/$defs/Friend"}, {"type": "null"}]},
    },
    "required": ["name", "legs"],
    "$defs": {"Friend": {"type": "object", "properties": {"kind": {"enum": ["cat", "é"]}}}},
}
LONG_CHAIN = {
    "$ref": "#/$defs/0",
    "$defs": {f"{i}": {"$ref": f"#/$defs/{i + 1}"} for i in range(9000)} | {"9000": {}},
}
ENDLESS_REGEX = "((a{1000}){1000}){1000}"


def response_format(schema, **more):
    wanted = {"name": "answer", "schema": schema, **more}
    return {"response_format": {"type": "json_schema", "json_schema": wanted}}


@pytest.fixture
def model(models):
    return models["plain"]


def text_of(model, seed, **fields):
    return model.tokenizer.decode(model.improvise(seed, **fields))


def test_every_spelling_gives_the_same_grammar_in_chat_and_completions(model):
    for spellings in [
        [
            response_format(PET),
            response_format(PET, strict=True),
            {"response_format": {"type": "json_object", "schema": PET}},
            {"structured_outputs": {"json": PET, "regex": None}},
            {"guided_json": PET, "response_format": {"type": "text"}},
            {"json_schema": json.dumps(PET, indent=2)},
        ],
        [
            {"response_format": {"type": "json_object"}},
            {"structured_outputs": {"json_object": True}},
        ],
        [{"structured_outputs": {"regex": "a+"}}, {"guided_regex": "a+"}, {"regex": "a+"}],
        [{"structured_outputs": {"choice": ["a", "b"]}}, {"guided_choice": ["a", "b"]}],
    ]:
        generations = [model.generation(**fields) for fields in spellings]
        generations += [
            completion_generation(model.served, {"prompt": "a"} | fields) for fields in spellings
        ]
        (grammar,) = {generation.prompts[0].sampling.grammar for generation in generations}
        assert grammar


def test_random_answers_fit_the_schema_and_have_only_its_properties(model):
    values = [json.loads(text_of(model, seed, **response_format(PET))) for seed in range(30)]
    for value in values:
        jsonschema.validate(value, PET)
    assert {key for value in values for key in value} == set(PET["properties"])


@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {"a": {}}, "additionalProperties": True},
        {"properties": {"a": {}}, "required": ["a", "b"]},
        {"allOf": [{"properties": {"a": {}}}, {"properties": {"b": {}}}]},
        {"properties": {"a": {}}, "$ref": "#/$defs/b", "$defs": {"b": {"properties": {"b": {}}}}},
    ],
)
def test_a_schema_that_needs_unlisted_properties_keeps_them(model, schema):
    assert model.allows('{"a": 1, "b": 2}', guided_json=schema)


def test_whitespace_is_bounded_whatever_the_schema_asks(model):
    fields = {"guided_json": {"type": "object", "x-guidance": {"whitespace_pattern": r"\s+"}}}
    value = {"a": [1, {"b": None}]}
    for options in ({}, {"indent": 4}, {"indent": "\t"}, {"separators": ",:"}):
        assert model.allows(json.dumps(value, **options), **fields)
    for text in ("{\n\n}", "{" + " " * 2 + "}", "{\n" + " " * 25 + "}", " {}", "{}\n"):
        assert not model.allows(text, **fields)
    compact = {"structured_outputs": {"json_object": True, "disable_any_whitespace": True}}
    assert model.allows('{"a":1}', **compact) and not model.allows('{"a": 1}', **compact)
    compact["structured_outputs"].pop("json_object")
    for wanted in ({"response_format": {"type": "json_object"}}, response_format({})):
        assert not model.allows('{"a": 1}', **compact, **wanted)


@pytest.mark.parametrize("regex", [r"^\d{3}/[\w-]{2}$", '(é|日本)\n"\\\\/', r"a\/b|// c"])
def test_random_answers_match_the_regex(model, regex):
    for seed in range(5):
        assert re.fullmatch(regex, text_of(model, seed, regex=regex), re.ASCII)


def test_choices_are_text_and_not_syntax(model):
    choices = ["a", "ab", "", '" | /.*/', "\\\n🙂\x7f\0", "<think>"]
    assert all(model.allows(choice, guided_choice=choices) for choice in choices)
    assert all(text_of(model, seed, guided_choice=choices) in choices for seed in range(30))


def test_only_strict_false_passes_over_a_keyword_that_cannot_be_enforced(model):
    schema = {"type": "array", "uniqueItems": True}
    assert model.allows("[1, 1]", **response_format(schema, strict=False))
    with pytest.raises(ApiError, match="uniqueItems"):
        model.generation(**response_format(schema))


@pytest.mark.parametrize(
    ("pattern", "enforced"),
    [(r"^(?!\.)a+$", False), (r"\ba\b", False), (r"(a)\1", False), (r"^[(?=]\\b\(?=$", True)],
)
def test_a_lenient_schema_passes_over_only_a_pattern_with_look_around(model, pattern, enforced):
    schema = {"type": "object", "properties": {"x": {"type": "string", "pattern": pattern}}}
    fields = {
        "tools": [{"function": {"name": "f", "parameters": schema}}],
        "tool_choice": "required",
    }
    assert model.allows(model.call("f", '{"x": "z"}'), **fields) != enforced
    assert model.allows('{"x": "z"}', **response_format(schema, strict=False)) != enforced
    if not enforced:
        with pytest.raises(ApiError, match="not supported"):
            model.generation(**response_format(schema))


@pytest.mark.parametrize(("kind", "end"), [("integer", 2**63), ("number", sys.float_info.max)])
def test_a_range_may_span_a_whole_machine_type(model, kind, end):
    whole = {"allOf": [{"type": kind, "minimum": -end, "maximum": end - 1}]}
    assert all(model.allows(text, guided_json=whole) for text in ("-7", "0", str(2 * 10**18)))
    assert not model.allows(str(10**19), guided_json=whole)
    assert not model.allows("-7", guided_json={"type": kind, "minimum": 0, "exclusiveMaximum": end})


def test_a_null_keyword_is_absent_but_a_null_constant_is_not(model):
    properties = {"a": {"type": "integer", "enum": None}, "b": {"const": None}}
    fields = {"guided_json": {"type": "object", "properties": properties, "required": None}}
    assert model.allows('{"a": 1, "b": null}', **fields)
    assert not model.allows('{"b": 1}', **fields) and not model.allows('{"c": 1}', **fields)


def test_null_types_and_whole_floats_are_read_as_clean_ones(model):
    def prompt(kind, number):
        named = {"type": kind, "function": {"name": "f"}}
        messages = [{"role": "user", "content": "?"}, {"role": "assistant", "tool_calls": [named]}]
        numbers = dict.fromkeys(["seed", "max_tokens", "top_k", "n"], number)
        return model.generation(
            messages=messages, tools=[named], tool_choice=named, **numbers
        ).prompts

    assert prompt(None, 40.0) == prompt("function", 40)


def test_a_piece_has_its_grammar_tried_before_it_queues(model):
    with pytest.raises(ApiError, match="unclosed group"):
        Piece.parse(model.served, {"prompt": "a", "regex": "(a"})


SCHEMA = "response_format.json_schema.schema"


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        (response_format({"type": "strnig"}), SCHEMA, "strnig"),
        (response_format({"$ref": "#/$defs/Gone"}), SCHEMA, "Gone"),
        (response_format({"$ref": "other.json"}), SCHEMA, "other.json"),
        (response_format({"$ref": "#"}), SCHEMA, "no text can match"),
        (response_format({"type": "integer", "minimum": 3, "maximum": 2}), SCHEMA, "minimum"),
        (response_format({"title": "x" * limits.MAX_GRAMMAR_BYTES}), SCHEMA, "bytes"),
        (response_format(LONG_CHAIN), SCHEMA, "too complex"),
        ({"response_format": {"type": "json_schema", "json_schema": PET}}, SCHEMA, "required"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema", "required"),
        ({"response_format": {"type": "yaml"}}, "response_format.type", "json_schema"),
        ({"json_schema": "{'type': 'object'}"}, "json_schema", "not valid JSON"),
        ({"json_schema": "[]"}, "json_schema", "object"),
        ({"json_schema": '{"not":' * 500 + "{}" + "}" * 500}, "json_schema", "nested"),
        ({"regex": "(a"}, "regex", "unclosed group"),
        ({"regex": "(?=a)b"}, "regex", "look-around"),
        ({"regex": "a\\"}, "regex", "backslash"),
        ({"regex": ENDLESS_REGEX}, "regex", "too complex"),
        ({"guided_choice": []}, "guided_choice", "length"),
        ({"guided_json": {}, "regex": "a"}, "regex", "guided_json"),
        ({"structured_outputs": {"grammar": "a"}}, "structured_outputs.grammar", "not support"),
    ],
)
def test_a_bad_grammar_is_refused_with_its_field_and_cause(model, fields, param, cause):
    with pytest.raises(ApiError) as caught:
        model.generation(**fields)
    assert (caught.value.status, caught.value.param) == (400, param)
    assert cause in caught.value.message


def test_a_batch_cannot_multiply_a_big_grammar(model):
    fields = {"prompt": [[5]] * 2048, "guided_json": {"title": "x" * 20_000}}
    with pytest.raises(ApiError, match="times the prompts"):
        completion_generation(model.served, fields)


def test_the_child_is_kept_replaced_if_it_dies_and_ended_with_its_owner():
    checker = GrammarChecker(())
    assert checker.problem('start: "a"') == checker.problem('start: "b"') == ""
    (first,) = checker._idle
    first.kill()
    first.wait()
    assert checker.problem('start: "c"') == ""
    (second,) = checker._idle
    del checker
    assert second.returncode is not None


def test_requests_flow_while_grammars_compile(model, monkeypatch):
    entered, release = threading.Semaphore(0), threading.Event()

    def slow(grammar):
        entered.release()
        assert release.wait(60)
        return ""

    monkeypatch.setattr(model.served.grammar_checker, "problem", slow)
    with serve(model.served) as server, ThreadPoolExecutor() as threads:
        waiting = [threads.submit(server.complete, regex="a") for _ in range(3)]
        waiting.append(threads.submit(server.chat, tools=[tool("f", strict=True)], max_tokens=1))
        assert all(entered.acquire(timeout=60) for _ in waiting)
        statuses = [server.complete(user="x" * size).status_code for size in (1, 9000)]
        release.set()
        assert statuses + [reply.result().status_code for reply in waiting] == [200] * 6


@pytest.mark.parametrize("flavour", ["qwen", "special", "textual"])
def test_a_grammar_binds_the_answer_and_leaves_the_reasoning_free(models, flavour):
    model, fields = models[flavour], {"guided_choice": ["yes", "no"]}
    opened = fields | {"chat_template_kwargs": {"enable_thinking": True}}
    closed = fields | {"reasoning_effort": "none"}
    thought = "\nHm, {not} <b>JSON.\n</think>\n\n"

    for text, request in ((f"<think>{thought}no", fields), (f"{thought}no", opened)):
        assert model.allows(text, **request)
        assert not model.allows(text + "pe", **request)
        assert model.respond(model.spell(text), **request) == answer(
            "no", reasoning="Hm, {not} <b>JSON."
        )
    assert model.allows("no", **fields) and model.allows("no", **closed)
    assert not model.allows("no", **opened)
    assert not model.allows(f"<think>{thought}no", **closed)


def test_a_lenient_schema_passes_over_a_pattern_that_does_not_compile(model):
    schema = {"type": "object", "properties": {"x": {"type": "string", "pattern": r"^[^[\]]+$"}}}
    assert model.allows(
        model.call("f", '{"x": "a"}'), tools=[tool("f", schema)], tool_choice="required"
    )
    assert model.allows('{"x": "a"}', **response_format(schema, strict=False))
    assert not model.allows('{"x": 1}', **response_format(schema, strict=False))
    with pytest.raises(ApiError, match="unclosed"):
        model.generation(tools=[tool("f", schema, strict=True)])


def test_a_schema_never_rounds_a_long_integer(model):
    long = 1234567890123456789
    for schema in ({"type": "integer", "enum": [long]}, {"const": {"id": [-long]}}):
        with pytest.raises(ApiError, match=r"2\^53"):
            model.generation(guided_json=schema)
    assert model.allows(str(2**53), guided_json={"const": 2**53})
    at_least = {"guided_json": {"type": "integer", "minimum": long, "maximum": 3 * long}}
    assert not model.allows(str(long - 1), **at_least) and model.allows(str(2 * long), **at_least)


@pytest.mark.parametrize(
    "fields",
    [
        {"guided_choice": ['"<think>"']},
        {"guided_json": {"const": "<think>"}},
        {"regex": '"<(think|think)>"'},
    ],
)
def test_a_grammar_may_spell_an_added_token(build, fields):
    model = build("added", (None, [], ["<think>"]))
    assert model.respond(model.improvise(0, **fields), **fields) == answer('"<think>"')


def test_a_call_can_be_required_among_the_most_tools(model):
    def schema(i):
        fields = {f"field_{i}_{k}": {"type": "string", "description": "a" * 99} for k in range(10)}
        return {"type": "object", "properties": fields}

    tools = [tool(f"f{i}", schema(i), strict=i == 0) for i in range(limits.MAX_TOOLS)]
    # Their prompt would not fit the tiny model.
    use = parse_conversation({"messages": [USER], "tools": tools, "tool_choice": "required"})
    rendered = model.served.template.render(use)
    grammar = Sampling(
        max_tokens=99, grammar=grammar_for(model.served, None, rendered.tools, rendered.markup)
    )
    assert model.fits(model.call("f511", '{"field_511_0": "a"}'), grammar)
    assert not model.fits(model.call("f512", "{}"), grammar)
    assert not model.fits(model.call("f0", '{"field_0_0": 1}'), grammar)
