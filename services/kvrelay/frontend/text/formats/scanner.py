"""Read a text that is still arriving.

A format's reader is a generator that yields whenever the text so far leaves its next move open, and
is resumed with more. So its result does not depend on where tokens begin.
"""

import re
from collections.abc import Callable, Container, Generator, Iterable
from functools import cache
from typing import TypeVar

from kvrelay.frontend.generation import CallArguments, CallEnd, CallStart, Event, Reasoning, Text
from kvrelay.frontend.text.formats.custom_input import InputDecoder

_T = TypeVar("_T")
Waits = Generator[None, None, _T]
"""The result of a step that may have to wait for text. Get it with `yield from`."""


class Scanner:
    def __init__(self, custom_tools: Container[str] = ()) -> None:
        self.text = ""
        """What has arrived and is not yet taken."""
        self.last = False
        """Whether no more will arrive."""
        self.cut = False
        """With `last`, whether something other than the model has ended the text."""
        self.events: list[Event] = []
        self.called = False
        """Whether there are calls, and the last one's arguments are whole."""
        self.finished = False
        """Set by a format to end the answer: it has its one call, and may have no more."""
        self.call_opener = ""
        """The marker that starts a call, if this answer may hold one."""
        self._call_index = -1
        self._custom_tools = custom_tools
        self._input: InputDecoder | None = None

    def holds_call(self, text: str) -> bool:
        """Whether `text`, as the whole rest of the answer, would give a call."""
        return False

    def take(self, end: int) -> str:
        taken, self.text = self.text[:end], self.text[end:]
        return taken

    def emit(self, kind: type[Text] | type[Reasoning], text: str) -> None:
        if text:
            self.events.append(kind(text))

    def start_call(self, name: str) -> None:
        self._call_index += 1
        self.called = False
        self._input = InputDecoder() if name in self._custom_tools else None
        self.events.append(CallStart(self._call_index, name))

    def add_arguments(self, json_text: str) -> None:
        if text := self._input.feed(json_text) if self._input else json_text:
            self.events.append(CallArguments(self._call_index, text))

    def end_call(self) -> None:
        if self._input and (text := self._input.feed("", last=True)):
            self.events.append(CallArguments(self._call_index, text))
        self.called = True
        self.events.append(CallEnd(self._call_index))

    def whole_call(self, name: str, json_text: str) -> None:
        self.start_call(name)
        self.add_arguments(json_text)
        self.end_call()

    def peek(self, marker: str, start: int = 0) -> Waits[int | None]:
        """Where `marker` ends, if it is the next thing from `start` that is not whitespace."""
        while True:
            rest = self.text[start:].lstrip()
            if rest and rest.startswith(marker):
                return len(self.text) - len(rest) + len(marker)
            if self.last or not marker.startswith(rest):
                return None
            yield

    def peek_any(self, markers: Iterable[str], start: int = 0) -> Waits[tuple[str, int] | None]:
        """As `peek`, for the first of `markers` that comes next. Return it too."""
        for marker in markers:
            if (end := (yield from self.peek(marker, start))) is not None:
                return marker, end
        return None

    def skip(self, marker: str) -> Waits[bool]:
        """Drop `marker` and the whitespace before it, if they come next."""
        end = yield from self.peek(marker)
        self.take(end or 0)
        return end is not None

    def find(self, start: int, *markers: str) -> Waits[tuple[int, str] | None]:
        """The first marker from `start` on, and where it begins. Nothing is taken."""
        search = _searcher(markers)
        while not ((found := search(self.text, start)) and found.lastindex):
            if self.last:
                return None
            start = found.start() if found else max(start, len(self.text))
            yield
        return found.start(), found[0]

    def emit_until(self, kind: type[Text] | type[Reasoning], *markers: str) -> Waits[None]:
        """Stop before the first marker and the whitespace that precedes it, or at the end."""
        search = _searcher(markers)
        while True:
            text = self.text
            found = search(text)
            if found and found.lastindex:
                return self.emit(kind, self.take(len(text[: found.start()].rstrip())))
            if self.last:
                return self.emit(kind, self.take(len(text)))
            if safe := (text[: found.start()] if found else text).rstrip():
                self.events.append(kind(safe))
                self.text = text[len(safe) :]
            yield

    def pass_until(self, sink: Callable[[str], object], *markers: str) -> Waits[str | None]:
        """Give `sink` all text before the first marker. Return that marker, which is not taken."""
        search = _searcher(markers)
        while not ((found := search(self.text)) and found.lastindex):
            sink(self.take(found.start() if found and not self.last else len(self.text)))
            if self.last:
                return None
            yield
        sink(self.take(found.start()))
        return found[0]


@cache
def _searcher(markers: tuple[str, ...]) -> Callable[..., re.Match[str] | None]:
    """Finds a marker, as a group, or else an ending that may become one.

    Every branch starts with a plain character, which lets `re` skip other text at once.
    """
    whole = [f"{re.escape(marker)}()" for marker in markers]
    begun = [rf"{re.escape(marker[:n])}\Z" for marker in markers for n in range(1, len(marker))]
    return re.compile("|".join(whole + begun)).search
