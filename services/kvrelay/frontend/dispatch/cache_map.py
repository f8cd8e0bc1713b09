"""A frontend's guess at one worker's prefix cache. Pure."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence

from kvrelay.kv.prefix import Prefix, stride_of
from kvrelay.protocol.messages import WorkerInfo

COMMON = 4
"""A prefix is common once prompts have added this many times its length to it on one worker."""


class CacheMap:
    """As large as the worker's pool, and forgetting in the same order."""

    def __init__(self, worker: WorkerInfo) -> None:
        self._stride = stride_of(worker)
        self._capacity = worker.num_blocks * worker.block_size // self._stride
        self._marks: OrderedDict[int, int] = OrderedDict()
        """For each, how many marks have been added by prompts whose hit ended there."""

    def __len__(self) -> int:
        return len(self._marks)

    def cached_tokens(self, prefix: Prefix) -> int:
        return self._stride * self._count_known(prefix.marks(self._stride))

    def is_common(self, prefix: Prefix) -> bool:
        """Whether the cached part is like a system prompt: cheap to copy, for the work it draws."""
        marks = prefix.marks(self._stride)
        count = self._count_known(marks)
        return count > 0 and self._marks[marks[count - 1]] >= COMMON * count

    def add(self, prefix: Prefix) -> None:
        self.add_marks(prefix.marks(self._stride))

    def add_marks(self, marks: Sequence[int]) -> None:
        known = self._marks
        if count := self._count_known(marks):
            known[marks[count - 1]] += len(marks) - count
        for mark in reversed(marks):
            known.setdefault(mark, 0)
            known.move_to_end(mark)
        for _ in range(len(known) - self._capacity):
            known.popitem(last=False)

    def _count_known(self, marks: Sequence[int]) -> int:
        # A mark outlives those that extend it, so the known ones come first.
        return bisect_left(marks, True, key=lambda mark: mark not in self._marks)
