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

Before any block moves, the side that `sends` prompts makes two trial writes between scratch
buffers. They show which transport UCX has chosen and how fast it is, and it tells the other side
with every answer. That side writes too, to return blocks, but never closes a link of its own will.
"""

import logging
import math
import queue
import struct
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import msgspec
import torch
from nixl import _bindings as nixl

from kvrelay.kv.layout import KvCache
from kvrelay.protocol.actions import (
    Connect,
    Gone,
    Landed,
    Linked,
    MoverAction,
    MoverEvent,
    Refused,
    Write,
    Written,
)
from kvrelay.runtime.errors import StartupError
from kvrelay.transport import cuda_ipc
from kvrelay.transport.agent import Agent, overlap
from kvrelay.transport.names import TCP, UNKNOWN
from kvrelay.transport.remote import DataPath, Remote, Transfer
from kvrelay.transport.ucx import Choice, ucx_log

log = logging.getLogger(__name__)

PROBE_S = 0.5
DRAIN_S = 0.5
"""After a disconnect, the time left for bytes on the peer's other sockets to be taken in."""
_QUICKEST_POLL_S, _BUSY_POLL_S, _SLOWEST_POLL_S = 0.0005, 0.004, 0.1
_PROGRESS_DELAY_US = 100_000
_HOST_SCRATCH_BYTES, _GPU_SCRATCH_BYTES = 1 << 20, 32 << 20
_TRIALS, _TRIAL_SPANS = 2, 256
"""The first trial also maps memory and opens connections, so it is not timed."""
_NEWEST_WEIGHT = 0.25
_ASK, _ANSWER, _LANDED = b"?", b"!", b"#"
_NOTICE = struct.Struct("<QI")  # room, index
_ERRORS: tuple[type[Exception], ...] = tuple(
    getattr(nixl, name) for name in dir(nixl) if name.endswith("Error")
)
_CONNECT_ERRORS: tuple[type[Exception], ...] = (msgspec.DecodeError, *_ERRORS)


