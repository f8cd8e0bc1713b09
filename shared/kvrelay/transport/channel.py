"""Control messages over ZeroMQ: one socket that listens, and one for each address dialled.

Sending never blocks. A message that cannot be queued is counted and dropped, which the protocol
treats like any other loss.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import zmq
import zmq.asyncio

from kvrelay.protocol.codec import BadMessageError, decode, encode
from kvrelay.protocol.messages import Message, Peer
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.metrics import Tally
from kvrelay.runtime.process import join_host_port, resolve
from kvrelay.transport.curve import Curve

log = logging.getLogger(__name__)

QUEUE_MESSAGES = 16384
MAX_PEERS = 16384
MAX_MESSAGE_BYTES = 64 << 20
IDLE_S = 10.0
"""A socket or return route that has been unused for this long is forgotten."""
_BURST = 64
"""Messages taken from one socket before other tasks get their turn."""


@dataclass(slots=True)
class _Dialled:
    socket: zmq.asyncio.Socket
    reader: asyncio.Task[None]
    used_s: float


class Channel:
    def __init__(
        self, own_id: str, secret: str | None, on_message: Callable[[Peer, Message], bool]
    ) -> None:
        """`on_message` returns False for a message that it can make no sense of."""
        self.peer = Peer(own_id)
        self.dropped: Counter[str] = Counter()
        self._on_message = on_message
        self._curve = Curve(secret) if secret else None
        self._context = zmq.asyncio.Context()
        self._context.set(zmq.MAX_SOCKETS, MAX_PEERS)
        self._router: zmq.asyncio.Socket | None = None
        self._zap: zmq.asyncio.Socket | None = None
        self._routes: dict[str, tuple[bytes, float]] = {}
        self._dialled: dict[str, _Dialled] = {}
        self._tasks: asyncio.TaskGroup | None = None

    def listen(self, host: str, port: int, advertise_host: str) -> None:
        address = resolve(host)
        self._router = router = self._socket(zmq.ROUTER, ipv6=address.version == 6)
        router.router_mandatory = True
        if self._curve:
            self._zap = self._context.socket(zmq.REP)
            self._zap.bind("inproc://zeromq.zap.01")
            self._curve.as_server(router)
        try:
            router.bind(f"tcp://{join_host_port(str(address), port)}")
        except zmq.ZMQError as error:
            where = join_host_port(host, port)
            raise StartupError(
                f"cannot listen on {where}: {zmq.strerror(error.errno or 0)}"
            ) from error
        bound = int(router.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        self.peer = Peer(self.peer.id, f"tcp://{join_host_port(advertise_host, bound)}")

    async def run(self) -> None:
        """Receive until cancelled."""
        try:
            async with asyncio.TaskGroup() as self._tasks:
                if self._router:
                    self._tasks.create_task(self._read(self._router))
                if self._curve and self._zap:
                    self._tasks.create_task(self._curve.admit(self._zap))
                while True:
                    await asyncio.sleep(IDLE_S / 2)
                    self._forget_idle()
        finally:
            self._tasks = None
            self._dialled.clear()
            self._routes.clear()
            self._context.destroy(linger=200)

    def send(self, to: Peer, message: Message) -> None:
        frames = [encode(self.peer, to.id, message)]
        socket = None
        if to.address:
            socket = self._dial(to.address)
        elif to.id in self._routes:
            socket = self._router
            frames.insert(0, self._routes[to.id][0])
        # With DONTWAIT, the future is done at once.
        if (
            socket is None
            or asyncio.ensure_future(socket.send_multipart(frames, zmq.DONTWAIT)).exception()
        ):
            self.dropped["unsent"] += 1

    def dropped_metric(self) -> Tally:
        name, usual = "kvrelay_messages_dropped", ("malformed", "foreign", "unexpected", "unsent")
        return Tally(name, "Control messages dropped.", "cause", self.dropped, usual)

    def _socket(self, kind: int, *, ipv6: bool) -> zmq.asyncio.Socket:
        socket = self._context.socket(kind)
        socket.sndhwm = socket.rcvhwm = QUEUE_MESSAGES
        socket.maxmsgsize = MAX_MESSAGE_BYTES
        socket.ipv6 = ipv6
        # After a partition, a fresh connection is much quicker than TCP's own backed-off retries.
        socket.heartbeat_ivl = 2000
        socket.heartbeat_timeout = 5000
        socket.connect_timeout = 2000
        return socket

    def _dial(self, address: str) -> zmq.asyncio.Socket | None:
        if address not in self._dialled:
            if self._tasks is None or not address.startswith("tcp://"):
                return None
            try:
                socket = self._socket(zmq.DEALER, ipv6="[" in address)
            except zmq.ZMQError:  # Clients have taken every file descriptor. That will pass.
                return None
            if self._curve:
                self._curve.as_client(socket)
            try:
                socket.connect(address)
            except zmq.ZMQError:
                socket.close(linger=0)
                return None
            reader = self._tasks.create_task(self._read(socket))
            self._dialled[address] = _Dialled(socket, reader, 0.0)
        dialled = self._dialled[address]
        dialled.used_s = time.monotonic()
        return dialled.socket

    async def _read(self, socket: zmq.asyncio.Socket) -> None:
        while True:
            for _ in range(_BURST):
                self._receive(await socket.recv_multipart(), routed=socket is self._router)
            await asyncio.sleep(0)

    def _receive(self, frames: list[bytes], *, routed: bool) -> None:
        try:
            sender, message = decode(frames[-1], self.peer.id)
        except BadMessageError as error:
            self.dropped[str(error)] += 1
            return
        if routed and not sender.address:
            self._routes[sender.id] = frames[0], time.monotonic()
        if not self._on_message(sender, message):
            self.dropped["unexpected"] += 1
            log.debug("dropped a %s from %r", type(message).__name__, sender.id)

    def _forget_idle(self) -> None:
        oldest_s = time.monotonic() - IDLE_S
        self._routes = {key: route for key, route in self._routes.items() if route[1] > oldest_s}
        for address, dialled in list(self._dialled.items()):
            if dialled.used_s < oldest_s:
                del self._dialled[address]
                dialled.reader.cancel()
                dialled.socket.close(linger=0)
