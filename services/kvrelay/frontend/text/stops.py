"""Find stop strings in a text that arrives token by token."""

from bisect import bisect_left


class StopMatcher:
    """Holds back any ending that could still become a stop string, so that none leaks."""

    __slots__ = ("_held", "_keep_stop", "_stops")

    def __init__(self, stops: tuple[str, ...], *, keep_stop: bool) -> None:
        """`stops` is sorted and has no empty string."""
        self._stops = stops
        self._keep_stop = keep_stop
        self._held = ""

    def feed(self, new: str, *, last: bool) -> tuple[str, str | None]:
        """Return the text that is now safe to send, and the stop string if one has ended it."""
        text = self._held + new
        # Of the stop strings that the new text completes, the one that starts first wins.
        found = [(text.find(stop), stop) for stop in self._stops if stop in text]
        if found:
            start, stop = min(found)
            return text[: start + len(stop) if self._keep_stop else start], stop
        safe = len(text) if last else self._first_open_position(text)
        self._held = text[safe:]
        return text[:safe], None

    def _first_open_position(self, text: str) -> int:
        # A position that is ruled out is sent and never tried again, so the work is linear.
        for start in range(len(text)):
            ending = text[start:]
            rank = bisect_left(self._stops, ending)
            if rank < len(self._stops) and self._stops[rank].startswith(ending):
                return start
        return len(text)
