"""Rotary position angles. Frequencies and angles are rounded to fp32, as they were in training."""

import math

import numpy as np
import torch
from torch import Tensor

from kvrelay.kernels.ops import Floats, Indices
from kvrelay.models.spec import LinearScaling, Llama3Scaling, LongRopeScaling, Rope, YarnScaling


class Rotary:
    """A table of cosines and sines, with a row for each position.

    LongRoPE has two tables, one after the other. The first is for sequences within the original
    context, and has that many rows. The second is for every position of a longer sequence.
    """

    def __init__(self, rope: Rope | None, head_dim: int) -> None:
        """With no rope, every angle is zero."""
        self._gain = 1.0
        self._long: tuple[int, Floats] | None = None
        """Where the second table starts, and its frequencies."""
        if rope is None:
            self._frequencies: Floats = np.zeros(head_dim // 2, np.float32)
            return
        periods = rope.theta ** (torch.arange(0, rope.dims, 2, dtype=torch.float32) / rope.dims)
        match scaling := rope.scaling:
            case None:
                frequencies = 1.0 / periods
            case LinearScaling():
                frequencies = 1.0 / periods / scaling.factor
            case Llama3Scaling():
                frequencies = _llama3(1.0 / periods, scaling)
            case YarnScaling():
                frequencies, self._gain = _yarn(periods, rope, scaling), scaling.attention_factor
            case LongRopeScaling():
                frequencies = 1.0 / (torch.tensor(scaling.short_factor) * periods)
                long = 1.0 / (torch.tensor(scaling.long_factor) * periods)
                self._long = scaling.original_max_position_embeddings, long.numpy()
                self._gain = scaling.attention_factor
        self._frequencies = frequencies.numpy()

    def cos_sin(self, table_rows: Indices) -> Floats:
        """[rows, rotated dims]. Computed on demand, since a long context's table would be large."""
        positions, frequencies = table_rows[:, None], self._frequencies
        if self._long:
            start, long_frequencies = self._long
            frequencies = np.where(positions >= start, long_frequencies, frequencies)
            positions = np.where(positions >= start, positions - start, positions)
        angles = (positions.astype(np.float32) * frequencies).astype(np.float64)
        return np.hstack(
            (self._gain * np.cos(angles), self._gain * np.sin(angles)), dtype=np.float32
        )


def _llama3(frequencies: Tensor, scaling: Llama3Scaling) -> Tensor:
    """A pair of dimensions that turned often within the original context keeps its speed. One that
    turned seldom is slowed by `factor`, and those between are blended.
    """
    turns = frequencies * scaling.original_max_position_embeddings / (2 * math.pi)
    band = max(scaling.high_freq_factor - scaling.low_freq_factor, 1e-9)
    kept = ((turns - scaling.low_freq_factor) / band).clamp(0, 1)
    return kept * frequencies + (1 - kept) * frequencies / scaling.factor


def _yarn(periods: Tensor, rope: Rope, scaling: YarnScaling) -> Tensor:
    """As `_llama3`, but the blend is linear in a pair's index, not in its turns."""

    def pair_that_makes(turns: float) -> float:
        period = scaling.original_max_position_embeddings / (2 * math.pi * turns)
        return rope.dims / 2 * math.log(period, rope.theta)

    first, last = pair_that_makes(scaling.beta_fast), pair_that_makes(scaling.beta_slow)
    if scaling.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rope.dims - 1)
    slowed = ((torch.arange(len(periods)) - first) / (last - first or 1e-3)).clamp(0, 1)
    return slowed / (scaling.factor * periods) + (1 - slowed) / periods
