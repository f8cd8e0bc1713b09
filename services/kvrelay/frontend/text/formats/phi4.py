"""Calls as Phi-4-mini writes them. Its template takes the tools as a field of the system message.

<|tool_call|>[{"name": "weather", "arguments": {"city": "Oslo"}}, ...]<|/tool_call|>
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

_OPEN, _CLOSE = "<|tool_call|>", "<|/tool_call|>"


class Phi4(MarkedCalls):
    markers = (_OPEN, _CLOSE)
    call_opener = _OPEN

    def recognises(self, template: TemplateSample) -> bool:
        return "<|/tool|>" in template.source

    def retell(self, given: TemplateInput) -> None:
        messages = given.messages
        spell_calls(messages, lambda calls: _OPEN + as_json(calls) + _CLOSE)
        for message in messages:
            if message["role"] == "tool":  # `<|tool|>` would open a list of tools.
                message["role"] = "tool_response"
        if given.tools:
            if messages[0]["role"] != "system":
                messages.insert(0, {"role": "system", "content": "You can call these tools."})
            messages[0]["tools"] = as_json([tool["function"] for tool in given.tools])

    def read_calls(self, scanner: Scanner, start: int, calls: ExpectedCalls) -> Waits[bool]:
        return json_calls.read_list(scanner, start, calls, _CLOSE)

    def slips(self) -> Mapping[str, CallReader]:
        return {"functools": self.read_calls, "[": self.read_calls}

    def calls_rule(self, lark: Lark, tools: ToolUse) -> str:
        return f"{json_calls.list_rule(lark, tools)} {lark.marker(_CLOSE)}"
