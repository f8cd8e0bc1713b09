"""Calls as Hermes, Qwen2.5, Qwen3 and Granite 4 write them:

<tool_call>
{"name": "weather", "arguments": {"city": "Oslo"}}
</tool_call>
"""

import re
from collections.abc import Mapping
from itertools import groupby

from kvrelay.frontend.fields import Json
from kvrelay.frontend.generation import ExpectedCalls
from kvrelay.frontend.text.conversation import ToolUse
from kvrelay.frontend.text.formats import fenced_json, json_calls
from kvrelay.frontend.text.formats.base import TemplateInput, TemplateSample
from kvrelay.frontend.text.formats.marked_calls import CallReader, MarkedCalls, repeated
from kvrelay.frontend.text.formats.retelling import as_json, spell_calls
from kvrelay.frontend.text.formats.scanner import Scanner, Waits
from kvrelay.frontend.text.lark import Lark

OPEN, CLOSE = "<tool_call>", "</tool_call>"
_INSTRUCTIONS = """\
You can call these functions:
<tools>
{tools}
</tools>
To call one, write:
<tool_call>
{{"name": "the function's name", "arguments": {{its arguments, as JSON}}}}
</tool_call>"""


class Hermes(MarkedCalls):
    markers = (OPEN, CLOSE)
    call_opener = OPEN

    def recognises(self, template: TemplateSample) -> bool:
        pattern = r'<tool_call>\s*\{\s*"name":\s*"f",\s*"arguments"'
        return re.search(pattern, template.rendered_call) is not None

    def read_calls(self, scanner: Scanner, start: int, calls: ExpectedCalls) -> Waits[bool]:
        return json_calls.read_call(scanner, start, calls, CLOSE)

    def slips(self) -> Mapping[str, CallReader]:
        return fenced_json.READERS

    def calls_rule(self, lark: Lark, tools: ToolUse) -> str:
        call = f'"\\n" {json_calls.call_rule(lark, tools, "arguments")} "\\n" {lark.marker(CLOSE)}'
        return repeated(call, f'"\\n" {lark.marker(OPEN)}', tools)


class PromptedHermes(Hermes):
    """For a template that knows no tools: they, the calls and the results become messages' text."""

    trained = False

    def recognises(self, template: TemplateSample) -> bool:
        return True

    def retell(self, given: TemplateInput) -> None:
        if not (given.tools or any("tool_calls" in message for message in given.messages)):
            return
        spell_calls(given.messages, spell)
        plain: list[Json] = []
        for are_results, group in groupby(given.messages, lambda each: each["role"] == "tool"):
            if are_results:
                results = [f"<tool_response>\n{m['content']}\n</tool_response>" for m in group]
                plain.append({"role": "user", "content": "\n".join(results)})
            else:
                plain += group
        if given.tools:
            # Not in a new system message, which some templates refuse.
            text = _INSTRUCTIONS.format(tools="\n".join(map(as_json, given.tools)))
            first, own = plain[0], plain[0]["content"]
            first["content"] = "\n\n".join(
                [own, text] if first["role"] == "system" else [text, own]
            )
        given.messages, given.tools = plain, []


def spell(calls: list[Json]) -> str:
    return "\n".join(f"{OPEN}\n{as_json(call)}\n{CLOSE}" for call in calls)
