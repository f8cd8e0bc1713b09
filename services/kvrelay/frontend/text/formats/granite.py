"""Calls as Granite 3 writes them. Its templates list the tools, but write no calls.

<|tool_call|>[{"name": "weather", "arguments": {"city": "Oslo"}}, ...]
"""

from collections.abc import Mapping

from kvrelay.frontend.generation import ExpectedCalls
from kvrelay.frontend.text.conversation import ToolUse
from kvrelay.frontend.text.formats import json_calls
from kvrelay.frontend.text.formats.base import TemplateInput, TemplateSample
from kvrelay.frontend.text.formats.marked_calls import CallReader, MarkedCalls
from kvrelay.frontend.text.formats.retelling import as_json, spell_calls
from kvrelay.frontend.text.formats.scanner import Scanner, Waits
from kvrelay.frontend.text.lark import Lark

_OPEN = "<|tool_call|>"


class Granite(MarkedCalls):
    markers = (_OPEN,)
    call_opener = _OPEN

    def recognises(self, template: TemplateSample) -> bool:
        return _OPEN in template.source and "<|start_of_role|>" in template.source

    def retell(self, given: TemplateInput) -> None:
        spell_calls(given.messages, lambda calls: _OPEN + as_json(calls))

    def read_calls(self, scanner: Scanner, start: int, calls: ExpectedCalls) -> Waits[bool]:
        return json_calls.read_list(scanner, start, calls)

    def slips(self) -> Mapping[str, CallReader]:
        return {"<tool_call>": self.read_calls, "[": self.read_calls}

    def calls_rule(self, lark: Lark, tools: ToolUse) -> str:
        return json_calls.list_rule(lark, tools)
