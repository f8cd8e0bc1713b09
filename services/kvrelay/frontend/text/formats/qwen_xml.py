"""Calls as Qwen3-Coder and Qwen3.5 write them:

<tool_call>
<function=weather>
<parameter=city>
Oslo
</parameter>
</function>
</tool_call>

A string has no quotes, so only the tool's schema says whether `3` is a number.
"""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from kvrelay.frontend.fields import Json
from kvrelay.frontend.generation import ExpectedCalls
from kvrelay.frontend.text.conversation import Tool, ToolUse
from kvrelay.frontend.text.custom_grammar import raw_input_rule
from kvrelay.frontend.text.formats.base import TemplateSample
from kvrelay.frontend.text.formats.hermes import CLOSE, OPEN
from kvrelay.frontend.text.formats.marked_calls import CallReader, MarkedCalls, after_call, repeated
from kvrelay.frontend.text.formats.parameters import Parameter, listed_parameters, value_rule
from kvrelay.frontend.text.formats.scanner import Scanner, Waits
from kvrelay.frontend.text.json_schema import alternatives
from kvrelay.frontend.text.lark import ANY_TEXT, Lark, literal

_FUNCTION, _FUNCTION_END = "<function=", "</function>"
_PARAMETER, _PARAMETER_END = "<parameter=", "</parameter>"
_VALUE_ENDS = (f"\n{_PARAMETER_END}", _PARAMETER_END, f"\n{_FUNCTION_END}\n{CLOSE}", CLOSE)
_AFTER_VALUE = literal(f"\n{_PARAMETER_END}\n")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
"""The templates write past values with Python's `str`, and the models follow them."""
_NULLS = ("null", "None")
_JSON_ONLY = frozenset({"pattern", "format", "allOf", "anyOf", "oneOf", "not", "$ref"})
_TYPE_NAMES: dict[type, set[str]] = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


class QwenXml(MarkedCalls):
    markers = (OPEN, CLOSE)
    call_opener = OPEN
    unspellable = r"[>\n]|^\s|\s$"

    def recognises(self, template: TemplateSample) -> bool:
        return re.search(r"<tool_call>\s*<function=f>", template.rendered_call) is not None

    def read_calls(self, scanner: Scanner, start: int, calls: ExpectedCalls) -> Waits[bool]:
        name_start = yield from scanner.peek(_FUNCTION, start)
        return name_start is not None and (yield from _read_function(scanner, name_start, calls))

    def slips(self) -> Mapping[str, CallReader]:
        return {_FUNCTION: _read_function}

    def calls_rule(self, lark: Lark, tools: ToolUse) -> str:
        # One lexeme with its closing tag, since the lexer cannot see a tag coming.
        ends = f"({literal(_PARAMETER_END)} | {literal(CLOSE)})"
        lark.add("VALUE", f"{ANY_TEXT} & ~({ANY_TEXT} {ends} {ANY_TEXT})")
        lark.add("STRING", f"VALUE {_AFTER_VALUE}")
        options = []
        for index, tool in enumerate(tools.allowed):
            head = literal(f"\n{_FUNCTION}{tool.name}>\n")
            options.append(f"{head} {_arguments_rule(lark, index, tool)} {lark.marker(CLOSE)}")
        return repeated(lark.add("call", " | ".join(options)), f'"\\n" {lark.marker(OPEN)}', tools)


def _read_function(scanner: Scanner, start: int, calls: ExpectedCalls) -> Waits[bool]:
    found = yield from scanner.find(start, ">", "\n")
    if found is None or (name := scanner.text[start : found[0]].strip()) not in calls.schemas:
        return False
    scanner.take(found[0] + 1)
    scanner.start_call(name)
    scanner.add_arguments("{")
    schema, separator = calls.schemas[name], ""
    listed = schema.get("properties")
    while (key_start := (yield from scanner.peek(_PARAMETER))) is not None:
        if (found := (yield from scanner.find(key_start, ">"))) is None:
            break
        key = scanner.take(found[0] + 1)[key_start:-1]
        scanner.add_arguments(f"{separator}{_json(key)}: ")
        own = listed.get(key) if isinstance(listed, dict) else None
        yield from _read_value(scanner, alternatives(own, schema))
        separator = ", "
    if (yield from scanner.peek_any((_FUNCTION_END, CLOSE))) is None and scanner.cut:
        rest = scanner.text.lstrip()
        if _FUNCTION_END.startswith(rest) or _PARAMETER.startswith(rest[: len(_PARAMETER)]):
            scanner.text = ""
            return True
    scanner.add_arguments("}")
    scanner.end_call()
    yield from after_call(scanner, calls, _FUNCTION_END, CLOSE)
    return True


