"""Read a text that is still arriving.

A format's reader is a generator that yields whenever the text so far leaves its next move open, and
is resumed with more. So its result does not depend on where tokens begin.
"""

from collections.abc import Generator
from typing import TypeVar

from kvrelay.frontend.generation import CallArguments, CallEnd, CallStart, Event, Reasoning, Text

_T = TypeVar("_T")
Waits = Generator[None, None, _T]
"""The result of a step that may have to wait for text. Get it with `yield from`."""


class Scanner:
    def __init__(self) -> None:
        self.text = ""
        """What has arrived and is not yet taken."""
        self.last = False
        """Whether no more will arrive."""
        self.events: list[Event] = []
        self.called = False
        """Whether there are calls, and the last one's arguments are whole."""
        self.finished = False
        """Set by a format to end the answer: it has its one call, and may have no more."""
        self._call_index = -1

    def take(self, end: int) -> str:
        taken, self.text = self.text[:end], self.text[end:]
        return taken

    def emit(self, kind: type[Text] | type[Reasoning], text: str) -> None:
        if text:
            self.events.append(kind(text))

    def start_call(self, name: str) -> None:
        self._call_index += 1
        self.called = False
        self.events.append(CallStart(self._call_index, name))

    def add_arguments(self, json_text: str) -> None:
        if json_text:
            self.events.append(CallArguments(self._call_index, json_text))

    def end_call(self) -> None:
        self.called = True
        self.events.append(CallEnd(self._call_index))

    def peek(self, marker: str, start: int = 0) -> Waits[int | None]:
        """Where `marker` ends, if it is the next thing from `start` that is not whitespace."""
        while True:
            rest = self.text[start:].lstrip()
            if rest and rest.startswith(marker):
                return len(self.text) - len(rest) + len(marker)
            if self.last or not marker.startswith(rest):
                return None
            yield

    def skip(self, marker: str) -> Waits[bool]:
        """Drop `marker` and the whitespace before it, if they come next."""
        end = yield from self.peek(marker)
        self.take(end or 0)
        return end is not None

    def emit_until(self, kind: type[Text] | type[Reasoning], marker: str) -> Waits[None]:
        """Stop before the marker and the whitespace that precedes it, or at the end."""
        while (end := self.text.find(marker)) < 0:
            text = self.text
            if self.last:
                return self.emit(kind, self.take(len(text)))
            # Hold back an ending that may become the marker.
            end = text.find(marker[0], -len(marker))
            while end >= 0 and not marker.startswith(text[end:]):
                end = text.find(marker[0], end + 1)
            if safe := (text if end < 0 else text[:end]).rstrip():
                self.events.append(kind(safe))
                self.text = text[len(safe) :]
            yield
        return self.emit(kind, self.take(len(self.text[:end].rstrip())))
