"""Packs a matrix into the layout that the native kernels read."""

import numpy as np
import torch
from numpy.typing import NDArray

from kvrelay.kernels.chunks import Chunks, WeightType
from kvrelay.kernels.cpu import _cpu
from kvrelay.kernels.ops import FixedPoint
from kvrelay.kernels.quantized import Format, Quantized

_FLOATS = {
    torch.bfloat16: _cpu.WeightType.bfloat16,
    torch.float16: _cpu.WeightType.float16,
    torch.float32: _cpu.WeightType.float32,
}


def layout_of(
    outputs: int, inputs: int, kind: WeightType, fixed_point: FixedPoint | None
) -> _cpu.Layout:
    """`fixed_point` is for floats alone: quantized weights keep their own codes."""
    if isinstance(kind, Format):
        scale_type = _FLOATS[kind.scale_dtype]
        grouping = _cpu.Grouping(scale_type, kind.groups, kind.group_size or 1, kind.tables)
        return _cpu.Layout(outputs, inputs, _cpu.WeightType[kind.code], grouping)
    packed = _cpu.WeightType[fixed_point] if fixed_point else _FLOATS[kind]
    return _cpu.Layout(outputs, inputs, packed, None)


def fill(layout: _cpu.Layout, memory: NDArray[np.uint8], matrix: Chunks) -> None:
    """`memory` must be zeros."""
    tables = matrix.type.tables if isinstance(matrix.type, Format) else 0
    for first, run in matrix.placed():
        if not isinstance(run, Quantized):
            layout.pack_floats(memory, first, _raw(run), _FLOATS[run.dtype])
            continue
        zeros = None if run.zeros is None else _raw(run.zeros)
        layout.pack_codes(memory, first, _raw(run.codes), _raw(run.scales), zeros)
        if tables:
            layout.pack_tables(memory, first * tables // matrix.outputs, run.input_groups().numpy())


def _raw(rows: torch.Tensor) -> NDArray[np.uint8]:
    # Through one dimension, since torch leaves any stride on an axis of length 1.
    return rows.contiguous().view(-1).view(torch.uint8).view(len(rows), -1).numpy()
