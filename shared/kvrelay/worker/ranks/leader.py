"""Rank 0: starts the other ranks, passes on steps and transfers, and notices when one is lost."""

import atexit
import contextlib
import logging
import os
import queue
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from kvrelay.loading.backends import find_device
from kvrelay.loading.checkpoint import fetch_model
from kvrelay.loading.draft_model import fetch_draft_model
from kvrelay.loading.host_cache import check_room
from kvrelay.loading.loader import RankGroup
from kvrelay.protocol.actions import Copied, Copy, MoverAction, MoverEvent
from kvrelay.runner.draft_model import ModelDrafter
from kvrelay.runner.drafts import finish_drafts
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.settings import EngineSettings
from kvrelay.scheduling.step import ChunkResult, Step
from kvrelay.transport.ucx import check_allocator
from kvrelay.worker.ranks.collective import join_group, raise_unreachable
from kvrelay.worker.ranks.rank import Rank, load_rank, start_thread
from kvrelay.worker.ranks.wire import (
    Alive,
    Failed,
    Prepare,
    RankError,
    Setup,
    StepPacker,
    Wire,
    checksum,
    encode,
)

RANK_PATIENCE = 4
"""In heartbeat timeouts. A wrong verdict costs a restart, not just a retry."""
_EXIT_WAIT_S = 10.0


@dataclass(frozen=True, slots=True)
class Moved:
    rank: int
    event: MoverEvent | Copied


class _Child:
    def __init__(self, rank: int, store_descriptor: int) -> None:
        """Call this on the main thread: the child dies with the thread that started it."""
        self.rank = rank
        # Steps have a socket of their own, so that no thread stands between them and the model.
        (control, its_control), (steps, its_steps) = socket.socketpair(), socket.socketpair()
        with its_control, its_steps:
            passed = (its_control.fileno(), its_steps.fileno(), store_descriptor)
            arguments = map(str, (os.getpid(), *passed))
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "kvrelay.worker.ranks", *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=passed,
                start_new_session=True,
            )
        self.control, self.steps = Wire(control.detach()), Wire(steps.detach())
        self.outbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        """For `control`. A frozen rank must not block the event loop."""
        self.heard = True
        self.heard_s = 0.0

    def send_outbox(self) -> None:
        with contextlib.suppress(OSError):  # The thread that reads reports this.
            while True:
                self.control.send(self.outbox.get())

    def read(self, post: Callable[[Moved], None]) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                message = self.control.receive()
                self.heard = True
                if isinstance(message, Failed):
                    raise RankError(f"rank {self.rank}: {message.cause}")
                if not isinstance(message, Alive):
                    post(Moved(self.rank, message))
        code = self.process.wait()
        how = f"died: {signal.strsignal(-code)}" if code < 0 else f"exited with status {code}"
        raise RankError(f"rank {self.rank} {how}")

    def receive_result(self) -> Any:
        try:
            return self.steps.receive()
        except (EOFError, OSError) as error:
            raise_unreachable(error)


