"""What a KV block holds. The loader, the kernels and the mover all take that from here."""

import math
from dataclasses import dataclass

import torch

from kvrelay.kv.footprint import Footprint


@dataclass(frozen=True, slots=True)
class KvLayout:
    """Of one rank. Heads come first in a block, so that any run of them is one span of memory."""

    dtype: torch.dtype
    layers: int
    model_heads: int
    """The KV heads of the whole model."""
    heads: range
    """Those that this rank holds."""
    head_dim: int
    block_size: int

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
        return Footprint(self.block_size, step_tokens=step_tokens)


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
