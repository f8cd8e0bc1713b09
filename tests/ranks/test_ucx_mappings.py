"""What NIXL's UCX maps of a peer's GPU memory, and for how long. Only CUDA's driver is fake.

transport/cuda_ipc.py relies on how this UCX behaves, so these must pass on any new NIXL.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]
HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    source, driver = HERE / "fake_cuda.c", folder / "libcuda.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", driver, source], check=True)
    (folder / "libnvidia-ml.so.1").symlink_to(driver)
    return folder


class Mover:
    def __init__(self, name, env):
        command, pipe = [sys.executable, "-m", "tests.ranks.fake_gpu_mover", name], subprocess.PIPE
        self.name = name
        self.process = subprocess.Popen(
            command, cwd=HERE.parents[1], env=env, stdin=pipe, stdout=pipe, text=True
        )

    def __call__(self, *request):
        print(json.dumps(request), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def kill(self):
        with self.process:
            self.process.kill()


@pytest.fixture
def start(libraries):
    movers = []
    # Without its hooks in CUDA's runtime, UCX's cache of memory types would see only host memory.
    env = {"LD_LIBRARY_PATH": str(libraries), "UCX_MEMTYPE_CACHE": "n", "UCX_NET_DEVICES": "lo"}

    def start(name, **variables):
        movers.append(Mover(name, os.environ | env | variables))
        return movers[-1]

    yield start
    for mover in movers:
        mover.kill()


def link(first, second):
    first("connect", second.name, second("agent"))
    second("connect", first.name, first("agent"))
    assert first("linked", second.name) == second("linked", first.name) == "cuda_ipc"


def mappings_made_by_writes(writer, target):
    before = writer("count", "mappings_made")
    for byte in range(1, 4):
        assert writer("write", target.name, byte)
        assert target("received") == [byte]
    return writer("count", "mappings_made") - before


def kill(victim, survivor):
    """Return how much the survivor maps once it knows."""
    victim.kill()
    survivor("gone")
    return survivor("count", "mapped_bytes")


def test_a_peer_and_its_replacement_are_each_mapped_once_and_let_go_when_dead(start):
    prefill, decodes = start("prefill"), [start("decode"), start("replacement")]
    for decode in decodes:
        link(prefill, decode)
        assert mappings_made_by_writes(prefill, decode) == 0
        assert prefill("count", "mapped_bytes") > 0
        assert kill(decode, prefill) == 0


@pytest.mark.parametrize("returns", [False, True])
def test_decode_lets_go_of_a_dead_prefill_whether_or_not_it_wrote_to_it(start, returns):
    prefill, decode = start("prefill"), start("decode")
    link(prefill, decode)
    if returns:
        assert mappings_made_by_writes(decode, prefill) <= 2, "at most its pool and its scratch"
    assert decode("count", "mapped_bytes") > 0
    assert kill(prefill, decode) == 0


def test_ucxs_own_cache_keeps_a_dead_peers_memory(start):
    prefill, decode = start("prefill", UCX_CUDA_IPC_CACHE="y"), start("decode")
    link(prefill, decode)
    mappings_made_by_writes(prefill, decode)
    held_bytes = prefill("count", "mapped_bytes")
    assert kill(decode, prefill) == held_bytes > 0


def test_ucx_holds_its_first_peers_lowest_allocation_which_would_flatter_a_timing(start):
    """With no handles, as from the first release, the mover holds no mapping of its own."""
    prefill, decodes = start("prefill"), [start("first"), start("second")]
    made = []
    for decode in decodes:
        decode("forget_handles")
        link(prefill, decode)
        made.append(mappings_made_by_writes(prefill, decode))
    assert made == [0, 3]
