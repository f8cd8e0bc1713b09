"""The memory of the host tier. All of it is taken at the start, or else the start is refused."""

import torch

from kvrelay.kernels import pages
from kvrelay.kv.layout import KvCache
from kvrelay.loading.memory import format_bytes
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.machine import free_host_bytes
from kvrelay.runtime.settings import EngineSettings

_MARGIN_BYTES = 512 << 20
"""Left free for what a worker takes as it runs, such as requests and grammars."""
_PIECE_BYTES = 128 << 20
_PAGE_BYTES = 4096


def check_room(settings: EngineSettings, wanted_bytes: int, beside_bytes: int = 0) -> None:
    """Raise StartupError unless the host can give the tier this much, and others `beside_bytes`."""
    if wanted_bytes and wanted_bytes > (spare := free_host_bytes() - beside_bytes - _MARGIN_BYTES):
        pool = " beside the KV pool" if beside_bytes else ""
        raise StartupError(
            f"not enough memory: --host-cache-gb {settings.host_cache_gb:g} needs "
            f"{format_bytes(wanted_bytes - max(0, spare))} more than the host can spare{pool}; "
            f"lower it{' or --kv-blocks' if pool else ''}"
        )


def allocate_slots(settings: EngineSettings, cache: KvCache) -> torch.Tensor:
    """[slots, block bytes]: a rank's equal part of the worker's tier. May raise StartupError."""
    ranks, block_bytes = settings.tensor_parallel_size, cache.layout.block_bytes
    count = settings.host_cache_bytes // (ranks * block_bytes)
    if not settings.host_cache_gb:
        return torch.empty((0, block_bytes), dtype=torch.uint8)
    if not count:
        raise StartupError(
            f"--host-cache-gb {settings.host_cache_gb:g} is less than one KV block, which takes "
            f"{ranks * block_bytes:,} bytes"
        )
    # A KV pool on the CPU takes its pages only as its blocks are first used.
    beside_bytes = 0 if cache.tensor.is_cuda else ranks * cache.tensor.nbytes
    check_room(settings, count * block_bytes, beside_bytes)
    try:
        memory = pages.reserve(count * block_bytes)
    except OSError as error:
        raise StartupError(f"the memory for --host-cache-gb was refused: {error}") from error
    # Other ranks and workers may be starting too, so what is free is read again and again.
    for start in range(0, len(memory), _PIECE_BYTES):
        check_room(settings, len(memory) - start, beside_bytes)
        memory[start : start + _PIECE_BYTES : _PAGE_BYTES] = 0
    slots = torch.from_numpy(memory).view(count, block_bytes)
    if cache.tensor.is_cuda:
        _pin(slots, cache.tensor.device)
    return slots


def _pin(memory: torch.Tensor, device: torch.device) -> None:
    """Lock memory for as long as the process lives, so that a GPU can copy to it by itself.

    Torch's own pinned memory would not do: its allocator rounds a size up to a power of two.
    """
    runtime = torch.cuda.cudart()  # type: ignore[no-untyped-call]
    with torch.cuda.device(device):
        status = runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes, 0)
    if status != runtime.cudaError.success:
        raise StartupError(
            f"CUDA cannot pin {format_bytes(memory.nbytes)} for --host-cache-gb: "
            f"{runtime.cudaGetErrorString(status)}; lower it"
        )
