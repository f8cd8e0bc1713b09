"""The fields that decide the prompt. It equals that of the same conversation in chat."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from msgspec import Meta, Struct

from kvrelay.frontend import limits
from kvrelay.frontend.errors import invalid, unsupported
from kvrelay.frontend.fields import Body, Json, Refused
from kvrelay.frontend.text.conversation import (
    Call,
    Conversation,
    Effort,
    JsonOutput,
    Message,
    Tool,
    ToolChoice,
)

_T = TypeVar("_T")
_ToolName = Annotated[str, Meta(min_length=1, max_length=limits.MAX_TOOL_NAME_CHARS)]

_BILLING_LINE = "x-anthropic-billing-header:"
"""Claude Code opens its system prompt with this line, which differs in every request."""
_REASONING = ("thinking", "redacted_thinking")


class _Block(Struct):
    """Content of any type. `cache_control` and `signature` are among what is not read."""

    type: str
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: _ToolName | None = None
    input: Json | None = None
    tool_use_id: str | None = None
    content: "str | list[_Block] | dict[str, Any] | None" = None
    """Only a hosted tool's result has an object here, and those are refused by their type."""
    tool_name: str | None = None


class _Turn(Struct):
    role: Literal["system", "user", "assistant"]
    content: str | list[_Block]


class _ToolDefinition(Struct):
    type: str | None = None
    name: _ToolName | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None


