"""The FP8 cache and products under the interpreter, and the check that a worker starts with."""

import json

import pytest
import torch

from harness.gpu import fp8 as checks
from harness.gpu import kernels
from harness.gpu.quantized import KINDS, random_matrix
from kvrelay.kernels.fp8 import FP8
from kvrelay.kernels.triton import TritonBackend, fp8_matmul, matmul, trials
from kvrelay.kernels.tuner import CachingTuner
from kvrelay.runtime.errors import StartupError
from tests.kernels.test_triton_programs import python
from tests.support.tiers import exhaustive

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
KINDS = KINDS | {
    "fp8 blocks of 64": ("fp8", FP32, 64),
    "fp8 groups of 16": ("fp8", FP32, 16),
}


def backend(dtype, deterministic=False):
    device = torch.device("cpu")
    return TritonBackend(device, dtype, deterministic, kv_dtype=FP8, fp8_activations=True)


@pytest.mark.exhaustive  # gpu-check's rehearsal has bf16.
def test_triton_rounds_every_number_as_the_reference_does():
    checks.check_rounding(backend(FP16))
    checks.check_cache(backend(FP16))


@pytest.mark.exhaustive
@pytest.mark.parametrize("window", [None, 40])
def test_triton_attention_over_an_fp8_cache(window):
    sequences = kernels.Heads(4, 2, 22, 5), (135, 1, 17), window
    kernels.check_attention(backend(BF16), *sequences)
    kernels.check_attention_bits(backend(FP32, deterministic=True), *sequences)


@pytest.mark.parametrize(
    ("kind", "size", "kernel"),
    [
        ("fp8 blocks", (3, 200, 70), "on the tensor cores"),
        ("fp8 scattered", (2, 40, 5), "widened"),
        exhaustive("fp8 rows", (2200, 128, 70), "on the tensor cores"),
        exhaustive("fp8 blocks of 64", (70, 256, 1), "on the tensor cores"),
        exhaustive("fp8 groups of 16", (2, 40, 5), "widened"),
    ],
    ids=str,
)
def test_triton_products_round_each_row_by_itself(kind, size, kernel):
    assert checks.check_product(backend(FP32), KINDS[kind], *size).startswith(kernel)


@pytest.mark.parametrize(
    ("kind", "size", "kernel"),
    [
        ("fp8 blocks", (4, 136, 8, 2), "on the tensor cores"),
        exhaustive("fp8 rows", (120, 40, 70, 3), "on the tensor cores"),
        exhaustive("fp8 scattered", (4, 40, 21, 3), "widened"),
    ],
    ids=str,
)
def test_triton_experts(kind, size, kernel):
    assert checks.check_experts(backend(FP32), KINDS[kind], *size).startswith(kernel)


@pytest.fixture
def started(tmp_path, monkeypatch):
    """Whether a worker takes the tensor cores, where the widening product is timed first."""

    def start(deterministic, seconds, stacked=0):
        times = iter(seconds)
        monkeypatch.setattr(trials, "stopwatch", lambda *_: next(times, 1.0).__float__)
        monkeypatch.setattr("kvrelay.kernels.triton.fp8_products._BATCHES", (16,))
        ops = backend(FP32, deterministic)
        ops.tuner = CachingTuner(tmp_path / str(seconds), "a card")
        matrix = ops.pack(random_matrix(KINDS["fp8 rows"], 8, 32, stacked or 1), None)
        ops.prepare_fp8(matrix, stacked)
        return ops.fp8_products.on_tensor_cores(matrix)

    return start


def test_triton_tensor_cores_must_be_faster_unless_the_bits_are_promised(started):
    assert started(False, seconds=(2.0, 1.0))
    assert not started(False, seconds=(1.0, 2.0))
    assert started(True, seconds=(1.0, 2.0))


def test_triton_tensor_cores_may_round_a_gates_one_output(monkeypatch):
    def product(error):
        return lambda x, weight, bias, out, *_: out.copy_(x @ weight.widen().T + error)

    monkeypatch.setattr(fp8_matmul, "round_activations", lambda x: x)
    monkeypatch.setattr(matmul, "linear", product(0))
    monkeypatch.setattr(fp8_matmul, "linear", product(1e-5))
    ops = backend(FP32, deterministic=True)
    ops.prepare_fp8(gate := ops.pack(random_matrix(KINDS["fp8 rows"], 1, 32), None))
    assert ops.fp8_products.on_tensor_cores(gate)


def test_triton_builds_each_tile_for_the_columns_that_a_step_will_give_it(monkeypatch):
    """Triton builds again for a stride or an address that is aligned differently."""
    seen = []
    monkeypatch.setattr(
        fp8_matmul,
        "linear",
        lambda *call: seen.append((call[3].stride(0), call[3].storage_offset())),
    )
    ops = backend(FP32)
    first, second = (ops.pack(random_matrix(KINDS["fp8 rows"], 16, 32), None) for _ in range(2))
    ops.prepare_fp8(ops.join(first, [ops.pack(torch.zeros(3, 32), None), second]))
    assert set(seen) == {(35, 0), (35, 19)}


@pytest.mark.parametrize("stacked", [0, exhaustive(2)])
def test_triton_tensor_cores_that_disagree_never_serve(started, monkeypatch, stacked):
    as_codes = fp8_matmul._as_codes
    monkeypatch.setattr(fp8_matmul, "_as_codes", lambda x: as_codes(2 * x))
    assert not started(False, (2.0, 1.0), stacked)
    with pytest.raises(StartupError, match="give every worker --fp8-activations off"):
        started(True, (2.0, 1.0), stacked)


@pytest.mark.parametrize("arguments", ["90", exhaustive("--all 80 89 90")])
def test_triton_builds_fp8_products_for_new_gpus_and_widens_for_old(arguments, tmp_path):
    variables = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = python("-m", "tests.kernels.compiling_fp8", *arguments.split(), **variables)
    assert done.returncode == 0, done.stderr
    builds = [json.loads(line) for line in done.stdout.splitlines()]
    names = {
        gpu: [each["name"] for each in builds if each["capability"] == gpu] for gpu in (80, 90)
    }
    assert {"_round_rows", "_fp8_linear", "_fp8_grouped_linear"} <= set(names[90])
    if "--all" in arguments:
        assert {"_round_rows", "_linear", "_rotate_and_store", "_attend"} <= set(names[80])
    else:
        assert len(names[90]) == 3, "a batch's size has a build of its own"
    for build in builds:
        gpu = build["capability"]
        assert build["shared_bytes"] <= {80: 163, 89: 99, 90: 227}[gpu] << 10, build
        assert gpu > 80 or not build["fp8_instructions"], build
        if build["name"].startswith("_fp8"):
            assert build["fp8_product"] == {89: "mma", 90: "wgmma"}[gpu], build
            assert build["sums_from_zero"], "a whole sum is kept in the tensor cores' few bits"
            assert not build["spilled_bytes"], build
