"""A cluster of the old release, whose processes are replaced as a Deployment replaces pods."""

import contextlib
import itertools
import os
import signal
import sys
import threading
from collections import Counter, deque

from harness.waiting import wait_until

APART = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
"""An environment in which each Python finds only its own kvrelay."""

_KV_BLOCKS = 2048
_SHORT_DRAIN_S = 0.1
"""Of the second worker of each pool. Its streams must then resume on another, a new one."""
_EXIT_TIMEOUT_S = 120


class Balancer:
    """Hands out the frontends that are in service, in turn."""

    def __init__(self, frontends):
        self.frontends = list(frontends)
        self.decoded_request_ids = deque()
        """Of answered requests that had one choice, and more tokens than prefill draws."""
        self._lock, self._turns, self._users = threading.Lock(), itertools.count(), Counter()

    @contextlib.contextmanager
    def frontend(self):
        """Hold it until the reply has begun. From then on its drain must see the reply through."""
        with self._lock:
            frontend = self.frontends[next(self._turns) % len(self.frontends)]
            self._users[frontend] += 1
        try:
            yield frontend
        finally:
            with self._lock:
                self._users[frontend] -= 1

    def swap(self, old, new):
        with self._lock:
            self.frontends[self.frontends.index(old)] = new
        wait_until(lambda: not self._users[old], "the last replies of a frontend to begin")


class Rollout:
    """Two frontends and two workers of each kind."""

    def __init__(self, cluster, old_python):
        self._cluster = cluster
        self._pythons = {"old": old_python, "new": sys.executable}
        self.releases = {}
        """Worker id -> "old" or "new"."""
        self.exit_codes = []
        self._moved_by_ended_frontends = 0
        self._old = {
            role: [self._worker(role, "old"), self._worker(role, "old", _SHORT_DRAIN_S)]
            for role in ("prefill", "decode")
        }
        self._old["frontend"] = [self._frontend("old"), self._frontend("old")]
        self.balancer = Balancer(self._old["frontend"])
        self.releases |= {each.id: "old" for each in self._old["prefill"] + self._old["decode"]}
        self._wait_for_pools(2, 2)

    @property
    def rooms_moved(self):
        return self._moved_by_ended_frontends + sum(map(_moved, self.balancer.frontends))

    def replace(self, command):
        """Start a new process, wait until it serves, and then drain an old one of its kind."""
        old = self._old[command].pop(0)
        if command == "frontend":
            new = self._frontend("new")
            new.wait_for_pools(2, 2)
            self.balancer.swap(old, new)
            self._moved_by_ended_frontends += _moved(old)
            old = old.service
        else:
            self.releases[self._worker(command, "new").id] = "new"
            self._wait_for_pools(**{"prefill": 2, "decode": 2, command: 3})
        old.send(signal.SIGTERM)
        self.exit_codes.append(old.process.wait(_EXIT_TIMEOUT_S))
        self._wait_for_pools(2, 2)

    def _wait_for_pools(self, prefill, decode):
        for frontend in self.balancer.frontends:
            frontend.wait_for_pools(prefill, decode)

    def _worker(self, role, release, drain_timeout_s=None):
        options = {"kv_blocks": _KV_BLOCKS, "drain_timeout_s": drain_timeout_s}
        return self._cluster.start(role, **self._launch(release), **options)

    def _frontend(self, release):
        return self._cluster.frontend(**self._launch(release))

    def _launch(self, release):
        # -P and an empty PYTHONPATH keep this checkout off the old release's import path.
        program = [self._pythons[release], "-P", "-m", "kvrelay.cli"]
        return {"program": program, "env": {"PYTHONPATH": ""}}


def _moved(frontend):
    return round(frontend.metric('kvrelay_retries_total{cause="moved"}'))
