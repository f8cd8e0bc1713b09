"""Read and constrain a call that is written as `{"name": ..., "arguments": {...}}`."""

import re
from collections.abc import Container

import msgspec

from kvrelay.frontend.generation import ExpectedCalls
from kvrelay.frontend.text.conversation import JsonOutput, Tool, ToolUse
from kvrelay.frontend.text.custom_grammar import escaped_input_rule
from kvrelay.frontend.text.formats.marked_calls import after_call, repeated
from kvrelay.frontend.text.formats.scanner import Scanner, Waits
from kvrelay.frontend.text.json_schema import arguments_schema, json_rule, moved_to
from kvrelay.frontend.text.lark import Lark, literal

_HEAD = re.compile(
    r'\s*\{\s*"name"\s*:\s*"([^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)
"""A call in the usual order, up to its arguments. Only such a call can be streamed."""
_KEYS = ("name", "type", "id", "arguments", "parameters")
_OTHER_OBJECT = re.compile(rf'\s*\{{\s*"(?!(?:{"|".join(_KEYS)})")[^"]*"')
"""An object whose first key shows that it is no call."""


def read_call(scanner: Scanner, start: int, calls: ExpectedCalls, closer: str) -> Waits[bool]:
    """A CallReader for one call, and `closer` if that follows."""
    if not (yield from _read_object(scanner, start, calls.schemas)):
        return False
    yield from after_call(scanner, calls, closer)
    return True


def read_list(scanner: Scanner, start: int, calls: ExpectedCalls, *closers: str) -> Waits[bool]:
    """A CallReader for an array of calls, which may lack its brackets."""
    inside = yield from scanner.peek("[", start)
    if not (yield from read_call(scanner, inside or start, calls, ",")):
        return False
    while not scanner.finished and (yield from read_call(scanner, 0, calls, ",")):
        pass
    yield from after_call(scanner, calls, "]", *closers)
    return True


def stream_arguments(scanner: Scanner, name: str) -> Waits[None]:
    """Make a call of the object that the text starts with."""
    scanner.start_call(name)
    arguments = _Braces(0)
    while (end := arguments.find_end(scanner.text)) is None:
        scanner.add_arguments(scanner.text)
        scanner.text = ""
        yield
    scanner.add_arguments(scanner.take(end))
    scanner.end_call()


def _read_object(scanner: Scanner, start: int, names: Container[str]) -> Waits[bool]:
    if (scanned := (yield from scanner.peek("{", start))) is None:
        return False
    braces = _Braces(1)
    while not _OTHER_OBJECT.match(scanner.text, start):
        if (head := _HEAD.match(scanner.text, start)) and head[1] in names:
            scanner.take(head.end())
            yield from stream_arguments(scanner, head[1])
            yield from _leave_object(scanner)
            return True
        if (end := braces.find_end(scanner.text, scanned)) is not None:
            if call := _parse_call(scanner.text[start:end], names):
                scanner.take(end)
                scanner.whole_call(*call)
            return call is not None
        if scanner.last:
            break
        scanned = len(scanner.text)
        yield
    return False


def _leave_object(scanner: Scanner) -> Waits[None]:
    braces = _Braces(1)
    while (end := braces.find_end(scanner.text)) is None:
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
            elif char in "<`":  # The model has left out a brace, and goes on with a marker.
                return position
            elif char in "{}":
                self._depth += 1 if char == "{" else -1
                if not self._depth:
                    return position + 1
        return None


def _parse_call(text: str, names: Container[str]) -> tuple[str, str] | None:
    """The name and arguments of a call that is not written in the usual order."""
    try:
        call = msgspec.json.decode(text)
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters")) or {}
        if not (isinstance(name, str) and name in names and isinstance(arguments, str | dict)):
            return None
        if call.keys() - _KEYS:
            return None
        if isinstance(arguments, dict):
            arguments = msgspec.json.encode(arguments).decode()
        return name, arguments
    except (msgspec.MsgspecError, RecursionError):
        return None


def call_rule(lark: Lark, tools: ToolUse, arguments_key: str) -> str:
    """Add a rule that matches one call of any allowed tool, and return its name."""
    # A custom tool's grammar cannot be part of a schema. And the lexer cannot follow a spelled-out
    # call beside a schema's, so then all are spelled out.
    spelled_out = any(tool.grammar for tool in tools.allowed)
    options = []
    for index, tool in enumerate(tools.allowed):
        if spelled_out:
            head = literal(f'{{"name": {literal(tool.name)}, "{arguments_key}": ')
            options.append(f'{head} {arguments_rule(lark, index, tool)} "}}"')
        else:
            rule = json_rule(_call_schema(tool, arguments_key))
            options.append(lark.add(f"call_{index}", rule, tool.schema_param))
    return lark.add("call", " | ".join(options))


def list_rule(lark: Lark, tools: ToolUse) -> str:
    calls = repeated(call_rule(lark, tools, "arguments"), '", "', tools)
    return f'("[" | " [") {calls} "]"'


def arguments_rule(lark: Lark, index: int, tool: Tool) -> str:
    """The expression for a tool's arguments as one JSON object. `index` sets its rules apart."""
    if tool.grammar:
        text = lark.add(f"input_{index}", escaped_input_rule(tool.grammar), tool.grammar.param)
        return rf'("{{\"input\": \"" | "{{\"input\":\"") {text} "\"}}"'
    output = JsonOutput(arguments_schema(tool), tool.schema_param, lenient=not tool.strict)
    return lark.add(f"arguments_{index}", json_rule(output), tool.schema_param)


def _call_schema(tool: Tool, arguments_key: str) -> JsonOutput:
    """The whole call is one schema, so that the lexer can follow it and a JSON answer at once."""
    arguments = moved_to(f"/properties/{arguments_key}", arguments_schema(tool))
    members = {"name": {"const": tool.name}, arguments_key: arguments}
    call = {"type": "object", "properties": members, "required": list(members)}
    closed = call | {"additionalProperties": False}
    return JsonOutput(closed, tool.schema_param, lenient=not tool.strict)
