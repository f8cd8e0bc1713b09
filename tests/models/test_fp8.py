"""`--quantization fp8`, `--kv-cache-dtype fp8` and `--fp8-activations`, through whole models."""

import json
import shutil

import numpy as np
import pytest
import torch

from harness.checkpoints import write_tiny_checkpoint
from kvrelay.kernels import fp8
from kvrelay.kernels.quantized import Quantized
from kvrelay.kernels.reference import TorchBackend
from kvrelay.loading.backends import rounds_activations
from kvrelay.loading.fusing import fuse
from kvrelay.loading.loader import load_model
from kvrelay.loading.memory import fit
from kvrelay.loading.packing import Packer
from kvrelay.loading.tuning import fp8_slots
from kvrelay.loading.weights import open_weights
from kvrelay.models.config import read_config
from kvrelay.models.groups import kv_layout
from kvrelay.models.table import WHOLE, Shard
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.settings import EngineSettings
from tests.models.driving import random_tokens, score, start, whole_prompt
from tests.models.test_dummy import config_only
from tests.models.test_fingerprint import SIZES
from tests.models.test_loading import edit_tensors, refusal
from tests.support.families import VARIANTS
from tests.support.tiers import exhaustive

CPU = torch.device("cpu")
TOKENS = random_tokens(24)
WEIGHTS, KV = {"quantization": "fp8"}, {"kv_cache_dtype": "fp8"}
EVERYTHING = WEIGHTS | KV | {"fp8_activations": "on"}


def logprobs(folder, tokens=TOKENS, **settings):
    return np.array([token.logprob for token in score(start(folder, **settings), tokens, 24)])


def write_variant(folder, variant):
    family, config = VARIANTS[variant]
    return write_tiny_checkpoint(folder, family, **config)


def matrices(folder, shard=WHOLE, **settings):
    """By slot."""
    weights = open_weights(EngineSettings(**settings), folder, read_config(folder), CPU, shard)
    slots = {slot: [each for each in weights.table if each.slot == slot] for slot in weights.shapes}
    return {slot: fuse(weights, own)[0].gather(CPU, torch.float32) for slot, own in slots.items()}


def test_activations_are_rounded_alike_in_any_batch_and_on_any_rank():
    x = torch.randn(4, 256, generator=torch.Generator().manual_seed(0)).sign()
    x *= torch.logspace(-6, 6, 256, base=2) * torch.tensor((1e-20, 1, 1e4, 1e20))[:, None]
    rounded = fp8.round_activations(x)
    assert 1 / 32 < ((rounded - x) / x).abs().max() <= 1 / 16
    assert torch.equal(fp8.round_activations(x[1:2]), rounded[1:2])
    assert torch.equal(torch.hstack([*map(fp8.round_activations, x.split(100, 1))]), rounded)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_activations_saturate(dtype):
    x = torch.tensor([[0, 0], [1, torch.inf], [torch.finfo(dtype).max, -torch.inf]], dtype=dtype)
    rounded = fp8.round_activations(x)
    assert rounded.isfinite().all() and torch.equal(rounded.sign(), x.sign())


@pytest.mark.parametrize(
    "variant", ["gpt_oss", exhaustive("qwen3.5 experts"), exhaustive("mixtral")]
)
def test_weights_are_rounded_alike_on_any_number_of_ranks(tmp_path, variant):
    folder = write_variant(tmp_path, variant)
    floats, whole = matrices(folder), matrices(folder, **WEIGHTS)
    kept = {slot.rpartition(".")[2] for slot, m in whole.items() if not isinstance(m, Quantized)}
    assert (
        {"embedding", "router"} <= kept <= {"embedding", "head", "router", "shared_gate", "rates"}
    )
    for slot, matrix in whole.items():
        if isinstance(matrix, Quantized):  # Half a step of FP8, which has a least one.
            allowed = floats[slot].abs() / 16 + matrix.scales / 1024
            assert ((matrix.widen() - floats[slot]).abs() <= allowed).all(), slot
    first, second = (matrices(folder, Shard(rank, 2), **WEIGHTS) for rank in range(2))
    for slot, axis in (("0.output", 1), ("0.experts_down", 0)):
        joined = torch.cat((first[slot].widen(), second[slot].widen()), axis)
        assert torch.equal(joined, whole[slot].widen()), slot


def test_each_option_moves_the_logprobs_a_little(tiny_llama):
    before = logprobs(tiny_llama, backend="torch")
    for options in (WEIGHTS, WEIGHTS | KV, EVERYTHING):
        after = logprobs(tiny_llama, backend="torch", **options)
        assert 0.01 < np.abs(after - before).mean() / before.std() < 0.25, options
        before = after


def test_the_native_kernels_take_fp8_weights_with_the_same_bits_in_any_batch(tiny_llama):
    plain, native = start(tiny_llama), start(tiny_llama, **WEIGHTS)  # They share no packed copy.
    scores = score(native, TOKENS, 24)
    assert scores != score(plain, TOKENS, 24)
    assert score(native, TOKENS, 5, (whole_prompt(random_tokens(9, seed=1), (0, 1)),)) == scores
    expected = logprobs(tiny_llama, backend="torch", **WEIGHTS)
    np.testing.assert_allclose([token.logprob for token in scores], expected, atol=0.02)


