"""The GPUs that `up` may use, found through the CUDA driver: importing torch takes seconds."""

import ctypes

from kvrelay.runtime.errors import StartupError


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


def _count_gpus() -> int:
    """The driver honours CUDA_VISIBLE_DEVICES, and these calls take no GPU memory."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return 0 if failed else count.value
