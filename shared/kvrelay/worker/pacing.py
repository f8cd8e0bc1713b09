"""How many blocks may be on their way to each worker of the other pool. Pure.

Probes share a link with the writes, and a write shows that the link lives only when it ends. So no
more is started than the link has been moving in `FLIGHT_S`, and nothing while a write is overdue.
"""

import math
from dataclasses import dataclass, field

from kvrelay.protocol.actions import Write

FLIGHT_S = 0.5
LEAST_BYTES = 256 * 2**10
"""A smaller write is slow only by latency, which writing still less would not mend."""


@dataclass(slots=True)
class _Flow:
    limit: float
    """In blocks."""
    in_flight: int = 0
    writes: dict[tuple[int, int], tuple[float, int]] = field(default_factory=dict)
    """By room and index, oldest first: when each began, and the blocks then in flight with it."""


class Pacer:
    def __init__(self, block_bytes: int, most_blocks: int) -> None:
        """`most_blocks` is a peer's share of the pool, which holds on any link."""
        self._block_bytes = block_bytes
        self._most = most_blocks
        self._least = math.ceil(LEAST_BYTES / block_bytes)
        self._flows: dict[str, _Flow] = {}

    def allowance(self, peer_id: str, trial_bytes_per_s: float | None, now_s: float) -> int:
        """How many more blocks may start now. The mover's rate counts until writes give one."""
        if (flow := self._flows.get(peer_id)) is None:
            blocks_per_s = (trial_bytes_per_s or math.inf) / self._block_bytes
            flow = self._flows[peer_id] = _Flow(self._bounded(blocks_per_s * FLIGHT_S))
        oldest_s, _ = next(iter(flow.writes.values()), (now_s, 0))
        return 0 if now_s - oldest_s > FLIGHT_S else int(flow.limit) - flow.in_flight

    def on_start(self, write: Write, now_s: float) -> None:
        flow = self._flows[write.peer_id]
        flow.in_flight += len(write.sources)
        flow.writes[write.room, write.index] = now_s, flow.in_flight

    def on_end(self, write: Write, now_s: float) -> None:
        flow = self._flows[write.peer_id]
        flow.in_flight -= len(write.sources)
        started_s, blocks = flow.writes.pop((write.room, write.index))
        fitting = blocks * FLIGHT_S / max(now_s - started_s, 1e-6)
        if fitting < blocks:
            flow.limit = self._bounded(fitting)
        else:
            # A shaped link lets a short burst through at full speed, so it grows only by doubling.
            flow.limit = self._bounded(max(flow.limit, min(fitting, 2 * blocks)))

    def forget(self, peer_id: str) -> None:
        """The link has closed, and its writes have ended."""
        if peer_id in self._flows and not self._flows[peer_id].writes:
            del self._flows[peer_id]

    def _bounded(self, blocks: float) -> float:
        return min(self._most, max(self._least, blocks))
