"""The workers that a frontend knows: which are alive, how loaded, and what they hold. Pure."""

import logging
from dataclasses import dataclass, field
from typing import Literal

from kvrelay.frontend.dispatch.cache_map import CacheMap
from kvrelay.kv.footprint import longest_sequence
from kvrelay.protocol import capabilities
from kvrelay.protocol.messages import ROLES, RoleName, Status, WorkerInfo, takes_work

log = logging.getLogger(__name__)

Disaggregate = Literal["auto", "always", "never"]


@dataclass(slots=True)
class LoadByRoom:
    """One kind of load that this frontend's rooms put on a worker."""

    total: int = 0
    by_room: dict[int, int] = field(default_factory=dict)

    def charge(self, room: int, amount: int) -> None:
        """Set a room's part of the total. 0 removes it."""
        self.total += amount - self.by_room.pop(room, 0)
        if amount:
            self.by_room[room] = amount


@dataclass(slots=True, eq=False)
class Worker:
    info: WorkerInfo
    status: Status
    """Its latest heartbeat."""
    heard_s: float
    compatible: bool
    """Whether it has this frontend's tokenizer. If not, it gets no work."""
    capabilities: frozenset[str]
    cache: CacheMap
    shortcuts: CacheMap
    """The prompts that it computed by a shortcut, and that no prefill worker has therefore seen."""
    suspected_s: float = float("-inf")
    """When a room was last taken from it. It gets no new one until it answers a later ping."""
    draining_since_s: float | None = None
    severed_s: dict[str, float] = field(default_factory=dict)
    """The workers that it has said it cannot reach, and when. Entries expire, because trying the
    pair again is what tells the two that one of them must restart."""
    confirmed_s: dict[int, float] = field(default_factory=dict)
    """The rooms that it should have, and when it was last known to have each."""
    prompt_tokens: LoadByRoom = field(default_factory=LoadByRoom)
    """Those that it has yet to compute for this frontend."""
    choices: LoadByRoom = field(default_factory=LoadByRoom)
    last_chosen: int = 0
    """Higher is more recent. Among equal workers, the lowest is chosen."""

    @property
    def id(self) -> str:
        return self.info.peer.id

    @property
    def state(self) -> str:
        return self.status.state if self.compatible else "incompatible"

    @property
    def suspected(self) -> bool:
        return self.status.ping_s < self.suspected_s

    @property
    def available(self) -> bool:
        return self.state == "ready" and not self.suspected

    def pairs_with(self, other: "Worker") -> bool:
        severed = other.id in self.severed_s or self.id in other.severed_s
        return self.info.fingerprint == other.info.fingerprint and not severed

    @property
    def queued_tokens(self) -> int:
        """Prompt tokens that it has yet to compute, for any frontend."""
        return self.prompt_tokens.total + self.status.other_frontends.prompt_tokens

    @property
    def streams(self) -> int:
        """The choices on a decode worker. A room of another frontend counts as one."""
        return self.choices.total + self.status.other_frontends.rooms


class Roster:
    def __init__(
        self, tokenizer: str, timeout_s: float, disaggregate: Disaggregate = "auto"
    ) -> None:
        self._tokenizer = tokenizer
        self._timeout_s = timeout_s
        self.disaggregate = disaggregate
        self.prefill_is_off = False
        """The pools' controller has been told to run no prefill worker."""
        self.workers: dict[str, Worker] = {}
        self._times_chosen = 0

    def update(self, status: Status, now_s: float) -> Worker | None:
        """Take in a heartbeat. None if it is out of date."""
        info = status.info
        worker = self.workers.get(info.peer.id)
        if worker is None:
            if now_s - status.ping_s > self._timeout_s:
                return None
            compatible, offered = info.tokenizer == self._tokenizer, capabilities.of_worker(status)
            cache, shortcuts = CacheMap(info), CacheMap(info)
            worker = Worker(info, status, now_s, compatible, offered, cache, shortcuts)
            self.workers[worker.id] = worker
            if worker.compatible:
                log.info("worker %s joined at %s", worker.id, info.peer.address)
                if len({each.info.fingerprint for each in self.workers.values()}) > 1:
                    message = "the workers' weights or formats differ: %s has %s, fingerprint %s"
                    log.warning(message, worker.id, info.model, info.fingerprint)
            else:
                log.warning("worker %s has another tokenizer, and gets no work", worker.id)
        elif status.ping_s < worker.status.ping_s:
            return None
        worker.status, worker.heard_s = status, now_s
        for hashes in status.other_frontends.prefixes:
            worker.cache.add_hashes(hashes)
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

    def longest_context(self) -> int | None:
        """The most tokens for which every pool in use has a worker. None if no worker is known."""
        pools = map(self.pool, ("decode",) if self.disaggregate == "never" else ROLES)
        return min((max(longest_sequence(w.info) for w in p) for p in pools if p), default=None)

    def is_full(self, role: RoleName) -> bool:
        states = {worker.state for worker in self.pool(role)}
        return "full" in states and "ready" not in states

    def is_draining(self, role: RoleName) -> bool:
        return {worker.state for worker in self.pool(role)} == {"draining"}

    def fingerprints(self, role: RoleName) -> set[str]:
        """Those of the pool's workers that take work."""
        return {worker.info.fingerprint for worker in self.pool(role) if takes_work(worker.state)}

    def does_without_prefill(self, fingerprint: str | None) -> bool:
        """Whether decode workers compute every prompt: for these weights, or with None for any."""
        if self.disaggregate != "auto":
            return self.disaggregate == "never"
        present = self.fingerprints("prefill")
        return fingerprint not in present if fingerprint else not present

    def expects_prefill(self) -> bool:
        """Whether the cluster is meant to have prefill workers, even if it has none now."""
        return self.disaggregate == "always" or (
            self.disaggregate == "auto" and not self.prefill_is_off
        )

    def shortage(self) -> str | None:
        """Why the cluster is not ready, or None if it is."""
        prefills, decodes = self.fingerprints("prefill"), self.fingerprints("decode")
        alone = self.does_without_prefill(None)
        # A draining pool may have been scaled to zero, which the controller has yet to tell us.
        excused = alone and (not self.expects_prefill() or self.is_draining("prefill"))
        if not prefills and not excused:
            carrying_on = ", so decode workers compute the prompts" if alone and decodes else ""
            return f"no prefill worker is ready{carrying_on}"
        if not decodes:
            return "no decode worker is ready"
        if not alone and not prefills & decodes:
            return "no prefill worker has the same weights and KV layout as a decode worker"
        return None

    def note_chosen(self, worker: Worker) -> None:
        self._times_chosen += 1
        worker.last_chosen = self._times_chosen
