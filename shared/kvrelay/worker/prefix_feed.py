"""What a worker tells each frontend of the prompts that the others have sent it. Pure."""

from collections import deque
from itertools import accumulate

from kvrelay.kv.prefix import MAX_PREFIX_HASHES, Prefix, stride_of
from kvrelay.protocol.messages import Peer, Submit, WorkerInfo

_MAX_PROMPTS = 256
"""Between two heartbeats. News is only a hint, so the oldest is dropped and none is repeated."""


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
        """The latest prompts, up to as many marks as a map holds. The first call subscribes."""
        unread = tuple(self._unread.get(frontend, ()))
        self._unread[frontend] = deque(maxlen=_MAX_PROMPTS)
        totals = accumulate(map(len, reversed(unread)))
        return unread[sum(total > MAX_PREFIX_HASHES for total in totals) :]

    def forget(self, frontend: Peer) -> None:
        self._unread.pop(frontend, None)
