"""Moves KV blocks with NIXL, on a thread that alone touches the agent.

What NIXL does, and what follows from it:

- A write cannot be cancelled. Releasing its handle reports success and stops nothing, so a handle
  is kept until it is done or raises.
- Blocks are pushed. With READ over TCP, killing the reader can abort the other process.
- A killed peer raises a disconnect error on the next use of its connection, while a frozen or cut
  off one raises nothing. So peers are probed, and that error is the only evidence of their end.
- A write's notification follows all of its data, but writes may overtake each other.
- The Python wrapper's progress thread spins a core, so the bindings are used directly.

A connection that has once carried anything is never opened again after it breaks. The other side
takes the break as proof that no more writes can come, and frees the blocks that it had granted.
"""

import contextlib
import logging
import queue
import struct
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec
import torch
from nixl import _bindings as nixl

from kvrelay.protocol.actions import (
    Connect,
    Gone,
    Landed,
    Linked,
    MoverAction,
    MoverEvent,
    Write,
    Written,
)
from kvrelay.runtime.errors import StartupError

log = logging.getLogger(__name__)

PROBE_S = 0.5
DRAIN_S = 0.5
"""After a disconnect, the time left for bytes on the peer's other sockets to be taken in."""
_QUICKEST_POLL_S, _BUSY_POLL_S, _SLOWEST_POLL_S = 0.0005, 0.004, 0.05
_PROGRESS_DELAY_US = 100_000
_ASK, _ANSWER = b"?", b"!"
_NOTICE = struct.Struct("<QI")  # room, index
_ERRORS: tuple[type[Exception], ...] = tuple(
    getattr(nixl, name) for name in dir(nixl) if name.endswith("Error")
)
_CONNECT_ERRORS: tuple[type[Exception], ...] = (msgspec.DecodeError, *_ERRORS)


class _Agent(msgspec.Struct, frozen=True, array_like=True):
    metadata: bytes
    base: int
    num_blocks: int
    gpu: int | None


@dataclass(slots=True)
class _Remote:
    agent: _Agent
    heard: bool = False
    broke_s: float | None = None
    handles: dict[Write, Any] = field(default_factory=dict)


