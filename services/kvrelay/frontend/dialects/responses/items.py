"""The items of a response's input. They are read loosely: clients send back less than they got."""

import base64
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Literal

import msgspec
from msgspec import Struct, structs

from kvrelay.frontend.dialects.responses.tools import model_name
from kvrelay.frontend.errors import invalid, unsupported
from kvrelay.frontend.fields import Json
from kvrelay.frontend.text.conversation import Call, Message

_ID_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "function_call_output": "fco",
    "custom_tool_call": "ctc",
    "custom_tool_call_output": "ctco",
}
_REQUIRED = {
    "message": ("role", "content"),
    "function_call": ("call_id", "name"),
    "function_call_output": ("call_id", "output"),
    "custom_tool_call": ("call_id", "name"),
    "custom_tool_call_output": ("call_id", "output"),
}
_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal")
_OPAQUE_PREFIX = "kvrelay1:"

Side = Literal["i", "o"]
"""Whether an item was in its response's input or output."""


class Part(Struct, frozen=True, omit_defaults=True):
    type: str
    text: str | None = None
    refusal: str | None = None


class Item(Struct, frozen=True, omit_defaults=True):
    type: str | None = None
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[Part] | None = None
    summary: list[Part] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | Json | None = None
    input: str | None = None
    output: str | list[Part] | None = None


def item_id(kind: str, response_id: str, side: Side, index: int) -> str:
    """It names its response, so a reference needs no index to be found."""
    return f"{_ID_PREFIXES[kind]}_{response_id.removeprefix('resp_')}{side}{index}"


def origin(item_id: object) -> tuple[str, bool] | None:
    """The response that made an item's id, and whether the item is in its output."""
    found = isinstance(item_id, str) and re.fullmatch(r"[a-z]+_([0-9a-f]{32})([io])\d+", item_id)
    return (f"resp_{found[1]}", found[2] == "o") if found else None


def is_reference(kind: object, role: object) -> bool:
    return kind == "item_reference" or (kind is None and role is None)


def opaque(reasoning: str) -> str:
    """For `encrypted_content`, which some clients send back in place of the text. It hides nothing
    from them, since they get the text as well."""
    return _OPAQUE_PREFIX + base64.b64encode(reasoning.encode()).decode()


def checked(item: Item, param: str, stored: Mapping[str, Item]) -> Item:
    """The item with its type, or the one among `stored` that it refers to."""
    if is_reference(item.type, item.role):
        if item.id is None:
            raise invalid(f"{param}.{'id' if item.type else 'role'}", "this field is required")
        if item.id not in stored:
            problem = f"no stored response has the item {item.id!r:.80}. Send the item itself"
            raise invalid(f"{param}.id", problem, "item_not_found")
        return stored[item.id]
    kind = item.type or "message"
    if kind not in _ID_PREFIXES:
        raise unsupported(f"{param}.type", f": {kind!r:.40} is not among {', '.join(_ID_PREFIXES)}")
    for name in _REQUIRED.get(kind, ()):
        if getattr(item, name) is None:
            raise invalid(f"{param}.{name}", "this field is required")
    for name in ("content", "summary", "output"):
        parts = getattr(item, name)
        for index, part in enumerate(parts if isinstance(parts, list) else ()):
            where = f"{param}.{name}[{index}]"
            if part.type not in _TEXT_PARTS:
                raise unsupported(f"{where}.type", f": the model reads text, not {part.type:.40}")
            if part.text is None and part.refusal is None:
                raise invalid(f"{where}.text", "this field is required")
    return structs.replace(item, type=kind)


def with_ids(items: Sequence[Item], response_id: str) -> list[Item]:
    return [
        item if item.id else structs.replace(item, id=item_id(str(item.type), response_id, "i", i))
        for i, item in enumerate(items)
    ]


def listed(item: Item) -> Json:
    """With every field that the API's types require."""
    fields: Json = {"status": "completed"} | msgspec.to_builtins(item)
    if item.type == "message":
        texts = _texts(item.content)
        if item.role == "assistant":
            parts = [{"type": "output_text", "text": text, "annotations": []} for text in texts]
        else:
            parts = [{"type": "input_text", "text": text} for text in texts]
        fields["content"] = parts
    elif item.type == "reasoning":
        fields["summary"] = [{"type": "summary_text", "text": t} for t in _texts(item.summary)]
        fields["content"] = [{"type": "reasoning_text", "text": t} for t in _texts(item.content)]
    elif item.type == "function_call" and not isinstance(item.arguments, str):
        fields["arguments"] = msgspec.json.encode(item.arguments or {}).decode()
    elif item.type == "custom_tool_call":
        fields["input"] = item.input or ""
    elif isinstance(item.output, list):
        fields["output"] = [{"type": "input_text", "text": text} for text in _texts(item.output)]
    return fields


def messages(items: Sequence[Item]) -> Iterator[Message]:
    """As a chat client would tell the same history, so that both give one prompt."""
    starts = [i for i, item in enumerate(items) if not (i and _continues(items[i - 1], item))]
    for start, end in pairwise([*starts, len(items)]):
        first = items[start]
        if _is_assistants(first):
            yield _turn(items[start:end])
        elif first.type == "message" and first.role:
            yield Message(first.role, _text(first.content))
        else:
            yield Message("tool", _text(first.output), call_id=first.call_id)


def _is_assistants(item: Item) -> bool:
    if item.type == "message":
        return item.role == "assistant"
    return item.type in ("reasoning", "function_call", "custom_tool_call")


def _continues(before: Item, item: Item) -> bool:
    """Reasoning, a message and calls in a row are one turn. Two messages are two."""
    both = _is_assistants(before) and _is_assistants(item)
    return both and not before.type == item.type == "message"


def _turn(items: Sequence[Item]) -> Message:
    text = "".join(_text(item.content) for item in items if item.type == "message")
    reasoning = "".join(_reasoning(item) for item in items if item.type == "reasoning")
    calls = [_call(item) for item in items if item.type not in ("message", "reasoning")]
    return Message("assistant", text, reasoning=reasoning or None, calls=calls)


def _call(item: Item) -> Call:
    call_id, name = item.call_id or "", model_name(item.name or "", item.namespace)
    if item.type == "custom_tool_call":
        return Call.custom(call_id, name, item.input or "")
    return Call.parse(call_id, name, item.arguments or {}, "input")


def _reasoning(item: Item) -> str:
    """Another server's `encrypted_content` cannot be read, and is passed over."""
    sealed = item.encrypted_content or ""
    if not item.content and sealed.startswith(_OPAQUE_PREFIX):
        try:
            return base64.b64decode(sealed.removeprefix(_OPAQUE_PREFIX), validate=True).decode()
        except ValueError:
            raise invalid("input", "a reasoning item's encrypted_content is damaged") from None
    return _text(item.content or item.summary)


def _texts(content: str | list[Part] | None) -> list[str]:
    if isinstance(content, str):
        return [content]
    return [part.text or part.refusal or "" for part in content or ()]


def _text(content: str | list[Part] | None) -> str:
    return "\n".join(_texts(content))
