"""A frontend's guess at one worker's prefix cache. Pure."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence

from kvrelay.kv.prefix import Prefix, stride_of
from kvrelay.protocol.messages import WorkerInfo

COMMON_FACTOR = 4
"""A prefix is common once prompts have added this many times its length to it on one worker."""


class CacheMap:
    """As large as the worker's pool, and forgetting in the same order."""

    def __init__(self, worker: WorkerInfo) -> None:
        self._stride = stride_of(worker)
        self._capacity = worker.num_blocks * worker.block_size // self._stride
        self._hashes: OrderedDict[int, int] = OrderedDict()
        """For each, how many marks have been added by prompts whose hit ended there."""

    def __len__(self) -> int:
        return len(self._hashes)

    def cached_tokens(self, prefix: Prefix) -> int:
        return self._stride * self._count_known(prefix.hashes(self._stride))

    def is_common(self, prefix: Prefix) -> bool:
        """Whether the cached part is like a system prompt: cheap to copy, for the work it draws."""
        hashes = prefix.hashes(self._stride)
        count = self._count_known(hashes)
        return count > 0 and self._hashes[hashes[count - 1]] >= COMMON_FACTOR * count

    def add(self, prefix: Prefix) -> None:
        self.add_hashes(prefix.hashes(self._stride))

    def add_hashes(self, hashes: Sequence[int]) -> None:
        known = self._hashes
        if count := self._count_known(hashes):
            known[hashes[count - 1]] += len(hashes) - count
        for digest in reversed(hashes):
            known.setdefault(digest, 0)
            known.move_to_end(digest)
        for _ in range(len(known) - self._capacity):
            known.popitem(last=False)

    def _count_known(self, hashes: Sequence[int]) -> int:
        # A mark outlives those that extend it, so the known ones come first.
        return bisect_left(hashes, True, key=lambda digest: digest not in self._hashes)
