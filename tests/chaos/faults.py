"""A cluster, and the faults that are done to it."""

import contextlib
import itertools
import random
import signal
import time
from collections import Counter
from dataclasses import dataclass, replace

import psutil
from redis import Redis

from harness.redis_server import fill
from harness.waiting import wait_until
from kvrelay.state import store
from kvrelay.state.responses import LEASE_S

ROLES = ("prefill", "decode")
_DECK = ["kill"] * 6 + ["drain"] * 3 + ["freeze"] * 5 + ["stall"] * 3 + ["redis"] * 3
"""A freeze lasts until the frontend gives the worker up. A stall may end on either side of that."""
_RARE = ["full", "failover", "slow"]
"""Redis is full; Redis fails over; every link slows to `SLOW_BITS_PER_S`."""
_AT_REDIS = ("redis", "failover")
SLOW_BITS_PER_S = 24_000_000
_FRONTEND_DECK = ["kill", "kill", "drain", "freeze"]
"""Every fifth fault hits the frontend that holds the background responses."""
_LONGEST_S = {"freeze": 0.5, "stall": 2.0, "redis": 4.0} | dict.fromkeys(_RARE, 2.0)


@dataclass(frozen=True)
class Fault:
    kind: str
    role: str
    elder: bool
    lasts_s: float


@dataclass(frozen=True)
class Outcome:
    fault: Fault
    at_s: float
    in_flight: int
    retries: int
    """Rooms that were retried or moved, and responses that were taken over."""


def plan(count, seed, *, slow_links=True):
    rare = [kind for kind in _RARE if slow_links or kind != "slow"]
    rng = random.Random(f"faults {seed}")
    # The first four are one of each main kind, so that even a small run has them all.
    kinds = rng.sample(["kill", "drain", "freeze", "redis"], 4) + rare
    while len(kinds) < count:
        kinds += rng.sample(_DECK + rare, len(_DECK + rare))
    # Deaths alternate between the pools, so that one restarts while the other is hit.
    dying = itertools.cycle(reversed(ROLES))
    faults = [
        Fault(kind, next(dying), elder=False, lasts_s=0)
        if kind in ("kill", "drain")
        else Fault(kind, rng.choice(ROLES), rng.random() < 0.5, rng.uniform(0, _LONGEST_S[kind]))
        for kind in kinds[:count]
    ]
    for at, kind in zip(range(4, count, 5), itertools.cycle(_FRONTEND_DECK)):
        faults.insert(at, Fault(kind, "frontend", elder=False, lasts_s=2 * LEASE_S))
    return faults[:count]