class _ToolRule(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: _ToolName | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(Struct):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"]


class _Format(Struct):
    type: Literal["json_schema"]
    schema: Json


class _OutputConfig(Struct):
    format: _Format | None = None
    effort: Effort | None = None


class HistoryBody(Body, kw_only=True):
    """All that count_tokens takes."""

    refused: ClassVar[Refused] = {"container": (), "mcp_servers": ([],)}

    messages: Annotated[list[_Turn], Meta(min_length=1, max_length=limits.MAX_MESSAGES)]
    system: str | list[_Block] = ""
    tools: Annotated[list[_ToolDefinition], Meta(max_length=limits.MAX_TOOLS)] = []
    tool_choice: _ToolRule | None = None
    thinking: _Thinking | None = None
    output_config: _OutputConfig | None = None
    output_format: _Format | None = None
    """The earlier place of `output_config.format`."""
    chat_template_kwargs: Json = {}


def conversation_of(body: HistoryBody) -> Conversation:
    messages = list(_system(body.system, "system"))
    for index, turn in enumerate(body.messages):
        messages += _READERS[turn.role](turn.content, f"messages[{index}].content")
    if messages and messages[-1] == Message("assistant", ""):
        messages.pop()
    if not messages:
        raise invalid("messages", "they have no content")
    if len(messages) > limits.MAX_MESSAGES:
        raise invalid("messages", f"with tool results, there are more than {limits.MAX_MESSAGES}")
    # A last message by the assistant is the start of the answer.
    begun = messages[-1].role == "assistant" and messages[-1].text and not messages[-1].calls
    thinking = body.thinking.type if body.thinking else None
    effort = body.output_config.effort if body.output_config else None
    return Conversation(
        messages=messages,
        tools=[_tool(each, f"tools[{i}]") for i, each in enumerate(body.tools)],
        tool_choice=_tool_choice(body.tool_choice or _ToolRule("auto")),
        output=_output(body),
        ending="continue_last" if begun else "new_message",
        reasoning_effort="none" if thinking == "disabled" else effort,
        variables=({"enable_thinking": True} if thinking == "enabled" else {})
        | body.chat_template_kwargs,
        params={"variables": "chat_template_kwargs"},
    )


def _system(content: str | list[_Block], param: str) -> Iterator[Message]:
    texts = []
    for block, where in _blocks(content, param):
        text = _text(block, where)
        texts.append(text.partition("\n")[2] if text.startswith(_BILLING_LINE) else text)
    if text := "\n".join(filter(None, texts)):
        yield Message("system", text)


def _user(content: str | list[_Block], param: str) -> Iterator[Message]:
    """Each tool result is a message, and so is each run of text between them."""
    blocks = _blocks(content or "", param)
    for are_results, run in groupby(blocks, lambda each: each[0].type == "tool_result"):
        if are_results:
            yield from (_result(block, where) for block, where in run)
        else:
            yield Message("user", "\n".join(_text(block, where) for block, where in run))


def _assistant(content: str | list[_Block], param: str) -> Iterator[Message]:
    """Neighbouring blocks are joined with newlines, as chat's parts are. Those with another type
    between them are one answer as the model wrote it, and nothing is put in between."""
    text, reasoning = "", ""
    calls: list[Call] = []
    for kind, run in groupby(_blocks(content, param), lambda each: each[0].type):
        if kind == "tool_use":
            calls += (_call(block, where) for block, where in run)
        elif kind in _REASONING:
            reasoning += "\n".join(block.thinking for block, _ in run if block.thinking)
        else:
            text += "\n".join(_text(block, where) for block, where in run)
    if len(calls) > limits.MAX_TOOLS:
        raise invalid(param, f"it has more than {limits.MAX_TOOLS} calls")
    yield Message("assistant", text, reasoning=reasoning or None, calls=tuple(calls))


_READERS = {"system": _system, "user": _user, "assistant": _assistant}


def _call(use: _Block, param: str) -> Call:
    return Call(_given(use.id, f"{param}.id"), _given(use.name, f"{param}.name"), use.input or {})


def _result(result: _Block, param: str) -> Message:
    if isinstance(result.content, dict):
        raise invalid(f"{param}.content", "it must be a string or an array of blocks")
    texts = [
        _given(block.tool_name, f"{where}.tool_name")
        if block.type == "tool_reference"
        else _text(block, where)
        for block, where in _blocks(result.content or "", f"{param}.content")
    ]
    call_id = _given(result.tool_use_id, f"{param}.tool_use_id")
    return Message("tool", "\n".join(texts), call_id=call_id)


def _blocks(content: str | list[_Block], param: str) -> Sequence[tuple[_Block, str]]:
    """Each block with its path. A string stands for one block of text."""
    if isinstance(content, str):
        return [(_Block("text", content), param)]
    return [(block, f"{param}[{index}]") for index, block in enumerate(content)]


def _text(block: _Block, param: str) -> str:
    if block.type != "text":
        raise unsupported(f"{param}.type", f": the model reads text here, not {block.type:.40}")
    return _given(block.text, f"{param}.text")


def _given(value: _T | None, param: str) -> _T:
    if value is None:
        raise invalid(param, "this field is required")
    return value


def _tool(tool: _ToolDefinition, param: str) -> Tool:
    if tool.type not in ("custom", None):
        raise unsupported(f"{param}.type", ": only tools with an input_schema are")
    return Tool(
        name=_given(tool.name, f"{param}.name"),
        description=tool.description or "",
        schema=_given(tool.input_schema, f"{param}.input_schema"),
        strict=bool(tool.strict),
        name_param=f"{param}.name",
        schema_param=f"{param}.input_schema",
    )


def _tool_choice(rule: _ToolRule) -> ToolChoice:
    if rule.type == "tool":
        param = "tool_choice.name"
        return ToolChoice("required", [(_given(rule.name, param), param)], parallel=False)
    single = rule.disable_parallel_tool_use
    parallel = None if single is None else not single
    return ToolChoice("required" if rule.type == "any" else rule.type, None, parallel)


def _output(body: HistoryBody) -> JsonOutput | None:
    if body.output_config and body.output_config.format:
        if body.output_format:
            raise invalid("output_format", "it cannot be combined with output_config.format")
        return JsonOutput(body.output_config.format.schema, "output_config.format.schema")
    if body.output_format:
        return JsonOutput(body.output_format.schema, "output_format.schema")
    return None