class Leader:
    def __init__(
        self,
        worker_id: str,
        settings: EngineSettings,
        post: Callable[[Moved | Exception], None],
        *,
        sends: bool,
    ) -> None:
        """Load the model on every rank, or raise StartupError. `post` is called on any thread."""
        self._post = post
        self._silence_s = RANK_PATIENCE * settings.heartbeat_timeout_s
        self._packer = StepPacker()
        self._children: list[_Child] = []
        if settings.device != "cpu":
            check_allocator()
        check_room(settings, settings.host_cache_bytes)  # Before minutes are spent on loading.
        # It comes first, so that the KV pool can take all that is left.
        draft_model = None if sends else fetch_draft_model(settings)
        self.drafter = ModelDrafter(draft_model) if draft_model else None
        beside_bytes = self.drafter.held_bytes if self.drafter else 0

        def load(settings: EngineSettings, group: RankGroup) -> tuple[Rank, list[bytes]]:
            def emit(event: MoverEvent | Copied) -> None:
                post(Moved(0, event))

            own = load_rank(
                worker_id, settings, group, emit, sends=sends, beside_bytes=beside_bytes
            )
            return own, [own.mover.agent, *(c.receive_result().agent for c in self._children)]

        if settings.tensor_parallel_size == 1:
            own, agents = load(settings, RankGroup())
        else:
            own, agents = self._load_together(worker_id, settings, sends, load)
        self._own = own
        self.runner, self.mover, self.copier = own.runner, own.mover, own.copier
        self.agents = agents

    def launch(self, step: Step) -> Callable[[], list[ChunkResult]]:
        """Like `Runner.launch`, but the function returned waits for every rank."""
        if self.drafter:
            step = self.drafter.fill(step, self.runner.grammars)
        step = finish_drafts(step, self.runner.grammars)
        if not self._children:
            return self.runner.launch(step)
        frame = encode(self._packer.pack(step))
        try:
            for child in self._children:
                child.steps.send_encoded(frame)
        except OSError as error:
            raise_unreachable(error)
        wait = self.runner.launch(step)

        def wait_for_all() -> list[ChunkResult]:
            results = wait()
            expected = checksum(results)
            for child in self._children:
                # A rank feeds the next step the token that it drew itself.
                if child.receive_result().checksum != expected:
                    raise RankError(f"rank {child.rank} drew other tokens than rank 0")
            return results

        return wait_for_all

    def do(self, rank: int, action: MoverAction | Copy) -> None:
        if rank:
            self._children[rank - 1].outbox.put(action)
        else:
            self._own.do(action)

    def prepare_grammar(self, grammar: str) -> None:
        """The other ranks compile it meanwhile. One that is late does so in the step."""
        for child in self._children:
            child.outbox.put(Prepare(grammar))
        self.runner.grammars.prepare(grammar)

    def check(self, now_s: float) -> None:
        """Call this every heartbeat. It raises if a rank is frozen."""
        for child in self._children:
            if child.heard:
                child.heard, child.heard_s = False, now_s
            elif now_s - child.heard_s > self._silence_s:
                raise RankError(f"rank {child.rank} has been silent for {self._silence_s:g} s")

    def close(self) -> None:
        """End the other ranks, so that their memory is free before this worker is replaced."""
        for child in self._children:
            child.process.kill()
        for child in self._children:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.process.wait(_EXIT_WAIT_S)

    def _load_together(
        self,
        worker_id: str,
        settings: EngineSettings,
        sends: bool,
        load: Callable[[EngineSettings, RankGroup], tuple[Rank, list[bytes]]],
    ) -> tuple[Rank, list[bytes]]:
        find_device(settings)  # Refuse too few GPUs before any download.
        # Every rank reads the folder that was fetched here. Secrets are the fields with no repr.
        settings = settings.model_copy(update={"model": str(fetch_model(settings)[0])})
        names = {name for name, field in EngineSettings.model_fields.items() if field.repr}
        outcomes: queue.SimpleQueue[tuple[Rank, list[bytes]] | Exception] = queue.SimpleQueue()

        def fail(error: Exception) -> None:
            outcomes.put(error)
            self._post(error)

        store = os.memfd_create("ranks")
        for rank in range(1, settings.tensor_parallel_size):
            child = _Child(rank, store)
            self._children.append(child)
            child.outbox.put(Setup(worker_id, rank, sends, settings.model_dump(include=names)))
            start_thread(child.send_outbox, fail)
            start_thread(partial(child.read, self._post), fail)
        # On a thread, because a collective may never return once another rank has failed.
        start_thread(lambda: outcomes.put(load(settings, join_group(settings, 0, store))), fail)
        outcome = outcomes.get()
        if not isinstance(outcome, Exception):
            return outcome
        logging.disable()  # That thread may go on, and the cause should be the last line.
        self.close()
        # For the same reason, the interpreter must not try to end in order once it has told why.
        atexit.register(os._exit, 1)
        raise StartupError(str(outcome)) if isinstance(outcome, RankError) else outcome
