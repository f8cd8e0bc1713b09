"""The fields of a request to the Responses API, and the Generation that they ask for."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

import msgspec
from msgspec import Meta, Struct, structs

from kvrelay.frontend import limits
from kvrelay.frontend.dialects import openai
from kvrelay.frontend.dialects.base import new_id
from kvrelay.frontend.dialects.responses import items
from kvrelay.frontend.dialects.responses.items import Item
from kvrelay.frontend.dialects.responses.tools import ChoiceField, Toolbox, ToolField
from kvrelay.frontend.errors import invalid, unsupported
from kvrelay.frontend.fields import Json, Positive, Refused, TopLogprobs
from kvrelay.frontend.generation import Generation
from kvrelay.frontend.stored.log import Style
from kvrelay.frontend.text.conversation import (
    Conversation,
    Effort,
    JsonOutput,
    Message,
    OutputFormat,
)
from kvrelay.frontend.text.model import ServedModel
from kvrelay.frontend.text.prepare import prepare_chat

_ECHOED = (
    *("instructions", "max_output_tokens", "max_tool_calls", "previous_response_id"),
    *("prompt_cache_key", "reasoning", "safety_identifier", "user"),
)


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"]
    schema: Json | None = None
    strict: bool | None = None


class _Text(Struct):
    format: _Format | None = None


class _Reasoning(Struct):
    effort: Effort | None = None


class ResponseBody(openai.OpenAiBody, kw_only=True):
    """It takes chat's sampling fields and extensions too."""

    refused: ClassVar[Refused] = {
        **openai.OpenAiBody.refused,
        "context_management": ([],),
        "conversation": (),
        "moderation": (),
        "n": (1,),
        "prompt": (),
        "prompt_logprobs": (),
        "response_format": (),
        "return_token_ids": (False,),
        "truncation": ("disabled",),
    }

    input: str | Annotated[list[Item], Meta(max_length=limits.MAX_MESSAGES)] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: Annotated[list[ToolField], Meta(max_length=limits.MAX_TOOLS)] = []
    tool_choice: ChoiceField = "auto"
    parallel_tool_calls: bool | None = None
    text: _Text | None = None
    reasoning: _Reasoning | None = None
    max_output_tokens: Positive | None = None
    include: list[str] = []
    top_logprobs: TopLogprobs = 0
    store: bool = True
    background: bool = False
    metadata: Annotated[dict[str, str], Meta(max_length=16)] = {}
    chat_template_kwargs: Json = {}


@dataclass(frozen=True, slots=True)
class Earlier:
    """What a request refers to in stored responses."""

    previous: Sequence[Item] | None
    """The input and output of previous_response_id. None if it was not found."""
    items: Mapping[str, Item]


@dataclass(frozen=True, slots=True)
class Asked:
    id: str
    generation: Generation
    style: Style
    fields: bytes
    """An object with those of the response's fields that never change."""
    input: Sequence[Item]
    """With the earlier responses' items, and with no references."""
    stream: bool
    store: bool
    background: bool


def needs_grammar(fields: Json) -> bool:
    text = fields.get("text")
    has_format = isinstance(text, dict) and text.get("format") not in (None, {"type": "text"})
    return bool(fields.get("tools")) or has_format or openai.has_output_format(fields)


def parse(model: ServedModel, fields: Json, earlier: Earlier) -> Asked:
    body = ResponseBody.parse(model.with_sampling_defaults(fields))
    model.check_name(body.model)
    if body.background and not body.store:
        raise invalid("background", "it needs store to be true")
    history, toolbox = _history(body, earlier), Toolbox(body.tools)
    effort = body.reasoning.effort if body.reasoning else None
    instructions = [Message("system", body.instructions)] if body.instructions else []
    conversation = Conversation(
        messages=[*instructions, *items.messages(history)],
        tools=toolbox.tools,
        tool_choice=toolbox.choice(body.tool_choice, body.parallel_tool_calls),
        output=_output_format(body),
        reasoning_effort=effort,
        variables=body.chat_template_kwargs,
        params={"messages": "input", "variables": "chat_template_kwargs"},
    )
    if not conversation.messages:
        raise invalid("input", "this field is required, and may not be empty")
    wants_logprobs = body.top_logprobs or "message.output_text.logprobs" in body.include
    options = openai.sampling_options(body, body.top_logprobs if wants_logprobs else None)
    if body.max_output_tokens or options.max_tokens is None:
        params = {**options.params, "max_tokens": "max_output_tokens"}
        options = structs.replace(options, max_tokens=body.max_output_tokens, params=params)
    elif options.max_tokens == 0:
        raise invalid(options.param("max_tokens"), "it must be at least 1")
    response_id = new_id("resp", "_")
    return Asked(
        id=response_id,
        generation=prepare_chat(model, conversation, options),
        style=Style(toolbox.callees, "reasoning.encrypted_content" in body.include),
        fields=msgspec.json.encode(_fixed_fields(response_id, model, body, fields)),
        input=history,
        stream=body.stream,
        store=body.store,
        background=body.background,
    )


def _history(body: ResponseBody, earlier: Earlier) -> list[Item]:
    if body.previous_response_id is not None and earlier.previous is None:
        problem = f"no stored response has the id {body.previous_response_id!r:.80}"
        raise invalid("previous_response_id", problem, "previous_response_not_found")
    given = [Item(role="user", content=body.input)] if isinstance(body.input, str) else body.input
    own = [items.checked(item, f"input[{i}]", earlier.items) for i, item in enumerate(given or ())]
    history = [*(earlier.previous or ()), *own]
    if len(history) > limits.MAX_MESSAGES:
        problem = f"with the earlier responses' it has more than {limits.MAX_MESSAGES} items"
        raise invalid("input", problem)
    return history


def _output_format(body: ResponseBody) -> OutputFormat | None:
    extension, wanted = openai.output_format(body), body.text.format if body.text else None
    if wanted is None or wanted.type == "text":
        return extension
    if extension:
        raise unsupported(extension.param, " beside text.format")
    if wanted.type == "json_object":
        return JsonOutput({"type": "object"}, "text.format")
    if wanted.schema is None:
        raise invalid("text.format.schema", "this field is required, with no json_schema around it")
    return JsonOutput(wanted.schema, "text.format.schema", lenient=wanted.strict is False)


def _fixed_fields(response_id: str, model: ServedModel, body: ResponseBody, sent: Json) -> Json:
    text = sent.get("text") or {}
    return {
        "id": response_id,
        "object": "response",
        "created_at": int(time.time()),
        "model": model.name,
        "background": body.background,
        "metadata": body.metadata,
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        "temperature": body.temperature,
        "text": text | {"format": text.get("format") or {"type": "text"}},
        "tool_choice": sent.get("tool_choice") or "auto",
        "tools": sent.get("tools") or [],
        "top_logprobs": body.top_logprobs,
        "top_p": body.top_p,
        "truncation": "disabled",
        **{name: sent.get(name) for name in _ECHOED},
    }
