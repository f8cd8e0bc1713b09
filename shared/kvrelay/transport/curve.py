"""Turns the cluster secret into ZeroMQ's CURVE keys, and admits only peers that have them."""

import hashlib

import zmq
import zmq.asyncio
from zmq.utils import z85


class Curve:
    """Every service derives the same key pair, and uses it as client and as server."""

    def __init__(self, secret: str) -> None:
        # Stretched, since a recorded handshake lets a guess at the secret be tested offline.
        seed = hashlib.scrypt(secret.encode(), salt=b"kvrelay-curve", n=2**14, r=8, p=1, dklen=32)
        self._secret_key: bytes = z85.encode(seed)
        self._public_key: bytes = zmq.curve_public(self._secret_key)

    def as_client(self, socket: zmq.Socket[bytes]) -> None:
        socket.curve_secretkey = self._secret_key
        socket.curve_publickey = socket.curve_serverkey = self._public_key

    def as_server(self, socket: zmq.Socket[bytes]) -> None:
        socket.curve_secretkey = self._secret_key
        socket.curve_server = True

    async def admit(self, handler: zmq.asyncio.Socket) -> None:
        """Answer ZeroMQ's authentication requests (ZAP). Without this, any client key would do."""
        while True:
            version, request_id, *_, client_key = await handler.recv_multipart()
            status = b"200" if client_key == z85.decode(self._public_key) else b"400"
            await handler.send_multipart([version, request_id, status, b"", b"", b""])
