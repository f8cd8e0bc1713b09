"""The operator process."""

import asyncio
import logging
import socket

import uvloop

from kvrelay.operator.controller import Controller
from kvrelay.operator.driver import Driver, DriverError
from kvrelay.operator.policy import ScalingPolicy
from kvrelay.operator.probes import probe_app
from kvrelay.operator.settings import DEFAULT_MOST, OperatorSettings
from kvrelay.protocol.messages import ROLES
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.http import HttpServer, listen
from kvrelay.runtime.process import begin, stop_signal
from kvrelay.state.pools import RedisScalingStore
from kvrelay.state.store import Store

log = logging.getLogger(__name__)


def serve(settings: OperatorSettings) -> None:
    own_id = begin("operator", settings)
    prefill, decode = settings.prefill_deployment, settings.decode_deployment
    if not (settings.redis_url and prefill and decode):
        raise StartupError(
            "the operator needs --redis-url, --prefill-deployment and --decode-deployment; "
            "on one machine, use `kvrelay up --autoscale`"
        )
    if prefill == decode:
        raise StartupError("--prefill-deployment and --decode-deployment must differ")
    policy = settings.policy(
        {"prefill": settings.prefill_gpus, "decode": settings.decode_gpus},
        dict.fromkeys(ROLES, DEFAULT_MOST),
    )
    listener = listen(settings.host, settings.port)
    # The client takes a while to import, so it comes after the checks that need none.
    from kvrelay.operator.kubernetes import KubernetesDriver

    driver = KubernetesDriver({"prefill": prefill, "decode": decode}, settings.namespace)
    uvloop.run(_serve(own_id, settings, settings.redis_url, policy, driver, listener))


async def _serve(
    own_id: str,
    settings: OperatorSettings,
    redis_url: str,
    policy: ScalingPolicy,
    driver: Driver,
    listener: socket.socket,
) -> None:
    store = await Store.connect(redis_url)
    try:
        sizes = await driver.sizes()
    except DriverError as error:
        raise StartupError(str(error)) from error
    scaling_store = RedisScalingStore(store)
    controller = Controller(
        own_id, settings.mode, policy, driver, scaling_store, settings.cluster_secret
    )
    server = HttpServer(probe_app(controller), listener)
    stop = stop_signal()
    async with asyncio.TaskGroup() as tasks:
        controlling = tasks.create_task(controller.run())
        tasks.create_task(server.run())
        await controller.ticked.wait()
        log.info(
            "ready with probes on port %d: %s mode, %d prefill and %d decode workers",
            *(server.port, settings.mode, sizes["prefill"], sizes["decode"]),
        )
        await stop.wait()
        controlling.cancel()
        server.finish()
    await store.close()
