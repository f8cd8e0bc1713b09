"""`kvrelay up`: check what can be checked, start every process, and stop them in order."""

import asyncio
import contextlib
import http.client
import json
import logging
import os
import secrets
import shlex
import signal
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kvrelay.cli.child import Child, ChildConfig
from kvrelay.cli.gpus import total_bytes, usable_gpus, worker_bytes
from kvrelay.cli.options import environment
from kvrelay.cli.private_redis import find_redis_server, private_redis
from kvrelay.cli.settings import LocalSettings
from kvrelay.loading.checkpoint import fetch_model
from kvrelay.loading.draft_model import fetch_draft_model
from kvrelay.operator.controller import Controller
from kvrelay.operator.gpu_slices import GpuSlice
from kvrelay.operator.local import LocalDriver
from kvrelay.operator.policy import ScalingPolicy, Sizes
from kvrelay.operator.settings import DEFAULT_MOST
from kvrelay.protocol.messages import ROLES, RoleName
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.http import free_port, listen
from kvrelay.runtime.machine import free_host_bytes
from kvrelay.runtime.process import (
    catch_signals,
    configure_logs,
    ending_signals,
    is_loopback,
    join_host_port,
    resolve,
)
from kvrelay.runtime.settings import FrontendSettings, WorkerSettings
from kvrelay.state.pools import FOLDER_VARIABLE, FolderScalingStore, RedisScalingStore, ScalingStore
from kvrelay.state.store import Store, StoreError

log = logging.getLogger(__name__)

_BRIEF_GRACE_S = 3.0
_POLL_S = 0.1


@dataclass(frozen=True, slots=True)
class _Layout:
    sizes: Sizes
    """At the start."""
    ranks: Sizes
    gpus: range | None
    policy: ScalingPolicy


def run_cluster(settings: LocalSettings, idle_flags: Sequence[str] = ()) -> None:
    configure_logs("up", settings)
    if idle_flags:
        log.info("these flags of vLLM's change nothing here: %s", " ".join(idle_flags))
    if settings.port + settings.frontends > 65536:
        raise StartupError("--port plus --frontends passes the highest port, 65535")
    layout = _lay_out(settings)
    ports = [settings.port + k if settings.port else free_port() for k in range(settings.frontends)]
    for port in ports:
        listen(settings.host, port).close()
    if settings.redis_url:
        asyncio.run(_check_redis(settings.redis_url))
    fetch_draft_model(settings)
    checkpoint, config = fetch_model(settings, layout.ranks.values())
    if layout.gpus:
        layout = _fit_gpus(
            settings, layout, worker_bytes(checkpoint, config, layout.ranks["decode"])
        )
    if settings.host_cache_gb:
        _check_host_tiers(settings.host_cache_gb, sum(layout.sizes.values()))
    with tempfile.TemporaryDirectory(prefix="kvrelay-") as folder:
        asyncio.run(_LocalCluster(settings, layout, ports, Path(folder)).run())