class Mover:
    def __init__(
        self,
        name: str,
        cache: KvCache,
        emit: Callable[[MoverEvent], None],
        *,
        sends: bool = True,
        refuse_tcp: bool = False,
    ) -> None:
        """`emit` is called on the mover's thread."""
        layout, memory = cache.layout, cache.tensor
        self._emit = emit
        self._sends = sends
        self._refuse_tcp = refuse_tcp
        self._device = memory.device
        self._head_bytes = layout.head_bytes
        self._state_span_bytes = 4 * layout.state.span_floats if layout.state else 0
        state_heads = layout.state.heads if layout.state else range(0)
        self._ucx = ucx_log()
        if refuse_tcp and not self._ucx.readable:
            raise StartupError("--refuse-tcp has to read UCX's log: unset UCX_LOG_FILE")
        gpu = memory.device.index if memory.is_cuda else None
        size = _HOST_SCRATCH_BYTES if gpu is None else _GPU_SCRATCH_BYTES
        self._scratch = scratch = torch.zeros(size, dtype=torch.uint8, device=memory.device)
        self._enter_device()
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.useListenThread = True, False
        config.pthrDelay = _PROGRESS_DELAY_US
        regions = [(tensor.data_ptr(), tensor.nbytes, gpu or 0, "") for tensor in (memory, scratch)]
        variables = {} if gpu is None else cuda_ipc.UCX_VARIABLES
        try:
            with self._ucx.configured(variables), self._ucx.watch() as to_itself:
                self._nixl = nixl.nixlAgent(name, config)
                backend = self._nixl.createBackend("UCX", {})
                self._nixl.registerMem(nixl.nixlRegDList(_segment(gpu), regions), [backend])
        except _ERRORS as error:
            raise StartupError(f"NIXL cannot start ({error}): check the UCX_* variables") from error
        best = to_itself.transport(gpu=False, span_bytes=self._head_bytes)
        if refuse_tcp and gpu is None and best == TCP:
            raise StartupError("--refuse-tcp is set, but UCX has no other transport: check UCX_TLS")
        self._own = Agent(
            self._nixl.getLocalMD(),
            memory.data_ptr(),
            layout.heads.start,
            len(layout.heads),
            gpu,
            scratch.data_ptr(),
            scratch.nbytes,
            Path("/proc/sys/kernel/random/boot_id").read_text(),
            (state_heads.start, state_heads.stop),
            () if gpu is None else cuda_ipc.export(address for address, *_ in regions),
        )
        self.agent = msgspec.msgpack.encode(self._own)
        """What a peer's `Connect` needs."""
        self._actions: queue.SimpleQueue[MoverAction] = queue.SimpleQueue()
        self._remotes: dict[str, Remote] = {}
        self._gone: set[str] = set()
        self._unanswered: set[str] = set()
        self._transports_seen: dict[bool, set[str]] = {False: set(), True: set()}
        """By whether the peer was on this machine."""

    def do(self, action: MoverAction) -> None:
        self._actions.put(action)

    def run(self) -> None:
        """The thread's body. NIXL has no call that waits, so it polls: often after any activity."""
        self._enter_device()
        poll_s, probed_s = _SLOWEST_POLL_S, 0.0
        while True:
            busy = any(remote.transfers for remote in self._remotes.values())
            poll_s = min(poll_s * 1.5, _BUSY_POLL_S if busy else _SLOWEST_POLL_S)
            with suppress(queue.Empty):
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
                self._ucx.pass_on()
            for remote in list(self._remotes.values()):
                self._check_transfers(remote)
                if remote.broke_s is not None:
                    self._bury(remote, remote.broke_s)
                elif self._sends and remote.heard and not (remote.path or remote.transfers):
                    self._try_out(remote)
                    poll_s = _QUICKEST_POLL_S
                elif probing:
                    self._notify(remote, _ASK)

    def _enter_device(self) -> None:
        """UCX calls CUDA's driver, which needs a context, and a new thread has none."""
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
            torch.cuda.synchronize(self._device)  # Setting the device alone may bind nothing.

    def _connect(self, action: Connect) -> None:
        peer_id = action.peer_id
        if peer_id in self._remotes or peer_id in self._gone:
            return
        try:
            agent = msgspec.msgpack.decode(action.agent, type=Agent)
            heads = overlap(self._own.held(state=False), agent.held(state=False))
            if not heads or self._nixl.loadRemoteMD(agent.metadata) != peer_id.encode():
                return
        except _CONNECT_ERRORS as error:
            log.warning("NIXL cannot connect to %r: %s", peer_id, error)
            return
        remote = self._remotes[peer_id] = Remote(peer_id, agent, heads)
        self._notify(remote, _ASK)
        if peer_id in self._unanswered:
            self._unanswered.remove(peer_id)
            self._on_notice(peer_id, _ASK)

    def _write(self, write: Write) -> None:
        remote = self._remotes.get(write.peer_id)
        if not (remote and remote.path) or remote.path.refused or remote.broke_s is not None:
            if remote:
                self._break(remote, None)
            self._emit(Written(write.room, write.index, ok=False))
            return
        sources, span_bytes = self._spans(self._own, remote.agent, write.sources, write.state)
        targets, _ = self._spans(remote.agent, self._own, write.targets, write.state)
        self._start(remote, write, sources, targets, span_bytes)

    def _spans(
        self, agent: Agent, other: Agent, blocks: tuple[int, ...], state: bool
    ) -> tuple[list[int], int]:
        """Where the heads that both hold start in each of `agent`'s blocks, and their size."""
        head_bytes = self._state_span_bytes if state else self._head_bytes
        shared = overlap(agent.held(state), other.held(state))
        first = agent.base + (shared.start - agent.held(state).start) * head_bytes
        block_bytes = agent.heads * self._head_bytes
        return [first + block * block_bytes for block in blocks], len(shared) * head_bytes

    def _try_out(self, remote: Remote) -> None:
        span_bytes, spans = self._trial_shape(remote)
        sources, targets = (
            [agent.scratch + span * span_bytes for span in range(spans)]
            for agent in (self._own, remote.agent)
        )
        self._start(remote, None, sources, targets, span_bytes)
        self._check_transfers(remote)

    def _trial_shape(self, remote: Remote) -> tuple[int, int]:
        """The size and number of a trial's spans. They are like a real write's, if they fit."""
        room_bytes = min(self._own.scratch_bytes, remote.agent.scratch_bytes)
        span_bytes = min(len(remote.heads) * self._head_bytes, room_bytes)
        return span_bytes, min(_TRIAL_SPANS, room_bytes // span_bytes)

    def _start(
        self,
        remote: Remote,
        write: Write | None,
        sources: list[int],
        targets: list[int],
        span_bytes: int,
    ) -> None:
        if remote.mappings is None and self._own.can_map(remote.agent):
            remote.mappings = cuda_ipc.Mappings(remote.agent.ipc_handles)
        size = len(sources) * span_bytes
        telling = not remote.transfers and size >= math.prod(self._trial_shape(remote))
        transfer = Transfer(None, write, 0, 0.0)
        # The first real write is watched too, in case UCX treats the pool unlike the scratch.
        remote.started += 1
        watch = self._ucx.watch() if remote.started <= _TRIALS + 1 else nullcontext(Choice([]))
        try:
            handle = self._nixl.createXferReq(
                nixl.NIXL_WRITE,
                _descriptors(self._own, sources, span_bytes),
                _descriptors(remote.agent, targets, span_bytes),
                remote.id,
                _LANDED + _NOTICE.pack(write.room, write.index) if write else b"",
                [],
            )
            with watch as choice:
                transfer = Transfer(handle, write, size if telling else 0, time.monotonic())
                self._nixl.postXferReq(handle, b"")
        except _ERRORS as error:
            self._end(remote, transfer, error)
            return
        remote.transfers.append(transfer)
        gpu = self._own.gpu is not None
        self._learn_transport(remote, choice.transport(gpu=gpu, span_bytes=span_bytes))

    def _learn_transport(self, remote: Remote, printed: str | None) -> None:
        seen = self._transports_seen[remote.agent.machine == self._own.machine]
        if printed:
            seen.add(printed)
            remote.transport = printed
        elif remote.transport is None:
            # UCX is silent when it reuses an earlier peer's choice, and does not say whose. It
            # never mixes peers on this machine with those on others.
            remote.transport = next(iter(seen)) if len(seen) == 1 else UNKNOWN

    def _check_transfers(self, remote: Remote) -> None:
        for transfer in list(remote.transfers):
            failure = None
            try:
                if self._nixl.getXferStatus(transfer.handle) != nixl.NIXL_SUCCESS:
                    continue
            except _ERRORS as error:
                failure = error
            remote.transfers.remove(transfer)
            self._end(remote, transfer, failure)

    def _end(self, remote: Remote, transfer: Transfer, error: Exception | None) -> None:
        if error is None:
            self._measure(remote, transfer)
        else:
            if remote.broke_s is None:
                log.warning("a write to %s failed: %s", remote.id, error)
            self._break(remote, error)
        if transfer.handle is not None:
            with suppress(*_ERRORS):
                self._nixl.releaseXferReq(transfer.handle)
        if write := transfer.write:
            self._emit(Written(write.room, write.index, ok=error is None))

    def _break(self, remote: Remote, error: Exception | None) -> None:
        """The peer never hears of a write that failed, so only a disconnect can free its blocks."""
        remote.disconnected |= isinstance(error, nixl.nixlRemoteDisconnectError)
        if remote.broke_s is None and (self._sends or remote.disconnected):
            remote.broke_s = time.monotonic()

    def _measure(self, remote: Remote, transfer: Transfer) -> None:
        if remote.started < _TRIALS or not self._sends:
            return
        rate = transfer.timed_bytes / (time.monotonic() - transfer.started_s)
        if before := remote.path:
            weight = _NEWEST_WEIGHT if transfer.timed_bytes else 0
            rate = weight * rate + (1 - weight) * before.bytes_per_s
        transport = remote.transport or UNKNOWN
        remote.path = DataPath(transport, rate, self._refuses(transport))
        if before is None:
            self._answer(remote)
            self._report(remote)

    def _refuses(self, transport: str) -> bool:
        return self._refuse_tcp and transport in (TCP, UNKNOWN)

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
        kind, body = notice[:1], notice[1:]
        if kind == _LANDED and len(body) == _NOTICE.size:
            self._emit(Landed(peer_id, *_NOTICE.unpack(body)))
        elif kind == _ASK:
            self._answer(remote)
        elif kind == _ANSWER:
            if not self._sends:
                with suppress(msgspec.DecodeError):
                    remote.path = msgspec.msgpack.decode(body, type=DataPath)
            self._report(remote)

    def _answer(self, remote: Remote) -> None:
        if remote.broke_s is None:
            self._notify(remote, _ANSWER + msgspec.msgpack.encode(remote.path))

    def _report(self, remote: Remote) -> None:
        """Nothing is granted to a peer that was never `Linked`, so nothing moves on its path."""
        path = remote.path
        if path is None or remote.broke_s is not None:
            return
        if path.refused or self._refuses(path.transport):
            how = "TCP" if path.transport == TCP else "a transport that UCX does not name"
            reason = f"--refuse-tcp is set, and KV blocks would move over {how}"
            self._emit(Refused(remote.id, reason))
        else:
            self._emit(Linked(remote.id, path.transport, path.bytes_per_s))

    def _notify(self, remote: Remote, notice: bytes) -> None:
        try:
            self._nixl.genNotif(remote.id, notice)
        except nixl.nixlRemoteDisconnectError as error:
            self._break(remote, error)
        except _ERRORS as error:
            log.debug("cannot probe %s: %s", remote.id, error)

    def _bury(self, remote: Remote, broke_s: float) -> None:
        if remote.mappings:
            remote.mappings.close()
        if remote.transfers or time.monotonic() - broke_s < DRAIN_S:
            return
        del self._remotes[remote.id]
        with suppress(*_ERRORS):
            self._nixl.invalidateRemoteMD(remote.id)
        if remote.heard:
            self._gone.add(remote.id)
            self._emit(Gone(remote.id, remote.disconnected))


def _descriptors(agent: Agent, starts: list[int], span_bytes: int) -> Any:
    spans = [(start, span_bytes, agent.gpu or 0) for start in starts]
    return nixl.nixlXferDList(_segment(agent.gpu), spans)


def _segment(gpu: int | None) -> Any:
    return nixl.DRAM_SEG if gpu is None else nixl.VRAM_SEG
