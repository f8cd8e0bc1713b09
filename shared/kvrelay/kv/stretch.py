"""Which cached blocks carry a cache hit further, so that one worker can give them to another."""

from collections.abc import Container, Iterator
from dataclasses import dataclass
from itertools import takewhile

from kvrelay.kv.footprint import Footprint
from kvrelay.kv.pool import part_key


@dataclass(frozen=True, slots=True)
class Stretch:
    """Consecutive full rows of a sequence's table."""

    footprint: Footprint
    start: int
    keys: tuple[bytes, ...]
    """The cache key of each row."""

    @property
    def end(self) -> int:
        return self.start + len(self.keys)

    @property
    def tokens(self) -> int:
        return len(self.keys) * self.footprint.block_size

    def up_to(self, end: int) -> "Stretch":
        return Stretch(self.footprint, self.start, self.keys[: end - self.start])

    def block_keys(self) -> list[bytes]:
        """Of all that a hit at its end needs of it: KV row by row, and then the recurrent state."""
        firsts = list(enumerate(self._firsts(self.end)))
        rows = enumerate(self.keys, self.start)
        kv = [part_key(key, group) for row, key in rows for group, first in firsts if row >= first]
        return [*kv, *self._state_keys(self.end)]

    def cached_part(self, cache: Container[bytes], most_blocks: int) -> "Stretch":
        """Its longest beginning of which a cache has every key, and that takes no more blocks."""
        windows, longest = list(enumerate(self.footprint.windows)), self.end
        for group in (group for group, window in windows if not window):
            found = takewhile(cache.__contains__, self._keys(group, self.start, longest))
            longest = self.start + len([*found])
        for end in range(longest, self.start, -1):
            firsts = self._firsts(end)
            if sum(end - first for first in firsts) + self.footprint.state_blocks > most_blocks:
                continue
            needed = [self._state_keys(end)]
            needed += [self._keys(group, firsts[group], end) for group, size in windows if size]
            if all(key in cache for keys in needed for key in keys):
                return self.up_to(end)
        return self.up_to(self.start)

    def _firsts(self, end: int) -> list[int]:
        """For each group, the first of these rows that the token after row `end - 1` reads."""
        firsts = self.footprint.first_read(end * self.footprint.block_size)
        return [max(self.start, first) for first in firsts]

    def _keys(self, group: int, first: int, end: int) -> Iterator[bytes]:
        return (part_key(self.keys[row - self.start], group) for row in range(first, end))

    def _state_keys(self, end: int) -> Iterator[bytes]:
        groups = self.footprint.groups
        parts = range(groups, groups + self.footprint.state_blocks) if end > self.start else ()
        return (part_key(self.keys[end - 1 - self.start], part) for part in parts)
