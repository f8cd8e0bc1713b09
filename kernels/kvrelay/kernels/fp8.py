"""How numbers are rounded to FP8. Every backend's kernels must round as these functions do.

FP8 is E4M3: three bits of mantissa, sizes up to 448, and a NaN but no infinity.

- A matrix has a scale for each output, found before the ranks divide its inputs.
- Activations have a scale for each row, and so none depends on the batch. It is a power of two,
  which moves no bit of a mantissa. So a rank that holds only part of a row, and finds a smaller
  scale, still rounds it alike: all but the numbers under 2**-13 of the row's largest.
- The KV cache has no scales.
"""

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
LARGEST = 448.0
PEAK_EXPONENT = 7
"""A row of activations is scaled so that its largest has this exponent: it lies in [128, 256)."""
LEAST_PEAK, MOST_PEAK = 2.0**-100, 2.0**100
"""A row whose largest lies outside these is scaled as if it did not, so every scale is normal."""


def has_tensor_cores(device: torch.device) -> bool:
    """Whether it multiplies FP8, as Ada, Hopper and later GPUs do."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def round_weights(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Whole rows of a matrix, as uint8 codes and fp32 scales of [rows, 1]."""
    rows = rows.float()
    # Torch divides by a constant in one way on a GPU and in another on the CPU.
    scales = rows.abs().amax(1, keepdim=True).clamp(min=LEAST_PEAK) * (1 / LARGEST)
    return _narrow(rows / scales).view(torch.uint8), scales


def round_activations(x: Tensor) -> Tensor:
    """What a product on FP8 tensor cores sees of each row, in the type of `x`."""
    rows, limit = x.float(), torch.finfo(x.dtype).max
    peaks = rows.abs().nan_to_num(0, 0).amax(1, keepdim=True).clamp(LEAST_PEAK, MOST_PEAK)
    scales = ((peaks.view(torch.int32) >> 23) - PEAK_EXPONENT << 23).view(torch.float32)
    return (_narrow(rows / scales).float() * scales).clamp(-limit, limit).to(x.dtype)


def _narrow(x: Tensor) -> Tensor:
    """Torch's own cast need not saturate."""
    return x.clamp(-LARGEST, LARGEST).to(FP8)
