"""What a mover keeps about one peer. Only the mover's thread touches it."""

from dataclasses import dataclass, field
from typing import Any

import msgspec

from kvrelay.protocol.actions import Write
from kvrelay.transport import cuda_ipc
from kvrelay.transport.agent import Agent


class DataPath(msgspec.Struct, frozen=True, array_like=True):
    """What the sender knows of its writes to one peer."""

    transport: str
    bytes_per_s: float
    refused: bool


@dataclass(frozen=True, slots=True, eq=False)
class Transfer:
    handle: Any
    write: Write | None
    """None is a trial."""
    timed_bytes: int
    """0 if it is too small, or shares the path with another, to say anything about speed."""
    started_s: float


@dataclass(slots=True)
class Remote:
    id: str
    agent: Agent
    heads: range
    """The KV heads that both sides hold. Within a block they are one span."""
    heard: bool = False
    broke_s: float | None = None
    disconnected: bool = False
    transfers: list[Transfer] = field(default_factory=list)
    started: int = 0
    """How many transfers, of which the first are the trials."""
    transport: str | None = None
    path: DataPath | None = None
    mappings: cuda_ipc.Mappings | None = None
    """Of its GPU memory, from the first transfer to it until the connection breaks."""
