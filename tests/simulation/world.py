"""One run: start a cluster, play the scenario, and wait for everything to come to rest."""

import random
from collections import Counter

from kvrelay.frontend.dispatch.prompt import Prompt
from kvrelay.protocol.sampling import Sampling
from tests.simulation.client import Client
from tests.simulation.network import Network
from tests.simulation.processes import TICK_S, Frontend, Worker
from tests.simulation.scenario import UNLIMITED, Request, Scenario
from tests.simulation.timeline import Timeline
from tests.simulation.violation import Violation

PATIENCE_S = 60.0
"""How long the cluster may take to come to rest once the faults have stopped."""
_ROLES = ("prefill", "decode", "frontend")


def simulate(seed):
    """Return counts of what happened, or raise. The same seed always does the same."""
    return World(seed).run()


class World:
    frontend_type = Frontend

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.scenario = Scenario(self.rng)
        self.tally = Counter()
        self.timeline = Timeline()
        self.network = Network(self)
        self.everyone = {}
        """Every process that ever ran, by id."""
        self._clients = []
        self._starts_due = 0

    def run(self):
        scenario = self.scenario
        for role, pool in scenario.capabilities.items():
            for capabilities in pool:
                self._start(role, capabilities)
        for _ in range(scenario.counts["frontend"]):
            self._start("frontend", None)
        excused = ["overloaded"] if scenario.max_waiting < UNLIMITED else []
        if scenario.weather == "storm with few attempts":
            excused.append("attempts_exhausted")
        for request in scenario.requests:
            self.timeline.after(request.at_s, self._submit, request, excused)
        for fault in scenario.faults:
            self.timeline.after(fault.at_s, self._inject, fault)
        ends_s = [request.at_s for request in scenario.requests]
        ends_s += [fault.at_s + fault.lasts_s for fault in scenario.faults]
        # One more round of heartbeats clears any suspicion that the faults have raised.
        self.timeline.run_for(max(*ends_s, scenario.noise.until_s) + TICK_S * scenario.stormy)
        self._come_to_rest()
        self._count()

        self._submit(Request(0, (Prompt((1, 2, 3), Sampling(max_tokens=2)),)), excused=())
        self._come_to_rest()
        frontends = (each for each in self.everyone.values() if each.role == "frontend")
        lost = sum(frontend.core.retry_counts["lost"] for frontend in frontends)
        if lost and not scenario.stormy:
            raise Violation(f"{lost} attempts were spent with no fault to explain them")
        self.tally["events"] = self.timeline.scheduled
        return +self.tally

    def live(self, *roles):
        return [process for process in self.network.routes.values() if process.role in roles]

    def stop(self, process, restart_after_s):
        """End a process. Its successor, if it is to have one, often gets the same address."""
        process.alive = False
        del self.network.routes[process.peer.address or process.id]
        if restart_after_s is not None:
            self._starts_due += 1
            host = process.host if self.rng.random() < 0.7 else None
            self.timeline.after(restart_after_s, self._restart, process, host)

    def _restart(self, process, host):
        self._starts_due -= 1
        self._start(process.role, process.capabilities, host)

    def _start(self, role, capabilities, host=None):
        own_id = f"{role}-{len(self.everyone)}"
        kind = self.frontend_type if role == "frontend" else Worker
        host = host or f"host-of-{own_id}"
        process = self.everyone[own_id] = kind(self, role, host, own_id, capabilities)
        self.network.routes[process.peer.address or own_id] = process

    def _submit(self, request, excused):
        if frontends := self.live("frontend"):
            frontend = self.rng.choice(frontends)
            if self.scenario.mixed and any(each.sampling.grammar for each in request.prompts):
                excused = [*excused, "missing_capability"]  # The capable worker may be away.
            name, limit = str(len(self._clients)), self.scenario.limits.long_rope_after
            self._clients.append(Client(name, request, frontend, excused, limit))
            frontend.handle(frontend.submit, self._clients[-1])

    def _inject(self, fault):
        rng, workers = self.rng, self.live("prefill", "decode")
        anyone = workers * 2 + self.live("frontend")
        if not workers:
            return
        process, worker = rng.choice(anyone), rng.choice(workers)
        match fault.kind:
            case "kill":
                self.stop(process, fault.lasts_s)
            case "freeze":
                process.freeze(fault.lasts_s)
            case "partition":
                others = [other for other in self.live(*_ROLES) if other.role != process.role]
                for other in rng.sample(others, min(len(others), rng.choice((1, 2, 9)))):
                    self.network.partition(process, other, fault.lasts_s)
            case "stall":
                worker.stalled_until_s = self.timeline.now_s + fault.lasts_s
            case "reset":
                if not any(worker.mover.reset(other) for other in workers):
                    return
            case "drain":
                replaced = rng.random() < 0.5
                worker.handle(worker.drain, rng.choice((0, 0.5, PATIENCE_S / 2)), replaced)
                if replaced:
                    self._start(worker.role, worker.capabilities)
        self.tally[f"faults: {fault.kind}"] += 1

    def _come_to_rest(self):
        deadline_s = self.timeline.now_s + PATIENCE_S
        while unrest := self._unrest():
            if self.timeline.now_s > deadline_s:
                raise Violation(f"the cluster never came to rest: {unrest}")
            self.timeline.run_for(TICK_S / 2)

    def _unrest(self):
        for client in self._clients:
            if client.ending is None and client.frontend.alive:
                return f"request {client.id} has not ended"
        if self._starts_due:
            return "a process has yet to start"
        live = {process.id: process for process in self.live(*_ROLES)}
        for process in live.values():
            if leftovers := process.leftovers(live):
                return f"{process.id} has {', '.join(leftovers)}"
        return None

    def _count(self):
        self.tally[f"runs: {self.scenario.weather}"] += 1
        for client in self._clients:
            self.tally[f"requests: {client.ending or 'lost with their frontend'}"] += 1
        for process in self.everyone.values():
            self.tally.update(process.statistics())
