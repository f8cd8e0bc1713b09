"""Rotary position angles."""

import math

import numpy as np
import torch

from kvrelay.kernels.ops import Floats, Indices
from kvrelay.models.config import Architecture


class Rotary:
    """Frequencies and angles are rounded to fp32, as they were when the model was trained."""

    def __init__(self, model: Architecture) -> None:
        exponents = torch.arange(0, model.head_dim, 2, dtype=torch.float32) / model.head_dim
        frequencies = 1.0 / model.rope_theta**exponents
        if scaling := model.rope_scaling:
            # A pair that turned often within the original context keeps its speed; one that
            # turned seldom is slowed by `factor`; those between are blended.
            turns = frequencies * scaling.original_max_position_embeddings / (2 * math.pi)
            band = max(scaling.high_freq_factor - scaling.low_freq_factor, 1e-9)
            kept = ((turns - scaling.low_freq_factor) / band).clamp(0, 1)
            frequencies = kept * frequencies + (1 - kept) * frequencies / scaling.factor
        self._frequencies: Floats = frequencies.numpy()

    def cos_sin(self, positions: Indices) -> Floats:
        """[rows, head_dim]. Computed for each step: a table of a long context would be large."""
        angles = np.outer(positions.astype(np.float32), self._frequencies).astype(np.float64)
        return np.hstack((np.cos(angles), np.sin(angles)), dtype=np.float32)
