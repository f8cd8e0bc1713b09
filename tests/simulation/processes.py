"""The real cores, driven as their I/O loops drive them, in processes that can freeze and die."""

from collections import deque
from dataclasses import replace

from kvrelay.decode.role import DecodeRole
from kvrelay.frontend.dispatch import dispatcher
from kvrelay.frontend.dispatch.prompt import Home
from kvrelay.frontend.errors import ApiError
from kvrelay.kv.footprint import NO_BLOCK
from kvrelay.prefill.role import PrefillRole
from kvrelay.protocol.actions import Copy, Send
from kvrelay.protocol.messages import Peer, Return, Severed, Submit, WorkerInfo
from kvrelay.worker import core
from kvrelay.worker.pacing import LEAST_BYTES
from tests.simulation import drafts, invariants
from tests.simulation.copier import Copier
from tests.simulation.memory import ShortOfMemory
from tests.simulation.model import VOCAB_SIZE
from tests.simulation.mover import Mover
from tests.simulation.scenario import EVERY_CAPABILITY, UNLIMITED
from tests.simulation.violation import Violation

TICK_S = 0.5
"""Slower than the real heartbeat, since heartbeats are most of what a run costs."""
HEARTBEAT_TIMEOUT_S = 1.5
STEP_TIMEOUT_S = 1.0
RERUN_CHANCE = 0.05
"""The runner runs a step's chunks again after an error, however far they had come."""


class Process:
    def __init__(self, world, role, host, peer, capabilities):
        self.world, self.role, self.host = world, role, host
        self.capabilities = capabilities
        self.peer, self.id = peer, peer.id
        self.alive = True
        self.frozen = False
        self._timeline = world.timeline
        self._backlog = []
        # No two clocks agree, and a clock stands still while its process is frozen.
        self._skew_s = world.rng.uniform(0, 100)

    @property
    def now_s(self):
        return self._timeline.now_s + self._skew_s

    def later(self, delay_s, call, *args):
        self._timeline.after(delay_s, self.handle, call, *args)

    def handle(self, call, *args):
        if self.frozen:
            self._backlog.append((call, args))
        elif self.alive:
            call(*args)
            self.flush()

    def freeze(self, duration_s):
        if not self.frozen:
            self.frozen = True
            self._timeline.after(duration_s, self._thaw, duration_s)

    def _thaw(self, duration_s):
        self.frozen = False
        self._skew_s -= duration_s
        backlog, self._backlog = self._backlog, []
        for call, args in backlog:
            self.handle(call, *args)

    def on_message(self, sender, message):
        understood = self.core.on_message(sender, message, self.now_s)
        # A worker forgets a silent peer, which is then a stranger when it reports a broken link.
        if not understood and not isinstance(message, Severed):
            raise Violation(f"{self.id} could make no sense of {message} from {sender.id}")


