"""Guesses how an answer goes on, from where its last tokens have stood before.

It searches the request's prediction, its prompt and the answer so far. These are held as one string
with a character for each token, so a search runs at the speed of `str.find` and needs no index.
While the answer copies a passage there is no search at all: a cursor just moves along.
"""

from collections.abc import Iterator, Sequence
from itertools import count, cycle, islice
from typing import NamedTuple

WINDOW_TOKENS = 65536
"""It reads this much of a prompt's end and of a prediction's start, which bounds a search."""
_COPYING = 8
"""A match of this many tokens is followed until it breaks, with no search for a better one."""
_RESUME_TOKENS = 64
"""After an edit, a copy is expected to resume within this many tokens of where it broke off."""

_GAP = 0x10FFFF
"""The last character. It ends the prediction, and stands for no token."""
_LEVEL_OF = (0, 0, 1, 2, 3, 3, 4, 4, *(5,) * 8, *(6,) * 16, 7)
"""By a match's length. The matches of a level share a record of how often they were right."""
_LONGEST = len(_LEVEL_OF) - 1
_FIRST_CHANCES = (0.1, 0.25, 0.4, 0.55, 0.7, 0.85, 0.93, 0.97)
_FIRST_CHANCES_RESUMING = (0.4, 0.65, 0.8, 0.85, 0.9)
_FIRST_WEIGHT, _MOST_WEIGHT = 8, 64
"""How many outcomes a level's first chance counts for, and how many a level remembers."""


class _Match(NamedTuple):
    cursor: int
    """Where in the text the guess at the next token stands."""
    length: int
    """How many tokens before that equal the answer's last."""
    resuming: bool = False
    """Whether it was found just past the place where a copy broke off."""

    def level(self, ahead: int = 0) -> int:
        """Once `ahead` more guesses have been right."""
        length = min(self.length + ahead, _LONGEST)
        return _LEVEL_OF[length] + len(_FIRST_CHANCES) * (self.resuming and length < _COPYING)


class Lookup:
    """For one choice. Its guesses are checked against the answer whether or not a step ran them,
    so it knows its chances without spending a row on them.
    """

    def __init__(self, prompt: Sequence[int], prediction: Sequence[int] = ()) -> None:
        self._text = _spell(prediction[:WINDOW_TOKENS]) + chr(_GAP)
        self._prompt_start = len(self._text)
        self._text += _spell(prompt[-WINDOW_TOKENS:])
        self._match = _Match(0, _COPYING) if prediction else None
        self._broke_at: int | None = None
        """The cursor at which the last copy broke off."""
        self._chances = [*_FIRST_CHANCES, *_FIRST_CHANCES_RESUMING]
        self._weights = [_FIRST_WEIGHT] * len(self._chances)
        self.unsearched = 0
        """How many tokens it has read since it last searched, or had no need to."""

    def read(self, tokens: Sequence[int]) -> None:
        """Take the answer's next tokens. That follows a match, but only `search` finds one."""
        added = _spell(tokens)
        self._text += added
        for character in added:
            if (match := self._match) is None:
                break
            right = self._text[match.cursor] == character
            self._record(match.level(), right=right)
            if not right and match.length >= _COPYING:
                self._broke_at = match.cursor
            moved = _Match(match.cursor + 1, match.length + 1, match.resuming)
            self._match = moved if right else None
        if self._match and self._text[self._match.cursor] == chr(_GAP):
            self._match = None
        copying = self._match and self._match.length >= _COPYING
        self.unsearched = 0 if copying else self.unsearched + len(added)

    def search(self) -> int:
        """Look for a better match, if there may be one. Return how many tokens that covered."""
        if not self.unsearched:
            return 0
        self._match, self.unsearched = self._best_match(), 0
        return len(self._text)

    def guesses(self, most: int) -> tuple[int, ...]:
        """At the next tokens. A match that runs into the answer's end is a loop, and goes round."""
        if self._match is None:
            return ()
        cursor = self._match.cursor
        passage, ended, _ = self._text[cursor : cursor + most].partition(chr(_GAP))
        return tuple(map(ord, passage if ended else islice(cycle(passage), most)))

    def chances(self) -> Iterator[float]:
        """For each guess, that it and all those before it are right."""
        chance = 1.0
        if match := self._match:
            predicted = match.cursor < self._prompt_start
            for ahead in range(self._prompt_start - 1 - match.cursor) if predicted else count():
                yield (chance := chance * self._chances[match.level(ahead)])

    def _record(self, level: int, *, right: bool) -> None:
        weight = self._weights[level] = min(self._weights[level] + 1, _MOST_WEIGHT)
        self._chances[level] += (right - self._chances[level]) / weight

    def _best_match(self) -> _Match | None:
        """The likeliest. Among equals: the present one, a resumed copy, and the prediction."""
        matches, last = [self._match], len(self._text) - 1
        if (at := self._broke_at) is not None:
            stop = self._prompt_start - 2 if at < self._prompt_start else last
            resumed = self._longest(0, at, min(at + _RESUME_TOKENS, stop), backwards=False)
            matches.append(resumed and resumed._replace(resuming=True))
        known = self._match.length if self._match else 0
        matches.append(self._longest(known, 0, self._prompt_start - 2, backwards=False))
        matches.append(self._longest(known, self._prompt_start, last, backwards=True))
        found = filter(None, matches)
        return max(found, key=lambda match: self._chances[match.level()], default=None)

    def _longest(self, known: int, after: int, until: int, *, backwards: bool) -> _Match | None:
        """The longest match of over `known` tokens whose cursor is in (after, until].

        A longer match is also a shorter one, so each search goes on from where the last stopped.
        """
        text, best = self._text, None
        find = text.rfind if backwards else text.find
        while known < 2 * _COPYING and after < until:
            if (at := find(text[-known - 1 :], max(0, after - known), until)) < 0:
                break
            cursor, known = at + known + 1, known + 1
            while known < min(cursor, _LONGEST) and text[cursor - known - 1] == text[-known - 1]:
                known += 1
            best = _Match(cursor, known)
            after, until = (after, cursor) if backwards else (cursor, until)
        return best


def _spell(tokens: Sequence[int]) -> str:
    """No vocabulary has more tokens than Unicode has characters. One that did would guess badly."""
    return "".join([chr(token % _GAP) for token in tokens])
