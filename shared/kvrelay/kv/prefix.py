"""Hashes of a prompt's prefixes, by which frontends guess what each worker has cached.

They only steer routing. A collision costs a recompute, so unlike the pool's keys they are cheap.
"""

from kvrelay.kv.pool import root_key
from kvrelay.protocol.messages import WorkerInfo

MAX_PREFIX_HASHES = 8192
"""The most that cover one worker's cache. This bounds a frontend's memory and work per prompt."""


def cache_blocks(worker: WorkerInfo) -> int:
    """The most blocks that it can cache, in its pool and its host tier."""
    return worker.num_blocks + worker.host_blocks


def stride_of(worker: WorkerInfo) -> int:
    """The tokens from one hash to the next: a block, or in a large cache 2, 4, 8... blocks."""
    blocks = cache_blocks(worker)
    return worker.block_size << (max(0, blocks - 1) // MAX_PREFIX_HASHES).bit_length()


class Prefix:
    def __init__(self, tokens: tuple[int, ...], cache_salt: str) -> None:
        self._tokens = tokens
        self._cache_salt = cache_salt
        self._hashes: dict[int, list[int]] = {}
        """By stride, as far as they have been computed."""

    def hashes(self, stride: int) -> list[int]:
        """Hash i covers the salt and the first (i + 1) * stride tokens, alike in every process."""
        tokens, hashes = self._tokens, self._hashes.setdefault(stride, [])
        if len(hashes) < len(tokens) // stride:
            digest = hashes[-1] if hashes else int.from_bytes(root_key(self._cache_salt)[:8], "big")
            for end in range((len(hashes) + 1) * stride, len(tokens) + 1, stride):
                digest = hash((digest, tokens[end - stride : end]))
                hashes.append(digest)
        return hashes

    def extend(self, tokens: tuple[int, ...]) -> None:
        self._tokens += tokens
