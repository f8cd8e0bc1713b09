"""A whole model's tuning, as on Hopper. The tuned kernels are recorded, and do not run."""

from functools import partial

import pytest
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction
from triton.tools.tensor_descriptor import TensorDescriptor

from harness.checkpoints import write_tiny_checkpoint
from kvrelay.kernels.triton import attention_tuning, backend
from kvrelay.kernels.triton.attention_tuning import Loads
from tests.models.driving import generate, random_tokens, start
from tests.support.families import VARIANTS
from tests.support.tiers import exhaustive

TUNED = ("_attend", "_merge", "_linear", "_grouped_linear", "_fp8", "_round_rows")
LOADS = Loads(((500, 33),), ((0, 40),), ((600, 1),), ((20, 1),) * 17, pool_bytes=200_000)
FP8 = {"quantization": "fp8", "kv_cache_dtype": "fp8", "fp8_activations": "on"}


class Fickle:
    """Takes the last challenger, and runs it only if it must: a choice may come from disk."""

    def choose(self, subject, incumbent, challengers, agree, required=False):
        winner = (incumbent, *challengers)[-1]
        if required:
            agree(incumbent.result(), winner.result())
        return winner.name


def specialization(kernel, name, value):
    """What Triton makes another build for."""
    if isinstance(value, TensorDescriptor):
        return value.base.dtype, *value.block_shape
    if isinstance(value, torch.Tensor):
        return value.dtype, value.data_ptr() % 16 == 0
    if value is None or kernel.fn.__annotations__.get(name) is tl.constexpr:
        return value
    if isinstance(value, float) or name in (kernel.kwargs.get("do_not_specialize") or ()):
        return type(value)
    return value == 1, value % 16 == 0


@pytest.fixture
def builds(monkeypatch):
    seen, run, tune = set(), InterpretedFunction.run, backend.TritonBackend.tune

    def record(kernel, *arguments, grid, warmup, **options):
        if not kernel.fn.__name__.startswith(TUNED):
            run(kernel, *arguments, grid=grid, warmup=warmup, **options)
            return
        forms = map(partial(specialization, kernel), kernel.arg_names, arguments)
        seen.add((kernel.fn.__name__, *forms, *options.items()))
        if grid[0]:
            out = arguments[kernel.arg_names.index("out")]
            out.zero_()

    def tune_on_hopper(ops, *arguments):
        ops.hopper = True
        tune(ops, *arguments)

    monkeypatch.setattr(InterpretedFunction, "run", record)
    monkeypatch.setattr(backend.TritonBackend, "tune", tune_on_hopper)
    monkeypatch.setattr(backend, "tuner_for", lambda _: Fickle())
    monkeypatch.setattr(attention_tuning, "Loads", lambda: LOADS)
    return seen


@pytest.mark.parametrize(
    ("variant", "options"),
    [
        exhaustive("llama biases", {"deterministic": True}),
        exhaustive("llama odd sizes", {"deterministic": True}),
        ("llama", FP8),
        exhaustive("gemma3", {}),
        exhaustive("gpt_oss", FP8 | {"deterministic": True}),
        exhaustive("qwen3.5", FP8 | {"deterministic": True}),
    ],
    ids=str,
)
def test_triton_no_step_waits_for_the_build_of_a_tuned_kernel(tmp_path, builds, variant, options):
    family, config = VARIANTS[variant]
    folder = write_tiny_checkpoint(tmp_path, family, **config)
    runner = start(folder, backend="triton", dtype="bfloat16", enforce_eager=True, **options)
    at_start = set(builds)
    assert "_attend_spans" in {build[0] for build in at_start}
    for length in (3, 20, 70):
        generate(runner, random_tokens(length), 2)
    assert builds == at_start
