"""Tables in the shapes that UCX prints for hardware that the tests cannot count on."""

import pytest

from kvrelay.runtime.errors import StartupError
from kvrelay.transport.ucx import Choice, check_allocator

TABLES = """
| w intra-node cfg#1 | remote memory write by ucp_put*(multi) from cuda/GPU0 to cuda/dev[0] |
|     0..2K | software emulation | tcp/eth0                                               |
| 2049..16K | zero-copy          | rc_mlx5/mlx5_0:1/path0                                 |
|   17K..1M | zero-copy          | 50% on rc_mlx5/mlx5_0:1 and 50% on dc_mlx5/mlx5_1:1    |
|   2M..inf | zero-copy          | cuda_ipc/cuda                                          |
| w intra-node cfg#1                                        |
| remote memory write by ucp_put* from host memory to cuda  |
| Range  | Description | Config                             |
| 0..inf | zero-copy   | 60% on cma/memory and 40% on tcp/lo |
| w intra-node cfg#1                              |
| active message by ucp_am_send* from host memory |
| 0..inf | short | posix/memory                   |
"""


@pytest.mark.parametrize(
    ("gpu", "span_bytes", "transport"),
    [
        (True, 2048, "tcp"),
        (True, 4096, "rc_mlx5"),
        (True, 1 << 20, "dc_mlx5+rc_mlx5"),
        (True, 2 << 20, "cuda_ipc"),
        (False, 4096, "tcp"),
    ],
)
def test_the_transport_is_that_of_our_memory_and_size(gpu, span_bytes, transport):
    lines = [f"[17.5] [host:1:0]   {line}" for line in TABLES.splitlines()]
    assert Choice(lines).transport(gpu=gpu, span_bytes=span_bytes) == transport


def test_nothing_is_guessed():
    assert Choice(TABLES.splitlines()[-3:]).transport(gpu=False, span_bytes=9) is None
    unnamed = ["| write by ucp_put* from host memory to host |", "| 0..inf | zero-copy | |"]
    assert Choice(unnamed).transport(gpu=False, span_bytes=9) == "unknown"


@pytest.mark.parametrize("variable", ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_allocators_whose_memory_cannot_be_shared_are_refused(monkeypatch, variable):
    monkeypatch.setenv(variable, "max_split_size_mb:64,expandable_segments:False")
    check_allocator()
    monkeypatch.setenv(variable, "max_split_size_mb:64, expandable_segments: True")
    with pytest.raises(StartupError, match=f"expandable_segments:True in {variable}"):
        check_allocator()
