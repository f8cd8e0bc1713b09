"""Builds a response's output from updates, and writes its events.

It reads no clock until the end, and draws no id. So the same updates give the same events under
the same numbers, on any frontend.
"""

import time
from collections.abc import Sequence
from typing import Literal

import orjson

from kvrelay.frontend.dialects.base import Encoder
from kvrelay.frontend.dialects.responses import items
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
from kvrelay.frontend.stored.log import Callee, Style
from kvrelay.frontend.text.vocabulary import Vocabulary
from kvrelay.protocol.sampling import MIN_LOGPROB, Token

Running = Literal["queued", "in_progress"]

_STREAMS = {
    "message": ("response.output_text", "text"),
    "reasoning": ("response.reasoning_text", "text"),
    "function_call": ("response.function_call_arguments", "arguments"),
    "custom_tool_call": ("response.custom_tool_call_input", "input"),
}
"""An item's type -> the stem of its events' types, and the name of what its deltas add up to."""
_ERROR_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}
"""The SDKs know only a fixed set."""


def response_json(fixed: bytes, state: Json) -> bytes:
    return b"%b,%b" % (fixed[:-1], orjson.dumps(state)[1:])


def running_state(status: Running, *, store: bool = True) -> Json:
    """The fields that change, before a response has ended."""
    unknown = dict.fromkeys(("completed_at", "error", "incomplete_details", "usage"))
    return {"status": status, "store": store, "output": []} | unknown


def failed_state(error: ApiError, *, cancellable: bool) -> Json:
    cancelled = cancellable and error.code == "aborted"
    return running_state("in_progress") | {
        "status": "cancelled" if cancelled else "failed",
        "error": {"code": _ERROR_CODES.get(error.status, "server_error"), "message": error.message},
    }


class _Item:
    """The item that is being written."""

    def __init__(self, kind: str, item_id: str, index: int, names: Json) -> None:
        self.kind = kind
        self.texts: list[str] = []
        self.logprobs: list[Json] = []
        self._head = {"id": item_id, "type": kind} | names
        self.has_part = kind in ("message", "reasoning")
        self.place: Json = {"item_id": item_id, "output_index": index}
        if self.has_part:
            self.place["content_index"] = 0

    def part(self, text: str) -> Json:
        if self.kind == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": self.logprobs}

    def fields(self, status: str, text: str) -> Json:
        if not self.has_part:
            return self._head | {"status": status, _STREAMS[self.kind][1]: text}
        content = [] if status == "in_progress" else [self.part(text)]
        return self._head | {"status": status, "content": content}