class Site:
    """Two frontends, and two workers of each kind.

    One of each pair, the elder, is never ended. A restart would hide what it leaks.
    """

    def __init__(self, cluster, redis, host, model, kv_blocks, block_bytes, host_blocks):
        """`host` is the network namespace that all of it runs in, if there is one."""
        self._cluster, self._managed, self._kv_blocks = cluster, redis, kv_blocks
        self.host = host
        self._block_bytes, self._blocks_used = block_bytes, Counter()
        self._host_cache_gb = host_blocks * block_bytes / 1e9
        # A tiny model's steps are too quick for drafts to pay, so `auto` all but never has any.
        # The elder takes the first, and those that die take the others in turn.
        always = {"speculation": "always"}
        mortal = itertools.cycle([always | {"draft_model": model}, {"speculation": "auto"}])
        self._drafting = itertools.chain([always], mortal)
        self._elders = {role: self._start(role) for role in ROLES}
        self._victims = {role: self._start(role) for role in ROLES}
        self.front = cluster.frontend()
        self.second_front = self._start_frontend()
        self.wait_until_whole()

    def wait_until_whole(self):
        for worker in self._workers():
            self._wait_until_ready(worker)

    def retries(self):
        fronts = self.front, self.second_front
        return int(sum(front.metric("kvrelay_retries_total") for front in fronts))

    def returned_tokens(self):
        """To the prefill worker that lasts."""
        return int(self._elders["prefill"].metric("kvrelay_returned_tokens_total"))

    def drafts(self):
        """Those that the elder decode worker has accepted, and those that it has rejected."""
        names = (f'kvrelay_draft_tokens_total{{outcome="{o}"' for o in ("accepted", "rejected"))
        return [int(self._elders["decode"].metric(name)) for name in names]

    def memory_bytes(self):
        """Without the KV pools, which take their memory only as blocks are first used."""
        for role, worker in self._elders.items():
            if listed := self._listed(worker):
                used = sum(listed["blocks"][state] for state in ("held", "cached", "quarantined"))
                self._blocks_used[role] = max(self._blocks_used[role], used)
        return {
            name: psutil.Process(service.pid).memory_info().rss
            - self._blocks_used[name] * self._block_bytes
            for name, service in {"frontend": self.front.service, **self._elders}.items()
        }

    def suffer(self, fault, clients):
        """Do one fault, and return once every request that it may have touched has ended.

        Else a request could meet three faults in a row, and rightly run out of attempts. A dead
        worker's successor starts up during the faults that follow.
        """
        if fault.role == "frontend":
            return self._suffer_at_frontend(fault, clients)
        worker = self._victims[fault.role]
        if fault.elder or (fault.kind not in ("kill", "drain") and not self._is_ready(worker)):
            worker = self._elders[fault.role]
        if fault.kind not in _AT_REDIS:
            self._wait_until_ready(self._elders[fault.role])
            self._wait_until_ready(worker)
            wait_until(lambda: self._is_busy(worker), f"{fault.role} to have work")
        before, in_flight, at_s = self.retries(), len(clients.in_flight()), time.monotonic()
        # A full Redis rightly refuses background responses, and ends those that run.
        with clients.without_background() if fault.kind == "full" else contextlib.nullcontext():
            getattr(self, f"_{fault.kind}")(fault, worker)
        _outlast(clients)
        return Outcome(fault, at_s, in_flight, self.retries() - before)

    def _suffer_at_frontend(self, fault, clients):
        victim = self.second_front.service

        def has_just_begun():
            followers = (call.follower for call in clients.in_flight())
            return any(f and f.port == victim.port and 0 < len(f.events) < 60 for f in followers)

        wait_until(has_just_begun, "a background response to begin", timeout_s=200)
        before, in_flight, at_s = self._takeovers(), len(clients.in_flight()), time.monotonic()
        if fault.kind == "freeze":
            self._stall(fault, victim)
        else:
            victim.send(signal.SIGKILL if fault.kind == "kill" else signal.SIGTERM)
            wait_until(lambda: victim.process.poll() is not None, "the frontend to exit")
        _outlast(clients)
        if fault.kind != "freeze":
            self.second_front = self._start_frontend()
        return Outcome(fault, at_s, in_flight, self._takeovers() - before)

    def _start_frontend(self):
        """With no time to drain, it hands its responses back."""
        return self._cluster.frontend(drain_timeout_s=0)

    def _takeovers(self):
        return int(self.front.metric("kvrelay_takeovers_total"))

    def _kill(self, fault, worker):
        worker.kill()
        self._victims[fault.role] = self._start(fault.role)
        self._wait_until_missed(worker)

    def _drain(self, fault, worker):
        worker.send(signal.SIGTERM)
        self._victims[fault.role] = self._start(fault.role)
        wait_until(lambda: worker.process.poll() is not None, "the drain to end", timeout_s=200)
        assert worker.process.returncode == 0, f"a drain ended badly:\n{worker.log[-2000:]}"

    def _freeze(self, fault, worker):
        worker.send(signal.SIGSTOP)
        self._wait_until_missed(worker)
        time.sleep(fault.lasts_s)
        worker.send(signal.SIGCONT)

    def _stall(self, fault, worker):
        worker.send(signal.SIGSTOP)
        time.sleep(fault.lasts_s)
        worker.send(signal.SIGCONT)

    def _redis(self, fault, worker):
        # A worker refuses to start without Redis, and nothing here would start it again.
        for starting in self._victims.values():
            starting.wait_for_log("Loading|ready at")
        self._managed.primary.stop()
        time.sleep(fault.lasts_s)
        self._managed.primary.start()

    def _full(self, fault, worker):
        """A worker is forgotten by the frontend and by Redis, and has to be found again."""
        fill(self._managed.primary.url)
        self._freeze(replace(fault, lasts_s=store.LEASE_S + fault.lasts_s), worker)
        self._wait_until_ready(worker)
        assert self.front.metric("kvrelay_redis_full"), "the frontend does not say that it is full"
        fill(self._managed.primary.url, full=False)

    def _failover(self, fault, worker):
        def renewed():
            with Redis.from_url(self._managed.primary.url) as client:
                kinds = [key.split(b":")[2] for key in client.keys(f"{store.PREFIX}*:*")]
            return kinds.count(b"worker") == len(self._workers()) and kinds.count(b"frontend") == 2

        with self._managed.failed_over():
            time.sleep(store.LEASE_S + fault.lasts_s)
            wait_until(renewed, "every lease to be renewed at the new primary", timeout_s=300)

    def _slow(self, fault, worker):
        with self.host.slow(SLOW_BITS_PER_S, loopback=True):
            time.sleep(3 + fault.lasts_s)

    def _start(self, role):
        sizes = {"kv_blocks": self._kv_blocks, "host_cache_gb": self._host_cache_gb}
        drafting = next(self._drafting) if role == "decode" else {}
        return self._cluster.start(role, return_kv="always", **sizes, **drafting)

    def _workers(self):
        return [*self._elders.values(), *self._victims.values()]

    def _listed(self, worker):
        return next((each for each in self.front.workers() if each["pid"] == worker.pid), None)

    def _is_ready(self, worker):
        assert worker.process.poll() is None, f"a worker exited unasked:\n{worker.log[-2000:]}"
        return (listed := self._listed(worker)) and listed["state"] == "ready"

    def _is_busy(self, worker):
        return (listed := self._listed(worker)) and listed["running"]

    def _wait_until_ready(self, worker):
        wait_until(lambda: self._is_ready(worker), "a worker to be ready", timeout_s=300)

    def _wait_until_missed(self, worker):
        wait_until(lambda: not self._listed(worker), "the frontend to miss a worker")


def _outlast(clients):
    touched = clients.in_flight()
    wait_until(lambda: not touched & clients.in_flight(), "the requests to end", timeout_s=200)
