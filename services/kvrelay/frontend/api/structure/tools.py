"""Which tools an answer may call, and how they are shown to a template that knows no tools."""

import json
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from kvrelay.frontend.api.responses import invalid, unsupported
from kvrelay.frontend.api.schema import Conversation, Function, Tool, ToolChoice
from kvrelay.frontend.api.structure.markup import HERMES

Turn = dict[str, Any]
"""A message as templates read it."""

_INSTRUCTIONS = """\
You can call these functions:
<tools>
{tools}
</tools>
To call one, write:
<tool_call>
{{"name": "the function's name", "arguments": {{its arguments, as JSON}}}}
</tool_call>"""


@dataclass(frozen=True, slots=True)
class ToolUse:
    offered: tuple[Function, ...]
    """Those that the prompt describes: all, so that a change of tool_choice keeps its cache."""
    allowed: tuple[int, ...]
    """Indices into `offered`."""
    required: bool
    parallel: bool

    @property
    def needs_grammar(self) -> bool:
        strict = any(function.strict for function in self.offered)
        return self.required or strict or len(self.allowed) < len(self.offered)

    def descriptions(self) -> list[dict[str, Any]]:
        described = []
        for function in self.offered:
            fields = {
                "name": function.name,
                "description": function.description or "",
                "parameters": function.parameters or {"type": "object", "properties": {}},
            }
            described.append({"type": "function", "function": fields})
        return described


def tool_use(conversation: Conversation, *, trained: bool) -> ToolUse | None:
    """None if the answer can hold no call. `trained` says whether the model knows its format."""
    offered = tuple(function_of(tool, f"tools[{i}]") for i, tool in enumerate(conversation.tools))
    indices: dict[str, int] = {}
    for index, function in enumerate(offered):
        if indices.setdefault(function.name, index) != index:
            raise invalid(f"tools[{index}].function.name", "an earlier tool has the same name")

    def find(tool: Tool | ToolChoice, param: str) -> int:
        if (name := function_of(tool, param).name) not in indices:
            raise invalid(f"{param}.function.name", f"{name!r:.80} is not among the tools")
        return indices[name]

    choice, parallel = conversation.tool_choice, conversation.parallel_tool_calls
    if parallel is None:
        parallel = trained  # Any other model tends to repeat its call for as long as it may.
    if isinstance(choice, str):
        mode, allowed = choice, set(indices.values())
    elif choice.type != "allowed_tools":
        mode, allowed, parallel = "required", {find(choice, "tool_choice")}, False
    elif choice.allowed_tools is None:
        raise invalid("tool_choice.allowed_tools", "this field is required")
    else:
        mode, listed = choice.allowed_tools.mode, enumerate(choice.allowed_tools.tools)
        allowed = {find(tool, f"tool_choice.allowed_tools.tools[{i}]") for i, tool in listed}
    if mode == "required" and not allowed:
        raise invalid("tool_choice", "it requires a call, but there is no tool to call")
    if mode == "none" or not allowed:
        return None
    return ToolUse(offered, tuple(sorted(allowed)), mode == "required", parallel)


def function_of(tool: Tool | ToolChoice, param: str) -> Function:
    if tool.type not in ("function", None):
        raise unsupported(f"{param}.type", ": only function tools are")
    if tool.function is None:
        raise invalid(f"{param}.function", "this field is required")
    return tool.function


def spell_out(turns: list[Turn], descriptions: list[dict[str, Any]]) -> list[Turn]:
    """Write the tools, the calls and their results into the messages' text, in Hermes's format."""
    plain = []
    for are_results, group in groupby(turns, lambda turn: turn["role"] == "tool"):
        if are_results:
            results = [f"<tool_response>\n{turn['content']}\n</tool_response>" for turn in group]
            plain.append({"role": "user", "content": "\n".join(results)})
        else:
            plain += map(_spell_calls, group)
    if descriptions:
        # Not in a new system message, which some templates refuse.
        text = _INSTRUCTIONS.format(tools="\n".join(map(_json, descriptions)))
        first = plain[0]
        parts = [first["content"], text] if first["role"] == "system" else [text, first["content"]]
        first["content"] = "\n\n".join(parts)
    return plain


def _spell_calls(turn: Turn) -> Turn:
    turn = dict(turn)
    calls = [
        f"{HERMES.opener}\n{_json(call['function'])}\n{HERMES.closer}"
        for call in turn.pop("tool_calls", ())
    ]
    return turn | {"content": "\n".join(filter(None, [turn["content"], *calls]))}


def one_call_a_turn(turns: list[Turn]) -> list[Turn]:
    """Retell parallel calls as one after another, since Llama 3's templates refuse them."""
    retold: list[Turn] = []
    waiting: list[Turn] = []  # Calls that are not yet told, last first.
    for turn in turns:
        if turn["role"] == "tool" and waiting:
            ids = [call["tool_calls"][0]["id"] for call in waiting]
            wanted = turn.get("tool_call_id")
            retold += [waiting.pop(ids.index(wanted) if wanted in ids else -1), turn]
            continue
        retold += reversed(waiting)
        waiting = [turn | {"tool_calls": [call]} for call in reversed(turn.get("tool_calls", []))]
        if not waiting:
            retold.append(turn)
    return retold + waiting[::-1]


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
