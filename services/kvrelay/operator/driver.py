"""What the controller needs from whatever runs the workers."""

from typing import Protocol

from kvrelay.operator.policy import Sizes
from kvrelay.protocol.messages import RoleName


class DriverError(Exception):
    """The sizes could not be read or set. The message names the cause."""


class Driver(Protocol):
    name: str

    async def sizes(self) -> Sizes:
        """What the pools are set to. Starting workers count, and draining ones do not."""

    async def resize(self, changes: Sizes) -> None:
        """Set some pools' sizes, without waiting for workers to start or to drain."""

    def trouble(self, role: RoleName) -> str | None:
        """Why a worker of this pool is failing to start, if that is known."""
