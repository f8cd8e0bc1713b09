"""Tells each frontend the prefix hashes of the prompts that other frontends have sent here. Pure.

With them, every frontend can guess what this worker has cached.
"""

from collections import deque
from itertools import accumulate

from kvrelay.kv.prefix import MAX_PREFIX_HASHES, Prefix, stride_of
from kvrelay.protocol.messages import Peer, Submit, WorkerInfo

_MAX_PROMPTS = 256
"""Kept for one frontend between heartbeats. They are only hints, so the oldest are dropped."""


class PrefixFeed:
    def __init__(self, info: WorkerInfo) -> None:
        self._stride = stride_of(info)
        self._unread: dict[Peer, deque[tuple[int, ...]]] = {}

    def add(self, sender: Peer, submit: Submit) -> None:
        if readers := [unread for peer, unread in self._unread.items() if peer != sender]:
            prefix = Prefix(submit.prompt + submit.generated, submit.cache_salt)
            if hashes := tuple(prefix.hashes(self._stride)):
                for unread in readers:
                    unread.append(hashes)

    def take(self, frontend: Peer) -> tuple[tuple[int, ...], ...]:
        """The newest unread prompts, up to what a frontend keeps. The first call subscribes."""
        unread = tuple(self._unread.get(frontend, ()))
        self._unread[frontend] = deque(maxlen=_MAX_PROMPTS)
        totals = accumulate(map(len, reversed(unread)))
        return unread[sum(total > MAX_PREFIX_HASHES for total in totals) :]

    def forget(self, frontend: Peer) -> None:
        self._unread.pop(frontend, None)
