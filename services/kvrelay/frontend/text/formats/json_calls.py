"""Read and constrain a call that is written as `{"name": ..., "arguments": {...}}`."""

import re
from collections.abc import Container

import orjson

from kvrelay.frontend.errors import invalid
from kvrelay.frontend.fields import Json
from kvrelay.frontend.generation import ExpectedCalls
from kvrelay.frontend.limits import MAX_PARALLEL_CALLS
from kvrelay.frontend.text.conversation import JsonOutput, Tool, ToolUse
from kvrelay.frontend.text.formats.scanner import Scanner, Waits
from kvrelay.frontend.text.json_schema import json_rule
from kvrelay.frontend.text.lark import Lark

_HEAD = re.compile(
    r'\s*\{\s*"name"\s*:\s*"([^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)
"""A call in the usual order, up to its arguments. Only such a call can be streamed."""
_KEYS = ("name", "type", "arguments", "parameters")
_OTHER_OBJECT = re.compile(rf'\s*\{{\s*"(?!(?:{"|".join(_KEYS)})")[^"]*"')
"""An object whose first key shows that it is no call."""


def read_call(scanner: Scanner, start: int, calls: ExpectedCalls, closer: str) -> Waits[bool]:
    """Take the call at `start`, all before it, and `closer` if that follows.

    If there is no call of an expected tool, take nothing and return False.
    """
    if not (yield from _read_object(scanner, start, calls.schemas)):
        return False
    scanner.finished = not calls.parallel
    yield from scanner.skip(closer)
    if (yield from scanner.peek("")) is None:  # The answer ends in whitespace.
        scanner.text = ""
    return True


def _read_object(scanner: Scanner, start: int, names: Container[str]) -> Waits[bool]:
    if (scanned := (yield from scanner.peek("{", start))) is None:
        return False
    braces = _Braces(1)
    while not _OTHER_OBJECT.match(scanner.text, start):
        if (head := _HEAD.match(scanner.text, start)) and head[1] in names:
            scanner.take(head.end())
            yield from _stream_call(scanner, head[1])
            return True
        if (end := braces.find_end(scanner.text, scanned)) is not None:
            if call := _parse_call(scanner.text[start:end], names):
                scanner.take(end)
                scanner.start_call(call[0])
                scanner.add_arguments(call[1])
                scanner.end_call()
            return call is not None
        if scanner.last:
            break
        scanned = len(scanner.text)
        yield
    return False


def _stream_call(scanner: Scanner, name: str) -> Waits[None]:
    scanner.start_call(name)
    arguments = _Braces(0)
    while (end := arguments.find_end(scanner.text)) is None:
        scanner.add_arguments(scanner.text)
        scanner.text = ""
        yield
    scanner.add_arguments(scanner.take(end))
    scanner.end_call()
    call = _Braces(1)
    while (end := call.find_end(scanner.text)) is None:
        scanner.text = ""
        yield
    scanner.take(end)


class _Braces:
    """Finds where a JSON object ends, in text that it is shown once."""

    def __init__(self, depth: int) -> None:
        self._depth = depth
        self._in_string = self._escaped = False

    def find_end(self, text: str, start: int = 0) -> int | None:
        for position, char in enumerate(text[start:], start):
            if self._in_string:
                self._in_string = self._escaped or char != '"'
                self._escaped = not self._escaped and char == "\\"
            elif char == '"':
                self._in_string = True
            elif char == "<":  # The model has left out a brace, and goes on with a marker.
                return position
            elif char in "{}":
                self._depth += 1 if char == "{" else -1
                if not self._depth:
                    return position + 1
        return None


def _parse_call(text: str, names: Container[str]) -> tuple[str, str] | None:
    """The name and arguments of a call that is not written in the usual order."""
    try:
        call = orjson.loads(text)
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters")) or {}
        if not (isinstance(name, str) and name in names and isinstance(arguments, str | dict)):
            return None
        if call.keys() - _KEYS:
            return None
        return name, arguments if isinstance(arguments, str) else orjson.dumps(arguments).decode()
    except (orjson.JSONDecodeError, orjson.JSONEncodeError):
        return None


def call_rule(lark: Lark, tools: ToolUse, arguments_key: str) -> str:
    """Add a rule that matches one call of any allowed tool, and return its name."""
    options = [
        lark.add(f"call_{index}", json_rule(_call_schema(tool, arguments_key)), tool.schema_param)
        for index, tool in enumerate(tools.allowed)
    ]
    return lark.add("call", " | ".join(options))


def repeated(call: str, separator: str, tools: ToolUse) -> str:
    if not tools.parallel:
        return call
    return f"{call} ({separator} {call}){{0,{MAX_PARALLEL_CALLS - 1}}}"


def _call_schema(tool: Tool, arguments_key: str) -> JsonOutput:
    """The whole call is one schema, so that the lexer can follow it and a JSON answer at once."""
    schema: Json = {"type": "object"} | (tool.schema or {"properties": {}})
    if schema["type"] != "object":
        raise invalid(tool.schema_param, 'its type must be "object"')
    if schema.get("properties") == {} and not schema.get("required"):
        schema = {"additionalProperties": False} | schema
    # The schema is no longer the root, so its references to itself move with it.
    schema.pop("$id", None)
    moved = rf"\g<0>/properties/{arguments_key}"
    text = re.sub(r'"\$ref":"#(?=[/"])', moved, orjson.dumps(schema).decode())
    members = {"name": {"const": tool.name}, arguments_key: orjson.Fragment(text)}
    call = {"type": "object", "properties": members, "required": list(members)}
    closed = call | {"additionalProperties": False}
    return JsonOutput(closed, tool.schema_param, lenient=not tool.strict)
