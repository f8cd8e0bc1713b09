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
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from kvrelay.cli.child import Child
from kvrelay.cli.options import environment
from kvrelay.cli.private_redis import find_redis_server, private_redis
from kvrelay.models.checkpoint import locate
from kvrelay.models.config import read_config
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.http import free_port, listen
from kvrelay.runtime.process import configure_logs, is_loopback, join_host_port, resolve
from kvrelay.runtime.settings import FrontendSettings, UpSettings, WorkerSettings
from kvrelay.state.store import Store

log = logging.getLogger(__name__)

_BRIEF_GRACE_S = 3.0
_POLL_S = 0.1


def run_cluster(settings: UpSettings) -> None:
    configure_logs("up", settings)
    if settings.port + settings.frontends > 65536:
        raise StartupError("--port plus --frontends passes the highest port, 65535")
    ports = [settings.port + k if settings.port else free_port() for k in range(settings.frontends)]
    for port in ports:
        listen(settings.host, port).close()
    if settings.redis_url:
        asyncio.run(_check_redis(settings.redis_url))
    # The config first, so that an unsupported model is refused before its weights are fetched.
    config = read_config(locate(settings.model, settings.revision, weights=False))
    config.context_len(settings.max_model_len)
    if settings.load_format != "dummy":
        locate(settings.model, settings.revision, weights=True)
    with tempfile.TemporaryDirectory(prefix="kvrelay-") as folder:
        asyncio.run(_LocalCluster(settings, ports, Path(folder)).run())


async def _check_redis(url: str) -> None:
    await (await Store.connect(url)).close()


class _LocalCluster:
    def __init__(self, settings: UpSettings, ports: list[int], folder: Path) -> None:
        self._settings = settings
        self._ports = ports
        self._folder = folder
        self._ready = False
        self._signals: asyncio.Queue[int] = asyncio.Queue()
        address = resolve(settings.host)
        loopback = "::1" if address.version == 6 else "127.0.0.1"
        self._host = loopback if address.is_unspecified else str(address)

        self._redis: list[Child] = []
        self._redis_url = settings.redis_url
        if not settings.redis_url and (program := find_redis_server()):
            redis, self._redis_url = private_redis(program, folder)
            self._redis.append(redis)
        elif not settings.redis_url:
            if settings.frontends > 1:
                raise StartupError("several frontends need Redis: install it or pass --redis-url")
            log.warning("no redis-server was found: running embedded, with records in the frontend")

        # Others can join through a Redis of their own, so on loopback no secret is forced on them.
        joinable = settings.redis_url and (is_loopback(settings.host) or settings.allow_insecure)
        self._secret = settings.cluster_secret or (None if joinable else secrets.token_hex(32))
        guarded = settings.api_key or settings.admin_key
        self._admin_keys = [*settings.admin_key, secrets.token_hex(32)] if guarded else []

        roles = ["prefill"] * settings.prefill + ["decode"] * settings.decode
        control_ports = [0 if self._redis_url else free_port() for _ in roles]
        self._workers = [
            self._worker(role, roles[:k].count(role), port)
            for k, (role, port) in enumerate(zip(roles, control_ports, strict=True))
        ]
        addresses = [f"tcp://127.0.0.1:{port}" for port in control_ports if port]
        self._frontends = [self._frontend(k, port, addresses) for k, port in enumerate(ports)]

    def _child(self, command: str, number: int, variables: dict[str, str]) -> Child:
        # -P keeps the current folder off the import path.
        arguments = [sys.executable, "-P", "-m", "kvrelay.cli", command]
        return Child(f"{command}-{number}", arguments, variables, self._folder)

    def _worker(self, role: str, number: int, control_port: int) -> Child:
        settings = self._settings
        share = len(os.sched_getaffinity(0)) // (settings.prefill + settings.decode)
        size = getattr(settings, f"{role}_tensor_parallel_size") or settings.tensor_parallel_size
        variables = environment(
            settings,
            WorkerSettings,
            host=settings.host if settings.redis_url else "127.0.0.1",
            port=0,
            control_port=control_port,
            threads=settings.threads or max(1, share),
            tensor_parallel_size=size,
            redis_url=self._redis_url,
            cluster_secret=self._secret,
        )
        return self._child(role, number, variables)

    def _frontend(self, number: int, port: int, addresses: list[str]) -> Child:
        variables = environment(
            self._settings,
            FrontendSettings,
            port=port,
            admin_key=self._admin_keys,
            worker_address=[*self._settings.worker_address, *addresses],
            redis_url=self._redis_url,
            cluster_secret=self._secret,
        )
        return self._child("frontend", number, variables)

    async def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, self._signals.put_nowait, number)
        grace_s = 0.0
        try:
            async with asyncio.TaskGroup() as tasks:
                supervising = tasks.create_task(self._supervise())
                received = await self._signals.get()
                supervising.cancel()
            patient = received == signal.SIGTERM
            grace_s = self._settings.drain_timeout_s + _BRIEF_GRACE_S if patient else _BRIEF_GRACE_S
        except* StartupError as group:
            raise _first(group) from None
        finally:
            await self._stop(grace_s)

    async def _supervise(self) -> None:
        async with asyncio.TaskGroup() as tasks:

            def keep_alive(children: Iterable[Child]) -> None:
                for child in children:
                    tasks.create_task(child.keep_alive(lambda: self._ready))

            keep_alive(self._redis)
            while self._redis and self._redis_url:
                with contextlib.suppress(StartupError):
                    await _check_redis(self._redis_url)
                    break
                await asyncio.sleep(_POLL_S / 5)
            keep_alive([*self._workers, *self._frontends])
            for port in self._ports:
                while not await asyncio.to_thread(self._sees_every_worker, port):
                    await asyncio.sleep(_POLL_S)
            self._ready = True
            print(self._banner(), flush=True)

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
        return all(child.pid in pids for child in self._workers)

    def _banner(self) -> str:
        settings = self._settings
        urls = [f"http://{join_host_port(self._host, port)}" for port in self._ports]
        model = settings.served_model_name or settings.model
        body = {"model": model, "prompt": "The capital of France is", "max_tokens": 16}
        key = ' -H "Authorization: Bearer $KVRELAY_API_KEY"' if self._admin_keys else ""
        return (
            f"\nkvrelay is ready at {' and '.join(urls)} "
            f"({settings.prefill} prefill, {settings.decode} decode). Try:\n\n"
            f"  curl {urls[0]}/v1/completions -H 'Content-Type: application/json'{key} "
            f"-d {shlex.quote(json.dumps(body))}\n"
        )

    async def _stop(self, grace_s: float) -> None:
        """Frontends go first, as their streams need the rest. Another signal ends the waiting."""
        impatient = asyncio.ensure_future(self._signals.get())
        for children in (self._frontends, self._workers, self._redis):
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
