"""Calls as Llama 3 writes them. The tag is optional, so they count only at an answer's start:

<|python_tag|>{"name": "weather", "parameters": {"city": "Oslo"}}; {"name": ...}
"""

import re

from kvrelay.frontend.fields import Json
from kvrelay.frontend.generation import ExpectedCalls
from kvrelay.frontend.text.conversation import ToolUse
from kvrelay.frontend.text.formats import json_calls
from kvrelay.frontend.text.formats.base import ChatFormat, TemplateSample
from kvrelay.frontend.text.formats.scanner import Scanner, Waits
from kvrelay.frontend.text.lark import Lark

_TAG = "<|python_tag|>"
_NOT_AN_OBJECT = r"/[^{\s](?s:.*)/"


class LlamaJson(ChatFormat):
    markers = (_TAG,)

    def recognises(self, template: TemplateSample) -> bool:
        return re.search(r'\{"name":\s*"f",\s*"parameters"', template.rendered_call) is not None

    def retell(self, messages: list[Json], tools: list[Json]) -> tuple[list[Json], list[Json]]:
        """Llama 3's templates refuse parallel calls, so each gets a message, before its result."""
        retold: list[Json] = []
        waiting: list[Json] = []  # Messages of one call each that are not yet placed, last first.
        for message in messages:
            if message["role"] == "tool" and waiting:
                ids = [each["tool_calls"][0]["id"] for each in waiting]
                wanted = message.get("tool_call_id")
                retold += [waiting.pop(ids.index(wanted) if wanted in ids else -1), message]
                continue
            retold += reversed(waiting)
            calls = message.get("tool_calls", [])
            waiting = [message | {"tool_calls": [call]} for call in reversed(calls)]
            if not waiting:
                retold.append(message)
        return retold + waiting[::-1], tools

    def read(self, scanner: Scanner, state: str, calls: ExpectedCalls | None) -> Waits[None]:
        while calls and not scanner.finished:
            start = yield from scanner.peek(_TAG)
            if not (yield from json_calls.read_call(scanner, start or 0, calls, ";")):
                return

    def grammar(self, lark: Lark, state: str, tools: ToolUse | None, rest: str | None) -> str:
        assert tools
        calls = json_calls.repeated(json_calls.call_rule(lark, tools, "parameters"), '"; "', tools)
        if _TAG in lark.marker_tokens:
            calls = f"{_TAG}? {calls}"
        return calls if tools.required else f"{calls} | {rest or _NOT_AN_OBJECT}"
