"""What one rank's mover tells its peers: where its memory is, and which heads it holds."""

import msgspec


class Agent(msgspec.Struct, frozen=True, array_like=True):
    """It crosses the wire as an array, so a new field goes last and has a default."""

    metadata: bytes
    """NIXL's own."""
    base: int
    """The address of the first block."""
    first_head: int
    heads: int
    """How many KV heads."""
    gpu: int | None
    scratch: int
    """The address of a buffer for trial writes."""
    scratch_bytes: int
    machine: str
    state_heads: tuple[int, int] = (0, 0)
    """The first and the end of its key heads of a recurrent state."""
    ipc_handles: tuple[bytes, ...] = ()
    """CUDA's, of its pool and scratch buffer, if they are on a GPU."""

    def can_map(self, other: "Agent") -> bool:
        """Whether a write may reach the other's memory through CUDA IPC."""
        return bool(self.ipc_handles and other.ipc_handles) and self.machine == other.machine

    def held(self, state: bool) -> range:
        """Its heads of a recurrent state, or else of KV."""
        if state:
            return range(*self.state_heads)
        return range(self.first_head, self.first_head + self.heads)


def overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))
