"""KV blocks: who holds them, which free ones cache a prefix, and how many a room needs."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence

from kvrelay.protocol.messages import RoleName, WorkerInfo


def block_key(parent: bytes, tokens: Sequence[int]) -> bytes:
    """A full block's cache key, from its tokens and the key of the block before it.

    The hash is a strong one, since a collision would serve a stranger's KV.
    """
    return hashlib.blake2b(array("I", tokens).tobytes(), key=parent, digest_size=32).digest()


def root_key(cache_salt: str) -> bytes:
    """The parent of a first block. Prompts with different salts share no block."""
    return hashlib.blake2b(cache_salt.encode(), digest_size=32).digest()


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


# How many blocks a room needs. Frontends and workers must agree on this.


def blocks_for(tokens: int, block_size: int) -> int:
    return -(-tokens // block_size)


def blocks_to_fork(tokens: int, choices: int, block_size: int) -> int:
    """A prompt's full blocks, which its choices share, and one of its own for each choice."""
    return tokens // block_size + choices


def blocks_needed(
    role: RoleName, known_tokens: int, max_new_tokens: int, choices: int, block_size: int
) -> int:
    """The smallest pool that can finish a room. With preemption, its choices can run one by one."""
    if role == "prefill" or max_new_tokens <= 1:
        return blocks_for(known_tokens, block_size)
    longest = blocks_for(
        known_tokens + max_new_tokens - 1, block_size
    )  # The last token is never computed.
    return max(longest, blocks_to_fork(known_tokens, choices, block_size))


def fits(worker: WorkerInfo, known_tokens: int, max_new_tokens: int, choices: int) -> bool:
    needed = blocks_needed(worker.role, known_tokens, max_new_tokens, choices, worker.block_size)
    return needed <= worker.num_blocks and known_tokens + max_new_tokens <= worker.context_len
