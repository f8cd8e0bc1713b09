"""What a pure core asks its I/O loop to do, and what it hears back from the mover.

The mover is the thread that copies KV blocks between workers with NIXL. Its connection to one peer
is a link.
"""

from collections import defaultdict
from dataclasses import dataclass

from kvrelay.protocol.messages import Failure, Message, Output, Peer, Report


@dataclass(frozen=True, slots=True)
class Send:
    to: Peer
    message: Message


@dataclass(frozen=True, slots=True)
class Connect:
    """Open the link to a peer, unless it is open or has ever broken."""

    peer_id: str
    agent: bytes


@dataclass(frozen=True, slots=True)
class Write:
    """Copy our blocks `sources` into a peer's `targets`. `index` counts the room's writes."""

    peer_id: str
    room: int
    index: int
    sources: tuple[int, ...]
    targets: tuple[int, ...]
    state: bool = False
    """Whether they hold a recurrent state, which ranks divide by other heads than KV."""


@dataclass(frozen=True, slots=True)
class ExpectWrite:
    """A peer's write is about to land, so the mover should poll more often."""


@dataclass(frozen=True, slots=True)
class Closed:
    """A room is over on this worker. Nothing need be done: this is for logs and traces."""

    room: int
    failure: Failure | None


@dataclass(frozen=True, slots=True)
class Copy:
    """Copy between our blocks and the slots of the host tier: first the stores, then the loads."""

    index: int
    stores: tuple[tuple[int, int], ...]
    """(block, slot)"""
    loads: tuple[tuple[int, int], ...]
    """(slot, block)"""


MoverAction = Connect | Write | ExpectWrite
Action = Send | Closed | MoverAction | Copy


@dataclass(frozen=True, slots=True)
class Linked:
    """The link to this peer has just carried a round trip."""

    peer_id: str
    transport: str = ""
    bytes_per_s: float | None = None


@dataclass(frozen=True, slots=True)
class Written:
    """Our write has ended, and no longer reads its source blocks."""

    room: int
    index: int
    ok: bool


@dataclass(frozen=True, slots=True)
class Landed:
    """All of a peer's write is in our memory."""

    peer_id: str
    room: int
    index: int


@dataclass(frozen=True, slots=True)
class Gone:
    """The link to this peer has closed and drained, and will never be opened again."""

    peer_id: str
    disconnected: bool = True
    """False if we closed it ourselves, over a failed write. The peer's writes may still land."""


@dataclass(frozen=True, slots=True)
class Refused:
    """The link to this peer works, but must not be used. Repeated in place of `Linked`."""

    peer_id: str
    reason: str


MoverEvent = Linked | Written | Landed | Gone | Refused


@dataclass(frozen=True, slots=True)
class Copied:
    """A `Copy` has ended. They end in the order in which they were asked for."""

    index: int


class Outbox:
    """Collects a worker's actions until its loop takes them."""

    def __init__(self) -> None:
        self._actions: list[Action] = []
        self._reports: defaultdict[Peer, list[Report]] = defaultdict(list)

    def do(self, action: Action) -> None:
        self._actions.append(action)

    def send(self, to: Peer, message: Message) -> None:
        self._actions.append(Send(to, message))

    def report(self, frontend: Peer, report: Report) -> None:
        self._reports[frontend].append(report)

    def take(self) -> list[Action]:
        """All since the last call. Reports come first, batched into one message per frontend."""
        outputs = [Send(to, Output(tuple(reports))) for to, reports in self._reports.items()]
        actions = [*outputs, *self._actions]
        self._actions = []
        self._reports.clear()
        return actions
