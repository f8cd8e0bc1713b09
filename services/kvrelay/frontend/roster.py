"""The workers that a frontend knows: which are alive, how loaded, and which pair to use. Pure."""

import logging
from dataclasses import dataclass, field

from kvrelay.frontend.order import Home
from kvrelay.protocol.messages import ROLES, RoleName, Status, WorkerInfo
from kvrelay.scheduling.sizing import fits

log = logging.getLogger(__name__)

SHORT_PIECE_TOKENS = 512
"""Decode itself computes a prompt that adds at most this, or at most as much as it holds."""
NEARBY_TOKENS = 2048
"""A prefill worker on decode's node is preferred until it has this much more work queued."""


@dataclass(slots=True, eq=False)
class Worker:
    info: WorkerInfo
    status: Status
    heard_s: float
    compatible: bool
    doubted_s: float = float("-inf")
    """A room failed here then. No new one comes until a later ping has been answered."""
    draining_since_s: float | None = None
    severed_s: dict[str, float] = field(default_factory=dict)
    """Workers that it has just said it cannot reach, and when. Trying a pair again after a while
    is what keeps telling the two that one must restart."""
    confirmed_s: dict[int, float] = field(default_factory=dict)
    """The rooms that it should have, and when it was last known to have each."""
    charges: dict[int, int] = field(default_factory=dict)
    load: int = 0
    """The sum of the charges: prompt tokens on prefill, choices on decode."""
    last_turn: int = 0

    @property
    def id(self) -> str:
        return self.info.peer.id

    @property
    def state(self) -> str:
        return self.status.state if self.compatible else "incompatible"

    @property
    def doubted(self) -> bool:
        return self.status.ping_s < self.doubted_s

    @property
    def available(self) -> bool:
        return self.state == "ready" and not self.doubted

    def pairs_with(self, other: "Worker") -> bool:
        severed = other.id in self.severed_s or self.id in other.severed_s
        return self.info.fingerprint == other.info.fingerprint and not severed

    def charge(self, room: int, amount: int) -> None:
        """Set what a room adds to the load. 0 takes it off."""
        self.load += amount - self.charges.pop(room, 0)
        if amount:
            self.charges[room] = amount


@dataclass(frozen=True, slots=True)
class Need:
    """What a room asks of its workers."""

    known: int
    to_come: int
    choices: int
    resumed: bool = False
    fingerprint: str | None = None
    avoid: frozenset[str] = frozenset()
    home: Home | None = None
    beside: frozenset[str] = frozenset()
    """Where the request's other lost rooms went. If it kills workers, it kills only these."""

    @property
    def roles(self) -> tuple[RoleName, ...]:
        return ROLES if self.to_come > 1 else ("prefill",)

    def fits(self, worker: Worker) -> bool:
        return fits(worker.info, self.known, self.to_come, self.choices)

    def rank(self, worker: Worker) -> tuple[bool, bool, bool]:
        """What counts before load. Lower is better."""
        at_home = self.home is not None and worker.id in (self.home.prefill, self.home.decode)
        return worker.id in self.avoid, worker.id not in self.beside, not at_home


Pair = tuple[Worker | None, Worker | None]
"""(prefill, decode)"""


class Roster:
    def __init__(self, tokenizer: str, timeout_s: float) -> None:
        self._tokenizer = tokenizer
        self._timeout_s = timeout_s
        self.workers: dict[str, Worker] = {}
        self._turns = 0

    def update(self, status: Status, now_s: float) -> Worker | None:
        """Take in a heartbeat. None if it is out of date."""
        info = status.info
        worker = self.workers.get(info.peer.id)
        if worker is None:
            if now_s - status.ping_s > self._timeout_s:
                return None
            worker = Worker(info, status, now_s, compatible=info.tokenizer == self._tokenizer)
            self.workers[worker.id] = worker
            if worker.compatible:
                log.info("worker %s joined at %s", worker.id, info.peer.address)
            else:
                log.warning("worker %s has another tokenizer, and gets no work", worker.id)
        elif status.ping_s < worker.status.ping_s:
            return None
        worker.status, worker.heard_s = status, now_s
        if status.state == "draining" and worker.draining_since_s is None:
            worker.draining_since_s = now_s
        return worker

    def expire(self, now_s: float) -> list[Worker]:
        """Remove and return the workers that have been silent for too long."""
        silent = [w for w in self.workers.values() if now_s - w.heard_s > self._timeout_s]
        for worker in silent:
            del self.workers[worker.id]
            level = logging.INFO if worker.state == "draining" else logging.WARNING
            log.log(level, "worker %s is no longer answering", worker.id)
        for worker in self.workers.values():
            recent = worker.severed_s.items()
            worker.severed_s = {peer: s for peer, s in recent if now_s - s <= self._timeout_s}
        return silent

    def pool(self, role: RoleName) -> list[Worker]:
        return [w for w in self.workers.values() if w.info.role == role and w.compatible]

    def is_full(self, role: RoleName) -> bool:
        states = {worker.state for worker in self.pool(role)}
        return "full" in states and "ready" not in states

    def is_draining(self, role: RoleName) -> bool:
        return {worker.state for worker in self.pool(role)} == {"draining"}

    def shortage(self) -> str | None:
        """Why no request could be served now, if that is so."""
        fingerprints = []
        for role in ROLES:
            serving = [w for w in self.pool(role) if w.state in ("ready", "full")]
            if not serving:
                return f"no {role} worker is ready"
            fingerprints.append({worker.info.fingerprint for worker in serving})
        if not fingerprints[0] & fingerprints[1]:
            return "no prefill worker has the same weights and KV layout as a decode worker"
        return None

    def choose(self, need: Need) -> Pair | None:
        """The least loaded workers that can take a room together."""
        prefills, decodes = self._able("prefill", need), self._able("decode", need)
        home = need.home
        if home and need.choices == 1 and decodes and decodes[0].id == home.decode:
            added = need.known - home.decode_tokens
            if added <= max(SHORT_PIECE_TOKENS, home.decode_tokens):
                return None, decodes[0]
        pool = self.pool("prefill")
        if need.resumed and pool and not any(map(need.fits, pool)):
            # The answer has outgrown the prefill pool, so decode recomputes it.
            return (None, decodes[0]) if decodes else None
        if "decode" not in need.roles:
            return (prefills[0], None) if prefills else None
        for decode in decodes:
            if alike := [w for w in prefills if w.pairs_with(decode)]:
                return _nearest(alike, decode, need), decode
        return None

    def assign(self, worker: Worker, room: int, charge: int, now_s: float) -> None:
        self._turns += 1
        worker.last_turn = self._turns
        worker.confirmed_s[room] = now_s
        worker.charge(room, charge)

    def _able(self, role: RoleName, need: Need) -> list[Worker]:
        able = [
            worker
            for worker in self.pool(role)
            if worker.available
            and need.fingerprint in (None, worker.info.fingerprint)
            and need.fits(worker)
        ]
        return sorted(able, key=lambda w: (*need.rank(w), w.load, w.last_turn))


def _nearest(prefills: list[Worker], decode: Worker, need: Need) -> Worker:
    """The first, unless one that is nearly as good spares the blocks a trip between nodes."""
    best = prefills[0]
    for prefill in prefills if decode.info.node else ():
        nearly = need.rank(prefill) == need.rank(best) and prefill.load <= best.load + NEARBY_TOKENS
        if nearly and prefill.info.node == decode.info.node:
            return prefill
    return best
