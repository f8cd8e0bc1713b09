"""Split a chat answer, as it arrives, into reasoning, content and tool calls.

The parser is a generator that yields whenever the text so far leaves its next move open. So the
result does not depend on where tokens begin. Whatever is not a call of a known tool is content.
"""

import re
import secrets
from collections.abc import Generator
from typing import TypeVar

import orjson
from msgspec import Struct

from kvrelay.frontend.api.structure.markup import END_THINK, THINK, Calls, Markup

_T = TypeVar("_T")
_Waits = Generator[None, None, _T]

_HEAD = re.compile(
    r'\s*\{\s*"name"\s*:\s*"([^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)
_KEYS = ("name", "type", "arguments", "parameters")
_OTHER_OBJECT = re.compile(rf'\s*\{{\s*"(?!(?:{"|".join(_KEYS)})")[^"]*"')


class CallDelta(Struct, frozen=True, gc=False):
    index: int
    arguments: str
    id: str | None = None
    """With `name`, only in a call's first delta."""
    name: str | None = None


class MessageReader:
    def __init__(self, markup: Markup) -> None:
        self._text = ""
        """What has arrived and is not yet decided."""
        self._last = False
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._deltas: list[CallDelta] = []
        self._count = 0
        self._steps = self._read(markup)
        self.called = False
        """Whether there are calls, and the last one's arguments are whole."""
        self.full = False
        """Whether the answer has its one call, and may have no more."""

    def feed(self, text: str, *, last: bool) -> tuple[str, str, tuple[CallDelta, ...]]:
        """Return the reasoning, the content and the calls that are now certain."""
        self._text += text
        self._last = last
        next(self._steps)
        parts = "".join(self._reasoning), "".join(self._content), tuple(self._deltas)
        for sink in (self._reasoning, self._content, self._deltas):
            sink.clear()
        return parts

    def _read(self, markup: Markup) -> _Waits[None]:
        if markup.thought == "open" or (markup.thought and (yield from self._skip(THINK))):
            yield from self._skip_newlines()
            yield from self._copy_until(END_THINK, self._reasoning)
            yield from self._skip(END_THINK)
            yield from self._skip_newlines()
        if markup.calls:
            yield from self._read_calls(markup.calls)
        # Where a call is required, any other text is the start of one that was cut short.
        keep = not (self.full or (markup.calls and markup.calls.required))
        while True:
            self._move(len(self._text), self._content if keep else [])
            yield

    def _read_calls(self, calls: Calls) -> _Waits[None]:
        while not self.full:
            if calls.after_text:
                yield from self._copy_until(calls.format.opener, self._content)
            start = yield from self._find_next(calls.format.opener)
            if start is None and calls.format.tagged:
                return
            if (yield from self._read_call(start or 0, calls.names)):
                self.full = not calls.parallel
                yield from self._skip(calls.format.closer)
                if (yield from self._find_next("")) is None:
                    self._text = ""
            elif start and calls.after_text:
                self._move(start, self._content)
            else:
                return

    def _read_call(self, start: int, names: frozenset[str]) -> _Waits[bool]:
        """Take the call at `start` and all before it. If there is none, take nothing."""
        if (scanned := (yield from self._find_next("{", start))) is None:
            return False
        nesting = _Nesting(1)
        while not _OTHER_OBJECT.match(self._text, start):
            if (head := _HEAD.match(self._text, start)) and head[1] in names:
                self._move(head.end(), [])
                yield from self._stream_call(head[1])
                return True
            if (end := nesting.find_end(self._text, scanned)) is not None:
                if call := _parse_call(self._text[start:end], names):
                    self._move(end, [])
                    self._open_call(*call)
                    self.called = True
                return call is not None
            if self._last:
                break
            scanned = len(self._text)
            yield
        return False

    def _stream_call(self, name: str) -> _Waits[None]:
        nesting, self.called = _Nesting(0), False
        end = nesting.find_end(self._text)
        self._open_call(name, self._text[:end])
        while end is None:
            self._text = ""
            yield
            end = nesting.find_end(self._text)
            if arguments := self._text[:end]:
                self._deltas.append(CallDelta(self._count - 1, arguments))
        self._move(end, [])
        self.called = True
        rest = _Nesting(1)
        while (end := rest.find_end(self._text)) is None:
            self._text = ""
            yield
        self._move(end, [])

    def _open_call(self, name: str, arguments: str) -> None:
        self._deltas.append(
            CallDelta(self._count, arguments, f"call_{secrets.token_hex(12)}", name)
        )
        self._count += 1

    def _move(self, end: int, sink: list[str]) -> None:
        sink.append(self._text[:end])
        self._text = self._text[end:]

    def _find_next(self, marker: str, start: int = 0) -> _Waits[int | None]:
        """Where `marker` ends, if it is the next thing from `start` that is not whitespace."""
        while True:
            rest = self._text[start:].lstrip()
            if rest and rest.startswith(marker):
                return len(self._text) - len(rest) + len(marker)
            if self._last or not marker.startswith(rest):
                return None
            yield

    def _skip(self, marker: str) -> _Waits[bool]:
        end = yield from self._find_next(marker)
        self._move(end or 0, [])
        return end is not None

    def _skip_newlines(self) -> _Waits[None]:
        """Only the two that a model sets after a marker: more may be part of the answer."""
        while self._text in ("", "\n") and not self._last:
            yield
        self._text = self._text.removeprefix("\n").removeprefix("\n")

    def _copy_until(self, marker: str, sink: list[str]) -> _Waits[None]:
        """Stop before the marker and the whitespace that precedes it, or at the end."""
        while (end := self._text.find(marker)) < 0:
            if self._last:
                return self._move(len(self._text), sink)
            # A marker has no "<" but its first.
            end = self._text.rfind("<")
            if end < 0 or not marker.startswith(self._text[end:]):
                end = len(self._text)
            self._move(len(self._text[:end].rstrip()), sink)
            yield
        return self._move(len(self._text[:end].rstrip()), sink)


class _Nesting:
    """Finds where a JSON object ends, in text that it is shown once."""

    def __init__(self, depth: int) -> None:
        self._depth = depth
        self._in_string = self._escaped = False

    def find_end(self, text: str, start: int = 0) -> int | None:
        for position, char in enumerate(text[start:], start):
            if self._in_string:
                self._in_string = self._escaped or char != '"'
                self._escaped = not self._escaped and char == "\\"
            elif char == '"':
                self._in_string = True
            elif char == "<":  # The model has left out a brace, and goes on with a marker.
                return position
            elif char in "{}":
                self._depth += 1 if char == "{" else -1
                if not self._depth:
                    return position + 1
        return None


def _parse_call(text: str, names: frozenset[str]) -> tuple[str, str] | None:
    """The name and arguments of a call that is not written in the usual order."""
    try:
        call = orjson.loads(text)
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters")) or {}
        if not (isinstance(name, str) and name in names and isinstance(arguments, str | dict)):
            return None
        if call.keys() - _KEYS:
            return None
        return name, arguments if isinstance(arguments, str) else orjson.dumps(arguments).decode()
    except (orjson.JSONDecodeError, orjson.JSONEncodeError):
        return None
