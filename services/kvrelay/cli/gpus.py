"""The GPUs that `up` may use, found through the CUDA driver: importing torch takes seconds."""

import ctypes
import math
from pathlib import Path

from kvrelay.models.config import ModelConfig
from kvrelay.runtime.errors import StartupError

_WORKING_BYTES = 4 << 30
"""What a worker needs beside its weights: CUDA, sampling, a short step and a small KV pool."""


def usable_gpus(device: str, widest: int) -> range | None:
    """None on the CPU. `widest` is the larger of the pools' tensor-parallel sizes."""
    if device == "cpu":
        return None
    visible = _count_gpus()
    if not visible:
        raise StartupError(f"--device {device} needs CUDA, but no GPU is visible")
    _, pinned, index = device.partition(":")
    first = int(index or 0)
    if first + widest > visible:
        raise StartupError(
            f"--device {device} with a tensor-parallel size of {widest} needs {first + widest} "
            f"GPUs, but CUDA sees {visible}"
        )
    return range(first, first + widest if pinned else visible)


def worker_bytes(folder: Path, config: ModelConfig, ranks: int) -> int:
    """Roughly the least that a worker needs on each GPU. Only a quantized checkpoint is smaller."""
    in_16_bits = 2 * sum(math.prod(parameter.shape()) for parameter in config.table)
    stored = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    return min(in_16_bits, stored or in_16_bits) // ranks + _WORKING_BYTES


def total_bytes(gpu: int) -> int | None:
    """The memory of a GPU that `usable_gpus` has given. None if the driver does not say."""
    driver, device, size = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_size_t()
    failed = driver.cuDeviceGet(ctypes.byref(device), gpu)
    return None if failed or driver.cuDeviceTotalMem_v2(ctypes.byref(size), device) else size.value


def _count_gpus() -> int:
    """The driver honours CUDA_VISIBLE_DEVICES, and these calls take no GPU memory."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return 0 if failed else count.value