class Mover:
    def __init__(self, name: str, cache: torch.Tensor, emit: Callable[[MoverEvent], None]) -> None:
        """Dimension 0 of `cache` is the block. `emit` is called on the mover's thread."""
        self._emit = emit
        self._block_bytes = cache[0].nbytes
        gpu = cache.device.index if cache.is_cuda else None
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.useListenThread = True, False
        config.pthrDelay = _PROGRESS_DELAY_US
        region = [(cache.data_ptr(), cache.nbytes, gpu or 0, "")]
        try:
            self._nixl = nixl.nixlAgent(name, config)
            backend = self._nixl.createBackend("UCX", {})
            self._nixl.registerMem(nixl.nixlRegDList(_segment(gpu), region), [backend])
        except _ERRORS as error:
            raise StartupError(f"NIXL cannot start ({error}): check the UCX_* variables") from error
        self._own = _Agent(self._nixl.getLocalMD(), cache.data_ptr(), len(cache), gpu)
        self.agent = msgspec.msgpack.encode(self._own)
        """What a peer's `Connect` needs."""
        self._actions: queue.SimpleQueue[MoverAction] = queue.SimpleQueue()
        self._remotes: dict[str, _Remote] = {}
        self._gone: set[str] = set()
        self._unanswered: set[str] = set()

    def do(self, action: MoverAction) -> None:
        self._actions.put(action)

    def run(self) -> None:
        """The thread's body. NIXL has no call that waits, so it polls: often after any activity."""
        poll_s, probed_s = _SLOWEST_POLL_S, 0.0
        while True:
            busy = any(remote.handles for remote in self._remotes.values())
            poll_s = min(poll_s * 1.5, _BUSY_POLL_S if busy else _SLOWEST_POLL_S)
            with contextlib.suppress(queue.Empty):
                action = self._actions.get(timeout=poll_s)
                poll_s = _QUICKEST_POLL_S
                if isinstance(action, Connect):
                    self._connect(action)
                elif isinstance(action, Write):
                    self._write(action)
            self._read_notices()
            probing = time.monotonic() - probed_s > PROBE_S
            if probing:
                probed_s = time.monotonic()
            for peer_id, remote in list(self._remotes.items()):
                self._check_writes(remote)
                if remote.broke_s is not None:
                    self._bury(peer_id, remote, remote.broke_s)
                elif probing:
                    self._notify(peer_id, _ASK)

    def _connect(self, action: Connect) -> None:
        peer_id = action.peer_id
        if peer_id in self._remotes or peer_id in self._gone:
            return
        try:
            agent = msgspec.msgpack.decode(action.agent, type=_Agent)
            if self._nixl.loadRemoteMD(agent.metadata) != peer_id.encode():
                return
        except _CONNECT_ERRORS as error:
            log.warning("NIXL cannot connect to %r: %s", peer_id, error)
            return
        self._remotes[peer_id] = _Remote(agent)
        self._notify(peer_id, _ASK)
        if peer_id in self._unanswered:
            self._unanswered.remove(peer_id)
            self._on_notice(peer_id, _ASK)

    def _write(self, write: Write) -> None:
        remote = self._remotes.get(write.peer_id)
        if remote is None or remote.broke_s is not None:
            self._emit(Written(write.room, write.index, ok=False))
            return
        try:
            handle = remote.handles[write] = self._nixl.createXferReq(
                nixl.NIXL_WRITE,
                self._descriptors(self._own, write.sources),
                self._descriptors(remote.agent, write.targets),
                write.peer_id,
                _NOTICE.pack(write.room, write.index),
                [],
            )
            self._nixl.postXferReq(handle, b"")
        except _ERRORS as error:
            self._end_write(remote, write, error)

    def _descriptors(self, agent: _Agent, blocks: tuple[int, ...]) -> Any:
        size = self._block_bytes
        spans = [(agent.base + block * size, size, agent.gpu or 0) for block in blocks]
        return nixl.nixlXferDList(_segment(agent.gpu), spans)

    def _check_writes(self, remote: _Remote) -> None:
        for write, handle in list(remote.handles.items()):
            try:
                if self._nixl.getXferStatus(handle) == nixl.NIXL_SUCCESS:
                    self._end_write(remote, write, None)
            except _ERRORS as error:
                self._end_write(remote, write, error)

    def _end_write(self, remote: _Remote, write: Write, error: Exception | None) -> None:
        if write in remote.handles:
            with contextlib.suppress(*_ERRORS):
                self._nixl.releaseXferReq(remote.handles.pop(write))
        if error and remote.broke_s is None:
            # The peer will never hear of this write, so only a disconnect can free its blocks.
            log.warning("a write to %s failed: %s", write.peer_id, error)
            remote.broke_s = time.monotonic()
        self._emit(Written(write.room, write.index, ok=error is None))

    def _read_notices(self) -> None:
        for peer_id, notices in self._nixl.getNotifs({}).items():
            for notice in notices:
                self._on_notice(peer_id, notice)

    def _on_notice(self, peer_id: str, notice: bytes) -> None:
        remote = self._remotes.get(peer_id)
        if remote is None:
            self._unanswered.add(peer_id)
            return
        remote.heard = True
        if len(notice) == _NOTICE.size:
            self._emit(Landed(peer_id, *_NOTICE.unpack(notice)))
        elif remote.broke_s is None and notice == _ASK:
            self._notify(peer_id, _ANSWER)
        elif remote.broke_s is None and notice == _ANSWER:
            self._emit(Linked(peer_id))

    def _notify(self, peer_id: str, notice: bytes) -> None:
        try:
            self._nixl.genNotif(peer_id, notice)
        except nixl.nixlRemoteDisconnectError:
            self._remotes[peer_id].broke_s = time.monotonic()
        except _ERRORS as error:
            log.debug("cannot probe %s: %s", peer_id, error)

    def _bury(self, peer_id: str, remote: _Remote, broke_s: float) -> None:
        if remote.handles or time.monotonic() - broke_s < DRAIN_S:
            return
        del self._remotes[peer_id]
        with contextlib.suppress(*_ERRORS):
            self._nixl.invalidateRemoteMD(peer_id)
        if remote.heard:
            self._gone.add(peer_id)
            self._emit(Gone(peer_id))


def _segment(gpu: int | None) -> Any:
    return nixl.DRAM_SEG if gpu is None else nixl.VRAM_SEG
