"""The one form in which every quantized checkpoint's matrices reach a backend, and stay in memory.

    weight[n, k] = (value(code[n, k]) - zero[n, g]) * scale[n, g],  where g is input k's group

A scale that a checkpoint shares between outputs is repeated for each. So matrices can be cut and
fused along their outputs at any row.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

Code = Literal["fp8", "fp4", "int4"]
"""E4M3, E2M1, and integers from 0 to 15. Only the last has zero points."""

GROUP_MULTIPLE = 8
"""Kernels read this many inputs at once, and need no table if no group ends among them."""

_FP4_SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True, slots=True)
class Format:
    """With its shape, all that decides the size of a quantized matrix."""

    code: Code
    scale_dtype: torch.dtype
    groups: int
    group_size: int | None
    """Of groups that follow each other from input 0 on. With None, a table assigns the inputs."""
    tables: int = 0
    """How many of those there are: one for each expert that the matrix stacks along its outputs."""
    table_id: str = ""
    """Differs if the tables do, so that matrices of equal formats can be fused."""

    def row_bytes(self, inputs: int) -> int:
        """Of one output's codes."""
        return inputs if self.code == "fp8" else (inputs + 1) // 2

    def bytes(self, outputs: int, inputs: int) -> int:
        group_bytes = self.scale_dtype.itemsize + (self.code == "int4")
        row_bytes = self.row_bytes(inputs) + self.groups * group_bytes
        return outputs * row_bytes + 4 * self.tables * inputs


@dataclass(frozen=True, slots=True)
class Quantized:
    format: Format
    inputs: int
    codes: Tensor
    """uint8 [outputs, row bytes]. Of two in a byte, the earlier input has the low half. No NaN."""
    scales: Tensor
    """[outputs, groups]."""
    zeros: Tensor | None = None
    """uint8 [outputs, groups]."""
    group_of: Tensor | None = None
    """int32 [tables, inputs]."""

    @classmethod
    def empty(cls, format: Format, outputs: int, inputs: int, device: torch.device) -> "Quantized":
        def empty(rows: int, width: int, dtype: torch.dtype) -> Tensor:
            return torch.empty(rows, width, dtype=dtype, device=device)

        return cls(
            format,
            inputs,
            empty(outputs, format.row_bytes(inputs), torch.uint8),
            empty(outputs, format.groups, format.scale_dtype),
            empty(outputs, format.groups, torch.uint8) if format.code == "int4" else None,
            empty(format.tables, inputs, torch.int32) if format.tables else None,
        )

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.inputs

    def map_rows(self, change: Callable[[Tensor], Tensor]) -> "Quantized":
        """Apply `change` to each of the tensors that have a row for every output."""
        zeros = None if self.zeros is None else change(self.zeros)
        return replace(self, codes=change(self.codes), scales=change(self.scales), zeros=zeros)

    def input_groups(self) -> Tensor:
        """Like `group_of`, whether or not the format needs a table."""
        if self.group_of is not None:
            return self.group_of
        assert self.format.group_size
        inputs = torch.arange(self.inputs, dtype=torch.int32, device=self.codes.device)
        return inputs[None] // self.format.group_size

    def widen(self, rows: slice = slice(None)) -> Tensor:
        """Some outputs of one expert, in fp32: what every kernel must compute."""
        tables = self.input_groups()
        groups = tables[(rows.start or 0) * len(tables) // len(self.codes)]
        codes = self.codes[rows]
        if self.format.code == "fp8":
            return codes.view(torch.float8_e4m3fn).float() * self.scales[rows, groups]
        nibbles = split_nibbles(codes)[:, : self.inputs]
        if self.zeros is not None:
            return (nibbles.float() - self.zeros[rows, groups]) * self.scales[rows, groups]
        sizes = torch.tensor(_FP4_SIZES, device=codes.device)
        return torch.cat((sizes, -sizes))[nibbles.int()] * self.scales[rows, groups]


def split_nibbles(packed: Tensor) -> Tensor:
    """Each 4 bits of integers of any width, lowest first, as a uint8 along the last axis."""
    octets = packed.contiguous().view(torch.uint8)
    return torch.stack((octets & 15, octets >> 4), -1).flatten(-2)


def join_nibbles(nibbles: Tensor) -> Tensor:
    """The reverse of `split_nibbles`, into bytes."""
    if nibbles.shape[-1] % 2:
        nibbles = functional.pad(nibbles, (0, 1))
    return (nibbles[..., ::2] | nibbles[..., 1::2] << 4).contiguous()
