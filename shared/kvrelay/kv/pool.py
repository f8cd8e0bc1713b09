"""KV blocks: who holds them, and which free ones cache a prefix."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, KeysView, Sequence
from itertools import islice


def block_key(parent: bytes, tokens: Sequence[int]) -> bytes:
    """A full block's cache key, from its tokens and the key of the block before it.

    The hash is a strong one, since a collision would serve a stranger's KV.
    """
    return hashlib.blake2b(array("I", tokens).tobytes(), key=parent, digest_size=32).digest()


def root_key(cache_salt: str) -> bytes:
    """The parent of a first block. Prompts with different salts share no block."""
    return hashlib.blake2b(cache_salt.encode(), digest_size=32).digest()


def part_key(key: bytes, part: int) -> bytes:
    """Tells apart the blocks that belong to the same tokens: each group's, and those of a state."""
    return key + part.to_bytes(4) if part else key


class BlockPool:
    """Counts references. A block with none is free, and stays cached until it is reused."""

    def __init__(self, num_blocks: int) -> None:
        self.total = num_blocks
        self.references = [0] * num_blocks
        # In order of reuse: empty blocks, then cached ones from the least recently used.
        self._free: OrderedDict[int, None] = OrderedDict.fromkeys(range(num_blocks))
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self.cached = 0
        """How many of the free blocks hold a prefix."""

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def empty(self) -> int:
        """How many of the free blocks hold nothing."""
        return len(self._free) - self.cached

    @property
    def keys(self) -> KeysView[bytes]:
        return self._block_of.keys()

    def find(self, key: bytes) -> int | None:
        return self._block_of.get(key)

    def match(self, keys: Iterable[bytes]) -> list[int]:
        """The blocks of the longest cached prefix. Retain them before allocating."""
        blocks = []
        for key in keys:
            block = self._block_of.get(key)
            if block is None:
                break
            blocks.append(block)
        return blocks

    def allocate(self, count: int) -> list[int]:
        """Take free blocks. A cached one loses its prefix."""
        blocks = [self._free.popitem(last=False)[0] for _ in range(count)]
        for block in blocks:
            self.references[block] = 1
            if block in self._key_of:
                del self._block_of[self._key_of.pop(block)]
                self.cached -= 1
        return blocks

    def evict(self, count: int) -> dict[int, bytes]:
        """Take the least recently used cached blocks, oldest first, with the keys that they had."""
        if not count:
            return {}
        blocks = list(islice(self._free, self.empty, self.empty + count))
        self.retain(blocks)
        evicted = {block: self._key_of.pop(block) for block in blocks}
        for key in evicted.values():
            del self._block_of[key]
        return evicted

    def retain(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if self.references[block] == 0:
                del self._free[block]
                self.cached -= 1
            self.references[block] += 1

    def release(self, blocks: Sequence[int]) -> None:
        # Tail first, so that a prefix outlives what extends it.
        for block in reversed(blocks):
            assert self.references[block] > 0, f"block {block} was released twice"
            self.references[block] -= 1
            if self.references[block] == 0:
                self._free[block] = None
                if block in self._key_of:
                    self.cached += 1
                else:
                    self._free.move_to_end(block, last=False)

    def publish(self, block: int, key: bytes) -> None:
        """Offer a held block, which is full and final, to later sequences."""
        if key not in self._block_of and block not in self._key_of:
            self._block_of[key] = block
            self._key_of[block] = key

    def forget(self, keys: Iterable[bytes]) -> None:
        """Drop those of these keys whose blocks are free. The blocks are then the next reused."""
        for key in keys:
            block = self._block_of.get(key)
            if block is not None and self.references[block] == 0:
                del self._block_of[key], self._key_of[block]
                self._free.move_to_end(block, last=False)
                self.cached -= 1
