"""Tokenize a long text window by window.

The tokenizers library takes hundreds of bytes for each token and each character while it works.
A cut changes only the tokens near it, so windows overlap, and are joined in the middle of an
overlap on whose tokens they agree.
"""

from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable
from typing import Protocol

from tokenizers import Encoding

from kvrelay.frontend.errors import ApiError

WINDOW_CHARS = 2**15
OVERLAP_CHARS = 2**11
_MAX_GROWTH = 8
"""A window doubles while its successor disagrees with it."""


class Tokens(Protocol):
    """The part of the library's Encoding that we read."""

    @property
    def ids(self) -> list[int]: ...

    @property
    def tokens(self) -> list[str]: ...

    @property
    def offsets(self) -> Iterable[tuple[int, int]]: ...

    def __len__(self) -> int: ...


class _Window:
    def __init__(self, encoding: Encoding, origin: int) -> None:
        """`origin` is where the encoding's offset 0 lies in the whole text."""
        self.ids: list[int] = encoding.ids
        spans = encoding.offsets
        self.starts = [origin + start for start, _ in spans]
        self.ends = [origin + end for _, end in spans]

    def ending_in(self, after: int, until: int) -> slice:
        return slice(bisect_right(self.ends, after), bisect_right(self.ends, until))

    def agrees(self, other: "_Window", after: int, until: int) -> bool:
        own, others = self.ending_in(after, until), other.ending_in(after, until)
        return (self.ids[own], self.ends[own]) == (other.ids[others], other.ends[others])


class _Joined:
    def __init__(self, name_of: Callable[[int], str | None]) -> None:
        self._name_of = name_of
        self._ids, self._starts, self._ends = array("i"), array("i"), array("i")
        self._reached = -1

    def take(self, window: _Window, until: int) -> None:
        part, self._reached = window.ending_in(self._reached, until), until
        self._ids.extend(window.ids[part])
        self._starts.extend(window.starts[part])
        self._ends.extend(window.ends[part])

    @property
    def ids(self) -> list[int]:
        return self._ids.tolist()

    @property
    def tokens(self) -> list[str]:
        names = {token_id: self._name_of(token_id) or "" for token_id in set(self._ids)}
        return [names[token_id] for token_id in self._ids]

    @property
    def offsets(self) -> Iterable[tuple[int, int]]:
        return zip(self._starts, self._ends, strict=True)

    def __len__(self) -> int:
        return len(self._ids)


def encode_in_windows(
    text: str,
    encode: Callable[[str, bool], Encoding],
    name_of: Callable[[int], str | None],
    anchor: str,
    limit: int,
) -> Tokens | None:
    """None as soon as there are more than `limit` tokens.

    `encode` is told whether its text is the first window. The others start with `anchor`.
    """

    def window(start: int, size: int) -> _Window:
        lead = anchor if start else ""
        return _Window(encode(lead + text[start : start + size], not start), start - len(lead))

    joined, start, size = _Joined(name_of), 0, WINDOW_CHARS
    current, quarter = window(start, size), OVERLAP_CHARS // 4
    while start + size < len(text):
        cut = start + size - OVERLAP_CHARS
        joined.take(current, cut)
        if len(joined) > limit:
            return None
        # From a token's end, or in a run such as "aaaa" the two would never fall into step.
        near = current.ends[current.ending_in(cut - quarter, cut)]
        next_start = near[-1] if near else cut
        following = window(next_start, WINDOW_CHARS)
        if current.agrees(following, cut + quarter, cut + 3 * quarter):
            joined.take(current, cut + 2 * quarter)
            current, start, size = following, next_start, WINDOW_CHARS
        elif size < _MAX_GROWTH * WINDOW_CHARS:
            size *= 2
            current = window(start, size)
        else:
            message = f"The text has a run of over {size // 2} characters that cannot be tokenized."
            raise ApiError(400, message)
    joined.take(current, len(text))
    return joined if len(joined) <= limit else None
