"""Find stop strings in a text that arrives token by token."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from copy import copy
from typing import Self

from msgspec import structs

from kvrelay.frontend.generation import CallArguments, CallEnd, CallStart, End, Event, Text

_SURROGATES = range(0xD800, 0xE000)


class StopMatcher:
    """Holds back any ending that could still become a stop string, so that none leaks.

    A character costs a binary search or two, however many stops there are and whatever is held.
    """

    __slots__ = ("_backwards", "_held", "_keep_stop", "_last_chars", "_stops")

    def __init__(self, stops: tuple[str, ...], *, keep_stop: bool) -> None:
        """`stops` is sorted and has no empty string."""
        self._stops = stops
        self._keep_stop = keep_stop
        self._held = ""
        self._last_chars = frozenset(stop[-1] for stop in stops)
        self._backwards: list[str] = []
        """The stops reversed and sorted, less those that end with another."""
        for backwards in sorted(stop[::-1] for stop in stops):
            if not (self._backwards and backwards.startswith(self._backwards[-1])):
                self._backwards.append(backwards)

    def fork(self) -> Self:
        """For another choice. It shares the tables."""
        return copy(self)

    def feed(self, new: str, *, last: bool) -> tuple[str, str | None]:
        """Return the text that is now safe to send, and the stop string if one has ended it."""
        text = self._held + new
        if not self._last_chars.isdisjoint(new) and self._completes_stop(text, len(new)):
            # Of the stop strings that the new text completes, the one that starts first wins.
            held = len(self._held)
            found = ((text.find(stop, max(0, held - len(stop))), stop) for stop in self._stops)
            start, stop = min(each for each in found if each[0] >= 0)
            return text[: start + len(stop) if self._keep_stop else start], stop
        safe = len(text) if last else self._first_open_position(text)
        self._held = text[safe:]
        return text[:safe], None

    def _completes_stop(self, text: str, new_chars: int) -> bool:
        backwards = text[::-1]
        for skipped in range(new_chars):
            if backwards[skipped] in self._last_chars:
                ending = backwards[skipped:]
                # No entry starts with another, so only the one before `ending` can start it.
                rank = bisect_right(self._backwards, ending)
                if rank and ending.startswith(self._backwards[rank - 1]):
                    return True
        return False

    def _first_open_position(self, text: str) -> int:
        # A position that is ruled out is sent and never tried again, so the work is linear.
        for start in range(len(text)):
            ending = text[start:]
            rank = bisect_left(self._stops, ending)
            if rank < len(self._stops) and self._stops[rank].startswith(ending):
                return start
        return len(text)


class _Wrapper:
    _matcher: StopMatcher

    def fork(self) -> Self:
        other = copy(self)
        other._matcher = self._matcher.fork()
        return other


class SpecialStops(_Wrapper):
    """A StopMatcher for stops that spell special tokens, which the text leaves out.

    Such a token is fed as a lone surrogate, which no decoded text holds.
    """

    def __init__(
        self, stops: tuple[str, ...], skipped: Mapping[int, str], *, keep_stop: bool
    ) -> None:
        """`skipped` has the tokens' spellings by their ids."""
        self.stand_ins = dict(zip(skipped, map(chr, _SURROGATES), strict=False))
        self._without_stand_ins = dict.fromkeys(map(ord, self.stand_ins.values()))
        self._originals = {stop: stop for stop in stops}  # A model may also spell one as text.
        for stop in stops:
            variant = stop
            for token_id, stand_in in self.stand_ins.items():
                variant = variant.replace(skipped[token_id], stand_in)
            self._originals[variant] = stop
        self._matcher = StopMatcher(tuple(sorted(self._originals)), keep_stop=False)
        self._keep_stop = keep_stop

    def feed(self, new: str, *, last: bool) -> tuple[str, str | None]:
        text, found = self._matcher.feed(new, last=last)
        text = text.translate(self._without_stand_ins)
        if found is None:
            return text, None
        stop = self._originals[found]
        return text + stop * self._keep_stop, stop


class AnswerStops(_Wrapper):
    """Applies stops to events, and so passes over reasoning and the markers around it."""

    def __init__(self, stops: tuple[str, ...], *, keep_stop: bool) -> None:
        self._matcher = StopMatcher(stops, keep_stop=keep_stop)
        self._open: Text | CallArguments | None = None
        """The event that the matcher's held text continues."""
        self._called = False
        """Whether there are calls, and the last one's arguments are whole."""

    def feed(
        self, events: list[Event], *, last: bool, active: bool
    ) -> tuple[list[Event], End | None]:
        """Return the events that are now safe to send, and the end if a stop has cut them."""
        safe: list[Event] = []
        for event in events:
            if type(event) is not type(self._open):
                self._flush(safe)
            if not (active and isinstance(event, Text | CallArguments)):
                if isinstance(event, CallStart | CallEnd):
                    self._called = isinstance(event, CallEnd)
                safe.append(event)
                continue
            self._open = event
            text, stop = self._matcher.feed(event.text, last=False)
            if text:
                safe.append(structs.replace(event, text=text))
            if stop:
                return safe, End("calls" if self._called else "stop", stop)
        if last:
            self._flush(safe)
        return safe, None

    def _flush(self, safe: list[Event]) -> None:
        if self._open and (text := self._matcher.feed("", last=True)[0]):
            safe.append(structs.replace(self._open, text=text))
        self._open = None
