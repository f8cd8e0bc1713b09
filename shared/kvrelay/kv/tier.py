"""The host tier: evicted blocks move to host memory, and come back when a prompt needs them. Pure.

The tier has *slots*, each the size of a block. They are a second BlockPool under the same keys, so
windows, states and salts need no rules of their own here. To *store* is to copy a block into a
slot, and to *load* is to copy it back, which frees the slot.

Copies run beside the steps, one after another in the order in which they were started. Hence:

- A copy holds a reference to every block and slot that it touches, until it has ended. It is never
  cancelled, so a sequence may leave at any time.
- A slot has its key as soon as its store is started, since any load of it runs later.
- A block has its key only once its load has ended, since steps and peers are not in that order.
- Whoever is given blocks along with a copy must not touch them until that copy has ended.

A stream cannot wait for a copy when it needs its next block. So the oldest cached blocks are stored
ahead of need, which keeps some blocks empty: the *headroom*. If that runs out, `BlockPool.allocate`
drops a cached block as it does with no tier.
"""

from collections import deque
from collections.abc import Iterable
from itertools import takewhile
from typing import NamedTuple

from kvrelay.kv.footprint import Footprint
from kvrelay.kv.pool import BlockPool
from kvrelay.protocol.actions import Copy
from kvrelay.protocol.messages import HostCache


class Acquired(NamedTuple):
    """Blocks with a reference each, which nothing may read or write before `after` has ended."""

    found: list[int]
    """One for each key."""
    fresh: list[int]
    after: int | None
    """The index of a copy. None if the blocks are ready."""


class _CopyInFlight(NamedTuple):
    copy: Copy
    loaded_keys: list[bytes]


class HostTier:
    """The prefix cache over both tiers. With no slots it is the pool's alone, and never copies."""

    def __init__(self, pool: BlockPool, slots: int, footprint: Footprint) -> None:
        self._pool = pool
        self.slots = BlockPool(slots)
        # What a step can take beside its sequences' own blocks: moving windows, and saved states.
        rows = footprint.rows(footprint.step_tokens)
        in_a_step = rows * footprint.groups + 3 * footprint.state_blocks
        self._headroom = min(max(pool.total // 16, in_a_step), pool.total // 4, slots // 2)
        self._arriving: dict[bytes, int] = {}
        """The blocks that are being loaded, by key."""
        self._in_flight: deque[_CopyInFlight] = deque()
        self._unsent: list[Copy] = []
        self._started = self._stored = self._loaded = 0

    def __contains__(self, key: object) -> bool:
        return key in self._pool.keys or key in self.slots.keys

    @property
    def busy(self) -> bool:
        return bool(self._in_flight)

    def has_ended(self, index: int) -> bool:
        return index < self._started - len(self._in_flight)

    def usage(self) -> HostCache:
        slots = self.slots
        held = slots.total - slots.free
        return HostCache(slots.total, held, slots.cached, self._stored, self._loaded)

    def match(self, keys: Iterable[bytes]) -> list[bytes]:
        """The leading keys that either tier has."""
        in_pool, in_slots = self._pool.keys, self.slots.keys
        if not in_slots:
            return list(takewhile(in_pool.__contains__, keys))
        return list(takewhile(lambda key: key in in_pool or key in in_slots, keys))

    def cost(self, keys: list[bytes]) -> int:
        """How many free blocks it takes to acquire these matched keys."""
        references = self._pool.references
        return sum(block is None or not references[block] for block in map(self._block_of, keys))

    def acquire(self, keys: list[bytes], fresh: int) -> Acquired:
        """Blocks for these matched keys, and `fresh` more. That many must be free."""
        pool = self._pool
        # What is wanted is held first, so that making room evicts none of it from either tier.
        pool.retain(block for block in map(self._block_of, keys) if block is not None)
        missing = [key for key in keys if self._block_of(key) is None]
        sources = self.slots.match(missing)
        self.slots.retain(sources)
        evicted = pool.evict(self._count_to_evict(len(missing) + fresh))
        blocks = [*pool.allocate(len(missing) + fresh - len(evicted)), *evicted]
        loads = _pair(sources, blocks[: len(missing)])
        self._arriving.update(zip(missing, (block for _, block in loads), strict=True))
        stores = self._start(evicted, loads, missing)
        found = [block for block in map(self._block_of, keys) if block is not None]
        waits = stores or (self._arriving and any(key not in pool.keys for key in keys))
        return Acquired(found, blocks[len(missing) :], self._started - 1 if waits else None)

    def keep_headroom(self, spare: int) -> None:
        """Store the oldest cached blocks if few are empty, leaving `spare` free meanwhile."""
        pool = self._pool
        if pool.empty >= self._headroom:
            return
        # A block that only its store holds is about to be empty.
        stores = (block for flight in self._in_flight for block, _ in flight.copy.stores)
        lacking = self._headroom - pool.empty - sum(pool.references[each] == 1 for each in stores)
        count = min(lacking, pool.cached, pool.free - spare)
        if count > 0 and 4 * lacking >= self._headroom:  # Few large copies, not one for each block.
            evicted = pool.evict(count)
            self._start(evicted, [], [])
            pool.release(list(evicted))

    def take_copies(self) -> list[Copy]:
        """Those started since the last call. They must run in this order."""
        copies, self._unsent = self._unsent, []
        return copies

    def finish(self, index: int) -> None:
        """The oldest copy has ended."""
        copy, keys = self._in_flight.popleft()
        assert copy.index == index, "copies must end in order"
        for key in keys:
            self._pool.publish(self._arriving.pop(key), key)
        self._pool.release([block for block, _ in copy.stores] + [block for _, block in copy.loads])
        # What the pool evicted first is the first to leave the tier as well.
        self.slots.release([slot for _, slot in reversed(copy.stores)])
        self.slots.release([slot for slot, _ in copy.loads])
        self.slots.forget(keys)
        self._stored += len(copy.stores)
        self._loaded += len(copy.loads)

    def _block_of(self, key: bytes) -> int | None:
        block = self._pool.find(key)
        return self._arriving.get(key) if block is None else block

    def _count_to_evict(self, wanted: int) -> int:
        """Whoever has to wait for a store anyway leaves half of the headroom to others."""
        empty = self._pool.empty
        if wanted <= empty or not self.slots.total:
            return 0
        return min(self._pool.cached, wanted - empty + min(empty, self._headroom // 2))

    def _start(
        self, evicted: dict[int, bytes], loads: list[tuple[int, int]], loaded_keys: list[bytes]
    ) -> list[tuple[int, int]]:
        """Start a copy, if there is anything to copy, and return its stores.

        It takes over the references to the loads' slots.
        """
        slots = self.slots
        blocks = [block for block, key in evicted.items() if key not in slots.keys]
        del blocks[: max(0, len(blocks) - slots.free)]  # The oldest are lost if slots are short.
        stores = _pair(blocks, slots.allocate(len(blocks)))
        for block, slot in stores:
            slots.publish(slot, evicted[block])
        if stores or loads:
            self._pool.retain(blocks + [block for _, block in loads])
            copy = Copy(self._started, tuple(stores), tuple(loads))
            self._started += 1
            self._in_flight.append(_CopyInFlight(copy, loaded_keys))
            self._unsent.append(copy)
        return stores


def _pair(sources: list[int], targets: list[int]) -> list[tuple[int, int]]:
    """Give each source a target. Neighbours get neighbours, since those are copied in one piece."""
    target_of = dict(zip(sorted(sources), sorted(targets), strict=True))
    return [(source, target_of[source]) for source in sources]