def _lay_out(settings: LocalSettings) -> _Layout:
    sizes: Sizes = {
        "prefill": max(settings.prefill, settings.least["prefill"]),
        "decode": max(settings.decode, settings.least["decode"]),
    }
    if settings.disaggregate == "always" and not sizes["prefill"]:
        raise StartupError("--disaggregate always needs a prefill worker, and --prefill is 0")
    ranks: Sizes = {
        "prefill": settings.prefill_tensor_parallel_size or settings.tensor_parallel_size,
        "decode": settings.decode_tensor_parallel_size or settings.tensor_parallel_size,
    }
    gpus = usable_gpus(settings.device, max(ranks.values()))
    planned = settings.mode != "manual"
    # Workers that share cores slow each other down, which the planner would answer with more.
    most = max(2, len(os.sched_getaffinity(0)) // 2) if planned and not gpus else DEFAULT_MOST
    policy = settings.policy(ranks, {role: max(most, sizes[role]) for role in ROLES})
    if objection := policy.objection(dict.fromkeys(ROLES, 0), sizes):
        pools = f"{sizes['prefill']} prefill and {sizes['decode']} decode workers"
        raise StartupError(f"cannot start {pools}: {objection}")
    if planned and gpus and not settings.gpu_budget:
        policy = replace(policy, gpu_budget=max(len(gpus), policy.gpus(sizes)))
    return _Layout(sizes, ranks, gpus, policy)


def _fit_gpus(settings: LocalSettings, layout: _Layout, needed_bytes: int) -> _Layout:
    """Leave out a prefill worker that nobody asked for, if it would have to share and cannot."""
    assert layout.gpus
    asked = "prefill" in settings.model_fields_set or settings.disaggregate == "always"
    if asked or layout.policy.gpus(layout.sizes) <= len(layout.gpus):
        return layout
    memory_bytes = total_bytes(layout.gpus.start)
    if not memory_bytes or 2 * needed_bytes <= settings.gpu_memory_utilization * memory_bytes:
        return layout
    log.warning(
        "a GPU cannot hold two workers, so decode computes the prompts, as with --prefill 0"
    )
    return _lay_out(settings.model_copy(update={"prefill": 0}))


def _check_host_tiers(each_gb: float, workers: int) -> None:
    """A worker checks only for its own, and would find out after loading the model."""
    total_gb, free_gb = workers * each_gb, free_host_bytes() / 1e9
    taking = f"--host-cache-gb {each_gb:g} is for each worker, and so {total_gb:g} GB in all"
    if total_gb > free_gb:
        raise StartupError(f"not enough memory: {taking}, but {free_gb:.1f} GB is available")
    log.info("%s", taking)


async def _check_redis(url: str) -> None:
    await (await Store.connect(url)).close()


class _LocalCluster:
    def __init__(
        self, settings: LocalSettings, layout: _Layout, ports: list[int], folder: Path
    ) -> None:
        self._settings = settings
        self._ports = ports
        self._layout = layout
        self._child_config = ChildConfig(folder, settings.drain_timeout_s + _BRIEF_GRACE_S)
        self._ready = False
        self._signals: asyncio.Queue[int] = asyncio.Queue()
        address = resolve(settings.host)
        loopback = "::1" if address.version == 6 else "127.0.0.1"
        self._host = loopback if address.is_unspecified else str(address)

        self._redis: list[Child] = []
        self._redis_url = settings.redis_url
        if not settings.redis_url and (program := find_redis_server()):
            redis, self._redis_url = private_redis(program, self._child_config)
            self._redis.append(redis)
        elif not settings.redis_url:
            if settings.frontends > 1:
                raise StartupError("several frontends need Redis: install it or pass --redis-url")
            log.warning("no redis-server was found: running embedded, with records in the frontend")

        # With the user's own Redis, other processes may join, and could not know a made-up secret.
        joinable = settings.redis_url and (is_loopback(settings.host) or settings.allow_insecure)
        self._secret = settings.cluster_secret or (None if joinable else secrets.token_hex(32))
        guarded = settings.tenants or settings.admin_key
        self._admin_keys = [*settings.admin_key, secrets.token_hex(32)] if guarded else []

        self._embedded = None if self._redis_url else FolderScalingStore(folder)
        self._workers = LocalDriver(
            layout.sizes, layout.ranks, layout.gpus, self._worker, self._list_workers
        )
        self._frontends = [self._frontend(k, port) for k, port in enumerate(ports)]

    def _child(self, command: str, number: int, variables: dict[str, str]) -> Child:
        # -P keeps the current folder off the import path.
        arguments = [sys.executable, "-P", "-m", "kvrelay.cli", command]
        child = Child(f"{command}-{number}", arguments, variables, self._child_config)
        child.restartable = self._ready
        return child

    def _worker(self, role: RoleName, number: int, gpu_slice: GpuSlice | None) -> Child:
        settings = self._settings
        own: dict[str, Any] = {}
        if gpu_slice:
            own["device"] = f"cuda:{gpu_slice.gpus.start}"
            own["gpu_memory_utilization"] = settings.gpu_memory_utilization * gpu_slice.share
        elif settings.backend == "torch" and not settings.threads:
            # Native workers divide the cores among themselves as they go.
            workers = sum(self._layout.sizes.values())
            own["threads"] = max(1, len(os.sched_getaffinity(0)) // workers)
        variables = environment(
            settings,
            WorkerSettings,
            host=settings.host if settings.redis_url else "127.0.0.1",
            port=0,
            control_port=free_port() if self._embedded else 0,
            tensor_parallel_size=self._layout.ranks[role],
            redis_url=self._redis_url,
            cluster_secret=self._secret,
            **own,
        )
        return self._child(role, number, variables)

    def _list_workers(self, workers: list[Child]) -> None:
        if self._embedded:
            ports = [worker.variables["KVRELAY_CONTROL_PORT"] for worker in workers]
            try:
                self._embedded.list_workers([f"tcp://127.0.0.1:{port}" for port in ports])
            except StoreError as error:
                log.error("the frontend will not find new workers: %s", error)

    def _frontend(self, number: int, port: int) -> Child:
        variables = environment(
            self._settings,
            FrontendSettings,
            port=port,
            admin_key=self._admin_keys,
            redis_url=self._redis_url,
            cluster_secret=self._secret,
        )
        if self._embedded:
            variables[FOLDER_VARIABLE] = str(self._child_config.folder)
        return self._child("frontend", number, variables)

    async def run(self) -> None:
        catch_signals(ending_signals(), self._signals.put_nowait)
        grace_s = 0.0
        try:
            async with asyncio.TaskGroup() as tasks:
                supervising = tasks.create_task(self._supervise())
                received = await self._signals.get()
                supervising.cancel()
            patient = received == signal.SIGTERM
            grace_s = self._child_config.drain_s if patient else _BRIEF_GRACE_S
        except* StartupError as group:
            raise _first(group) from None
        finally:
            await self._stop(grace_s)

    async def _supervise(self) -> None:
        async with contextlib.AsyncExitStack() as stack, asyncio.TaskGroup() as tasks:
            for child in self._redis:
                tasks.create_task(child.keep_alive())
            scaling_store: ScalingStore = self._embedded or RedisScalingStore(
                await self._connect(stack)
            )
            for child in self._redis:
                child.restartable = True
            own_id, mode = f"up-{secrets.token_hex(6)}", self._settings.mode
            controller = Controller(
                own_id, mode, self._layout.policy, self._workers, scaling_store, self._secret
            )
            tasks.create_task(self._workers.run())
            tasks.create_task(controller.run())
            for child in self._frontends:
                tasks.create_task(child.keep_alive())
            for port in self._ports:
                while not await asyncio.to_thread(self._sees_every_worker, port):
                    await asyncio.sleep(_POLL_S)
            self._ready = True
            for child in self._workers.processes:
                child.restartable = True
            print(self._banner(), flush=True)

    async def _connect(self, stack: contextlib.AsyncExitStack) -> Store:
        """Waits for our own Redis to start."""
        assert self._redis_url
        while True:
            try:
                store = await Store.connect(self._redis_url)
            except StartupError:
                if not self._redis:
                    raise
                await asyncio.sleep(_POLL_S / 5)
            else:
                stack.push_async_callback(store.close)
                return store

    def _sees_every_worker(self, port: int) -> bool:
        headers = {"Authorization": f"Bearer {self._admin_keys[-1]}"} if self._admin_keys else {}
        connection = http.client.HTTPConnection(self._host, port, timeout=1)
        try:
            connection.request("GET", "/workers", headers=headers)
            workers: list[dict[str, Any]] = json.load(connection.getresponse())["workers"]
        except (OSError, http.client.HTTPException, ValueError, KeyError):
            return False
        finally:
            connection.close()
        pids = {worker["pid"] for worker in workers if worker["state"] != "incompatible"}
        self._frontends[self._ports.index(port)].restartable = True
        for child in self._workers.processes:
            child.restartable |= child.pid in pids
        return all(child.pid in pids for child in self._workers.processes)

    def _banner(self) -> str:
        settings, sizes = self._settings, self._layout.sizes
        urls = [f"http://{join_host_port(self._host, port)}" for port in self._ports]
        model = settings.model_names[0]
        body = {"model": model, "prompt": "The capital of France is", "max_tokens": 16}
        key = ' -H "Authorization: Bearer $KVRELAY_API_KEY"' if self._admin_keys else ""
        return (
            f"\nkvrelay is ready at {' and '.join(urls)} "
            f"({sizes['prefill']} prefill, {sizes['decode']} decode). Try:\n\n"
            f"  curl {urls[0]}/v1/completions -H 'Content-Type: application/json'{key} "
            f"-d {shlex.quote(json.dumps(body))}\n"
        )

    async def _stop(self, grace_s: float) -> None:
        """Frontends go first, as their streams need the rest. Another signal ends the waiting."""
        impatient = asyncio.ensure_future(self._signals.get())
        for children in (self._frontends, self._workers.processes, self._redis):
            ended = asyncio.gather(*(child.wait() for child in children))
            for child in children:
                child.send_signal(signal.SIGTERM)
                child.send_signal(signal.SIGCONT)
            waits: list[asyncio.Future[Any]] = [ended, impatient]
            await asyncio.wait(waits, timeout=grace_s, return_when=asyncio.FIRST_COMPLETED)
            for child in children:
                child.send_signal(signal.SIGKILL)
            await ended
            grace_s = min(grace_s, _BRIEF_GRACE_S)
        impatient.cancel()


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
