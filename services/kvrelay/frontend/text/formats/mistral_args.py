"""Calls as Mistral's models write them from Small 3.2 on. Some put `[CALL_ID]...` before `[ARGS]`.

[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}[TOOL_CALLS]...
"""

from kvrelay.frontend.generation import ExpectedCalls
from kvrelay.frontend.text.conversation import ToolUse
from kvrelay.frontend.text.formats import json_calls
from kvrelay.frontend.text.formats.base import TemplateSample
from kvrelay.frontend.text.formats.marked_calls import after_call, repeated
from kvrelay.frontend.text.formats.mistral_list import ID_PATTERN, OPEN, MistralList
from kvrelay.frontend.text.formats.scanner import Scanner, Waits
from kvrelay.frontend.text.lark import Lark, literal

_ID, _ARGS = "[CALL_ID]", "[ARGS]"


class MistralArgs(MistralList):
    markers = (OPEN, _ID, _ARGS)
    unspellable = r"[{\[]|^\s|\s$"

    def recognises(self, template: TemplateSample) -> bool:
        return f"{OPEN}f[" in template.rendered_call

    def read_calls(self, scanner: Scanner, start: int, calls: ExpectedCalls) -> Waits[bool]:
        if (found := (yield from scanner.find(start, "{", OPEN))) is None or found[1] != "{":
            return False
        name = scanner.text[start : found[0]].partition(_ARGS)[0].partition(_ID)[0].strip()
        if name not in calls.schemas:
            return (yield from super().read_calls(scanner, start, calls))
        scanner.take(found[0])
        yield from json_calls.stream_arguments(scanner, name)
        yield from after_call(scanner, calls)
        return True

    def calls_rule(self, lark: Lark, tools: ToolUse) -> str:
        between = lark.marker(_ARGS)
        if _ID in lark.marker_tokens:
            between = f"({lark.marker(_ID)} /{ID_PATTERN}/)? {between}"
        options = [
            f"{literal(tool.name)} {between} {json_calls.arguments_rule(lark, index, tool)}"
            for index, tool in enumerate(tools.allowed)
        ]
        return repeated(lark.add("call", " | ".join(options)), lark.marker(OPEN), tools)
