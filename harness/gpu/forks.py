"""Fresh processes that may use a GPU, without the seconds that each would take to import torch."""

import multiprocessing
from multiprocessing.context import ForkServerContext


def forks() -> ForkServerContext:
    """Its processes are forks of one that has imported torch, and has never touched CUDA."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    return context
