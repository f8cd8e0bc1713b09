"""A step's block tables as an array: built anew for each step, or resident on the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, count
from operator import ne
from typing import NamedTuple

import numpy as np

from kvrelay.kernels.changes import Changes
from kvrelay.kernels.ops import Indices, Placement
from kvrelay.kv.footprint import NO_BLOCK
from kvrelay.kv.layout import KvCache
from kvrelay.runner.arrays import check, indices, pack

Table = tuple[int, ...]

OUTSIDE_THE_POOL = "a block is outside the pool"
_LOOK_BACK_ROWS = 4
"""A table is recognized if it has grown by fewer than this many rows."""


class StepTables(NamedTuple):
    """Every row has its block."""

    tables: Sequence[Table]
    starts: Indices
    followed: Indices
    """[chunks], like those two: `Chunk.follows`, or -1."""
    sequences: Indices
    """[rows]: which chunk."""
    positions: Indices


class PackedTables:
    """Pads a step's tables to the longest."""

    def __init__(self, cache: KvCache, max_seqs: int) -> None:
        self._num_blocks, self._block_size = cache.num_blocks, cache.layout.block_size
        self._groups, self._slides = len(cache.layout.windows), any(cache.layout.windows)
        self._most_packed = (8 if cache.layout.state else 4) * max_seqs
        # A table changes once in a block's worth of steps, and is quicker to compare than to pack.
        self._packed: dict[int, tuple[Table, bytes]] = {}
        """By last block."""

    def place(self, step: StepTables) -> Placement:
        tables, starts, _, sequences, positions = step
        find = self._packed.get
        packed = [
            known[1]
            if blocks and (known := find(blocks[-1])) and known[0] == blocks
            else self.pack(blocks)
            for blocks in tables
        ]
        size = max(map(len, packed), default=0) or 4 * self._groups
        joined = bytearray().join([table.ljust(size, b"\0") for table in packed])
        array = np.frombuffer(joined, np.int32).reshape(-1, size // 4)
        if self._slides:
            grid = array.reshape(len(array), size // 4 // self._groups, self._groups)
            current = grid[np.arange(len(grid)), starts // self._block_size]
            _fill_gaps(grid, current[:, None])
        check(array, self._num_blocks, OUTSIDE_THE_POOL)
        return Placement(array, sequences, positions)

    def pack(self, blocks: Table) -> bytes:
        if not blocks:
            return b""
        known = self._packed.get(blocks[-1])
        if not known or known[0] != blocks:
            if len(self._packed) > self._most_packed:
                self._packed.clear()
            known = self._packed[blocks[-1]] = blocks, pack(blocks)
        return known[1]


@dataclass(frozen=True, slots=True)
class ResidentPlacement(Placement):
    """`tables` is the host's copy of all resident tables, group after group.

    So `sequences` are slots, and the placement is valid only until the next is made.
    """

    changes: Changes
    """What the device's copy lacks."""

    def by_group(self, groups: int) -> list[Placement]:
        firsts = range(0, len(self.tables), len(self.tables) // groups)
        return [Placement(self.tables, self.sequences + at, self.positions) for at in firsts]


class ResidentTables(PackedTables):
    """Gives each of a step's tables a slot, which it keeps for as long as it is in every step.

    A slot is only ever trusted after its table has been compared, so preemption, forks and reused
    blocks need no notice. Where no kernel reads, it has the blocks of earlier tables.
    """

    def __init__(self, cache: KvCache, max_seqs: int, context_len: int, tile_keys: int) -> None:
        """A kernel reads fewer than `tile_keys` positions before a window."""
        super().__init__(cache, max_seqs)
        self._tile_rows = -(-tile_keys // cache.layout.block_size)
        rows = -(-context_len // cache.layout.block_size)
        self._width = rows if self._slides else min(rows, cache.num_blocks)
        self._mirror = np.zeros((self._groups * max_seqs, self._width), np.int32)
        self._changes = Changes()
        self._held: list[Table] = [()] * max_seqs
        """By slot: the table from which its entries were made."""
        self._slots = np.full(1, -1, np.int32)
        """Those of the step before, by chunk, and then -1."""

    def empty(self) -> ResidentPlacement:
        none = np.empty(0, np.int32)
        return ResidentPlacement(self._mirror, none, none, Changes())

    def place(self, step: StepTables) -> Placement:
        tables, held = step.tables, self._held
        if not 0 < len(tables) <= len(held) or max(map(len, tables)) > self._groups * self._width:
            return super().place(step)
        slots = self._slots[np.minimum(step.followed, len(self._slots) - 1)].tolist()
        if -1 in slots or len(set(slots)) < len(slots):
            self._find_slots(tables, slots)
        for at in compress(count(), map(ne, tables, map(held.__getitem__, slots))):
            self._update(slots[at], tables[at], step.starts.item(at))
        self._slots = indices([*slots, -1])
        sequences = self._slots[step.sequences]
        return ResidentPlacement(self._mirror, sequences, step.positions, self._changes)

    def _find_slots(self, tables: Sequence[Table], slots: list[int]) -> None:
        """For the chunks that follow none. No two may share a slot, which would make them one."""
        held, owners = self._held, dict(zip(slots, count()))
        owners.pop(-1, None)
        free = set(range(len(held))).difference(owners)
        recent = free.intersection(self._slots.tolist())
        by_last_block = {held[slot][-1]: slot for slot in recent if held[slot]}
        newcomers = []
        for at in sorted(set(range(len(tables))).difference(owners.values())):
            ends = tables[at][: -1 - _LOOK_BACK_ROWS * self._groups : -self._groups]
            if known := [block for block in ends if block in by_last_block]:
                slots[at] = by_last_block.pop(known[0])
                free.remove(slots[at])
            else:
                newcomers.append(at)
        for at in newcomers:
            slots[at] = free.pop()

    def _update(self, slot: int, table: Table, start: int) -> None:
        """A table that is refused leaves the slot as it was."""
        before, width = self._held[slot], self._width
        if self._groups == 1 and not self._slides and before and table[: len(before)] == before:
            added = table[len(before) :]  # Most changes are these, so they are spared numpy's cost.
            if added and not 0 <= min(added) <= max(added) < self._num_blocks:
                raise ValueError(OUTSIDE_THE_POOL)
            for row, block in enumerate(added, len(before)):
                self._mirror[slot, row] = self._changes[slot * width + row] = block
        elif table:
            grid = indices(table).reshape(-1, self._groups)
            own = self._mirror[slot :: len(self._held), : len(grid)]
            if self._slides:
                # Gaps that no tile reaches stay as they are, or each new block would change all.
                for group, first in enumerate((grid != NO_BLOCK).argmax(0).tolist()):
                    unread = max(0, first - self._tile_rows)
                    grid[:unread, group] = own[group, :unread]
                _fill_gaps(grid, grid[start // self._block_size].copy())
            check(grid, self._num_blocks, OUTSIDE_THE_POOL)
            groups, rows = (own != grid.T).nonzero()
            own[...] = grid.T
            places = (groups * len(self._held) + slot) * width + rows
            self._changes.update(zip(places.tolist(), own[groups, rows].tolist(), strict=True))
        self._held[slot] = table


def _fill_gaps(grid: Indices, current: Indices) -> None:
    """Give the entries that a sliding group has let go the block that the group is writing.

    Kernels read whole tiles, which may start before the window. What they find there has no weight,
    but must be finite and the sequence's own.
    """
    np.copyto(grid, current, where=grid == NO_BLOCK)