class ResponseEncoder(Encoder):
    def __init__(
        self,
        response_id: str,
        fixed: bytes,
        style: Style,
        vocabulary: Vocabulary,
        *,
        stream: bool,
        store: bool = True,
        background: bool = False,
        starting_after: int = -1,
    ) -> None:
        """`fixed` is an object with the response's fields that never change."""
        self.request_id, self.stream = response_id, stream
        self._fixed, self._style, self._vocabulary = fixed, style, vocabulary
        self._store, self._background = store, background
        self._after = starting_after if stream else float("inf")
        """Events up to this number are counted, and not written."""
        self._number = -1
        self._status: Running = "queued" if background else "in_progress"
        self._output: list[Json] = []
        self._item: _Item | None = None
        """It stays open until the next begins: if the answer is cut, it is the incomplete one."""
        self._delta = b""
        """The open item's delta event, with gaps for its text, its logprobs and its number."""
        self._takes: type[Event] | None = None
        """The event that adds to the open item."""
        self._blank = ""
        """Whitespace that opens no message, unless more text follows or the answer has no call."""
        self._tokens: list[Token] = []
        """With logprobs, those whose text has yet to be sent."""
        self._counted_tokens = self._reasoning_tokens = 0
        self._cut = False

    def start(self, usage: Usage) -> bytes:
        return self._announce("response.created") + self.keep_alive()

    def begin(self) -> bytes:
        """A background response's prompt has been computed."""
        self._status = "in_progress"
        return self.keep_alive()

    def keep_alive(self) -> bytes:
        """An event, since some clients time events and not bytes."""
        return self._announce(f"response.{self._status}")

    def update(self, update: Update, usage: Usage) -> bytes:
        events = update.events
        if update.tokens:
            self._tokens += update.tokens
        if not events:
            return b""
        # A token that was held back counts with the event that it ends in.
        first = events[0]
        if type(first) is Reasoning:
            self._reasoning_tokens += update.generated - self._counted_tokens
        self._counted_tokens = update.generated
        if len(events) == 1 and type(first) is self._takes:  # Nearly every token.
            return self._add(first.text)  # type: ignore[union-attr]
        return b"".join([self._on_event(event) for event in events])

    def whole(self, updates: Sequence[Update], usage: Usage) -> bytes:
        for update in updates:
            self.update(update, usage)
        return response_json(self._fixed, self.final_state(None, usage))

    def end(self, error: ApiError | None, usage: Usage) -> bytes:
        return self.last_event(self.final_state(error, usage))

    def final_state(self, error: ApiError | None, usage: Usage) -> Json:
        """The fields that change, as they end up."""
        if error:
            state = failed_state(error, cancellable=self._background)
        elif self._cut:
            state = running_state("in_progress") | {"status": "incomplete"}
            state["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            state = running_state("in_progress") | {"status": "completed"}
            state["completed_at"] = int(time.time())
        # A failure sends no `done` for the open item, which a client might take for a call to run.
        unfinished = [self._finished(self._item, "incomplete")] if self._item else []
        prompt_tokens, generated = usage.prompt_tokens[0], usage.generated_tokens[0]
        cache = {"cached_tokens": usage.cached_tokens[0], "cache_write_tokens": 0}
        counts = {
            "input_tokens": prompt_tokens,
            "input_tokens_details": cache,
            "output_tokens": generated,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": prompt_tokens + generated,
        }
        return state | {"store": self._store, "output": self._output + unfinished, "usage": counts}

    def last_event(self, state: Json) -> bytes:
        """No event is named for `cancelled`, and clients stop only at one of these three."""
        kind = "failed" if state["status"] == "cancelled" else state["status"]
        return self._with_response(f"response.{kind}", state)

    def _on_event(self, event: Event) -> bytes:
        if type(event) is self._takes:
            return self._add(event.text)  # type: ignore[union-attr]
        if type(event) is Text:
            self._blank += event.text
            return b"" if event.text.isspace() else self._open_message()
        if type(event) is Reasoning:
            return self._open("reasoning", Reasoning, {"summary": []}) + self._add(event.text)
        if type(event) is CallStart:
            return self._open_call(event.name)
        if type(event) is End:
            self._cut = event.reason == "length"
            # A client looks for the answer in a message, so one with no call has one, if empty.
            kinds = {each["type"] for each in self._output} | {self._item and self._item.kind}
            answered = kinds - {None, "reasoning"} or (self._cut and "reasoning" in kinds)
            last = b"" if answered else self._open_message()
            return last + self._close("incomplete" if self._cut else "completed")
        return b""

    def _open_message(self) -> bytes:
        text, self._blank = self._blank, ""
        opened = self._open("message", Text, {"role": "assistant"})
        return opened + self._add(text) if text else opened

    def _open_call(self, name: str) -> bytes:
        callee = self._style.callees.get(name) or Callee(name)
        index = len(self._output) + (self._item is not None)
        names = {"call_id": f"call_{self.request_id[-24:]}{index}", "name": callee.name}
        if callee.namespace:
            names["namespace"] = callee.namespace
        self._blank = ""
        kind = "custom_tool_call" if callee.custom else "function_call"
        return self._open(kind, CallArguments, names)

    def _open(self, kind: str, takes: type[Event], names: Json) -> bytes:
        data, index = self._close("completed"), len(self._output)
        item = _Item(kind, items.item_id(kind, self.request_id, "o", index), index, names)
        self._item, self._takes = item, takes
        delta_type = f"{_STREAMS[kind][0]}.delta"
        head = orjson.dumps({"type": delta_type} | item.place)[:-1]
        rest = b',"delta":%b%b,"sequence_number":%d}\n\n'
        self._delta = b"event: %b\ndata: %b%b" % (delta_type.encode(), head, rest)
        added = {"output_index": index, "item": item.fields("in_progress", "")}
        data += self._event("response.output_item.added", added)
        if item.has_part:
            data += self._event("response.content_part.added", item.place | {"part": item.part("")})
        return data

    def _add(self, text: str) -> bytes:
        item = self._item
        assert item
        item.texts.append(text)
        logprobs = b',"logprobs":[]' if self._takes is Text else b""
        if self._tokens:
            tokens, self._tokens = self._tokens, []
            if logprobs:
                entries = [self._logprobs(token) for token in tokens]
                item.logprobs += entries
                logprobs = b',"logprobs":' + orjson.dumps(entries)
        self._number = number = self._number + 1
        return self._delta % (orjson.dumps(text), logprobs, number) if number > self._after else b""

    def _close(self, status: str) -> bytes:
        if (item := self._item) is None:
            return b""
        self._item = self._takes = None
        (stem, name), text = _STREAMS[item.kind], "".join(item.texts)
        logprobs = {"logprobs": item.logprobs} if item.kind == "message" else {}
        data = self._event(f"{stem}.done", item.place | {name: text} | logprobs)
        if item.has_part:
            part = {"part": item.part(text)}
            data += self._event("response.content_part.done", item.place | part)
        self._output.append(self._finished(item, status))
        done = {"output_index": len(self._output) - 1, "item": self._output[-1]}
        return data + self._event("response.output_item.done", done)

    def _finished(self, item: _Item, status: str) -> Json:
        text = "".join(item.texts)
        fields = item.fields(status, text)
        if item.kind == "reasoning" and self._style.opaque_reasoning:
            fields["encrypted_content"] = items.opaque(text)
        return fields

    def _announce(self, kind: str) -> bytes:
        return self._with_response(kind, running_state(self._status, store=self._store))

    def _with_response(self, kind: str, state: Json) -> bytes:
        return self._event(kind, {"response": orjson.Fragment(response_json(self._fixed, state))})

    def _event(self, kind: str, fields: Json) -> bytes:
        self._number += 1
        if self._number <= self._after:
            return b""
        event = {"type": kind} | fields | {"sequence_number": self._number}
        return b"event: %b\ndata: %b\n\n" % (kind.encode(), orjson.dumps(event))

    def _logprobs(self, token: Token) -> Json:
        rivals = [self._logprob(*rival) for rival in token.top]
        return self._logprob(token.id, token.logprob or 0.0) | {"top_logprobs": rivals}

    def _logprob(self, token_id: int, logprob: float) -> Json:
        return {
            "token": self._vocabulary.label(token_id),
            "logprob": max(logprob, MIN_LOGPROB),
            "bytes": tuple(self._vocabulary.token_bytes[token_id]),
        }
