"""The life of a room between prefill and decode, as one table.

Prefill offers the room, and decode grants blocks. Prefill writes each finished chunk into them
and seals the room; decode closes it once the seal and every write are in.

NIXL cannot cancel a write, so giving up takes a handshake too. Decode quarantines what it granted
and closes the room. Prefill settles it, saying how many writes it started. The blocks return when
that many have landed, or when the sender is gone for certain. No timer frees them.

A return takes the same rows with the sides exchanged: decode writes cached blocks to prefill.

An event with no row for the current state is a repeat or a late arrival, and changes nothing.
"""

from enum import Enum, auto

REPEAT_S = 0.5
"""How often a message that awaits an answer is sent again."""

PEER_SHARE = 0.25
"""The share of a KV pool that may be tied up in handoffs with one peer, unless one room needs more.
A peer that freezes can then block no more than that."""
OVERTAKING_SHARE = 1 / 16
"""A peer may always tie up this share beside its largest room, so short prompts can pass it."""


class State(Enum):
    # On the sender.
    QUEUED = auto()
    OFFERED = auto()
    WRITING = auto()
    SEALED = auto()
    SETTLED = auto()
    # On the receiver.
    EXPECTING = auto()
    WAITING = auto()
    GRANTED = auto()
    LANDING = auto()
    DELIVERED = auto()
    QUARANTINED = auto()
    DRAINING = auto()
    RELEASED = auto()


IN_QUARANTINE = (State.QUARANTINED, State.DRAINING)


class Event(Enum):
    # The peer's messages.
    OFFER = auto()
    GRANT = auto()
    SEAL = auto()
    SETTLE = auto()
    # What happens locally.
    RESERVED = auto()
    """The room got its blocks."""
    WRITTEN = auto()
    """The last write has started, and the first tokens are drawn."""
    LANDED = auto()
    """NIXL has reported as many writes as the seal or settlement named."""
    END = auto()
    """The room is over on this side: aborted, closed by decode, or its peer fell silent."""
    GONE = auto()
    """NIXL's connection to the sender has closed and drained."""


TRANSITIONS: dict[tuple[State, Event], State] = {
    (State.QUEUED, Event.RESERVED): State.OFFERED,
    (State.OFFERED, Event.GRANT): State.WRITING,
    (State.WRITING, Event.WRITTEN): State.SEALED,
    (State.QUEUED, Event.END): State.SETTLED,
    (State.OFFERED, Event.END): State.SETTLED,
    (State.WRITING, Event.END): State.SETTLED,
    (State.SEALED, Event.END): State.SETTLED,
    # Decode, when all goes well.
    (State.EXPECTING, Event.OFFER): State.WAITING,
    (State.WAITING, Event.RESERVED): State.GRANTED,
    (State.GRANTED, Event.SEAL): State.LANDING,
    (State.LANDING, Event.LANDED): State.DELIVERED,
    # Before a grant, nothing can be written.
    (State.EXPECTING, Event.END): State.RELEASED,
    (State.EXPECTING, Event.SETTLE): State.RELEASED,
    (State.WAITING, Event.END): State.RELEASED,
    (State.WAITING, Event.SETTLE): State.RELEASED,
    # After one, the blocks wait first for the count of writes and then for the writes.
    (State.GRANTED, Event.END): State.QUARANTINED,
    (State.GRANTED, Event.SETTLE): State.DRAINING,
    (State.LANDING, Event.END): State.DRAINING,
    (State.QUARANTINED, Event.SEAL): State.DRAINING,
    (State.QUARANTINED, Event.SETTLE): State.DRAINING,
    (State.QUARANTINED, Event.GONE): State.RELEASED,
    (State.DRAINING, Event.LANDED): State.RELEASED,
    (State.DRAINING, Event.GONE): State.RELEASED,
}


def diagram() -> str:
    """The table as a Mermaid state diagram, which the architecture page shows."""
    edges: dict[tuple[State, State], list[str]] = {}
    for (state, event), following in TRANSITIONS.items():
        edges.setdefault((state, following), []).append(event.name.lower())
    lines = [f"    {a.name} --> {b.name}: {', '.join(names)}" for (a, b), names in edges.items()]
    return "\n".join(["stateDiagram-v2", *lines])
