"""Calls as Hermes and Qwen write them, anywhere in an answer:

<tool_call>
{"name": "weather", "arguments": {"city": "Oslo"}}
</tool_call>
"""

import json
import re
from itertools import groupby

from kvrelay.frontend.fields import Json
from kvrelay.frontend.generation import ExpectedCalls, Text
from kvrelay.frontend.text.conversation import ToolUse
from kvrelay.frontend.text.formats import json_calls
from kvrelay.frontend.text.formats.base import ChatFormat, TemplateSample
from kvrelay.frontend.text.formats.scanner import Scanner, Waits
from kvrelay.frontend.text.lark import Lark

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_INSTRUCTIONS = """\
You can call these functions:
<tools>
{tools}
</tools>
To call one, write:
<tool_call>
{{"name": "the function's name", "arguments": {{its arguments, as JSON}}}}
</tool_call>"""


class Hermes(ChatFormat):
    markers = visible_markers = (_OPEN, _CLOSE)

    def recognises(self, template: TemplateSample) -> bool:
        pattern = r'<tool_call>\s*\{\s*"name":\s*"f",\s*"arguments"'
        return re.search(pattern, template.rendered_call) is not None

    def read(self, scanner: Scanner, state: str, calls: ExpectedCalls | None) -> Waits[None]:
        while calls and not scanner.finished:
            if calls.free_text:
                yield from scanner.emit_until(Text, _OPEN)
            if (start := (yield from scanner.peek(_OPEN))) is None:
                return
            if not (yield from json_calls.read_call(scanner, start, calls, _CLOSE)):
                if not calls.free_text:
                    return
                scanner.emit(Text, scanner.take(start))

    def grammar(self, lark: Lark, state: str, tools: ToolUse | None, rest: str | None) -> str:
        assert tools
        opener = lark.marker(_OPEN)
        call = f'"\\n" {json_calls.call_rule(lark, tools, "arguments")} "\\n" {lark.marker(_CLOSE)}'
        calls = json_calls.repeated(call, f'"\\n" {opener}', tools)
        if rest:
            return f"{opener} {calls} | {rest}"
        if tools.required:
            return f"{opener} {calls}"
        no_call = lark.text_without("TALK", _OPEN)
        return f"{no_call} | {lark.text_through('preamble', _OPEN)} {calls}"


class PromptedHermes(Hermes):
    """For a template that knows no tools: they, the calls and the results become messages' text."""

    trained = False

    def recognises(self, template: TemplateSample) -> bool:
        return True

    def retell(self, messages: list[Json], tools: list[Json]) -> tuple[list[Json], list[Json]]:
        if not (tools or any("tool_calls" in message for message in messages)):
            return messages, tools
        plain: list[Json] = []
        for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
            if are_results:
                results = [f"<tool_response>\n{m['content']}\n</tool_response>" for m in group]
                plain.append({"role": "user", "content": "\n".join(results)})
            else:
                plain += map(_spell_calls, group)
        if tools:
            # Not in a new system message, which some templates refuse.
            text = _INSTRUCTIONS.format(tools="\n".join(map(_json, tools)))
            first, own = plain[0], plain[0]["content"]
            first["content"] = "\n\n".join(
                [own, text] if first["role"] == "system" else [text, own]
            )
        return plain, []


def _spell_calls(message: Json) -> Json:
    message = dict(message)
    calls = [f"{_OPEN}\n{_json(c['function'])}\n{_CLOSE}" for c in message.pop("tool_calls", ())]
    return message | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
