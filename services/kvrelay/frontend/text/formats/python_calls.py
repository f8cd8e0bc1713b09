"""Calls as Llama 3.2 writes them in Python, at an answer's start:

[weather(city="Oslo", days=3), clock()]

A call streams when it is whole: only then is it known to be one, and not code in an answer.
"""

import ast
import re
from collections.abc import Container

import msgspec

from kvrelay.frontend.generation import ExpectedCalls
from kvrelay.frontend.text.conversation import Tool, ToolUse
from kvrelay.frontend.text.custom_grammar import escaped_input_rule
from kvrelay.frontend.text.formats.base import ChatFormat, TemplateSample
from kvrelay.frontend.text.formats.marked_calls import after_call, repeated
from kvrelay.frontend.text.formats.parameters import listed_parameters, value_rule
from kvrelay.frontend.text.formats.scanner import Scanner, Waits
from kvrelay.frontend.text.lark import Lark, literal

TAG = "<|python_tag|>"
_QUOTES = ('"""', "'''", '"', "'")
_KEYWORD = re.compile(r"""\s*([^="'(),]+?)\s*=(.*)""", re.DOTALL)


class PythonCalls(ChatFormat):
    markers = skippable_markers = (TAG,)
    call_opener = TAG
    unspellable = r"[(\]\n]|^\s|\s$"

    def recognises(self, template: TemplateSample) -> bool:
        return "[f()]" in template.rendered_call

    def read(self, scanner: Scanner, state: str, calls: ExpectedCalls | None) -> Waits[None]:
        assert calls
        yield from read_list(scanner, (yield from scanner.peek(TAG)) or 0, calls)

    def grammar(self, lark: Lark, state: str, tools: ToolUse | None, rest: str | None) -> str:
        assert tools
        options = [
            f'{literal(tool.name + "(")} {_arguments_rule(lark, index, tool)} ")"'
            for index, tool in enumerate(tools.allowed)
        ]
        calls = repeated(lark.add("call", " | ".join(options)), '", "', tools)
        return calls_or_text(lark, f'"[" {calls} "]"', "[", tools, rest)


def calls_or_text(lark: Lark, calls: str, first: str, tools: ToolUse, rest: str | None) -> str:
    """For calls that only their `first` character tells from text."""
    if TAG in lark.marker_tokens:
        calls = f"{TAG}? {calls}"
    text = rest or rf"/[^\{first}\s](?s:.*)/"
    return calls if tools.required else f"{calls} | {text}"


def read_list(scanner: Scanner, start: int, calls: ExpectedCalls) -> Waits[bool]:
    """A CallReader."""
    position, any_read = (yield from scanner.peek("[", start)), False
    while position is not None and (yield from _read_call(scanner, position, calls.schemas)):
        any_read = True
        yield from after_call(scanner, calls, ",", "]")
        position = None if scanner.finished else 0
    return any_read


def _read_call(scanner: Scanner, start: int, names: Container[str]) -> Waits[bool]:
    found = yield from scanner.find(start, "(", "]", "\n\n")
    if not (
        found and found[1] == "(" and (name := scanner.text[start : found[0]].strip()) in names
    ):
        return False
    arguments, position, closer = {}, found[0] + 1, ","
    while closer == ",":
        if (end := (yield from _find_argument_end(scanner, position))) is None:
            return False
        text, closer, position = scanner.text[position:end], scanner.text[end], end + 1
        if not text.strip():
            continue
        if not ((keyword := _KEYWORD.match(text)) and (value := _to_json(keyword[2].strip()))):
            return False
        arguments[keyword[1]] = msgspec.Raw(value)
    if closer != ")":
        return False
    scanner.take(position)
    scanner.whole_call(name, msgspec.json.format(msgspec.json.encode(arguments), indent=0).decode())
    return True


def _find_argument_end(scanner: Scanner, position: int) -> Waits[int | None]:
    """The first comma or closing bracket that is in no string and no other brackets."""
    depth = 0
    while found := (yield from scanner.find(position, *"\"',()[]{}")):
        position, char = found
        if char in _QUOTES:
            opened = yield from scanner.peek_any(_QUOTES, position)
            assert opened
            quote, position = opened
            while (found := (yield from scanner.find(position, "\\", quote))) and found[1] != quote:
                position = found[0] + 2
            if found is None:
                return None
            position = found[0] + len(quote)
            continue
        if depth == 0 and char not in "([{":
            return position
        depth += (char in "([{") - (char in ")]}")
        position += 1
    return None


def _to_json(value: str) -> bytes | None:
    """Under a grammar a value is JSON, and otherwise it may be any Python literal."""
    try:
        try:
            return msgspec.json.encode(msgspec.json.decode(value))
        except msgspec.DecodeError:
            return msgspec.json.encode(ast.literal_eval(value))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return None


def _arguments_rule(lark: Lark, index: int, tool: Tool) -> str:
    if tool.grammar:
        text = lark.add(f"input_{index}", escaped_input_rule(tool.grammar), tool.grammar.param)
        return rf'"input=\"" {text} "\""'
    if (parameters := listed_parameters(tool)) is None:
        value = lark.add(f"value_{index}", value_rule(tool, None))
        return rf'(/[a-zA-Z_]\w*=/ {value} (", " /[a-zA-Z_]\w*=/ {value})*)?'
    # From the last parameter back: what may follow an argument, and what may come first.
    later, first = "", '""'
    for position, parameter in reversed(list(enumerate(parameters))):
        name = f"{index}_{position}"
        value = lark.add(f"value_{name}", value_rule(tool, parameter), tool.schema_param)
        own = f"{literal(parameter.name + '=')} {value}"
        first = f"{own} {later}" if parameter.required else f"{own} {later} | {first}"
        optional = "" if parameter.required else "?"
        later = lark.add(f"later_{name}", f'(", " {own}){optional} {later}')
    return f"({first})"
