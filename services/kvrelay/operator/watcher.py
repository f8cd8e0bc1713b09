"""Pings workers, as a frontend does, and keeps their latest heartbeats."""

from collections.abc import Iterable

from kvrelay.protocol.messages import Message, Peer, Ping, Status
from kvrelay.transport.channel import Channel

FRESH_S = 5.0


class Watcher:
    def __init__(self, own_id: str, secret: str | None) -> None:
        self.channel = Channel(own_id, secret, self.on_message)
        self._latest: dict[str, Status] = {}
        """By address, so that a restarted worker replaces the one before it."""
        self._listed_s: dict[str, float] = {}

    def poll(self, addresses: Iterable[str], now_s: float) -> tuple[list[Status], int]:
        """Ping them all. Return the fresh heartbeats, and how many workers should have one too."""
        self._listed_s = {address: self._listed_s.get(address, now_s) for address in addresses}
        self._latest = {
            address: status
            for address, status in self._latest.items()
            if now_s - status.ping_s <= FRESH_S
        }
        # A worker that is missing from Redis for a moment still carries load.
        for address in self._listed_s.keys() | self._latest.keys():
            self.channel.send(Peer("", address), Ping(now_s))
        silent = sum(
            address not in self._latest and now_s - listed_s > FRESH_S
            for address, listed_s in self._listed_s.items()
        )
        return list(self._latest.values()), silent

    def on_message(self, sender: Peer, message: Message) -> bool:
        if not isinstance(message, Status) or message.info.peer != sender:
            return False
        known = self._latest.get(sender.address)
        if known is None or known.ping_s <= message.ping_s:
            self._latest[sender.address] = message
        return True
