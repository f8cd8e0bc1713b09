"""Calls as Llama 3 writes them. The tag is optional, so they count only at an answer's start:

<|python_tag|>{"name": "weather", "parameters": {"city": "Oslo"}}; {"name": ...}

Llama 3.2 may answer the same template in Python, which is read too where no grammar binds it.
"""

import re

from kvrelay.frontend.generation import ExpectedCalls
from kvrelay.frontend.text.conversation import ToolUse
from kvrelay.frontend.text.formats import json_calls, python_calls
from kvrelay.frontend.text.formats.base import ChatFormat, TemplateInput, TemplateSample
from kvrelay.frontend.text.formats.marked_calls import repeated
from kvrelay.frontend.text.formats.python_calls import TAG
from kvrelay.frontend.text.formats.retelling import one_call_each
from kvrelay.frontend.text.formats.scanner import Scanner, Waits
from kvrelay.frontend.text.lark import Lark


class LlamaJson(ChatFormat):
    markers = skippable_markers = (TAG,)
    call_opener = TAG

    def recognises(self, template: TemplateSample) -> bool:
        return re.search(r'\{"name":\s*"f",\s*"parameters"', template.rendered_call) is not None

    def retell(self, given: TemplateInput) -> None:
        given.messages = one_call_each(given.messages)

    def read(self, scanner: Scanner, state: str, calls: ExpectedCalls | None) -> Waits[None]:
        assert calls
        while not scanner.finished:
            start = (yield from scanner.peek(TAG)) or 0
            if (yield from json_calls.read_call(scanner, start, calls, ";")):
                continue
            if calls.bound or not (yield from python_calls.read_list(scanner, start, calls)):
                return

    def grammar(self, lark: Lark, state: str, tools: ToolUse | None, rest: str | None) -> str:
        assert tools
        calls = repeated(json_calls.call_rule(lark, tools, "parameters"), '"; "', tools)
        return python_calls.calls_or_text(lark, calls, "{", tools, rest)
