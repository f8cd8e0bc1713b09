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
from kvrelay.transport.sockets import CallbackSocket

log = logging.getLogger(__name__)

QUEUE_MESSAGES = 16384
MAX_PEERS = 16384
MAX_MESSAGE_BYTES = 64 << 20
IDLE_S = 10.0
"""A socket or return route that has been unused for this long is forgotten."""
_LINGER_MS = 200
"""How long the last messages may take to leave when the channel closes."""


@dataclass(slots=True)
class _Dialled:
    socket: CallbackSocket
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
        self._context = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, MAX_PEERS)
        self._bound: zmq.Socket[bytes] | None = None
        self._router: CallbackSocket | None = None
        self._zap: zmq.asyncio.Socket | None = None
        """Where ZeroMQ asks whether a client may connect."""
        self._routes: dict[str, tuple[bytes, float]] = {}
        """By id, for peers with no address: the connection to answer on, and when it was used."""
        self._dialled: dict[str, _Dialled] = {}
        self._fault: asyncio.Future[None] | None = None
        """Exists while `run` runs, and carries to it whatever `on_message` raises."""

    def listen(self, host: str, port: int, advertise_host: str) -> None:
        address = resolve(host)
        self._bound = router = self._socket(zmq.ROUTER, ipv6=address.version == 6)
        router.router_mandatory = True
        if self._curve:
            self._zap = zmq.asyncio.Socket(self._context, zmq.REP)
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
        """Receive until cancelled, or until `on_message` raises."""
        self._fault = asyncio.get_running_loop().create_future()
        try:
            async with asyncio.TaskGroup() as tasks:
                if self._bound:
                    self._router = CallbackSocket(self._bound, self._receive_routed, self._fault)
                if self._curve and self._zap:
                    tasks.create_task(self._curve.admit(self._zap))
                tasks.create_task(self._forget_idle())
                await self._fault
        finally:
            for dialled in self._dialled.values():
                dialled.socket.close(_LINGER_MS)
            if self._router:
                self._router.close(_LINGER_MS)
            if self._zap:
                self._zap.close(_LINGER_MS)
            self._fault = self._router = None
            self._dialled.clear()
            self._routes.clear()
            self._context.destroy(_LINGER_MS)

    def send(self, to: Peer, message: Message) -> None:
        socket, route = None, None
        if to.address:
            socket = self._dial(to.address)
        elif to.id in self._routes:
            socket, route = self._router, self._routes[to.id][0]
        if socket is None or not socket.send(encode(self.peer, to.id, message), route):
            self.dropped["unsent"] += 1

    def dropped_metric(self) -> Tally:
        name, usual = "kvrelay_messages_dropped", ("malformed", "foreign", "unexpected", "unsent")
        return Tally(name, "Control messages dropped.", "cause", self.dropped, usual)

    def _socket(self, kind: int, *, ipv6: bool) -> zmq.Socket[bytes]:
        socket = self._context.socket(kind)
        socket.sndhwm = socket.rcvhwm = QUEUE_MESSAGES
        socket.maxmsgsize = MAX_MESSAGE_BYTES
        socket.ipv6 = ipv6
        # After a partition, a fresh connection is much quicker than TCP's own backed-off retries.
        socket.heartbeat_ivl = 2000
        socket.heartbeat_timeout = 5000
        socket.connect_timeout = 2000
        return socket

    def _dial(self, address: str) -> CallbackSocket | None:
        if address not in self._dialled:
            if self._fault is None or not address.startswith("tcp://"):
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
            self._dialled[address] = _Dialled(
                CallbackSocket(socket, self._receive, self._fault), 0.0
            )
        dialled = self._dialled[address]
        dialled.used_s = time.monotonic()
        return dialled.socket

    def _receive_routed(self, frames: list[bytes]) -> None:
        self._receive(frames, frames[0])

    def _receive(self, frames: list[bytes], route: bytes | None = None) -> None:
        try:
            sender, message = decode(frames[-1], self.peer.id)
        except BadMessageError as error:
            self.dropped[str(error)] += 1
            return
        if route is not None and not sender.address:
            self._routes[sender.id] = route, time.monotonic()
        if not self._on_message(sender, message):
            self.dropped["unexpected"] += 1
            log.debug("dropped a %s from %r", type(message).__name__, sender.id)

    async def _forget_idle(self) -> None:
        while True:
            await asyncio.sleep(IDLE_S / 2)
            oldest_s = time.monotonic() - IDLE_S
            self._routes = {key: way for key, way in self._routes.items() if way[1] > oldest_s}
            for address, dialled in list(self._dialled.items()):
                if dialled.used_s < oldest_s:
                    self._dialled.pop(address).socket.close(linger_ms=0)
