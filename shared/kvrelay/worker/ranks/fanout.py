"""Makes the movers of all of a worker's ranks look like one. Pure: no I/O and no clock.

Each rank holds some KV heads of every block, and so does each rank of a peer. A pair is one of ours
and one of theirs that have heads to pass. The core's action goes to every pair, and it hears of a
write or a peer only what is true of all of them. That is all that the rules on who owns a block
need. Likewise each rank copies its own part of a block to and from the host tier.

With a recurrent state, the heads here are its key heads, which no two ranks share. A KV head that
several senders hold then reaches a receiver from each of them, with the same bytes.

Decode returns blocks over the same pairs. That reaches every rank of a prefill worker whose ranks
share no head.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import msgspec

from kvrelay.models.table import Shard
from kvrelay.protocol.actions import (
    Connect,
    Copied,
    Copy,
    Gone,
    Landed,
    Linked,
    MoverAction,
    MoverEvent,
    Refused,
    Write,
    Written,
)
from kvrelay.transport.names import combine

Pair = tuple[int, str]
"""One of our ranks, and the name of one of a peer's."""


def rank_name(worker_id: str, rank: int) -> str:
    """The name of a rank's NIXL agent, and of the rank in logs."""
    return f"{worker_id}/{rank}" if rank else worker_id


def routes(heads: int, senders: int, receivers: int) -> set[tuple[int, int]]:
    """(sender, receiver) ranks. Each pair passes the heads that both hold, and each receiver gets
    each of its heads once. Senders that hold the same head share its receivers.
    """
    found = set()
    for receiver in range(receivers):
        for head in Shard(receiver, receivers).part(heads):
            holders = [s for s in range(senders) if head in Shard(s, senders).part(heads)]
            found.add((holders[receiver % len(holders)], receiver))
    return found


@dataclass(slots=True)
class _Peer:
    id: str
    pairs: frozenset[Pair]
    linked: dict[Pair, Linked] = field(default_factory=dict)
    """Since the core was last told."""
    landed: dict[tuple[int, int], set[Pair]] = field(default_factory=dict)
    """For each (room, index) that is partly in."""
    gone: dict[Pair, Gone] = field(default_factory=dict)


@dataclass(slots=True)
class _Parts:
    left: int
    ok: bool = True


class Fanout:
    def __init__(self, agents: list[bytes], heads: int, *, sends: bool) -> None:
        """`agents` are those of our ranks' movers. `sends` is whether this worker is prefill."""
        self.agent = msgspec.msgpack.encode(agents)
        """What a peer's `Connect` needs."""
        self._size = len(agents)
        self._heads = heads
        self._sends = sends
        self._peers: dict[str, _Peer] = {}
        """Under the name of each of a peer's ranks."""
        self._writes: dict[tuple[int, int], _Parts] = {}
        self._copied: Counter[int] = Counter()
        """For each copy, how many ranks have ended it."""

    def split(self, action: MoverAction | Copy) -> Sequence[tuple[int, MoverAction | Copy]]:
        """What each of our ranks must do."""
        if isinstance(action, Connect):
            return self._connect(action)
        if not isinstance(action, Write):
            return [(rank, action) for rank in range(self._size)]
        # A mover fails a write to a stranger, and that is what must happen to this one.
        peer = self._peers.get(action.peer_id)
        pairs = sorted(peer.pairs) if peer else [(0, "")]
        self._writes[action.room, action.index] = _Parts(len(pairs))
        return [(rank, replace(action, peer_id=name)) for rank, name in pairs]

    def join(self, rank: int, event: MoverEvent | Copied) -> MoverEvent | Copied | None:
        """What the core must hear, now that one of our ranks has reported this."""
        if isinstance(event, Written):
            return self._written(event)
        if isinstance(event, Copied):
            return self._all_copied(event)
        peer, pair = self._peers.get(event.peer_id), (rank, event.peer_id)
        if peer is None or pair not in peer.pairs:
            return None
        match event:
            case Refused():
                return Refused(peer.id, event.reason)
            case Linked():
                peer.linked[pair] = event
                return self._linked(peer) if len(peer.linked) == len(peer.pairs) else None
            case Landed():
                parts = peer.landed.setdefault((event.room, event.index), set())
                parts.add(pair)
                if parts != peer.pairs:
                    return None
                del peer.landed[event.room, event.index]
                return replace(event, peer_id=peer.id)
            case Gone():
                peer.gone[pair] = event
                if len(peer.gone) < len(peer.pairs):
                    return None
                self._peers = {name: p for name, p in self._peers.items() if p is not peer}
                return Gone(peer.id, all(each.disconnected for each in peer.gone.values()))

    def is_broken(self, peer_id: str) -> bool:
        """Some of a peer's pairs are gone, so no write can complete. The rest may still write."""
        return peer_id in self._peers and bool(self._peers[peer_id].gone)

    def _connect(self, action: Connect) -> list[tuple[int, MoverAction]]:
        try:
            agents = msgspec.msgpack.decode(action.agent, type=list[bytes])
        except msgspec.DecodeError:
            return []
        size, heads = len(agents), self._heads
        if not size or (heads % size and size % heads):
            return []
        if self._sends:
            ranks = routes(heads, self._size, size)
        else:
            ranks = {(own, other) for other, own in routes(heads, size, self._size)}
        names = [rank_name(action.peer_id, other) for other in range(size)]
        if action.peer_id not in self._peers:
            peer = _Peer(action.peer_id, frozenset((own, names[other]) for own, other in ranks))
            self._peers |= dict.fromkeys(names, peer)
        return [(own, Connect(names[other], agents[other])) for own, other in sorted(ranks)]

    def _written(self, event: Written) -> Written | None:
        parts = self._writes[event.room, event.index]
        parts.left -= 1
        parts.ok &= event.ok
        if parts.left:
            return None
        del self._writes[event.room, event.index]
        return replace(event, ok=parts.ok)

    def _all_copied(self, event: Copied) -> Copied | None:
        self._copied[event.index] += 1
        if self._copied[event.index] < self._size:
            return None
        del self._copied[event.index]
        return event

    def _linked(self, peer: _Peer) -> Linked:
        links, peer.linked = peer.linked.values(), {}
        rates = [link.bytes_per_s for link in links if link.bytes_per_s is not None]
        transport = combine({link.transport for link in links})
        return Linked(peer.id, transport, sum(rates) if len(rates) == len(links) else None)
