"""How every service starts and is told to stop."""

import asyncio
import atexit
import ipaddress
import logging
import os
import resource
import secrets
import signal
import socket
from collections.abc import Callable, Iterable
from typing import NoReturn

from kvrelay.runtime import tracing
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.logs import JsonFormatter, TextFormatter
from kvrelay.runtime.settings import ServiceSettings


def begin(kind: str, settings: ServiceSettings) -> str:
    """Set up this process, and return its instance id, which no other start will have."""
    own_id = f"{kind}-{secrets.token_hex(6)}"
    configure_logs(own_id, settings)
    if not (is_loopback(settings.host) or settings.cluster_secret or settings.allow_insecure):
        raise StartupError(
            f"--host {settings.host} is beyond loopback: give every service the same "
            "--cluster-secret, or pass --allow-insecure"
        )
    tracing.configure(kind, own_id)
    # Until the service is up there is nothing to finish, and loading blocks the event loop.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Each stream is a socket, and the usual soft limit is 1,024.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    return own_id


def leave(code: int) -> NoReturn:
    """Exit without freeing anything, once the last spans and log lines are out."""
    tracing.finish()
    logging.shutdown()
    os._exit(code)


def configure_logs(name: str, settings: ServiceSettings) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter((JsonFormatter if settings.log_format == "json" else TextFormatter)(name))
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("kvrelay").setLevel(settings.log_level.upper())


def resolve(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    """The host's address, IPv4 if it has one."""
    try:
        return ipaddress.ip_address(min(socket.getaddrinfo(host, None))[4][0])
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot resolve the host {host!r}: {error}") from error


def is_loopback(host: str) -> bool:
    return resolve(host).is_loopback


def join_host_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def stop_signal() -> asyncio.Event:
    """An event that SIGTERM and SIGINT set."""
    stop = asyncio.Event()
    catch_signals((signal.SIGTERM, signal.SIGINT), lambda _: stop.set())
    return stop


def ending_signals() -> tuple[int, ...]:
    """Those that end a command in a terminal. A hang-up does not, under nohup."""
    under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    return (signal.SIGTERM, signal.SIGINT, *(() if under_nohup else (signal.SIGHUP,)))


def catch_signals(numbers: Iterable[int], on_signal: Callable[[int], None]) -> None:
    """Have the running loop call `on_signal`. Once it has closed, these signals do nothing.

    The loop's own handlers end with it, so a second Ctrl-C would cut the last clean-up short.
    """
    loop = asyncio.get_running_loop()

    def handle(number: int, _: object) -> None:
        if not loop.is_closed():
            loop.call_soon_threadsafe(on_signal, number)

    for number in numbers:
        signal.signal(number, handle)
        signal.siginterrupt(number, False)  # Native libraries may not retry a system call.
        # As Python exits, it puts the default action in place of any handler.
        atexit.register(signal.signal, number, signal.SIG_IGN)
