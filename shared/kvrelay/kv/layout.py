"""What a KV block holds. The loader, the kernels and the mover all take that from here."""

import math
from dataclasses import dataclass

import torch

from kvrelay.kv.footprint import Footprint


@dataclass(frozen=True, slots=True)
class StateLayout:
    """How one rank keeps a recurrent state in blocks, which it then reads as fp32.

    Each key head's state is a run of floats, layer after layer. A layer has each value head's
    [key_dim, value_dim] matrix, and then the convolution's last inputs as [taps - 1, channels]. The
    run is cut into spans, and a block has one span of each head, side by side. So whatever the
    number of ranks, a state has the same blocks, and any run of heads is one piece of each.
    """

    layers: int
    model_heads: int
    """The key heads of the whole model."""
    heads: range
    """Those that this rank holds."""
    values: int
    """The value heads of each key head."""
    key_dim: int
    value_dim: int
    taps: int
    span_floats: int

    @property
    def channels(self) -> int:
        """Of one key head: its query, its key and its values."""
        return 2 * self.key_dim + self.values * self.value_dim

    @property
    def layer_floats(self) -> int:
        """Of one key head, in whole cache lines."""
        floats = self.values * self.key_dim * self.value_dim + (self.taps - 1) * self.channels
        return floats + -floats % 16

    @property
    def blocks(self) -> int:
        return -(-self.layers * self.layer_floats // self.span_floats)


@dataclass(frozen=True, slots=True)
class KvLayout:
    """Of one rank. Heads come first in a block, so that any run of them is one span of memory."""

    dtype: torch.dtype
    layers: int
    """In one block, which holds one group of the model's layers."""
    model_heads: int
    """The KV heads of the whole model."""
    heads: range
    """Those that this rank holds."""
    head_dim: int
    block_size: int
    windows: tuple[int | None, ...] = (None,)
    """By group."""
    state: StateLayout | None = None

    @property
    def block_shape(self) -> tuple[int, ...]:
        """Axis 2 is keys, then values.

        Keys are stored transposed: their last two axes really are [head_dim, block_size].
        """
        return (len(self.heads), self.layers, 2, self.block_size, self.head_dim)

    @property
    def head_bytes(self) -> int:
        """Of one head in one block."""
        return math.prod(self.block_shape[1:]) * self.dtype.itemsize

    @property
    def block_bytes(self) -> int:
        """On this rank."""
        return len(self.heads) * self.head_bytes

    @property
    def model_block_bytes(self) -> int:
        """Over all ranks, counting once a head that several hold."""
        return self.model_heads * self.head_bytes

    def footprint(self, step_tokens: int) -> Footprint:
        state_blocks = self.state.blocks if self.state else 0
        return Footprint(self.block_size, self.windows, state_blocks, step_tokens)


@dataclass(frozen=True, slots=True, eq=False)
class KvCache:
    """The memory of one rank's blocks."""

    layout: KvLayout
    tensor: torch.Tensor
    """[blocks, *layout.block_shape], contiguous."""

    def __post_init__(self) -> None:
        assert self.tensor.shape[1:] == self.layout.block_shape
        assert self.tensor.dtype == self.layout.dtype

    @property
    def num_blocks(self) -> int:
        return len(self.tensor)

    @property
    def floats(self) -> torch.Tensor:
        """[blocks, floats]: the same memory, as a recurrent state is kept in it."""
        return self.tensor.flatten(1).view(torch.float32)