class Worker(Process):
    def __init__(self, world, role, host, own_id, capabilities):
        super().__init__(world, role, host, Peer(own_id, f"tcp://{host}"), capabilities)
        scenario = world.scenario
        footprint, blocks = scenario.footprint, scenario.num_blocks[role]
        info = WorkerInfo(
            self.peer,
            role,
            0,
            "weights",
            "words",
            VOCAB_SIZE,
            64,
            footprint.block_size,
            LEAST_BYTES,  # So that a late write slows the next ones to a block at a time.
            blocks,
            "",
            capabilities,
            windows=footprint.windows,
            state_blocks=footprint.state_blocks,
            step_tokens=footprint.step_tokens,
            host_blocks=scenario.host_blocks[role],
        )
        config = core.WorkerConfig(
            scenario.limits,
            scenario.max_waiting,
            HEARTBEAT_TIMEOUT_S,
            STEP_TIMEOUT_S,
            scenario.always_returns,
        )
        self.core = core.WorkerCore(
            info, b"", config, PrefillRole if role == "prefill" else DecodeRole
        )
        self.model = ShortOfMemory(world, blocks, footprint)
        self.mover = Mover(world, self)
        self.copier = Copier(world, self, info.host_blocks)
        self.stalled_until_s = 0.0
        self.draining = self._replaced = False
        self._drain_deadline_s = None
        self._steps = deque()
        self._ever_quarantined = set()
        self.later(world.rng.random() * TICK_S, self._tick)

    def on_message(self, sender, message):
        if isinstance(message, Submit):
            invariants.check_capable(self.core.info, message)
            if self.capabilities is not None and EVERY_CAPABILITY - self.capabilities:
                self.world.tally["rooms on workers that lack a capability"] += 1
        elif isinstance(message, Return):
            invariants.check_can_return(self.core.info)
        super().on_message(sender, message)

    def on_mover(self, event):
        self.core.on_mover(event, self.now_s)

    def probe(self):
        for event in self.mover.probe():
            self.on_mover(event)

    def drain(self, timeout_s, replaced):
        if not self.draining:
            self.draining, self._replaced = True, replaced
            self._drain_deadline_s = self.now_s + timeout_s
            self.core.drain()

    def flush(self):
        while step := self.core.next_step(self.now_s):
            self._steps.append(step)
            if len(self._steps) == 1:
                self._start(step)
            else:
                self.world.tally[f"steps planned ahead on {self.role}"] += 1
            invariants.check_pause(self.core, step)
            invariants.check_windows(self.core)
            drafts.check_room(self.core, step, self._steps)
            self._count(step)
        for action in self.core.take_actions():
            if isinstance(action, Send):
                self.world.network.send(self, action.to, action.message)
            elif isinstance(action, Copy):
                self.copier.do(action)
            else:
                self.mover.do(action)
        self.copier.check(self._steps, self.mover.writes)
        invariants.check_blocks(self.core, self._steps, self.mover.writes)

    def leftovers(self, live_ids):
        draining = ["a drain"] if self.draining else []
        return draining + invariants.worker_leftovers(self.core, live_ids)

    def statistics(self):
        return {
            "preemptions": self.core.scheduler.preemptions,
            "rooms seen in quarantine": len(self._ever_quarantined),
            **{f"returns: {name}": count for name, count in self.core.traffic.returns.items()},
        }

    def _count(self, step):
        tally, footprint = self.world.tally, self.world.scenario.footprint
        if self.role == "decode" and any(len(chunk.draws) > 1 for chunk in step.chunks):
            tally["prompts with several choices computed on decode"] += 1
        for sequence, index in self.core.scheduler._flights._queue[-1].index_of.items():
            chunk = step.chunks[index]
            if 0 < chunk.start == sequence.cached_tokens:
                tally["hits on a saved state"] += bool(chunk.state)
                tally["hits past a window"] += any(footprint.first_read(chunk.start))
            tally["chunks of a prompt that outruns its blocks"] += chunk.blocks[-1] == NO_BLOCK

    def _tick(self):
        self.later(TICK_S, self._tick)
        self.probe()
        self.core.tick(self.now_s)
        self._ever_quarantined.update(invariants.quarantined_rooms(self.core))
        if not self.draining and self.core.restart_reason(self.now_s):
            self.world.tally["restarts asked for"] += 1
            self.drain(timeout_s=1, replaced=False)
        deadline_s = self._drain_deadline_s
        if deadline_s is not None and (not self.core.open_rooms or self.now_s >= deadline_s):
            self._drain_deadline_s = None
            self.core.hand_back()
            self.later(3 * TICK_S, self.world.stop, self, None if self._replaced else 0)

    def _start(self, step):
        """A step touches memory as it starts or as it ends: each exposes other races."""
        rng = self.world.rng
        results = self.model.run(step) if rng.random() < 0.5 else None
        stall_s = max(0, self.stalled_until_s - self._timeline.now_s)
        self.later(stall_s + rng.random() * self.world.scenario.step_s, self._finish, results)

    def _finish(self, results):
        step = self._steps.popleft()
        results = self.model.run(step) if results is None else results
        if self.world.rng.random() < RERUN_CHANCE:
            results = self.model.rerun(step)
        self.core.finish_step(results, self.now_s)
        drafts.check_cache(self.core, self.model.memory)
        drafts.count(self.world.tally, step, results, self.world.scenario.footprint)
        if self._steps:
            self._start(self._steps[0])


class Frontend(Process):
    def __init__(self, world, role, host, own_id, capabilities):
        super().__init__(world, role, host, Peer(own_id), capabilities)
        config = dispatcher.DispatchConfig(
            max_attempts=world.scenario.max_attempts,
            max_pending=UNLIMITED,
            heartbeat_timeout_s=HEARTBEAT_TIMEOUT_S,
            pool_wait_s=UNLIMITED,
            request_timeout_s=UNLIMITED,
            disaggregate=world.scenario.disaggregate,
            tenants=world.scenario.tenants,
            window_tokens=world.scenario.window_tokens,
        )
        self.core = dispatcher.Dispatcher("words", config, lambda: world.rng.getrandbits(63))
        self.later(0, self._tick)

    def submit(self, client):
        prompts = client.request.prompts
        if client.request.has_home:
            ids = ([None, *(w.id for w in self.world.live(role))] for role in ("prefill", "decode"))
            home = Home(*map(self.world.rng.choice, ids))
            prompts = [replace(prompt, home=home) for prompt in prompts]
        try:
            self.core.submit(client.id, prompts, client, self.now_s)
        except ApiError as error:
            client.on_end(error)
        if client.request.leaves_after_s is not None:
            self.later(client.request.leaves_after_s, self.core.release, client.id)

    def flush(self):
        for send in self.core.take_sends():
            self.world.network.send(self, send.to, send.message)
        for event in self.core.take_room_events():
            event.room.request.listener.on_room_event(event)
            if event.state in ("retried", "rerouted"):
                self.world.tally[f"rooms taken back from the path {event.room.route.path}"] += 1
        for request in self.core.take_changed():
            request.listener.on_record(request.record())
            if request.outcome:
                self.later(0, self.core.release, request.id)

    def leftovers(self, live_ids):
        return invariants.dispatcher_leftovers(self.core, live_ids)

    def statistics(self):
        retries = {f"retries: {cause}": count for cause, count in self.core.retry_counts.items()}
        return retries | {f"paths: {path}": count for path, count in self.core.path_counts.items()}

    def _tick(self):
        self.later(TICK_S, self._tick)
        addresses = [worker.peer.address for worker in self.world.live("prefill", "decode")]
        self.core.tick(addresses, self.now_s)
