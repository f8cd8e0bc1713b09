"""Our server and a peer's, in turn: one engine with the whole GPU, one model and one client."""

import shlex
from contextlib import suppress
from functools import partial
from pathlib import Path

import httpx

from benchmarks.gpu_check.servers import Server, chat, kvrelay_up, serving, write_model
from benchmarks.gpu_check.targets import OVER_PEER
from harness.gpu.rig import Checks, Rig, Skipped


def checks(rig: Rig) -> Checks:
    if not rig.peer and not rig.rehearsal:
        raise Skipped("name one with --peer")
    model, ours, rates = write_model(rig), kvrelay_up(rig, prefill=0), []

    def measure(command: list[str]) -> str:
        with serving(command, model) as server:
            rate, figures = chat(rig, server)
            name = _name(command) + _version(server)
        rates.append(rate)
        return f"{name}, ready in {server.ready_s:.0f} s; {figures}"

    def compare() -> str:
        if len(rates) < 2:
            raise Skipped("a server failed")
        rig.figures[OVER_PEER] = rates[0] / rates[1]
        return f"{rates[0] / rates[1]:.2f}x"

    yield "`up --prefill 0 --deterministic`", partial(measure, ours)
    # A rehearsal that names no peer has our server stand in for one.
    yield "the peer", partial(measure, shlex.split(rig.peer) or ours)
    yield "ours over the peer's", compare


def _name(command: list[str]) -> str:
    """The rest of a command may hold a key."""
    return command[2] if command[1:2] == ["-m"] else Path(command[0]).name


def _version(server: Server) -> str:
    with suppress(httpx.HTTPError, ValueError, KeyError, TypeError):
        return f" {server.endpoint.http.get('/version').json()['version']}"
    return ""
