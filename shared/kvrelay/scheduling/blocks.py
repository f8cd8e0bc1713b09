"""Gives sequences their blocks, and keeps the prefix cache. The scheduler says when.

A sequence is admitted with all the blocks that its known tokens need, so a prompt always reaches
its end. A sliding group gets only a stretch of them, which moves along as the prompt is computed.

A recurrent state cannot be wound back, so a step never changes the one that it reads. A sequence
has two, which its steps write in turn: a step that fails can then be run again. At a few block
boundaries a step also saves the state to the prefix cache, and a hit can end only at one of those.

A hit may lie partly in the host tier, and what a sequence's blocks cached may have to go there. The
sequence then has its blocks at once, but must leave them alone while it `awaits_copies`.
"""

from collections.abc import Iterable
from itertools import chain, islice
from typing import NamedTuple

from kvrelay.kv.footprint import NO_BLOCK, Footprint
from kvrelay.kv.pool import BlockPool, part_key
from kvrelay.kv.tier import HostTier
from kvrelay.scheduling.sequence import Sequence
from kvrelay.scheduling.step import Chunk, Save

TEMPLATE_TAIL = 8
"""A chat template may end a prompt with this many tokens that the next turn's prompt lacks."""
SAVED_BLOCKS_PER_ROW = 32
"""A stream saves its state seldom enough to write at most this many blocks for each row."""


class _Hit(NamedTuple):
    rows: int
    """How many the cache can supply."""
    seen_rows: int
    """How many an earlier sequence has computed. Its window or its state may be gone."""


class _Wait(NamedTuple):
    after: int
    """The index of the host tier's copy after which a sequence's blocks are ready."""
    copies: list[tuple[int, int]]
    """What a step must then copy: its state, from the cache. Each block has a reference."""


