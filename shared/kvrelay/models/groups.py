"""Where each of a model's layers keeps its KV or its state. kv/footprint.py has the other half."""

from collections import Counter
from dataclasses import dataclass, replace

import torch

from kvrelay.kv.layout import KvLayout, StateLayout
from kvrelay.models.spec import ModelSpec
from kvrelay.models.table import WHOLE, Shard
from kvrelay.runtime.errors import StartupError

_MOST_PADDING = 1 / 6
"""The unused places in the last groups, as a share of the layers."""


@dataclass(frozen=True, slots=True)
class Groups:
    """Attention layers with the same window, in groups of one size, so all blocks are alike."""

    size: int
    windows: tuple[int | None, ...]
    """By group."""
    places: tuple[tuple[int, int], ...]
    """For each attention layer: its group, and its index within that."""


def group_layers(spec: ModelSpec) -> Groups:
    """The fewest groups that waste little, and nothing where a block is kept for good."""
    # The first release kept a plain model's layers together, and its workers must still pair.
    by_layer = [None if spec.is_plain else attention.window for attention in spec.attention]
    counts = Counter(by_layer)
    size = next(
        size
        for size in range(min(counts.values()), 0, -1)
        if counts[None] % size == 0
        and sum(-count % size for count in counts.values()) <= _MOST_PADDING * len(by_layer)
    )
    kinds = sorted(counts, key=lambda window: window or 0)
    windows = tuple(window for window in kinds for _ in range(0, counts[window], size))
    places = tuple(
        divmod(windows.index(window) * size + by_layer[:index].count(window), size)
        for index, window in enumerate(by_layer)
    )
    return Groups(size, windows, places)


def kv_layout(
    spec: ModelSpec, dtype: torch.dtype, block_size: int, shard: Shard = WHOLE
) -> KvLayout:
    """May raise StartupError."""
    groups, first = group_layers(spec), spec.attention[0]
    heads = first.kv_heads, shard.part(first.kv_heads), first.head_dim
    layout = KvLayout(dtype, groups.size, *heads, block_size, groups.windows)
    if not spec.recurrent:
        return layout
    net = spec.recurrent[0]
    # What one rank has of a block is at least its share of this, however many ranks there are.
    span_floats = layout.model_block_bytes // 4 // net.key_heads
    if not span_floats:
        raise StartupError("a KV block is too small for this model's state: raise --block-size")
    state = StateLayout(
        layers=len(spec.recurrent),
        model_heads=net.key_heads,
        heads=shard.part(net.key_heads),
        values=net.value_heads // net.key_heads,
        key_dim=net.key_dim,
        value_dim=net.value_dim,
        taps=net.taps,
        span_floats=span_floats // 16 * 16 or span_floats,
    )
    return replace(layout, state=state)
