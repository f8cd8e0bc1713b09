"""A worker's logic, with no I/O and no clock: events go in, steps and actions come out.

The core accepts rooms, answers heartbeats and drives the scheduler. What happens to a room between
its steps is up to the role, prefill or decode.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain

from msgspec.structs import astuple, replace

from kvrelay.kv.footprint import Footprint, fits
from kvrelay.kv.pool import BlockPool
from kvrelay.protocol.actions import Action, Copied, Gone, Linked, MoverEvent, Outbox, Refused
from kvrelay.protocol.handoff import REPEAT_S
from kvrelay.protocol.messages import (
    Abort,
    Blocks,
    Drain,
    Failure,
    Greeting,
    Load,
    Message,
    OtherFrontends,
    Output,
    Peer,
    Ping,
    Return,
    Severed,
    Started,
    Status,
    Submit,
    WorkerInfo,
    WorkerState,
)
from kvrelay.runtime.recent import Recent
from kvrelay.scheduling.scheduler import Limits, Scheduler
from kvrelay.scheduling.step import ChunkResult, Step
from kvrelay.worker.peers import Peers
from kvrelay.worker.prefix_feed import PrefixFeed
from kvrelay.worker.role import Engine, Role, Traffic

TOMBSTONES = 16384
"""How many ended rooms are remembered, so that a late message cannot start one again."""
FRONTEND_PATIENCE = 2
"""Heartbeat timeouts after which a silent frontend's rooms are dropped. It is generous, since no
client waits for this, and a mistake costs a recompute."""
QUARANTINE_SHARE = 0.5
QUARANTINE_PATIENCE_S = 30.0
"""A worker asks to be restarted once more than that share has been quarantined for this long."""


@dataclass(frozen=True, slots=True)
class WorkerConfig:
    limits: Limits
    max_waiting: int
    heartbeat_timeout_s: float
    step_timeout_s: float
    always_returns: bool = False


class WorkerCore:
    def __init__(
        self, info: WorkerInfo, agent: bytes, config: WorkerConfig, role: Callable[[Engine], Role]
    ) -> None:
        self.info = info
        self._config = config
        self._outbox = Outbox()
        # Prefill has no streams, so planning prompts early or restarting it pauses no answer.
        streamless = info.role == "prefill"
        self.scheduler = Scheduler(
            BlockPool(info.num_blocks),
            Footprint.of(info),
            config.limits,
            prompts_ahead=streamless,
            host_blocks=info.host_blocks,
        )
        greeting = Greeting(info.fingerprint, agent)
        self._peers = Peers(greeting, config.heartbeat_timeout_s, self._outbox, restarts=streamless)
        self._prefix_feed = PrefixFeed(info)
        self._owners: dict[int, Peer] = {}
        """The open rooms, and the frontend of each."""
        self.traffic = Traffic()
        self._engine = Engine(
            info,
            self.scheduler,
            self._outbox,
            self._peers,
            self.traffic,
            self._owners,
            Recent(TOMBSTONES),
            config.always_returns,
        )
        self._role = role(self._engine)
        self._frontends_heard_s: dict[Peer, float] = {}
        self._repeated_s = 0.0
        self._step_started_s: float | None = None
        """When the step that is running began. None if none is."""
        self._copy_started_s: float | None = None
        """The same for the host tier's copy."""
        self._quarantine_hurts_since_s: float | None = None
        self._draining = self._handed_back = False
        self._stuck = False

    # Events.

    def on_message(self, sender: Peer, message: Message, now_s: float) -> bool:
        """False if the message makes no sense here."""
        match message:
            case Ping():
                self._frontends_heard_s[sender] = now_s
                rooms = tuple(room for room, owner in self._owners.items() if owner == sender)
                others = (
                    self._other_frontends(sender, len(rooms))
                    if message.routes
                    else OtherFrontends()
                )
                status = Status(message.sent_s, self.info, self.state, self.load(), rooms, others)
                self._outbox.send(sender, status)
            case Submit():
                self._frontends_heard_s[sender] = now_s
                self._on_submit(sender, message, now_s)
            case Abort():
                self._on_abort(message)
            case Drain():
                self.drain()
            case Greeting():
                return self._peers.on_greeting(sender, message, now_s)
            case Severed():
                return self._peers.on_severed(sender)
            case Output() | Status():
                return False
            case _ if isinstance(message, Return):
                return self._role.on_return(sender, message, now_s)
            case _:
                return self._role.on_handoff(sender, message, now_s)
        return True

    def on_mover(self, event: MoverEvent, now_s: float) -> None:
        match event:
            case Linked():
                self._peers.on_linked(event, now_s)
                self._role.on_linked(event.peer_id)
            case Refused():
                self._role.on_peer_lost(event.peer_id, event.reason, gone=False)
            case Gone():
                self._peers.on_gone(event.peer_id)
                reason = f"NIXL lost its connection to worker {event.peer_id}"
                self._role.on_peer_lost(event.peer_id, reason, gone=event.disconnected)
                # With the link closed from this side, no evidence can come to free such blocks.
                self._peers.severed |= not event.disconnected and self.load().blocks.quarantined > 0
            case _:
                self._role.on_transfer(event, now_s)

    def on_copied(self, event: Copied, now_s: float) -> None:
        self.scheduler.finish_copy(event.index)
        self._copy_started_s = now_s if self.scheduler.tier.busy else None

    def tick(self, now_s: float) -> None:
        for peer_id, reason in self._peers.tick(now_s).items():
            self._role.on_peer_lost(peer_id, reason, gone=False)
        for frontend, heard_s in list(self._frontends_heard_s.items()):
            if now_s - heard_s > FRONTEND_PATIENCE * self._config.heartbeat_timeout_s:
                del self._frontends_heard_s[frontend]
                self._prefix_feed.forget(frontend)
                for room in [room for room, owner in self._owners.items() if owner == frontend]:
                    self._role.end(room, Failure(room, "lost", "the frontend fell silent"))
        if now_s - self._repeated_s >= REPEAT_S:
            self._repeated_s = now_s
            self._role.repeat(now_s)
        started_s = self._step_started_s
        self._stuck = started_s is not None and now_s - started_s > self._config.step_timeout_s
        if not self._quarantine_hurts():
            self._quarantine_hurts_since_s = None
        elif self._quarantine_hurts_since_s is None:
            self._quarantine_hurts_since_s = now_s

    def drain(self) -> None:
        """Ask for no more rooms. Frontends move the open ones if they have somewhere to."""
        self._draining = True

    def hand_back(self) -> None:
        """End a drain: decline every open room, so that its frontend moves it at no cost."""
        self._handed_back = True
        for room in list(self._owners):
            self._role.end(room, Failure(room, "declined", "the worker is shutting down"))

    # Steps and actions.

    def next_step(self, now_s: float) -> Step | None:
        """After every event, call until there is none. Steps must run and finish in order."""
        step, admitted = self.scheduler.schedule()
        for sequence in admitted:
            if not sequence.prompt_done:
                room = sequence.submit.room
                self._outbox.report(self._owners[room], Started(room))
            self._role.on_admitted(sequence)
        if step and self._step_started_s is None:
            self._step_started_s = now_s
        self._role.advance(now_s)
        self._start_copies(now_s)
        return step

    def finish_step(self, results: list[ChunkResult], now_s: float) -> None:
        """Take the results of the oldest step in flight."""
        assert self._step_started_s is not None
        self.scheduler.work.busy_s += now_s - self._step_started_s
        wanted = self.scheduler.complete(results, now_s)
        self._step_started_s, self._stuck = now_s if self.scheduler.busy else None, False
        for sequence, result in wanted:
            room = sequence.submit.room
            if room not in self._owners:
                continue  # Another of its choices has just failed.
            if result.error is None:
                self._role.on_result(sequence, result)
            else:
                self._role.end(
                    room, Failure(room, "lost" if result.retry else "error", result.error)
                )

    def take_actions(self) -> list[Action]:
        return self._outbox.take()

    # Questions.

    @property
    def state(self) -> WorkerState:
        if self._stuck:
            return "stuck"
        if self._draining:
            return "draining"
        return "full" if self._waiting() >= self._max_waiting() else "ready"

    @property
    def open_rooms(self) -> int:
        return len(self._owners)

    def load(self) -> Load:
        pool, traffic, size = self.scheduler.pool, self.traffic, self.info.block_bytes
        quarantined = len(set(self._role.quarantined()))
        admitted = len(self.scheduler.running) + len(self.scheduler.copying)
        return Load(
            running=admitted + self._role.transferring(),
            waiting=self._waiting(),
            kv_bytes_sent=traffic.blocks_sent * size,
            kv_bytes_received=traffic.blocks_received * size,
            blocks=Blocks(
                pool.total, pool.total - pool.free - quarantined, pool.cached, quarantined
            ),
            queued_tokens=self.scheduler.queued_tokens(),
            work=replace(self.scheduler.work),
            links=self._peers.links(),
            max_running=self.scheduler.max_seqs,
            step_prompt_tokens=self.scheduler.max_prompt_tokens,
            max_waiting=self._max_waiting(),
            host_cache=self.scheduler.tier.usage(),
        )

    def restart_reason(self, now_s: float) -> str | None:
        """What is wrong with this worker that only a restart can mend, if anything."""
        if self._peers.severed:
            return "NIXL's connection to a live worker broke"
        since_s = self._quarantine_hurts_since_s
        if since_s is not None and now_s - since_s > QUARANTINE_PATIENCE_S:
            return "too many blocks are quarantined for workers that have vanished"
        started_s = self._copy_started_s
        if started_s is not None and now_s - started_s > self._config.step_timeout_s:
            return "a copy to or from the host tier is stuck"
        return None

    def _start_copies(self, now_s: float) -> None:
        """After the step and the grants, which have the first pick of the free blocks."""
        tier = self.scheduler.tier
        tier.keep_headroom(spare=self.scheduler.seats.held.total * self.scheduler.footprint.groups)
        for copy in tier.take_copies():
            self._outbox.do(copy)
            if self._copy_started_s is None:
                self._copy_started_s = now_s

    def _other_frontends(self, frontend: Peer, own_rooms: int) -> OtherFrontends:
        rooms = len(self._owners) - own_rooms
        prompts = self.scheduler.prompts() if rooms else ()
        tokens = sum(each.backlog for each in prompts if self._owners[each.submit.room] != frontend)
        return OtherFrontends(rooms, tokens, self._prefix_feed.take(frontend))

    def _waiting(self) -> int:
        return len(self.scheduler.waiting) + self._role.waiting()

    def _max_waiting(self) -> int:
        """Preempted streams take no places, or one request's choices could fill the queue."""
        return self._config.max_waiting + len(self.scheduler.resuming)

    def _quarantine_hurts(self) -> bool:
        """Whether quarantined blocks are too much of the pool, or are all that rooms wait for."""
        load = self.load()
        wanting = bool(self.scheduler.waiting) or self._role.wants_blocks()
        starved = load.blocks.quarantined > 0 and wanting and load.running == 0
        return starved or load.blocks.quarantined > QUARANTINE_SHARE * load.blocks.total

    def _accepts(self, submit: Submit) -> bool:
        if self.state != "draining" or self._handed_back:
            return self.state == "ready"
        # The frontend sent this before it learnt of the drain. Prefill's first token may already
        # bind the answer to these weights, and in a rollout no other worker may have them.
        begun_elsewhere = submit.prefill not in (None, self.info.peer)
        return begun_elsewhere and self._waiting() < self._max_waiting()

    def _on_submit(self, frontend: Peer, submit: Submit, now_s: float) -> None:
        room = submit.room
        if room in self._owners or room in self._engine.tombstones:
            return
        self._owners[room] = frontend
        other = submit.decode if submit.prefill == self.info.peer else submit.prefill
        if problem := _problem_with(submit, self.info):
            self._engine.close_room(room, Failure(room, "error", problem))
        elif not self._accepts(submit):
            self._engine.close_room(room, Failure(room, "declined", f"the worker is {self.state}"))
        elif other and not self._peers.track(other, now_s):
            self._engine.close_room(
                room, Failure(room, "declined", f"worker {other.id} is gone", other.id)
            )
        else:
            self._role.on_submit(submit, now_s)
            if room in self._owners:
                self.scheduler.work.rooms += 1
                self._prefix_feed.add(frontend, submit)

    def _on_abort(self, abort: Abort) -> None:
        if abort.room not in self._owners:
            if abort.choice is None and abort.room not in self._engine.tombstones:
                self._engine.close_room(abort.room)
        elif abort.choice is None:
            self._role.end(abort.room)
        else:
            self._role.cancel_choice(abort.room, abort.choice)


def _problem_with(submit: Submit, info: WorkerInfo) -> str | None:
    """Frontends check all this. A worker checks again what could otherwise bring it down."""
    sampling = submit.sampling
    known_tokens = len(submit.prompt) + len(submit.generated)
    max_new_tokens = sampling.max_tokens - len(submit.generated)
    biased = [token_id for token_id, _ in sampling.logit_bias]
    masked = sampling.stop_token_ids if sampling.min_tokens else ()
    numbers = [*astuple(sampling), *(bias for _, bias in sampling.logit_bias)]
    if getattr(submit, info.role) != info.peer:
        return "the request names another worker"
    if (
        max(chain(submit.prompt, submit.generated, submit.prediction, biased, masked))
        >= info.vocab_size
    ):
        return "a token id is outside the vocabulary"
    if any(isinstance(number, float) and not math.isfinite(number) for number in numbers):
        return "a sampling parameter is not finite"
    if len(set(submit.choices)) != len(submit.choices):
        return "a choice is named twice"
    if submit.prefill and submit.decode and max_new_tokens <= 1:
        return "nothing would be left to do after the handoff"
    if not fits(info, known_tokens, max_new_tokens, len(submit.choices)):
        return "the request does not fit this worker's context length or KV pool"
    return None
