"""The GPU backend. With TRITON_INTERPRET=1 set before Triton is imported, it runs on the CPU."""

from kvrelay.kernels.triton.backend import TritonBackend

__all__ = ["TritonBackend"]
