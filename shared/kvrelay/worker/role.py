"""What the core asks of a role (prefill or decode), and the engine that it lends the role."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, Protocol

from kvrelay.protocol.actions import Closed, Landed, Outbox, Written
from kvrelay.protocol.messages import Failure, Handoff, Peer, Return, Submit, WorkerInfo
from kvrelay.runtime.recent import Recent
from kvrelay.scheduling.scheduler import Scheduler
from kvrelay.scheduling.sequence import Sequence
from kvrelay.scheduling.step import ChunkResult
from kvrelay.worker.peers import Peers

ReturnOutcome = Literal["returned", "declined", "slower", "no_room", "lost", "aborted"]
"""`declined`: decode has nothing that prefill lacks, or cannot spare it. `slower`: than computing
the tokens. `no_room`: in prefill's pool. `lost`: decode, or its answer."""


@dataclass(slots=True)
class Traffic:
    blocks_sent: int = 0
    blocks_received: int = 0
    blocks_returned: int = 0
    """By this worker or to it. The other two count only prompts' blocks."""
    tokens_returned: int = 0
    returns: Counter[str] = field(default_factory=Counter)
    """By ReturnOutcome. Only prefill counts these and the tokens."""


@dataclass(frozen=True, slots=True)
class Engine:
    """The state that a worker's core and its role share."""

    info: WorkerInfo
    scheduler: Scheduler
    outbox: Outbox
    peers: Peers
    traffic: Traffic
    owners: dict[int, Peer]
    """The open rooms, and the frontend of each."""
    tombstones: Recent[int, int]
    """Rooms that must never start again, and how many writes each made."""
    always_returns: bool = False
    """Whether to ask for a return even where computing its tokens would be quicker."""

    def close_room(self, room: int, failure: Failure | None = None, writes: int = 0) -> None:
        """Forget an open room for good, and tell its frontend if it failed."""
        self.tombstones[room] = writes
        frontend = self.owners.pop(room, None)
        if frontend:
            self.outbox.do(Closed(room, failure))
        if frontend and failure:
            self.outbox.report(frontend, failure)


class Role(Protocol):
    """Pure logic on top of the engine. Every room that it takes ends in `Engine.close_room`."""

    def on_submit(self, submit: Submit, now_s: float) -> None:
        """Take a room, or close it as declined."""

    def end(self, room: int, failure: Failure | None = None) -> None:
        """Give up an open room, in whatever state it is."""

    def cancel_choice(self, room: int, choice: int) -> None: ...

    def on_handoff(self, sender: Peer, message: Handoff, now_s: float) -> bool:
        """False if this role can make no sense of the message."""

    def on_return(self, sender: Peer, message: Return, now_s: float) -> bool:
        """Likewise."""

    def on_linked(self, peer_id: str) -> None:
        """The link to a peer has carried a round trip, perhaps its first."""

    def on_transfer(self, event: Written | Landed, now_s: float) -> None: ...

    def on_peer_lost(self, peer_id: str, reason: str, *, gone: bool) -> None:
        """With `gone` its link has closed, so none of its writes can land any more."""

    def on_admitted(self, sequence: Sequence) -> None:
        """The scheduler has given a sequence its blocks."""

    def on_result(self, sequence: Sequence, result: ChunkResult) -> None:
        """One more chunk of a sequence is computed."""

    def advance(self, now_s: float) -> None:
        """Start the writes or grants that the last events have made possible."""

    def repeat(self, now_s: float) -> None:
        """Send again each message that still awaits its answer."""

    def waiting(self) -> int:
        """How many rooms have no blocks yet, and are not in the scheduler's queue."""

    def wants_blocks(self) -> bool:
        """Whether one of those rooms waits for blocks, and not for its peer."""

    def transferring(self) -> int:
        """How many rooms hold blocks and wait for their peer, and so are in no step."""

    def quarantined(self) -> Iterator[int]:
        """Blocks of ended rooms that a write may still touch."""
