"""Which workers of the other pool are alive, on the control path and on the data path."""

from dataclasses import dataclass

from kvrelay.engine.outbox import Outbox
from kvrelay.engine.recent import Recent
from kvrelay.protocol.actions import Connect
from kvrelay.protocol.messages import Greeting, Peer

DATA_PATH_PATIENCE = 8
"""In heartbeat timeouts. The mover's probes can queue behind large writes."""


@dataclass(slots=True)
class _Link:
    peer: Peer
    heard_s: float
    linked_s: float
    linked: bool = False


class Peers:
    def __init__(self, greeting: Greeting, timeout_s: float, outbox: Outbox) -> None:
        self._greeting = greeting
        self._timeout_s = timeout_s
        self._outbox = outbox
        self._links: dict[str, _Link] = {}
        self._gone_s: Recent[str, float] = Recent(4096)
        self.severed = False
        """A peer lives on although the data path to it broke. Only a restart can reconnect."""

    def meet(self, peer: Peer, now_s: float) -> bool:
        """Keep in touch with a peer from now on. False if it is gone."""
        if peer.id in self._gone_s:
            return False
        if peer.id not in self._links:
            self._links[peer.id] = _Link(peer, heard_s=now_s, linked_s=now_s)
            self._outbox.send(peer, self._greeting)
        return True

    def is_linked(self, peer_id: str) -> bool:
        return peer_id in self._links and self._links[peer_id].linked

    def on_greeting(self, sender: Peer, greeting: Greeting, now_s: float) -> bool:
        """False if the sender's blocks cannot be ours."""
        if greeting.fingerprint != self._greeting.fingerprint:
            return False
        if self.meet(sender, now_s):
            link = self._links[sender.id]
            link.heard_s = now_s
            if not link.linked:
                self._outbox.do(Connect(sender.id, greeting.agent))
        elif now_s - self._gone_s[sender.id] > DATA_PATH_PATIENCE * self._timeout_s:
            self.severed = True
        return True

    def on_linked(self, peer_id: str, now_s: float) -> None:
        if link := self._links.get(peer_id):
            link.linked, link.linked_s = True, now_s

    def on_gone(self, peer_id: str, now_s: float) -> None:
        self._links.pop(peer_id, None)
        self._gone_s[peer_id] = now_s

    def tick(self, now_s: float) -> dict[str, str]:
        """Greet everyone, and return the peers that have just been lost, with the reasons."""
        lost = {}
        for peer_id, link in self._links.items():
            if now_s - link.heard_s > self._timeout_s:
                lost[peer_id] = f"worker {peer_id} stopped answering"
            elif now_s - link.linked_s > DATA_PATH_PATIENCE * self._timeout_s:
                lost[peer_id] = f"NIXL cannot reach worker {peer_id}"
            else:
                self._outbox.send(link.peer, self._greeting)
        for peer_id in lost:
            del self._links[peer_id]
        return lost
