"""A message, whole or as events, and the envelope of errors.

A stream is `message_start`, then each block from its start to its stop, then `message_delta` and
`message_stop`. Clients take the input counts from `message_start`, and the cached count is known
only once the prompt is computed. So it waits for the first update, and `ping` fills that time.
"""

import contextlib
from collections.abc import Sequence

import orjson
from pydantic import TypeAdapter, ValidationError

from kvrelay.frontend.dialects.base import Encoder, new_id
from kvrelay.frontend.errors import ApiError
from kvrelay.frontend.fields import Json
from kvrelay.frontend.generation import (
    CallArguments,
    CallStart,
    End,
    Event,
    Reasoning,
    Text,
    Update,
    Usage,
)

_SIGNATURE = "unsigned"
"""Clients drop a thinking block that has none. Nothing checks it when it comes back."""
_Content = Text | Reasoning | CallArguments
_DELTAS: dict[type[Event], tuple[str, str]] = {
    Text: ("text_delta", "text"),
    Reasoning: ("thinking_delta", "thinking"),
    CallArguments: ("input_json_delta", "partial_json"),
}
"""What a block is made of -> the type of its deltas, and their field."""
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_OBJECT = TypeAdapter(Json)


def error_body(error: ApiError) -> Json:
    usual = "api_error" if error.status >= 500 else "invalid_request_error"
    kind = _ERROR_TYPES.get(error.status, usual)
    return {"type": "error", "error": {"type": kind, "message": error.message}}


class MessageEncoder(Encoder):
    def __init__(self, model_name: str, max_tokens: int, *, stream: bool) -> None:
        """`max_tokens` is what was asked for, which may be more than fits."""
        self.request_id, self.stream = new_id("msg", "_"), stream
        self._model_name = model_name
        self._max_tokens = max_tokens
        self._started = False
        self._blocks = 0
        """How many have been started."""
        self._open: type[Event] | None = None
        """What the open block is made of."""
        self._delta_start = b""
        """A delta of the open block, up to its text."""
        self._end: End | None = None

    def whole(self, updates: Sequence[Update], usage: Usage) -> bytes:
        blocks: list[tuple[Json, list[str]]] = []
        for event in (event for update in updates for event in update.events):
            if block := self._advance(event):
                blocks.append((block, []))
            if isinstance(event, _Content):
                blocks[-1][1].append(event.text)
        content = [_filled(block, "".join(texts)) for block, texts in blocks]
        return orjson.dumps(self._message(usage) | {"content": content} | self._stop(usage))

    def update(self, update: Update, usage: Usage) -> bytes:
        events = update.events
        if len(events) == 1 and type(events[0]) is self._open:  # Nearly every token.
            return self._delta(events[0].text)  # type: ignore[union-attr]
        parts = []
        if not self._started:
            self._started, message = True, self._message(usage)
            message["usage"]["output_tokens"] = update.generated
            parts.append(_event("message_start", message=message))
        for event in events:
            was_open, index = self._open, self._blocks - 1
            block = self._advance(event)
            if was_open and (block or not self._open):
                parts.append(_block_stop(index, was_open))
            if block:
                parts.append(self._block_start(block))
            if isinstance(event, _Content):
                parts.append(self._delta(event.text))
        return b"".join(parts)

    def keep_alive(self) -> bytes:
        return _event("ping")

    def end(self, error: ApiError | None, usage: Usage) -> bytes:
        if error is not None:
            return _event("error", error=error_body(error)["error"])
        last = _event("message_delta", delta=self._stop(usage), usage=_usage(usage))
        return last + _event("message_stop")

    def _advance(self, event: Event) -> Json | None:
        """Follow which block is open. Return the empty block that this event starts, if any."""
        if type(event) is self._open:
            return None
        block: Json
        if isinstance(event, Text):
            self._open, block = Text, {"type": "text", "text": ""}
        elif isinstance(event, Reasoning):
            self._open, block = Reasoning, {"type": "thinking", "thinking": "", "signature": ""}
        elif isinstance(event, CallStart):
            self._open = CallArguments
            block = {
                "type": "tool_use",
                "id": new_id("toolu", "_"),
                "name": event.name,
                "input": {},
            }
        else:
            self._open = None
            if isinstance(event, End):
                self._end = event
            return None
        self._blocks += 1
        return block

    def _block_start(self, block: Json) -> bytes:
        assert self._open
        index, (kind, field) = self._blocks - 1, _DELTAS[self._open]
        empty = _event("content_block_delta", index=index, delta={"type": kind, field: ""})
        self._delta_start = empty.removesuffix(b'""}}\n\n')
        return _event("content_block_start", index=index, content_block=block)

    def _delta(self, text: str) -> bytes:
        return self._delta_start + orjson.dumps(text) + b"}}\n\n"

    def _message(self, usage: Usage) -> Json:
        return {
            "id": self.request_id,
            "type": "message",
            "role": "assistant",
            "model": self._model_name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(usage),
        }

    def _stop(self, usage: Usage) -> Json:
        assert self._end, "a request that succeeds has ended its choice"
        reason, sequence = "tool_use", None
        if self._end.reason == "length":
            cut_to_fit = usage.generated_tokens[0] < self._max_tokens
            reason = "model_context_window_exceeded" if cut_to_fit else "max_tokens"
        elif self._end.reason == "stop":
            sequence = self._end.stop_string
            reason = "stop_sequence" if sequence else "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}


def _event(kind: str, **fields: object) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), orjson.dumps({"type": kind, **fields}))


def _block_stop(index: int, made_of: type[Event]) -> bytes:
    stop = _event("content_block_stop", index=index)
    if made_of is not Reasoning:
        return stop
    signature = {"type": "signature_delta", "signature": _SIGNATURE}
    return _event("content_block_delta", index=index, delta=signature) + stop


def _filled(block: Json, text: str) -> Json:
    if block["type"] == "text":
        return block | {"text": text}
    if block["type"] == "thinking":
        return block | {"thinking": text, "signature": _SIGNATURE}
    return block | {"input": _input(text)}


def _input(arguments: str) -> object:
    """Always an object. A call that was cut keeps its finished values, as in the SDK's streams."""
    with contextlib.suppress(orjson.JSONDecodeError):
        if isinstance(orjson.loads(arguments), dict):
            # As written, so that long integers keep their digits.
            return orjson.Fragment(arguments)
    try:
        finished = _OBJECT.validate_json(arguments, experimental_allow_partial=True)
    except ValidationError:
        return {}
    return orjson.Fragment(_OBJECT.dump_json(finished))


def _usage(usage: Usage) -> Json:
    """The three input counts add up to the prompt. Caching costs nothing, so none is a write."""
    cached = usage.cached_tokens[0]
    return {
        "input_tokens": usage.prompt_tokens[0] - cached,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": cached,
        "output_tokens": usage.generated_tokens[0],
    }
