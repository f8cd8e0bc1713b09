"""Calls as Mistral 7B, Mixtral and Nemo write them:

[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Oslo"}}, ...]
"""

import hashlib
import re
from typing import ClassVar

from kvrelay.frontend.generation import ExpectedCalls
from kvrelay.frontend.text.conversation import ToolUse
from kvrelay.frontend.text.formats import json_calls
from kvrelay.frontend.text.formats.base import TemplateInput, TemplateSample
from kvrelay.frontend.text.formats.marked_calls import MarkedCalls
from kvrelay.frontend.text.formats.scanner import Scanner, Waits
from kvrelay.frontend.text.lark import Lark

OPEN = "[TOOL_CALLS]"
ID_PATTERN = "[a-zA-Z0-9]{9}"
"""The templates refuse any other id."""


class MistralList(MarkedCalls):
    markers: ClassVar[tuple[str, ...]] = (OPEN,)
    call_opener = OPEN

    def recognises(self, template: TemplateSample) -> bool:
        return re.search(r"\[TOOL_CALLS\]\s*\[\s*\{", template.rendered_call) is not None

    def retell(self, given: TemplateInput) -> None:
        for message in given.messages:
            for call in message.get("tool_calls", ()):
                call["id"] = _short_id(call["id"])
            if message["role"] == "tool":
                message["tool_call_id"] = _short_id(message.get("tool_call_id", ""))

    def amend(self, prompt: str, given: TemplateInput) -> str:
        """Put back the text before a message's calls, which the templates that write ids drop."""
        parts, done, position = [], 0, 0
        for message in given.messages:
            if "tool_calls" not in message:
                continue
            first = prompt.find(OPEN, position)
            own_id = prompt.find(message["tool_calls"][0]["id"], first) if first >= 0 else -1
            if own_id < 0:
                break
            start, position = prompt.rfind(OPEN, first, own_id), own_id
            if not prompt[done:start].rstrip().endswith(message["content"].strip()):
                parts += [prompt[done:start], message["content"]]
                done = start
        return "".join(parts) + prompt[done:]

    def read_calls(self, scanner: Scanner, start: int, calls: ExpectedCalls) -> Waits[bool]:
        return json_calls.read_list(scanner, start, calls)

    def calls_rule(self, lark: Lark, tools: ToolUse) -> str:
        return json_calls.list_rule(lark, tools)


def _short_id(call_id: str) -> str:
    if re.fullmatch(ID_PATTERN, call_id):
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]