class BlockManager:
    def __init__(self, pool: BlockPool, footprint: Footprint, tier: HostTier) -> None:
        self._pool = pool
        self._tier = tier
        self._waits: dict[Sequence, _Wait] = {}
        self._footprint = footprint
        self._size, self._groups = footprint.block_size, footprint.groups
        self._sliding = [(group, size) for group, size in enumerate(footprint.windows) if size]
        self._save_interval = self._size * (1 + footprint.state_blocks // SAVED_BLOCKS_PER_ROW)
        self.copies: list[tuple[int, int]] = []
        """(source, destination) blocks for the next step to copy. Each has a reference."""

    def cached_tokens(self, sequence: Sequence) -> int:
        return self._find(sequence, receives=False).rows * self._size

    def hits_host_tier(self, sequence: Sequence) -> bool:
        """Whether some of what the cache has for a prompt would have to be loaded."""
        if not self._tier.slots.keys:
            return False
        keys = self._hit_keys(sequence, self._find(sequence, receives=False).rows, receives=False)
        return any(key not in self._pool.keys for key in chain(*keys))

    def reserve(self, sequence: Sequence, forks: int, spare: int, *, receives: bool) -> int:
        """Give a sequence its blocks, cached ones first, if that leaves `spare` free.

        Return 0, or else how many free blocks that would take.
        One that `receives` its KV from a peer needs only what it would keep at its end.
        """
        pool, footprint, length = self._pool, self._footprint, len(sequence.tokens)
        hit, rows = self._find(sequence, receives=receives), footprint.rows(length, forks)
        firsts = self._first_needed(sequence, hit.rows, receives=receives)
        *cached, state_keys = self._hit_keys(sequence, hit.rows, receives=receives)
        fresh = []
        for window, first in zip(footprint.windows, firsts, strict=True):
            start = max(first, hit.rows)
            most = footprint.rows_at_once(window, len(sequence.choices)) if window else rows
            fresh.append(range(start, min(rows, start + most)))
        keys = [*chain(*cached), *state_keys]
        states = 2 * max(1, forks) if footprint.state_blocks else 0
        count = sum(map(len, fresh)) + states * footprint.state_blocks
        needed = count + self._tier.cost(keys) + spare
        if needed > pool.free:
            return needed

        acquired = self._tier.acquire(keys, count)
        found, taken = iter(acquired.found), iter(acquired.fresh)
        sequence.blocks = [NO_BLOCK] * (rows * self._groups)
        for group, (first, hits, new) in enumerate(zip(firsts, cached, fresh, strict=True)):
            entries = slice(first * self._groups + group, new.stop * self._groups, self._groups)
            sequence.blocks[entries] = [*islice(found, len(hits)), *islice(taken, len(new))]
        sequence.states = [tuple(islice(taken, footprint.state_blocks)) for _ in range(states)]
        copies = list(zip(found, sequence.state, strict=False))  # What is left is a saved state.
        pool.retain(target for _, target in copies)
        if acquired.after is None:
            self.copies += copies
        else:
            self._waits[sequence] = _Wait(acquired.after, copies)
        sequence.published = hit.rows
        sequence.computed = sequence.planned = sequence.cached_tokens = hit.rows * self._size
        sequence.reused_tokens = min(sequence.reused_tokens, sequence.cached_tokens)
        if states:
            # Where a repeat, the next turn, and a third prompt with this prefix will want to start.
            ends = map(footprint.last_boundary, (length, length + 1, length - TEMPLATE_TAIL))
            sequence.save_at = {*ends, hit.seen_rows * self._size}
        return 0

    def awaits_copies(self, sequence: Sequence) -> bool:
        """Whether the host tier may still read or write its blocks."""
        return sequence in self._waits

    def end_waits(self) -> None:
        """Call this when a copy of the host tier has ended."""
        for sequence, wait in list(self._waits.items()):
            if self._tier.has_ended(wait.after):
                self.copies += self._waits.pop(sequence).copies

    def abandon_wait(self, sequence: Sequence) -> None:
        """It is leaving. The tier's copy goes on, with references of its own."""
        if wait := self._waits.pop(sequence, None):
            self._pool.release([*chain(*wait.copies)])

    def grow(self, sequence: Sequence) -> None:
        """Add a row to its table."""
        sequence.blocks += self._pool.allocate(self._groups)

    def fork(self, parent: Sequence, children: list[Sequence]) -> None:
        """Share a complete prompt's full rows, and copy its last row and its state.

        The parent was reserved with forks, and still has to let go of its own references.
        """
        groups, (full, tail) = self._groups, divmod(parent.computed, self._size)
        shared, own = parent.blocks[: full * groups], parent.blocks[full * groups :]
        for index, child in enumerate(children):
            row = own[index * groups : (index + 1) * groups]
            child.blocks, child.states = shared + row, parent.states[2 * index : 2 * index + 2]
            child.published = full
            self._pool.retain(child.held())
            if index and tail:
                self._copy(own[:groups], row)
            if index and child.states:
                self._copy(parent.states[0], child.states[0])

    def plan_saves(self, sequence: Sequence, start: int, end: int) -> tuple[Save, ...]:
        """The states that a chunk should save to the cache, as far as blocks are free for them."""
        lengths = {length for length in sequence.save_at if start < length <= end}
        if sequence.prompt_done and end % self._save_interval == 0:
            lengths.add(end)
        count = self._footprint.state_blocks
        affordable = sorted(lengths)[: self._pool.free // count]
        return tuple(Save(length, tuple(self._pool.allocate(count))) for length in affordable)

    def publish_saves(self, sequence: Sequence, chunk: Chunk) -> None:
        """Cache what a completed chunk has saved. A stream keeps only its latest."""
        for save in chunk.saves[:-1]:
            keys = list(self._state_keys(sequence, save.length // self._size))
            for block, key in zip(save.blocks, keys, strict=True):
                self._pool.publish(block, key)
            if save.length not in sequence.save_at:
                self._pool.forget(self._state_keys(sequence, sequence.saved_rows))
                sequence.saved_rows = save.length // self._size

    def publish(self, sequence: Sequence) -> list[int]:
        """Cache the rows that have filled, and move the windows. Return what those leave behind.

        The caller must release that once no step reads it.
        """
        groups, table, full = self._groups, sequence.blocks, sequence.computed // self._size
        keys = sequence.block_keys(full, self._size)
        for entry in range(sequence.published * groups, full * groups):
            # A block that may have to serve again further on must not be shared.
            if table[entry] != NO_BLOCK and self._successor(sequence, entry) is None:
                self._pool.publish(table[entry], part_key(keys[entry // groups], entry % groups))
        sequence.published = full
        return self._slide(sequence) if self._sliding else []

    def _slide(self, sequence: Sequence) -> list[int]:
        groups, table, behind = self._groups, sequence.blocks, []
        firsts = self._footprint.first_kept(sequence.computed)
        for group, _ in self._sliding:
            entry = (firsts[group] - 1) * groups + group
            while entry >= 0 and table[entry] != NO_BLOCK:
                behind.append(entry)
                entry -= groups
        left = []
        for entry in sorted(behind, reverse=True):
            block, table[entry] = table[entry], NO_BLOCK
            if (successor := self._successor(sequence, entry)) is not None:
                if not self._pool.free:
                    table[successor] = block  # Steps run in order, so none reads it after that.
                    continue
                (table[successor],) = self._pool.allocate(1)
            self._pool.publish(block, part_key(sequence.keys[entry // groups], entry % groups))
            left.append(block)
        return left

    def _successor(self, sequence: Sequence, entry: int) -> int | None:
        """The entry further on, if any, that gets a block only when this one is let go."""
        if window := self._footprint.windows[entry % self._groups]:
            entry += self._footprint.rows_at_once(window, len(sequence.choices)) * self._groups
            if entry < len(sequence.blocks) and sequence.blocks[entry] == NO_BLOCK:
                return entry
        return None

    def _find(self, sequence: Sequence, *, receives: bool) -> _Hit:
        """The longest prefix for which the cache has all that the sequence needs to go on."""
        rows = (len(sequence.tokens) if receives else sequence.reusable_tokens) // self._size
        sequence.block_keys(rows, self._size)
        for group, window in enumerate(self._footprint.windows):
            rows = rows if window else self._run_end(sequence, group, range(rows))
        seen_rows, state_blocks = rows, 0 if receives else self._footprint.state_blocks
        while rows:
            if len(self._tier.match(self._state_keys(sequence, rows))) < state_blocks:
                rows -= 1
                continue
            firsts = self._first_needed(sequence, rows, receives=receives)
            ends = (self._run_end(sequence, g, range(firsts[g], rows)) for g, _ in self._sliding)
            if (end := min(ends, default=rows)) >= rows:
                break
            rows = end  # Every longer prefix has that missing block in its window too.
        return _Hit(rows, seen_rows)

    def _hit_keys(self, sequence: Sequence, rows: int, *, receives: bool) -> list[list[bytes]]:
        """What a hit of this many rows takes from the cache: for each group, and then the state."""
        firsts = self._first_needed(sequence, rows, receives=receives)
        parts = [self._keys(sequence, g, range(first, rows)) for g, first in enumerate(firsts)]
        parts.append(() if receives else self._state_keys(sequence, rows))
        return [self._tier.match(keys) for keys in parts]

    def _first_needed(self, sequence: Sequence, cached_rows: int, *, receives: bool) -> list[int]:
        if receives:
            return self._footprint.first_kept(len(sequence.tokens))
        return self._footprint.first_read(cached_rows * self._size)

    def _run_end(self, sequence: Sequence, group: int, rows: range) -> int:
        """The first of these rows that the cache lacks for a group, or else their end."""
        return rows.start + len(self._tier.match(self._keys(sequence, group, rows)))

    def _keys(self, sequence: Sequence, group: int, rows: range) -> Iterable[bytes]:
        keys = sequence.keys[rows.start : rows.stop]
        return (part_key(key, group) for key in keys) if group else keys

    def _state_keys(self, sequence: Sequence, rows: int) -> Iterable[bytes]:
        """Of the state after this many rows. Before the first, there is none."""
        parts = range(self._groups, self._groups + self._footprint.state_blocks) if rows else ()
        return (part_key(sequence.block_keys(rows, self._size)[rows - 1], part) for part in parts)

    def _copy(self, sources: Iterable[int], destinations: Iterable[int]) -> None:
        for pair in zip(sources, destinations, strict=True):
            self._pool.retain(pair)
            self.copies.append(pair)