def _read_value(scanner: Scanner, schemas: list[Json]) -> Waits[None]:
    """A string streams. Any other value is held until it is whole."""
    while not (scanner.text or scanner.last):
        yield
    scanner.text = scanner.text.removeprefix("\n")
    types, is_text = _types(schemas), _is_text(schemas)
    held: list[str] = []
    streaming = False

    def add(piece: str) -> None:
        nonlocal streaming
        if streaming:
            scanner.add_arguments(_json(piece)[1:-1])
            return
        held.append(piece)
        if is_text and not ("null" in types and any(n.startswith("".join(held)) for n in _NULLS)):
            streaming = True
            scanner.add_arguments(_json("".join(held))[:-1])

    end = yield from scanner.pass_until(add, *_VALUE_ENDS)
    if end or not scanner.cut:
        scanner.add_arguments('"' if streaming else _typed("".join(held), types))
        yield from scanner.skip(_PARAMETER_END)


def _typed(text: str, types: set[str]) -> str:
    """The value as JSON: what the text spells if the schema allows that, and else the text."""
    spelled = _PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        value = msgspec.json.decode(spelled)
    except (msgspec.DecodeError, RecursionError):
        return _json(text)
    return spelled if "string" not in types or types & _TYPE_NAMES[type(value)] else _json(text)


def _types(schemas: list[Json]) -> set[str]:
    """The types that a value may have. An alternative that allows all gives every name."""
    types: set[str] = set()
    for schema in schemas:
        declared, values = schema.get("type"), _listed_values(schema)
        if values is not None:
            types.update(*(_TYPE_NAMES[type(value)] for value in values))
        elif declared and isinstance(declared, str | list):
            types.update(map(str, declared) if isinstance(declared, list) else [declared])
        else:
            types.update(*_TYPE_NAMES.values())
    return types


def _listed_values(schema: Json) -> list[Any] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def _is_text(schemas: list[Json]) -> bool:
    """Whether a value is a string, or null, that a grammar can bind without JSON's quotes."""
    plain = not any(_JSON_ONLY & schema.keys() for schema in schemas)
    return plain and _types(schemas) - {"null"} == {"string"}


def _json(text: str) -> str:
    return msgspec.json.encode(text).decode()


def _arguments_rule(lark: Lark, index: int, tool: Tool) -> str:
    end = literal(f"{_FUNCTION_END}\n")
    if tool.grammar:
        # A grammar that allows any text takes the closing tags for part of it.
        text = lark.add(f"input_{index}", raw_input_rule(tool.grammar), tool.grammar.param)
        return rf'"{_PARAMETER}input>\n" {text} ({_AFTER_VALUE} {end})?'
    if (parameters := listed_parameters(tool)) is None:
        return rf"(/{_PARAMETER}[^<>\n]+>\n/ STRING)* {end}"
    parts = []
    for position, parameter in enumerate(parameters):
        head = literal(f"{_PARAMETER}{parameter.name}>\n")
        value = _value_rule(lark, f"value_{index}_{position}", tool, parameter)
        parts.append(f"({head} {value}){'' if parameter.required else '?'}")
    return " ".join([*parts, end])


def _value_rule(lark: Lark, name: str, tool: Tool, parameter: Parameter) -> str:
    """The expression for a value and its closing tag."""
    schemas = alternatives(parameter.schema, tool.schema)
    if not _is_text(schemas):
        return f"{lark.add(name, value_rule(tool, parameter), tool.schema_param)} {_AFTER_VALUE}"
    options = []
    for schema in schemas:
        least, most = schema.get("minLength"), schema.get("maxLength")
        if (values := _listed_values(schema)) is not None:
            options += [literal("null" if value is None else value) for value in values]
            continue
        if "null" in (types := _types([schema])):
            options.append('"null"')
        if "string" in types:
            bounds = [str(int(n)) if isinstance(n, int | float) else "" for n in (least, most)]
            sized = f"VALUE & /(?s:.){{{bounds[0] or 0},{bounds[1]}}}/"
            options.append(sized if any(bounds) else "VALUE")
    if "VALUE" in options:
        return "STRING"
    return lark.add(name.upper(), f"({' | '.join(options)}) {_AFTER_VALUE}", tool.schema_param)
