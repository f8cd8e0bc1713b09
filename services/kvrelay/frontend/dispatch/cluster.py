"""The frontend's view of the cluster: the pure dispatcher, wired to ZeroMQ, Redis and the clock.

Every call into the dispatcher is followed by `_flush`, which carries out what it has decided.
"""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Sequence
from typing import Any

import msgspec
from prometheus_client import generate_latest

from kvrelay.frontend.dispatch.dispatcher import DispatchConfig, Dispatcher
from kvrelay.frontend.dispatch.prompt import Listener, Prompt
from kvrelay.frontend.dispatch.records import RecordKeeper
from kvrelay.frontend.dispatch.request import Request
from kvrelay.frontend.dispatch.roster import Worker
from kvrelay.frontend.errors import ApiError
from kvrelay.frontend.telemetry.absences import Absences
from kvrelay.frontend.telemetry.metrics import FrontendMetrics
from kvrelay.frontend.telemetry.observer import Observer
from kvrelay.frontend.telemetry.pressure import WINDOW_S, Pressure
from kvrelay.frontend.telemetry.trends import Trends
from kvrelay.kv.footprint import longest_sequence
from kvrelay.protocol import capabilities
from kvrelay.protocol.messages import ROLES, Drain, Message, Peer, RoleName
from kvrelay.runtime.clock import HEARTBEAT_S, AwakeClock
from kvrelay.runtime.metrics import new_registry
from kvrelay.runtime.settings import FrontendSettings
from kvrelay.state.pools import FolderScalingStore, RedisScalingStore, ScalingStore
from kvrelay.state.records import RequestRecord
from kvrelay.state.store import Store, StoreError
from kvrelay.transport.channel import Channel


