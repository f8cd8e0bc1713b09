"""Turn a JSON Schema into a grammar's rule that llguidance takes and a small model can finish."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

import msgspec
import orjson

from kvrelay.frontend.errors import invalid
from kvrelay.frontend.fields import Json, check_nesting
from kvrelay.frontend.limits import MAX_GRAMMAR_BYTES
from kvrelay.frontend.text.conversation import JsonOutput, Tool

_GAP = r" |\n[ \t]{0,24}"
"""All the whitespace that may stand between two JSON tokens, so that no model can loop on it."""
_COMBINING = frozenset({"$ref", "anyOf", "oneOf"})
_NARROWING = frozenset({"type", "const", "enum", "format", "pattern", "minLength", "maxLength"})
_NEEDS_OPEN_OBJECTS = frozenset(
    {"allOf", "patternProperties", "minProperties", "dependentRequired"}
)
_MAX_BOUND = 9 * 10**18
"""llguidance spells a range out in 64-bit integers, and refuses the ends of int64 or a double."""
_MAX_EXACT = 2**53
"""llguidance reads every number as a double, which holds all integers only up to here."""
_REGEX_ATOM = re.compile(r"(\(\?<?[=!]|\\[bBk1-9])|\\.|\[(?:\\.|[^]\\])*+\]?")
"""The group is a look-around or a back-reference. The rest passes over escapes and classes."""


def json_rule(output: JsonOutput) -> str:
    """The right side of a Lark rule, on one line."""
    schema, param, lenient = output.schema, output.param, output.lenient
    text = schema.encode() if isinstance(schema, str) else msgspec.json.encode(schema)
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
        _check_constants([each.get("const"), each.get("enum")], param)
    _check_references(own, schemas, param)
    _close_objects(schemas)
    spacing = {"whitespace_flexible": False} if output.compact else {"whitespace_pattern": _GAP}
    own["x-guidance"] = {"lenient": lenient, **spacing}
    return f"%json {msgspec.json.encode(own).decode()}"


def arguments_schema(tool: Tool) -> Json:
    schema: Json = {"type": "object"} | (tool.schema or {"properties": {}})
    if schema["type"] != "object":
        raise invalid(tool.schema_param, 'its type must be "object"')
    if schema.get("properties") == {} and not schema.get("required"):
        return {"additionalProperties": False} | schema
    return schema


def moved_to(pointer: str, schema: Json) -> msgspec.Raw:
    """The schema for a place within another. Its references to its own root move with it."""
    own = {key: value for key, value in schema.items() if key != "$id"}
    text = msgspec.json.encode(own).decode()
    return msgspec.Raw(re.sub(r'"\$ref":"#(?=[/"])', rf"\g<0>{pointer}", text))


def without_patterns(schema: Json) -> Json:
    copy: Json = orjson.loads(msgspec.json.encode(schema))
    for each in list(_subschemas(copy)):
        each.pop("pattern", None)
    return copy


def count_subschemas(schema: Json) -> int:
    return sum(1 for _ in _subschemas(schema))


def alternatives(schema: object, root: Json) -> list[Json]:
    """The schemas that a value may fit, behind any unions and references.

    One that cannot be followed, or that narrows its alternatives, comes back as it is.
    """
    found: list[Json] = []
    waiting, steps_left = [schema], 64  # References may form a cycle.
    while waiting:
        each, steps_left = waiting.pop(), steps_left - 1
        if not isinstance(each, dict):
            found.append({})
        elif steps_left < 0 or _NARROWING & each.keys():
            found.append(each)
        elif isinstance(options := each.get("anyOf") or each.get("oneOf"), list):
            waiting += options
        elif isinstance(reference := each.get("$ref"), str):
            waiting.append(_target(root, reference))
        else:
            found.append(each)
    return found


def _check_references(root: Json, schemas: list[Json], param: str) -> None:
    """Refuse a schema that is defined only by itself. llguidance would stop where its value starts.

    A schema is sound once each of its unions, `allOf` parts and `$ref` has a sound member.
    """
    known = {id(each) for each in schemas}
    anchors = {f"#{each['$anchor']}": each for each in schemas if "$anchor" in each}
    unmet: dict[int, set[int]] = {}
    """A schema -> the numbers of its requirements that have no sound member yet."""
    waiting: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for each in schemas:
        needs = [each[word] for word in ("anyOf", "oneOf") if isinstance(each.get(word), list)]
        needs += [[part] for part in each["allOf"]] if isinstance(each.get("allOf"), list) else []
        if isinstance(reference := each.get("$ref"), str):
            needs.append([anchors.get(reference) or _target(root, reference)])
        unmet[id(each)] = set()
        for number, members in enumerate(needs):
            if members and all(id(member) in known for member in members):
                unmet[id(each)].add(number)
                for member in members:
                    waiting[id(member)].append((id(each), number))
    sound = [key for key, numbers in unmet.items() if not numbers]
    for key in sound:
        for other, number in waiting[key]:
            if number in unmet[other]:
                unmet[other].remove(number)
                sound += [] if unmet[other] else [other]
    if len(sound) < len(unmet):
        raise invalid(param, "no text can match it: a $ref leads only back to itself")


def _target(root: Json, reference: str) -> object:
    """What a reference such as `#/$defs/a` points to, or None."""
    base, *keys = unquote(reference).split("/")
    target: Any = root if base == "#" else None
    for key in keys:
        if isinstance(target, list) and re.fullmatch("[0-9]{1,9}", key) and int(key) < len(target):
            target = target[int(key)]
        elif isinstance(target, dict):
            target = target.get(key.replace("~1", "/").replace("~0", "~"))
        else:
            return None
    return target


def _check_constants(value: object, param: str) -> None:
    if isinstance(value, list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            _check_constants(each, param)
    elif isinstance(value, int | float) and abs(value) > _MAX_EXACT:
        raise invalid(param, "a const or enum cannot hold a number beyond ±2^53; use a string")


def _rounded(bound: float, towards: float) -> float:
    """The nearest double on the side of `towards`, so that a range never grows."""
    double = float(bound)
    if double == bound:
        return bound
    return double if (double < bound) == (towards < bound) else math.nextafter(double, towards)


def _adapt(schema: dict[str, Any], *, lenient: bool) -> None:
    """Rewrite what schema generators often emit and llguidance refuses, even when it is lenient."""
    for keyword, value in list(schema.items()):
        if value is None and keyword != "const":
            del schema[keyword]
        elif isinstance(value, int | float):
            if keyword in ("minimum", "exclusiveMinimum"):
                schema[keyword] = _rounded(max(value, -_MAX_BOUND), math.inf)
            elif keyword in ("maximum", "exclusiveMaximum"):
                schema[keyword] = _rounded(min(value, _MAX_BOUND), -math.inf)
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