@pytest.mark.parametrize(
    "variant", [exhaustive(None), exhaustive("gpt_oss"), exhaustive("qwen3.5 experts")], ids=str
)
def test_triton_has_the_references_logprobs(tiny_llama, tmp_path, variant):
    folder = write_variant(tmp_path, variant) if variant else tiny_llama
    options = EVERYTHING | {"dtype": "float32", "enforce_eager": True}
    ours, theirs = (logprobs(folder, TOKENS[:6], backend=b, **options) for b in ("triton", "torch"))
    np.testing.assert_allclose(ours, theirs, atol=2e-3)


def test_triton_sends_a_models_matrices_and_experts_to_the_tensor_cores(tmp_path, monkeypatch):
    config = SIZES | {"model_type": "mixtral", "num_hidden_layers": 1, "num_local_experts": 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    prepared = []
    monkeypatch.setattr(
        "kvrelay.kernels.triton.fp8_products.Fp8Products.prepare",
        lambda _, matrix, stacked, tuner: prepared.append((matrix.weight.shape, stacked)),
    )
    fields = {"model": str(tmp_path), "load_format": "dummy", "backend": "triton", "kv_blocks": 2}
    loaded = load_model(EngineSettings(**fields, **EVERYTHING))
    assert prepared == [((64, 32), 0), ((32, 32), 0), ((64, 32), 2), ((64, 16), 2)]
    assert loaded.description.endswith("fp8 and bfloat16 weights, fp8 activations, fp8 KV")


@pytest.mark.parametrize("model_type", ["llama", "granite"], ids=["version 1", "version 2"])
def test_workers_that_round_differently_do_not_pair(tmp_path, model_type):
    config = SIZES | {"model_type": model_type, "logits_scaling": 8}
    (tmp_path / "config.json").write_text(json.dumps(config))

    def fingerprint(options):
        fields = {"model": str(tmp_path), "load_format": "dummy", "backend": "torch"}
        return load_model(EngineSettings(kv_blocks=2, **fields, **options)).fingerprint

    seen = [fingerprint(each) for each in ({}, WEIGHTS, KV, WEIGHTS | KV, EVERYTHING)]
    assert len(set(seen)) == len(seen)
    assert fingerprint({"fp8_activations": "on"}) == seen[0], "no weight is FP8"


@pytest.mark.parametrize(
    ("cards", "asked", "rounded"),
    [
        ([(9, 0), (9, 0)], "auto", True),
        ([(8, 9), (8, 9)], "auto", True),
        ([(8, 0), (8, 0)], "auto", False),
        ([(9, 0), (8, 6)], "auto", False),
        ([(9, 0), (9, 0)], "off", False),
        ([(8, 0), (8, 0)], "on", True),
    ],
)
def test_all_ranks_round_activations_or_none_does(monkeypatch, cards, asked, rounded):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda gpu: cards[gpu.index - 2])
    settings = EngineSettings(device="cuda:2", tensor_parallel_size=2, fp8_activations=asked)
    assert rounds_activations(settings) == rounded


def test_llama_8b_gets_the_memory_that_fp8_saves(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (85 * 10**9,) * 2)
    config = read_config(config_only(tmp_path))

    def sizes(kv_dtype, **options):
        settings = EngineSettings(device="cuda", backend="torch", load_format="dummy", **options)
        weights = open_weights(settings, tmp_path, config, CPU, WHOLE)
        needed = Packer(settings, TorchBackend(CPU, weights.dtype, kv_dtype), weights).bytes_needed
        layout, gpu = kv_layout(config.spec, kv_dtype, 16), torch.device("cuda", 0)
        return needed / 1e9, fit(settings, gpu, config, weights.shapes, needed, layout).blocks

    (plain_gb, blocks), (rounded_gb, more) = sizes(torch.bfloat16), sizes(fp8.FP8, **WEIGHTS)
    assert (plain_gb, rounded_gb) == pytest.approx((2.10 + 2 * 6.98, 2.10 + 6.98), rel=0.002)
    assert more == pytest.approx(2 * blocks + (plain_gb - rounded_gb) * 1e9 / 2**20, abs=3)


def test_what_cannot_be_fp8_is_refused_with_a_way_out(tiny_llama, tmp_path):
    assert "or use --device cuda or --backend torch" in refusal(tiny_llama, **KV)
    assert "leave out --fp8-activations on" in refusal(tiny_llama, fp8_activations="on")
    folder, name = (
        shutil.copytree(tiny_llama, tmp_path / "model"),
        "model.layers.0.mlp.up_proj.weight",
    )
    edit_tensors(folder, lambda tensors: tensors[name][3, 5].fill_(torch.inf))
    assert f"tensor {name} holds a NaN or an infinity" in refusal(folder, **WEIGHTS)


def test_a_quantized_checkpoint_is_not_rounded_again(tmp_path):
    def load(method, **options):
        quantization = {"quant_method": method, "modules_to_not_convert": ["mlp"]}
        config = SIZES | {"model_type": "llama", "quantization_config": quantization}
        (tmp_path / "config.json").write_text(json.dumps(config))
        return load_model(
            EngineSettings(model=str(tmp_path), load_format="dummy", kv_blocks=2, **options)
        )

    assert load("fp8", **WEIGHTS).fingerprint == load("fp8").fingerprint
    with pytest.raises(StartupError, match="quantized already, to int4: leave out --quantization"):
        load("awq", **WEIGHTS)


@pytest.mark.parametrize(
    ("ranks", "deterministic", "head"), [(1, False, True), (2, True, True), (2, False, False)]
)
def test_no_ranks_clock_chooses_the_kernel_of_the_head(ranks, deterministic, head):
    settings = EngineSettings(tensor_parallel_size=ranks, deterministic=deterministic)
    assert fp8_slots(settings, ["0.qkv", "head"]) == ["0.qkv"] + ["head"] * head
