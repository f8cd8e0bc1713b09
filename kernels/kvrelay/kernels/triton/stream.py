"""Everything that the GPU path asks of CUDA itself. On the CPU each call has a plain counterpart.

All work goes to one stream, so it runs in the order of the calls, and no call waits for it.
"""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Arrays = Sequence[NDArray[Any]]

# Triton compiles a kernel again for a pointer that is not a multiple of this.
_ALIGNMENT = 16
_DTYPES = {
    np.dtype(np.bool_): torch.bool,
    np.dtype(np.int32): torch.int32,
    np.dtype(np.int64): torch.int64,
    np.dtype(np.float64): torch.float64,
}


def offsets(arrays: Arrays) -> list[int]:
    """Where each array starts in a buffer that holds them all, and then that buffer's size."""
    starts = [0]
    for array in arrays:
        starts.append(starts[-1] + array.nbytes + -array.nbytes % _ALIGNMENT)
    return starts


@contextmanager
def _without_collections() -> Iterator[None]:
    """One could end a graph that is no longer used, and that fails a capture in progress."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def views(buffer: Tensor, arrays: Arrays) -> list[Tensor]:
    """Find the arrays in a buffer that `Stream.write` has filled."""
    return [
        buffer[start : start + array.nbytes].view(_DTYPES[array.dtype]).view(array.shape)
        for array, start in zip(arrays, offsets(arrays), strict=False)
    ]


class Stream:
    def __init__(self, device: torch.device, *, brief: bool = False) -> None:
        """The end of a graph frees the cuBLAS workspace of all that were captured on its stream.

        So graphs last as long as this does. If it is `brief`, and may end before others, it takes
        its stream from another of torch's pools than they do.
        """
        self._device = device
        self._cuda = device.type == "cuda"
        self.name, self.processors = "interpreted on the cpu", 1
        if self._cuda:
            properties = torch.cuda.get_device_properties(device)
            self.name, self.processors = properties.name, properties.multi_processor_count
            self._capture_stream = torch.cuda.Stream(device, -brief)  # type: ignore[no-untyped-call]
            self._graphs: list[torch.cuda.CUDAGraph] = []
            self._graph_pool = torch.cuda.graph_pool_handle()

    def current(self) -> AbstractContextManager[object]:
        """Encloses all other calls, and kernels: they go to the thread's current device."""
        return torch.cuda.device(self._device) if self._cuda else nullcontext()

    def write(self, arrays: Arrays, buffer: Tensor) -> None:
        """Copy arrays to the start of a buffer of bytes, in one transfer."""
        starts = offsets(arrays)
        # Torch's allocator of pinned memory records an event with the copy, and hands this block
        # out again only after it. So a step in flight never shares its staging with the next.
        staging = torch.empty(starts[-1], dtype=torch.uint8, pin_memory=self._cuda)
        memory = staging.numpy()
        for array, start in zip(arrays, starts, strict=False):
            np.ndarray(array.shape, array.dtype, memory.data, start)[...] = array
        buffer[: starts[-1]].copy_(staging, non_blocking=True)

    def send(self, arrays: Arrays) -> list[Tensor]:
        buffer = torch.empty(offsets(arrays)[-1], dtype=torch.uint8, device=self._device)
        self.write(arrays, buffer)
        return views(buffer, arrays)

    def receive(self, tensors: Sequence[Tensor]) -> Callable[[], Arrays]:
        """The function returned waits for these and for all earlier work, on any thread."""
        copies = [tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors]
        done = None
        if self._cuda:
            # A blocking event sleeps where the default one would spin a core.
            done = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
            done.record()

        def wait() -> Arrays:
            if done is not None:
                # A new thread's device is GPU 0, where this call would make a context of its own.
                torch.cuda.set_device(self._device)
                done.synchronize()
            return [copy.numpy() for copy in copies]

        return wait

    @_without_collections()
    def capture(self, work: Callable[[], object]) -> Callable[[], object]:
        """Make `work` a CUDA graph, and return its replay. `work` may run meanwhile.

        Graphs share their temporaries, so results belong in tensors that were made beforehand.
        """
        if not self._cuda:
            return work
        # Compiling kernels and setting up cuBLAS or NCCL cannot be captured, so it runs once first.
        torch.cuda.synchronize()
        # This also restores the thread's stream after a failed capture, which torch's own does not.
        with torch.cuda.stream(self._capture_stream):
            work()
            self._graphs.append(graph := torch.cuda.CUDAGraph())
            # The default mode fails the capture for a call by any thread, such as NCCL's watchdog.
            with torch.cuda.graph(
                graph, self._graph_pool, self._capture_stream, capture_error_mode="thread_local"
            ):
                work()
        return graph.replay
