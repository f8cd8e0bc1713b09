"""Turn a JSON Schema into a grammar's rule that llguidance takes and a small model can finish."""

import re
from collections.abc import Iterator
from typing import Any

import orjson

from kvrelay.frontend.errors import invalid
from kvrelay.frontend.fields import check_nesting
from kvrelay.frontend.limits import MAX_GRAMMAR_BYTES
from kvrelay.frontend.text.conversation import JsonOutput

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


def json_rule(output: JsonOutput) -> str:
    """The right side of a Lark rule, on one line."""
    schema, param, lenient = output.schema, output.param, output.lenient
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
    spacing = {"whitespace_flexible": False} if output.compact else {"whitespace_pattern": _GAP}
    own["x-guidance"] = {"lenient": lenient, **spacing}
    return f"%json {orjson.dumps(own).decode()}"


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
