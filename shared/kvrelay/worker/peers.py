"""Which workers of the other pool are alive: they greet us, and our link to them works. Pure."""

from dataclasses import dataclass

from kvrelay.protocol.actions import Connect, Linked, Outbox
from kvrelay.protocol.messages import Greeting, Link, Peer, Severed
from kvrelay.runtime.recent import Recent

LINK_PATIENCE = 8
"""Heartbeat timeouts after which a link is lost. The mover's probes can queue behind big writes."""


@dataclass(slots=True)
class _Contact:
    peer: Peer
    heard_s: float
    """When it last greeted us."""
    linked_s: float
    """When its link last carried a round trip or a write."""
    link: Link | None = None
    """None until the link has carried a round trip."""


class Peers:
    def __init__(
        self, greeting: Greeting, timeout_s: float, outbox: Outbox, *, restarts: bool
    ) -> None:
        """A broken link needs one of its two workers restarted. `restarts` makes it this one."""
        self._greeting = greeting
        self._timeout_s = timeout_s
        self._outbox = outbox
        self._restarts = restarts
        self._contacts: dict[str, _Contact] = {}
        self._gone: Recent[str, None] = Recent(4096)
        """Peers whose link has closed. NIXL never opens it again."""
        self.severed = False
        """A peer lives on although the link to it broke. Only a restart can reconnect."""

    def track(self, peer: Peer, now_s: float) -> bool:
        """Keep in touch with a peer from now on. False if it is gone."""
        if peer.id in self._gone:
            self._outbox.send(peer, Severed())
            return False
        if peer.id not in self._contacts:
            self._contacts[peer.id] = _Contact(peer, heard_s=now_s, linked_s=now_s)
            self._outbox.send(peer, self._greeting)
        return True

    def is_linked(self, peer_id: str) -> bool:
        return peer_id in self._contacts and self._contacts[peer_id].link is not None

    def links(self) -> tuple[Link, ...]:
        return tuple(contact.link for contact in self._contacts.values() if contact.link)

    def bytes_per_s(self, peer_id: str) -> float | None:
        contact = self._contacts.get(peer_id)
        return contact.link.bytes_per_s if contact and contact.link else None

    def on_greeting(self, sender: Peer, greeting: Greeting, now_s: float) -> bool:
        """False if the sender's blocks cannot be ours."""
        if greeting.fingerprint != self._greeting.fingerprint:
            return False
        if self.track(sender, now_s):
            contact = self._contacts[sender.id]
            contact.heard_s = now_s
            if contact.link is None:
                self._outbox.do(Connect(sender.id, greeting.agent))
        return True

    def on_severed(self, sender: Peer) -> bool:
        """False if the sender is a stranger."""
        if sender.id not in self._contacts and sender.id not in self._gone:
            return False
        if self._restarts:
            self.severed = True
        else:
            self._outbox.send(sender, Severed())
        return True

    def on_linked(self, event: Linked, now_s: float) -> None:
        if contact := self._contacts.get(event.peer_id):
            contact.link = Link(event.peer_id, event.transport, event.bytes_per_s)
            contact.linked_s = now_s

    def on_write_done(self, peer_id: str, now_s: float) -> None:
        """A write that arrives shows that the link lives, however long probes wait behind it."""
        if contact := self._contacts.get(peer_id):
            contact.linked_s = now_s

    def on_gone(self, peer_id: str) -> None:
        self._gone[peer_id] = None
        if contact := self._contacts.pop(peer_id, None):
            self._outbox.send(contact.peer, Severed())

    def tick(self, now_s: float) -> dict[str, str]:
        """Greet everyone, and return the peers that have just been lost, with the reasons."""
        lost = {}
        for peer_id, contact in self._contacts.items():
            if now_s - contact.heard_s > self._timeout_s:
                lost[peer_id] = f"worker {peer_id} stopped answering"
            elif now_s - contact.linked_s > LINK_PATIENCE * self._timeout_s:
                lost[peer_id] = f"NIXL cannot reach worker {peer_id}"
            else:
                self._outbox.send(contact.peer, self._greeting)
        for peer_id in lost:
            del self._contacts[peer_id]
        return lost
