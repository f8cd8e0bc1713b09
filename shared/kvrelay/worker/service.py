"""A worker process: start, stay registered, and drain when told to or when beyond repair."""

import asyncio
import contextlib
import gc
import logging
import os
import socket
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import uvloop

from kvrelay.protocol.messages import RoleName
from kvrelay.runtime.clock import HEARTBEAT_S
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.garbage import uncollected
from kvrelay.runtime.http import HttpServer, listen
from kvrelay.runtime.process import begin, leave, resolve, stop_signal
from kvrelay.runtime.settings import WorkerSettings
from kvrelay.state.store import LEASE_S, Store, StoreError
from kvrelay.worker.probes import probe_app
from kvrelay.worker.ranks.wire import RankError
from kvrelay.worker.role import Engine, Role

if TYPE_CHECKING:
    from kvrelay.worker.loop import WorkerLoop

log = logging.getLogger(__name__)

EXIT_FOR_RESTART = 75
_DRAIN_NOTICE_S = 3 * HEARTBEAT_S
"""Long enough for every frontend to ping once more, and so to learn that this is a drain."""


def serve_worker(
    role_name: RoleName,
    role: Callable[[Engine], Role],
    settings: WorkerSettings,
    max_prompt_tokens: int,
) -> None:
    own_id = begin(role_name, settings)
    if not settings.redis_url and not settings.control_port:
        raise StartupError("a worker needs --redis-url, or a fixed --control-port to be found at")
    listener = listen(settings.host, settings.port)
    advertise_host = _advertise_host(settings)
    _configure_ucx(settings.host)

    async def serve() -> None:
        store = await Store.connect(settings.redis_url) if settings.redis_url else None
        # Importing torch takes seconds, so it comes after every check that can fail without it.
        with uncollected():
            from kvrelay.worker.loop import WorkerLoop

        worker = WorkerLoop(own_id, role_name, role, settings, advertise_host, max_prompt_tokens)
        # The compute thread takes the GIL back after every kernel, and should not wait long.
        sys.setswitchinterval(0.001)
        gc.freeze()
        gc.set_threshold(50_000)  # Young collections are a large part of the host's work in a step.
        code = 1
        try:
            code = await _work(worker, settings, store, listener)
        except* RankError as group:
            log.error("exiting to be restarted: %s", _first(group))
        except* Exception:
            log.exception("the worker has failed")
        worker.ranks.close()
        # An orderly exit would free the KV pool under threads that may still be using it.
        leave(code)

    uvloop.run(serve())


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def _advertise_host(settings: WorkerSettings) -> str:
    address = resolve(settings.host)
    if address.is_unspecified and not settings.advertise_host:
        return str(resolve(socket.gethostname()))
    return settings.advertise_host or str(address)


def _configure_ucx(host: str) -> None:
    # NIXL logs every expected disconnect as an error. The mover reports those that matter.
    os.environ.setdefault("NIXL_LOG_LEVEL", "FATAL")
    address = resolve(host)
    if address.is_loopback:
        os.environ.setdefault("UCX_NET_DEVICES", "lo")


async def _work(
    worker: "WorkerLoop", settings: WorkerSettings, store: Store | None, listener: socket.socket
) -> int:
    stop = stop_signal()
    server = HttpServer(probe_app(worker.core, worker.channel, worker.observer), listener)
    info = worker.core.info
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(worker.run()), group.create_task(server.run())]
        if store:
            tasks.append(
                group.create_task(_stay_registered(store, info.peer.id, info.peer.address))
            )
        log.info(
            "ready at %s with probes on port %d: %s, %d KV blocks",
            *(info.peer.address, server.port, worker.runner.model.description, info.num_blocks),
        )
        if info.host_blocks:
            log.info("the host tier holds %d more blocks", info.host_blocks)
        code = await _wait_for_end(worker, settings, store, stop)
        await _drain(worker, settings.drain_timeout_s)
        for task in tasks:
            task.cancel()
    return code


async def _stay_registered(store: Store, worker_id: str, address: str) -> None:
    reachable = True
    while True:
        try:
            await store.renew_worker(worker_id, address)
            reachable = True
        except StoreError as error:
            if reachable:
                log.warning("%s; going on without it", error)
            reachable = False
        await asyncio.sleep(LEASE_S / 3)


async def _wait_for_end(
    worker: "WorkerLoop", settings: WorkerSettings, store: Store | None, stop: asyncio.Event
) -> int:
    """Return the exit code once there is a reason to stop."""
    core, not_stuck_s = worker.core, worker.clock.now_s()
    while True:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(stop.wait(), 1)
            return 0
        if core.state == "draining":  # A frontend has passed on `kvrelay drain`.
            return 0
        now_s = worker.clock.now_s()
        not_stuck_s = not_stuck_s if core.state == "stuck" else now_s
        if now_s - not_stuck_s > settings.step_timeout_s:
            log.error("exiting to be restarted: a step is stuck")
            return EXIT_FOR_RESTART
        if reason := core.restart_reason(now_s):
            with contextlib.suppress(StoreError):
                if not store or await store.take_restart_lease(core.info.role, core.info.peer.id):
                    log.error("exiting to be restarted: %s", reason)
                    return EXIT_FOR_RESTART


async def _drain(worker: "WorkerLoop", timeout_s: float) -> None:
    core = worker.core
    log.info("draining %d rooms", core.open_rooms)
    core.drain()
    started_s = time.monotonic()
    # Rooms can still come until every frontend has learnt of the drain.
    while core.state != "stuck" and (spent_s := time.monotonic() - started_s) < timeout_s:
        if not core.open_rooms and spent_s > _DRAIN_NOTICE_S:
            break
        await asyncio.sleep(HEARTBEAT_S / 4)
    core.hand_back()
    worker.flush()
    # A write that is still in flight after this ends with the connection, which frees its blocks.
    await asyncio.sleep(_DRAIN_NOTICE_S)