class Cluster:
    def __init__(
        self, own_id: str, settings: FrontendSettings, tokenizer: str, store: Store | None
    ) -> None:
        config = DispatchConfig(
            max_attempts=settings.max_attempts,
            max_pending=settings.max_pending,
            heartbeat_timeout_s=settings.heartbeat_timeout_s,
            pool_wait_s=settings.pool_wait_s,
            request_timeout_s=settings.request_timeout_s,
            disaggregate=settings.disaggregate,
            tenants=tuple(settings.tenants.values()),
        )
        self._clock = AwakeClock()
        self._dispatcher = Dispatcher(tokenizer, config, lambda: secrets.randbits(63))
        self._channel = Channel(own_id, settings.cluster_secret, self._on_message)
        self._records = RecordKeeper(
            own_id, store, self._dispatcher.requests, self._abort_own, self.not_ready
        )
        self._static_addresses = settings.worker_address
        self._embedded = FolderScalingStore.inherited()
        self._scaling_store: ScalingStore | None = (
            RedisScalingStore(store) if store else self._embedded
        )
        self._unplaced: dict[Request, asyncio.Event] = {}
        """The requests whose `submit` waits for a first room to be placed."""
        self._observer, self._pressure, self._trends = Observer(), Pressure(), Trends()
        self._absences = Absences()
        self.stats = self._observer.stats
        self._registry = new_registry(own_id)
        self._registry.register(self._channel.dropped_metric())
        redis = (lambda: (self._records.reachable, store.full)) if store else None
        self._registry.register(
            FrontendMetrics(self.stats, self._dispatcher, self._pressure, redis)
        )

    async def run(self) -> None:
        """Keep in touch with workers and with Redis until cancelled."""
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._channel.run())
                tasks.create_task(self._records.run())
                if self._scaling_store:
                    tasks.create_task(self._learn_if_prefill_is_off(self._scaling_store))
                while True:
                    addresses = [*self._static_addresses, *self._records.worker_addresses]
                    addresses += await self._embedded.worker_addresses() if self._embedded else []
                    self._dispatcher.tick(addresses, self._clock.beat())
                    self._flush()
                    self._sample()
                    await asyncio.sleep(HEARTBEAT_S)
        finally:
            await self._records.close()

    async def submit(
        self, request_id: str, prompts: Sequence[Prompt], listener: Listener, traceparent: str = ""
    ) -> None:
        """Return once the request is on workers. Whatever happens, `release` must follow."""
        # The timer is a Listener too: it notes each token's time, and passes the token on.
        timer = self._observer.begin(request_id, prompts, listener, traceparent)
        try:
            request = self._dispatcher.submit(
                request_id, prompts, timer, self._clock.now_s(), trace=timer.span.traceparent
            )
        except ApiError as error:
            self._observer.refused(request_id, timer, error)
            raise
        self._observer.accepted(request, timer)
        placed = self._unplaced[request] = asyncio.Event()
        self._flush()
        try:
            await placed.wait()
        finally:
            del self._unplaced[request]
        if request.error:
            raise request.error

    def release(self, request_id: str) -> None:
        """The response is over. A request that is still running is aborted."""
        self._dispatcher.release(request_id)
        self._flush()

    def max_tokens_that_fit(self, prompt_len: int) -> int | None:
        """The longest answer that some decode worker has blocks for. None if none is known."""
        infos = [worker.info for worker in self._dispatcher.roster.pool("decode")]
        longest = [longest_sequence(info) for info in infos]
        return max(1, max(longest) - prompt_len) if longest else None

    def longest_context(self) -> int | None:
        return self._dispatcher.roster.longest_context()

    def fingerprint(self, request_id: str) -> str | None:
        """That of a running request's workers."""
        return self._dispatcher.requests[request_id].fingerprint

    async def describe(self, request_id: str) -> RequestRecord | None:
        return await self._records.read(request_id)

    async def abort(self, request_id: str) -> RequestRecord | None:
        return await self._records.abort(request_id)

    def workers(self) -> list[dict[str, Any]]:
        return [
            {
                "id": worker.id,
                "role": worker.info.role,
                "pid": worker.info.pid,
                "state": worker.state,
                "node": worker.info.node,
                "model": worker.info.model,
                "revision": worker.info.revision,
                "fingerprint": worker.info.fingerprint,
                "capabilities": sorted(worker.capabilities),
                **msgspec.to_builtins(worker.status.load),
            }
            for worker in self._dispatcher.roster.workers.values()
        ]

    def worker(self, worker_id: str) -> Worker | None:
        return self._dispatcher.roster.workers.get(worker_id)

    def drain(self, worker: Worker) -> None:
        if capabilities.DRAIN not in worker.capabilities:
            message = f"Worker {worker.id} is too old to be drained from here: send it SIGTERM."
            raise ApiError(409, message, code="missing_capability")
        self._channel.send(worker.info.peer, Drain())

    async def overview(self) -> dict[str, Any]:
        """All that the page shows."""
        desired = await self._desired_sizes()
        now_s, pressure = time.monotonic(), self._pressure
        return {
            "frontend": self._channel.peer.id,
            "not_ready": self.not_ready(),
            "bottlenecks": pressure.bottlenecks(),
            "waited_for": pressure.waited_for(),
            "expects_prefill": self._dispatcher.roster.expects_prefill(),
            **self._absences.view(desired, now_s),
            "window_s": WINDOW_S,
            "pools": {role: pressure.pool(role) for role in ROLES},
            "workers": [each | {"pace": pressure.pace(each["id"])} for each in self.workers()],
            "requests": self.stats.requests,
            "retries": self._dispatcher.retry_counts.total(),
            "trends": self._trends.view(now_s),
            "subrequests": self._observer.timeline.rows(now_s),
        }

    def not_ready(self) -> str | None:
        return self._dispatcher.roster.shortage()

    def metrics(self) -> bytes:
        return generate_latest(self._registry)

    def abort_all(self, reason: str) -> None:
        for request_id in list(self._dispatcher.requests):
            self._dispatcher.abort(request_id, reason)
        self._flush()

    async def _desired_sizes(self) -> dict[RoleName, int | None]:
        """Empty if there is no controller, or if Redis would keep the page waiting."""
        report = None
        if self._scaling_store and self._records.reachable:
            with contextlib.suppress(StoreError):
                report = await self._scaling_store.read()
        return {role: pool.desired for role, pool in report.pools.items()} if report else {}

    async def _learn_if_prefill_is_off(self, scaling_store: ScalingStore) -> None:
        """Follow whether prefill was scaled to zero. Without a report, the last answer stands."""
        roster = self._dispatcher.roster
        while True:
            with contextlib.suppress(StoreError):
                # While the pool has workers and is meant to, the answer changes nothing.
                irrelevant = roster.fingerprints("prefill") and not roster.prefill_is_off
                report = None if irrelevant else await scaling_store.read()
                if report and (desired := report.pools["prefill"].desired) is not None:
                    roster.prefill_is_off = desired == 0
            await asyncio.sleep(2 * HEARTBEAT_S)

    def _abort_own(self, request_id: str) -> None:
        self._dispatcher.abort(request_id, "it was deleted")
        self._flush()

    def _on_message(self, sender: Peer, message: Message) -> bool:
        understood = self._dispatcher.on_message(sender, message, self._clock.now_s())
        self._flush()
        return understood

    def _sample(self) -> None:
        now_s = time.monotonic()
        workers = self._dispatcher.roster.workers.values()
        self._pressure.sample((worker for worker in workers if worker.compatible), now_s)
        self._absences.sample(workers, now_s)
        self._trends.sample(self.stats, now_s)

    def _flush(self) -> None:
        for send in self._dispatcher.take_sends():
            self._channel.send(send.to, send.message)
        for event in self._dispatcher.take_room_events():
            self._observer.on_room_event(event)
            event.room.subrequest.remember(event, time.monotonic())
        for request in self._dispatcher.take_changed():
            self._records.note(request)
            if request.outcome:
                self._observer.ended(request)
            if request in self._unplaced and (request.placed or request.outcome):
                self._unplaced[request].set()
