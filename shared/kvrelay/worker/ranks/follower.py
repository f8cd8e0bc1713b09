"""A rank other than 0. It does what rank 0 sends it, and lives no longer than rank 0."""

import contextlib
import gc
import logging
import os
import queue
import sys
import threading
import time
from collections.abc import Callable

from kvrelay.runtime.clock import HEARTBEAT_S
from kvrelay.runtime.errors import StartupError, first_line
from kvrelay.runtime.process import configure_logs
from kvrelay.runtime.settings import EngineSettings
from kvrelay.scheduling.step import ChunkResult
from kvrelay.worker.ranks.collective import join_group
from kvrelay.worker.ranks.fanout import rank_name
from kvrelay.worker.ranks.rank import Rank, load_rank, start_thread
from kvrelay.worker.ranks.wire import (
    Alive,
    Failed,
    Finished,
    Prepare,
    RankError,
    Ready,
    Setup,
    StepPacker,
    Wire,
    checksum,
)

log = logging.getLogger(__name__)


class Follower:
    def __init__(self, control: Wire, steps: Wire, store_descriptor: int) -> None:
        self._control = control
        self._steps = steps
        self._store_descriptor = store_descriptor
        self._launched: queue.SimpleQueue[Callable[[], list[ChunkResult]]] = queue.SimpleQueue()

    def run(self) -> None:
        """Never returns: rank 0 kills this process, even after it has failed.

        If it exited by itself, the other ranks' errors could hide the cause.
        """
        start_thread(self._work, self._fail)
        with contextlib.suppress(OSError):
            while True:
                self._control.send(Alive())
                time.sleep(HEARTBEAT_S)
        os._exit(1)

    def _work(self) -> None:
        setup: Setup = self._control.receive()
        settings = EngineSettings.model_construct(**setup.settings)
        configure_logs(rank_name(setup.worker_id, setup.rank), settings)
        group = join_group(settings, setup.rank, self._store_descriptor)
        rank = load_rank(setup.worker_id, settings, group, self._control.send, sends=setup.sends)
        sys.setswitchinterval(0.001)
        gc.freeze()
        gc.set_threshold(50_000)  # Young collections are a large part of the host's work in a step.
        for body in (self._collect, rank.mover.run, rank.copier.run, lambda: self._obey(rank)):
            start_thread(body, self._fail)
        self._steps.send(Ready(rank.mover.agent))
        packer = StepPacker()
        while True:
            self._launched.put(rank.runner.launch(packer.unpack(self._steps.receive())))

    def _collect(self) -> None:
        while True:
            self._steps.send(Finished(checksum(self._launched.get()())))

    def _obey(self, rank: Rank) -> None:
        while True:
            message = self._control.receive()
            if isinstance(message, Prepare):
                prepare = rank.runner.grammars.prepare
                threading.Thread(target=prepare, args=(message.grammar,), daemon=True).start()
            else:
                rank.do(message)

    def _fail(self, error: Exception) -> None:
        if not isinstance(error, StartupError | RankError | EOFError | ConnectionError):
            log.error("the rank has failed", exc_info=error)
        with contextlib.suppress(OSError):
            self._control.send(Failed(first_line(error)))
