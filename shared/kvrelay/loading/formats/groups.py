"""A rank's share of a quantized matrix's inputs, which need not begin or end with a group."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from kvrelay.kernels.quantized import (
    GROUP_MULTIPLE,
    Code,
    Format,
    Quantized,
    join_nibbles,
    split_nibbles,
)


def consecutive(code: Code, scale_dtype: torch.dtype, size: int, inputs: range) -> Format:
    """Of these inputs of a matrix in which every `size` inputs are a group."""
    groups = inputs[-1] // size - inputs[0] // size + 1
    if groups == 1:
        return Format(code, scale_dtype, 1, len(inputs))
    if inputs.start % size or size % GROUP_MULTIPLE:
        return Format(code, scale_dtype, groups, None, 1, f"every {size}")
    return Format(code, scale_dtype, groups, size)


def cut_format(format: Format, spans: Sequence[range]) -> Format:
    """With a table, any input may be in any group, so a rank keeps all the scales."""
    if format.group_size is None:
        return format
    if len(spans) > 1:
        return replace(format, group_size=None, tables=1, table_id=f"every {format.group_size}")
    return consecutive(format.code, format.scale_dtype, format.group_size, spans[0])


def cut_inputs(whole: Quantized, spans: Sequence[range]) -> Quantized:
    if list(spans) == [range(whole.inputs)]:
        return whole

    def cut(columns: Tensor) -> Tensor:
        return torch.cat([columns[:, span.start : span.stop] for span in spans], 1)

    format, group_of = cut_format(whole.format, spans), cut(whole.input_groups())
    first = 0 if format.groups == whole.format.groups else int(group_of.min())
    kept = slice(first, first + format.groups)
    return Quantized(
        format,
        group_of.shape[1],
        cut(whole.codes) if format.code == "fp8" else join_nibbles(cut(split_nibbles(whole.codes))),
        whole.scales[:, kept],
        None if whole.zeros is None else whole.zeros[:, kept],
        group_of - first if format.tables else None,
    )
