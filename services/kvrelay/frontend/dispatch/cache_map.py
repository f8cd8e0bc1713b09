"""A frontend's guess at one worker's prefix cache, its host tier included. Pure."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence

from kvrelay.kv.prefix import Prefix, cache_blocks, stride_of
from kvrelay.protocol.messages import WorkerInfo
from kvrelay.runtime.recent import Recent

COMMON_FACTOR = 4
"""A prefix is common once prompts that extend it on one worker add this many times its length."""


class CacheMap:
    """The prefix hashes of the prompts sent to a worker. Like its pool, it evicts the oldest."""

    def __init__(self, worker: WorkerInfo) -> None:
        self._stride = stride_of(worker)
        blocks = cache_blocks(worker)
        self._capacity = blocks // len(worker.windows) * worker.block_size // self._stride
        self._hashes: OrderedDict[int, int] = OrderedDict()
        """Oldest first. Each counts the hashes added by prompts whose cached part ended at it."""
        self._ends: Recent[int, None] = Recent(self._capacity)
        """The last hash of each prompt. The worker may have an answer to it that we never saw."""
        self._saved: Recent[int, None] | None = None
        """With a recurrent state, the hashes at which one was saved. A hit can end only there."""
        if worker.state_blocks:
            self._saved = Recent(blocks // worker.state_blocks)

    def __len__(self) -> int:
        return len(self._hashes)

    def cached_tokens(self, prefix: Prefix) -> int:
        hashes = prefix.hashes(self._stride)
        count = self._count_known(hashes)
        while count and self._saved is not None and hashes[count - 1] not in self._saved:
            count -= 1
        return self._stride * count

    def is_common(self, prefix: Prefix) -> bool:
        """Whether the cached part is like a system prompt: short, for the work that it attracts."""
        hashes = prefix.hashes(self._stride)
        count = self._count_known(hashes)
        return count > 0 and self._hashes[hashes[count - 1]] >= COMMON_FACTOR * count

    def is_continued_by(self, prefix: Prefix) -> bool:
        """Whether the cached part is a whole earlier prompt, as in a conversation's next turn."""
        hashes = prefix.hashes(self._stride)
        count = self._count_known(hashes)
        return count > 0 and hashes[count - 1] in self._ends and not self.is_common(prefix)

    def add(self, prefix: Prefix) -> None:
        self.add_hashes(prefix.hashes(self._stride))

    def add_hashes(self, hashes: Sequence[int]) -> None:
        known = self._hashes
        if count := self._count_known(hashes):
            known[hashes[count - 1]] += len(hashes) - count
        for digest in hashes[-1:]:
            self._ends[digest] = None
        if self._saved is not None:  # Near the prompt's end, and where it left the known ones.
            for digest in (*hashes[:count][-1:], *hashes[-2:]):
                self._saved[digest] = None
                self._saved.move_to_end(digest)
        for digest in reversed(hashes):
            known.setdefault(digest, 0)
            known.move_to_end(digest)
        for _ in range(len(known) - self._capacity):
            known.popitem(last=False)

    def _count_known(self, hashes: Sequence[int]) -> int:
        # A prefix is evicted after all that extend it, so the known hashes come first.
        return bisect_left(hashes, True, key=lambda digest: digest not in self._hashes)
