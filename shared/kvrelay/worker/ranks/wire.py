"""What rank 0 and the other ranks say to each other: typed MessagePack over socket pairs."""

import threading
from multiprocessing.connection import Connection
from typing import Any, get_args

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from kvrelay.protocol.actions import Copied, Copy, MoverAction, MoverEvent
from kvrelay.protocol.sampling import Sampling
from kvrelay.scheduling.step import Chunk, ChunkResult, Draw, Step


class RankError(Exception):
    """A rank cannot go on, and so neither can its worker. It is logged with no traceback."""


class Setup(Struct, frozen=True):
    worker_id: str
    rank: int
    sends: bool
    settings: dict[str, Any]


class Ready(Struct, frozen=True):
    agent: bytes


class Alive(Struct, frozen=True):
    pass


class Failed(Struct, frozen=True):
    cause: str


class Prepare(Struct, frozen=True):
    grammar: str


class PackedStep(Struct, frozen=True):
    step: Step
    continued: list[tuple[int, int, int]]
    """(chunk, its sequence's chunk in the step before, how many generated tokens they share)."""


class Finished(Struct, frozen=True):
    checksum: int


_KINDS = (
    *(Setup, Ready, Alive, Failed, Prepare, PackedStep, Finished, Copy, Copied),
    *get_args(MoverAction),
    *get_args(MoverEvent),
)
_FRAME = msgspec.msgpack.Decoder(tuple[int, msgspec.Raw])
_DECODERS = [msgspec.msgpack.Decoder(kind) for kind in _KINDS]


class Wire:
    """One end of a socket pair. Any thread may send, and one receives. Both may block."""

    def __init__(self, descriptor: int) -> None:
        # Only its framing is used: its own `send` and `recv` would pickle.
        self._connection = Connection(descriptor)
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        self.send_encoded(encode(message))

    def send_encoded(self, frame: bytes) -> None:
        with self._sending:
            self._connection.send_bytes(frame)

    def receive(self) -> Any:
        """Raises EOFError or OSError once the other process has ended."""
        kind, body = _FRAME.decode(self._connection.recv_bytes())
        return _DECODERS[kind].decode(body)


def encode(message: object) -> bytes:
    return msgspec.msgpack.encode((_KINDS.index(type(message)), message))


def checksum(results: list[ChunkResult]) -> int:
    """Of what later steps depend on. Unlike a string's, an integer's hash is the same anywhere."""
    return hash(tuple(tuple(token.id for token in result.drawn) for result in results))


_LEFT_OUT = Sampling(max_tokens=0)


class StepPacker:
    """Leaves out of a step what the one before it held: prompts, answers so far and grammars.

    Otherwise each step would cost as much to send as all its sequences are long. Each end keeps
    one packer, and passes every step through it in order.
    """

    def __init__(self) -> None:
        self._before: tuple[Chunk, ...] = ()

    def pack(self, step: Step) -> PackedStep:
        earlier = {_sequence(chunk): at for at, chunk in enumerate(self._before) if chunk.draws}
        chunks, continued = list(step.chunks), []
        for index, chunk in enumerate(step.chunks):
            if len(chunk.draws) != 1 or (at := earlier.get(_sequence(chunk))) is None:
                continue
            draw, known = chunk.draws[0], self._before[at].draws[0].generated
            shared = max(0, len(known) - 1)  # The last may have been a stand-in.
            if draw.generated[:shared] == known[:shared]:
                rest = Draw(draw.choice, (), draw.generated[shared:], draw.left_out)
                chunks[index] = replace(chunk, sampling=_LEFT_OUT, draws=(rest,))
                continued.append((index, at, shared))
        self._before = step.chunks
        return PackedStep(replace(step, chunks=tuple(chunks)), continued)

    def unpack(self, packed: PackedStep) -> Step:
        chunks = list(packed.step.chunks)
        for index, at, shared in packed.continued:
            before, (rest,) = self._before[at], chunks[index].draws
            known = before.draws[0]
            generated = known.generated[:shared] + rest.generated
            draw = Draw(rest.choice, known.prompt, generated, rest.left_out)
            chunks[index] = replace(chunks[index], sampling=before.sampling, draws=(draw,))
        self._before = tuple(chunks)
        return replace(packed.step, chunks=self._before)


def _sequence(chunk: Chunk) -> tuple[int, int, int]:
    """Identities are safe to compare, as the packer keeps the objects of the last step alive."""
    return id(chunk.sampling), id(chunk.draws[0].prompt), chunk.draws[0].choice
