"""A worker's host tier, as unkind as the real copier's guarantees allow.

Copies run in order, and cannot be cancelled. One moves a block at a time, at the last moment, while
steps run and peers write. The core hears of its end only later.
"""

from collections import deque

from kvrelay.protocol.actions import Copied
from tests.simulation.violation import Violation


class Copier:
    def __init__(self, world, owner, slots):
        self._world = world
        self._owner = owner
        self._slots = [[0] * world.scenario.footprint.block_size for _ in range(slots)]
        self._copies = deque()
        """Those that the core has not yet heard the end of."""

    def do(self, copy):
        self._copies.append(copy)
        if len(self._copies) == 1:
            self._begin()

    def check(self, steps, writes):
        """No block is free, or in use by a step or one of our writes, while a copy may touch it."""
        if not self._copies:
            return
        references = self._owner.core.scheduler.pool.references
        used = {block for write in writes for block in write.sources}
        for step in steps:
            used.update(*step.copies)
            for chunk in step.chunks:
                used.update(chunk.blocks, chunk.state, *(save.blocks for save in chunk.saves))
        for block in self._blocks():
            if not references[block]:
                raise Violation(f"block {block} is free while a copy uses it")
            if block in used:
                raise Violation(f"block {block} is in use while a copy uses it")

    def check_landing(self, block):
        if block in self._blocks():
            raise Violation(f"a write landed in block {block} while a copy uses it")

    def _blocks(self):
        stored = [block for copy in self._copies for block, _ in copy.stores]
        return stored + [block for copy in self._copies for _, block in copy.loads]

    def _begin(self):
        copy, blocks, slots = self._copies[0], self._owner.model.memory, self._slots
        moves = [(blocks[block], slots[slot]) for block, slot in copy.stores]
        moves += [(slots[slot], blocks[block]) for slot, block in copy.loads]
        self._world.tally["blocks stored in the host tier"] += len(copy.stores)
        self._world.tally["blocks loaded from the host tier"] += len(copy.loads)
        self._soon(self._move, moves)

    def _move(self, moves):
        count = self._world.rng.choice((1, len(moves), len(moves)))
        for source, target in moves[:count]:
            target[:] = source
        if moves[count:]:
            self._soon(self._move, moves[count:])
        else:
            self._soon(self._end)

    def _end(self):
        self._owner.core.on_copied(Copied(self._copies.popleft().index), self._owner.now_s)
        if self._copies:
            self._begin()

    def _soon(self, call, *args):
        self._owner.later(self._world.rng.random() * self._world.scenario.copy_s, call, *args)
