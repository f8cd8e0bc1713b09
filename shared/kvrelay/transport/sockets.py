"""A ZeroMQ socket on the event loop, read by a callback.

`zmq.asyncio` makes a future for every send and receive, and wakes a task for each message, which
costs several times what the message itself does.
"""

import asyncio
from collections.abc import Callable

import zmq

_BURST = 64
"""Messages taken from one socket before other tasks get their turn."""
# As plain numbers, since arithmetic on an enum's members takes microseconds.
_READABLE, _NOW, _NOW_AND_MORE = int(zmq.POLLIN), int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE)


class CallbackSocket:
    """The socket's file descriptor signals only that its state may have changed, and any call on
    the socket can use that signal up. So every call is followed by a look at the state itself.
    """

    def __init__(
        self,
        socket: zmq.Socket[bytes],
        on_frames: Callable[[list[bytes]], None],
        fault: asyncio.Future[None],
    ) -> None:
        """Whatever `on_frames` raises goes to `fault`. Reading ends once that is done."""
        self._socket = socket
        self._on_frames = on_frames
        self._fault = fault
        self._loop = fault.get_loop()
        self._read_is_due = False
        self._loop.add_reader(socket.fileno(), self._on_signal)
        self._read_soon()

    def send(self, data: bytes, route: bytes | None = None) -> bool:
        """False if the message cannot be queued. A ROUTER socket needs the `route`."""
        try:
            if route is not None:
                self._socket.send(route, _NOW_AND_MORE)
            self._socket.send(data, _NOW)
        except zmq.ZMQError:
            return False
        finally:
            if not self._read_is_due and self._readable():
                self._read_soon()
        return True

    def close(self, linger_ms: int) -> None:
        self._loop.remove_reader(self._socket.fileno())
        self._socket.close(linger_ms)

    def _on_signal(self) -> None:
        if not self._read_is_due:
            self._read()

    def _read_soon(self) -> None:
        self._read_is_due = True
        self._loop.call_soon(self._read)

    def _read(self) -> None:
        if self._socket.closed:
            return
        self._read_is_due = True  # For replies that are sent meanwhile.
        try:
            for _ in range(_BURST):
                if self._fault.done() or not self._readable():
                    self._read_is_due = False
                    return
                self._on_frames(self._socket.recv_multipart(_NOW))
        except Exception as error:
            self._fault.set_exception(error)
        else:
            self._read_soon()

    def _readable(self) -> bool:
        return bool(int(self._socket.get(zmq.EVENTS)) & _READABLE)
