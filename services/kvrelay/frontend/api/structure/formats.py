"""Read what a request demands of its answer's text, in OpenAI's, vLLM's or SGLang's spelling."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import orjson
from llguidance import regex_to_lark

from kvrelay.frontend.api.body import check_nesting
from kvrelay.frontend.api.limits import MAX_GRAMMAR_BYTES
from kvrelay.frontend.api.responses import invalid, unsupported
from kvrelay.frontend.api.schema import GenerationBody, ResponseFormat, StructuredOutputs

_GAP = r" |\n[ \t]{0,24}"
"""All the whitespace that may stand between two JSON tokens, so that no model can loop on it."""
_COMBINING = frozenset({"$ref", "anyOf", "oneOf"})
_NEEDS_OPEN_OBJECTS = frozenset(
    {"allOf", "patternProperties", "minProperties", "dependentRequired"}
)
_MAX_BOUND = 9 * 10**18
"""llguidance spells a range out in 64-bit integers, and refuses the ends of int64 or a double."""
_REGEX_ATOM = re.compile(r"(\(\?<?[=!]|\\[bBk1-9])|\\.|\[(?:\\.|[^]\\])*+\]?")
"""The group is a look-around or a back-reference. The rest passes over escapes and classes."""


@dataclass(frozen=True, slots=True)
class Rule:
    lark: str
    """The right side of a rule in llguidance's Lark syntax, on one line."""
    param: str
    """The field to blame if it does not compile."""


def text_rule(body: GenerationBody) -> Rule | None:
    first, second, *_ = *_rules(body), None, None
    if first and second:
        raise invalid(second.param, f"it cannot be combined with {first.param}")
    return first


def _rules(body: GenerationBody) -> Iterator[Rule]:
    options = body.structured_outputs or StructuredOutputs()
    compact = bool(options.disable_any_whitespace)
    if body.response_format and body.response_format.type != "text":
        yield _response_format(body.response_format, compact=compact)
    for name in ("grammar", "structural_tag", "whitespace_pattern"):
        if getattr(options, name) is not None:
            raise unsupported(f"structured_outputs.{name}")
    for param, schema in (
        ("structured_outputs.json", options.json),
        ("structured_outputs.json_object", {"type": "object"} if options.json_object else None),
        ("guided_json", body.guided_json),
        ("json_schema", body.json_schema),
    ):
        if schema is not None:
            yield json_rule(schema, param, compact=compact)
    for param, regex in (
        ("structured_outputs.regex", options.regex),
        ("guided_regex", body.guided_regex),
        ("regex", body.regex),
    ):
        if regex is not None:
            if (len(regex) - len(regex.rstrip("\\"))) % 2:
                raise invalid(param, "invalid regex: it ends with a lone backslash")
            yield Rule(f"/{regex_to_lark(regex, 'dw')}/", param)
    for param, choices in (
        ("structured_outputs.choice", options.choice),
        ("guided_choice", body.guided_choice),
    ):
        if choices is not None:
            yield Rule(" | ".join(map(literal, choices)), param)


def _response_format(wanted: ResponseFormat, *, compact: bool) -> Rule:
    if wanted.type == "json_object":
        schema = {"type": "object"} | (wanted.schema or {})
        return json_rule(schema, "response_format", compact=compact)
    if wanted.type != "json_schema":
        raise unsupported("response_format.type", ": use text, json_object or json_schema")
    param = "response_format.json_schema.schema"
    if wanted.json_schema is None:
        raise invalid("response_format.json_schema", "this field is required")
    lenient = wanted.json_schema.strict is False
    return json_rule(wanted.json_schema.schema, param, lenient=lenient, compact=compact)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def json_rule(
    schema: str | dict[str, Any], param: str, *, lenient: bool = False, compact: bool = False
) -> Rule:
    """If `lenient`, a keyword that cannot be enforced is passed over instead of refused."""
    text = schema.encode() if isinstance(schema, str) else orjson.dumps(schema)
    if len(text) > MAX_GRAMMAR_BYTES:
        raise invalid(param, f"it is over {MAX_GRAMMAR_BYTES} bytes")
    try:
        own = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise invalid(param, f"not valid JSON: {error}") from None
    if not isinstance(own, dict):
        raise invalid(param, "a schema must be a JSON object")
    check_nesting(own, param)
    schemas = list(_subschemas(own))
    for each in schemas:
        _adapt(each, lenient=lenient)
    _close_objects(schemas)
    spacing = {"whitespace_flexible": False} if compact else {"whitespace_pattern": _GAP}
    own["x-guidance"] = {"lenient": lenient, **spacing}
    return Rule(f"%json {orjson.dumps(own).decode()}", param)


def _adapt(schema: dict[str, Any], *, lenient: bool) -> None:
    """Rewrite what schema generators often emit and llguidance refuses, even when it is lenient."""
    for keyword, value in list(schema.items()):
        if value is None and keyword != "const":
            del schema[keyword]
        elif isinstance(value, int | float):
            if keyword in ("minimum", "exclusiveMinimum"):
                schema[keyword] = max(value, -_MAX_BOUND)
            elif keyword in ("maximum", "exclusiveMaximum"):
                schema[keyword] = min(value, _MAX_BOUND)
    pattern = schema.get("pattern")
    if lenient and isinstance(pattern, str) and any(_REGEX_ATOM.findall(pattern)):
        del schema["pattern"]


def _close_objects(schemas: list[dict[str, Any]]) -> None:
    """Allow only the listed properties, unless the schema says otherwise.

    JSON Schema allows any others by default, and a small model invents them without end. A closed
    object still fits its schema. But two closed ones cannot be merged, so a schema that merges
    objects is left as it is.
    """
    for schema in schemas:
        combines = _COMBINING & schema.keys()
        if len(combines) + bool({"properties", "required"} & schema.keys()) > 1:
            return
        if _NEEDS_OPEN_OBJECTS & schema.keys():
            return
    for schema in schemas:
        listed, required = schema.get("properties"), schema.get("required", [])
        if not (listed and isinstance(listed, dict) and isinstance(required, list)):
            continue
        if all(isinstance(name, str) and name in listed for name in required):
            schema.setdefault("additionalProperties", False)


def _subschemas(schema: object) -> Iterator[dict[str, Any]]:
    if not isinstance(schema, dict):
        return
    yield schema
    for keyword, value in schema.items():
        children: list[object] = []
        if keyword in ("properties", "$defs", "definitions") and isinstance(value, dict):
            children = list(value.values())
        elif keyword in ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf"):
            children = value if isinstance(value, list) else [value]
        for child in children:
            yield from _subschemas(child)
