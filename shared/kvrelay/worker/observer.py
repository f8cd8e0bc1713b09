"""A worker's logs, spans and histograms, made from what goes into and out of its core.

A room passes through these stages. Each message that marks one may repeat or come late, so a room
only ever moves forward.

    prefill                  queue -> compute -> send
    decode                   expect -> admit -> receive -> generate
    decode, with no handoff  queue -> compute -> generate
"""

import logging
import time
from collections import Counter
from dataclasses import dataclass

from kvrelay.kv.footprint import Footprint
from kvrelay.protocol.actions import Action, Closed, Linked, MoverEvent, Send, Write, Written
from kvrelay.protocol.messages import (
    Grant,
    Message,
    Offer,
    Output,
    PromptResult,
    Started,
    Submit,
    WorkerInfo,
)
from kvrelay.runtime import tracing
from kvrelay.runtime.logs import Field, fields
from kvrelay.runtime.metrics import Durations
from kvrelay.runtime.recent import Recent
from kvrelay.runtime.span import NO_SPAN, Span

log = logging.getLogger(__name__)

_STAGES = {
    "prefill": ("queue", "compute", "send"),
    "decode": ("expect", "admit", "receive", "queue", "compute", "generate"),
}
_KEPT = 16384
"""Bounds the tables. A late Submit for an ended room adds an entry that no close ever removes."""


@dataclass(slots=True)
class _Room:
    names: dict[str, Field]
    span: Span
    stage: str
    stage_span: Span
    since_s: float
    tokens: int


class Observer:
    def __init__(self, info: WorkerInfo, device: str = "cpu") -> None:
        self._info = info
        self._stage_names = _STAGES[info.role]
        self.device = device.partition(":")[0]
        self.stages = {stage: Durations() for stage in self._stage_names}
        self.writes = Durations()
        self.closed: Counter[str] = Counter()
        self.reused_bytes = 0
        self._rooms: Recent[int, _Room] = Recent(_KEPT)
        self._early_offers: Recent[int, None] = Recent(_KEPT)
        self._writes: dict[tuple[int, int], tuple[float, Span]] = {}
        self._transports: Recent[str, str] = Recent(_KEPT)

    def see(self, item: Message | MoverEvent | Action) -> None:
        """A message received, an event from the mover, or an action of the core, as it happens."""
        match item:
            case Send(message=Output(reports=reports)):
                for report in reports:
                    if isinstance(report, Started):
                        self._reach(report.room, "compute")
                    elif isinstance(report, PromptResult):
                        self._reach(report.room, self._stage_names[-1])
            case Send(message=Grant() as grant):
                if self._reach(grant.room, "receive"):
                    tokens = self._rooms[grant.room].tokens
                    reused = Footprint.of(self._info).count_kept(tokens, range(grant.skip))
                    self.reused_bytes += reused * self._info.block_bytes
            case Submit() if item.room not in self._rooms:
                self._open(item)
            case Offer() if item.room in self._rooms:
                self._reach(item.room, "admit")
            case Offer():
                self._early_offers[item.room] = None
            case Write():
                self._start_write(item)
            case Written():
                self._end_write(item)
            case Closed():
                self._close(item)
            case Linked() if item.transport != self._transports.get(item.peer_id, ""):
                self._transports[item.peer_id] = item.transport
                rate = f", at {item.bytes_per_s / 1e9:.3g} GB/s" if item.bytes_per_s else ""
                log.info("linked to %s over %s%s", item.peer_id, item.transport, rate)

    def _open(self, submit: Submit) -> None:
        request, _, index = submit.request.rpartition("-p")
        names: dict[str, Field] = {
            "request": request or None,
            "prompt_index": int(index) if index.isdecimal() and len(index) < 10 else None,
            "room": str(submit.room),
        }
        sizes = {"prompt_tokens": len(submit.prompt), "resumed_tokens": len(submit.generated)}
        # With no trace, the frontend has none to join, or has chosen not to sample this one.
        role = self._info.role
        span = tracing.start(role, submit.trace, names | sizes) if submit.trace else NO_SPAN
        stage = "expect" if role == "decode" and submit.prefill else "queue"
        tokens, now_s = sum(sizes.values()), time.monotonic()
        self._rooms[submit.room] = _Room(names, span, stage, span.child(stage), now_s, tokens)
        if submit.room in self._early_offers:
            del self._early_offers[submit.room]
            self._reach(submit.room, "admit")

    def _reach(self, room_id: int, stage: str) -> bool:
        room, names = self._rooms.get(room_id), self._stage_names
        if room is None or stage not in names[names.index(room.stage) + 1 :]:
            return False
        self._end_stage(room)
        room.stage, room.stage_span = stage, room.span.child(stage)
        return True

    def _end_stage(self, room: _Room) -> None:
        now_s = time.monotonic()
        self.stages[room.stage].add(now_s - room.since_s)
        room.since_s = now_s
        room.stage_span.end()

    def _close(self, closed: Closed) -> None:
        failure = closed.failure
        outcome = failure.kind if failure else "ended"
        self.closed[outcome] += 1
        room = self._rooms.pop(closed.room, None)
        if room is None:
            return
        self._end_stage(room)
        room.span.end({"outcome": outcome}, failure.reason if failure else None)
        extra = fields(**room.names, stage=room.stage, trace_id=room.span.trace_id)
        if failure:
            level = logging.INFO if failure.kind == "declined" else logging.WARNING
            log.log(level, "gave up a room: %s", failure.reason, extra=extra)
        else:
            log.debug("closed a room", extra=extra)

    def _start_write(self, write: Write) -> None:
        parent = room.span if (room := self._rooms.get(write.room)) else NO_SPAN
        size = len(write.sources) * self._info.block_bytes
        span = parent.child("kv_write", {"peer": write.peer_id, "bytes": size})
        self._writes[write.room, write.index] = time.monotonic(), span

    def _end_write(self, written: Written) -> None:
        started_s, span = self._writes.pop((written.room, written.index))
        if written.ok:
            self.writes.add(time.monotonic() - started_s)
        span.end(error=None if written.ok else "the write failed")
