"""Quantized checkpoints: their logprobs, their shares, their size, and what is refused."""

import re
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from harness import quantized
from harness.reference import Reference
from kvrelay.kernels.quantized import Quantized
from kvrelay.kernels.reference import TorchBackend
from kvrelay.loading.fusing import fuse
from kvrelay.loading.loader import load_model
from kvrelay.loading.packing import Packer
from kvrelay.loading.weights import CheckpointWeights, DummyWeights
from kvrelay.models.config import read_config
from kvrelay.models.table import Shard
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.settings import EngineSettings
from tests.models.driving import random_tokens, score, start, whole_prompt
from tests.models.test_dummy import config_only
from tests.models.test_loading import edit_config, edit_tensors, refusal
from tests.support.formats import FORMATS, write_format

CPU = torch.device("cpu")
TOKENS = random_tokens(40)
TOLERANCE = 0.05
"""The most is needed where a module is widened at load, and so rounded to bf16."""
DOWN = "model.layers.1.mlp.down_proj"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """Shared, so not to be changed."""
    return cache(lambda name: write_format(tmp_path_factory.mktemp("format"), name))


@pytest.fixture
def copied(written, tmp_path):
    return lambda name: shutil.copytree(written(name)[0], tmp_path / "model")


def open_checkpoint(folder, shard=Shard()):  # noqa: B008
    return CheckpointWeights(folder, read_config(folder), torch.float32, shard)


@pytest.mark.parametrize("name", FORMATS)
def test_logprobs_are_those_of_transformers_and_the_same_in_any_batch(written, name):
    folder, plain = written(name)
    reference, native = Reference(plain), start(folder)
    scores = score(native, TOKENS, 40)
    for ours in (scores, score(start(folder, backend="torch"), TOKENS, 40)):
        comparison = reference.compare_scores(TOKENS, ours, TOLERANCE)
        assert comparison.worst_error < TOLERANCE
        assert comparison.other_experts <= 2
    assert score(native, TOKENS[:8], 1) == scores[:7]
    # This worker only maps what the first has packed.
    crowd = (whole_prompt(random_tokens(9, seed=1), (0, 1)),)
    assert score(start(folder, threads=2), TOKENS, 13, crowd) == scores


def test_triton_has_the_logprobs_of_transformers(written):
    folder, plain = written("gptq desc_act experts")
    scores = score(start(folder, backend="triton", dtype="float32"), TOKENS[:6], 6)
    assert Reference(plain).compare_scores(TOKENS[:6], scores, 0.02).worst_error < 0.02


@pytest.mark.parametrize("name", FORMATS)
def test_each_rank_holds_exactly_its_share(written, name):
    folder, plain = written(name)

    def slot_of(weights, slot):
        rows = []
        for matrix in fuse(weights, [each for each in weights.table if each.slot == slot]):
            whole = matrix.gather(CPU, torch.float32)
            if isinstance(whole, Quantized):
                step = matrix.outputs // max(1, whole.format.tables)
                rows += [whole.widen(slice(at, at + step)) for at in range(0, matrix.outputs, step)]
            else:
                rows.append(whole)
        return torch.cat(rows)

    for shard in (Shard(1, 2), Shard(1, 4)):
        ours, theirs = open_checkpoint(folder, shard), open_checkpoint(plain, shard)
        for slot in ours.shapes:
            assert torch.equal(slot_of(ours, slot), slot_of(theirs, slot)), slot
    digests = [open_checkpoint(folder, Shard(rank, 2)).digest() for rank in range(2)]
    assert sum(digests) == open_checkpoint(folder).digest()


@pytest.mark.parametrize(
    ("name", "slot", "codes"),
    [
        ("awq", "0.qkv", ["int4", None, "int4"]),
        ("awq", "1.qkv", ["int4"]),
        ("gptq desc_act", "1.qkv", ["int4", "int4"]),
        ("fp8 tensor", "1.gate_up", ["fp8"]),
        ("gptq desc_act experts", "0.experts_gate_up", ["int4"]),
        ("awq experts but one", "0.experts_down", [None]),
        ("awq experts but one", "1.experts_down", ["int4"]),
        ("mxfp4", "0.experts_gate_up", ["fp4"]),
    ],
)
def test_modules_keep_their_formats_and_are_fused_where_those_agree(written, name, slot, codes):
    weights = open_checkpoint(written(name)[0])
    matrices = fuse(weights, [each for each in weights.table if each.slot == slot])
    assert [getattr(matrix.type, "code", None) for matrix in matrices] == codes


def test_the_fingerprint_sees_scales_and_how_they_are_read(copied):
    folder = copied("gptq")
    seen = [start(folder).model.fingerprint]
    edit_tensors(folder, lambda tensors: tensors[f"{DOWN}.scales"][1, 7].neg_())
    seen.append(start(folder).model.fingerprint)
    first = start(folder)  # Its shared copy must not serve the next.
    edit_config(folder, {"quantization_config": quantized.gptq(128, layout="gptq_v2").config})
    seen.append(start(folder).model.fingerprint)
    assert len(set(seen)) == 3
    assert first.model.fingerprint == seen[1]


def test_early_gptq_checkpoints_have_biases_of_zeros(copied):
    folder = copied("gptq")
    edit_tensors(folder, lambda tensors: tensors.update({f"{DOWN}.bias": torch.zeros(128)}))
    assert "int4 and bfloat16 weights" in start(folder).model.description
    edit_tensors(folder, lambda tensors: tensors[f"{DOWN}.bias"].add_(1))
    assert f"unexpected tensor {DOWN}.bias" in refusal(folder)


@pytest.mark.parametrize(
    ("name", "ending", "change", "cause"),
    [
        ("awq", "qzeros", None, "lacks tensor"),
        (
            "awq",
            "qweight",
            lambda t: t[1:],
            "has shape (319, 16), but the config implies (320, 16)",
        ),
        ("gptq desc_act", "g_idx", lambda t: t + 1, "not among the 10"),
        ("fp8 blocks", "weight_scale_inv", None, "lacks tensor"),
        ("fp8 blocks", "weight_scale_inv", lambda t: t[:, :2], "has 2 scales for 320 weights"),
        ("fp8 blocks", "weight", lambda t: t.float().to(torch.float8_e5m2), "is F8_E5M2"),
        ("fp8 blocks", "weight", lambda t: torch.full_like(t, torch.nan), "holds a NaN"),
        ("compressed int4 zero points", "weight_zero_point", None, "lacks tensor"),
    ],
)
def test_a_wrong_tensor_is_named(copied, name, ending, change, cause):
    file, key = copied(name) / "model.safetensors", f"{DOWN}.{ending}"
    tensors = load_file(file)
    tensor = tensors.pop(key)
    save_file(tensors | ({key: change(tensor).contiguous()} if change else {}), file)
    message = refusal(file.parent)
    assert key in message and cause in message


INT4 = quantized.compressed_tensors("pack-quantized", "int", 4)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
        ({"bits": 4, "group_size": 64}, "without a quant_method"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fp8 with fmt e5m2"),
        ({"quant_method": "awq", "version": "gemv"}, "awq with version gemv"),
        ({"quant_method": "awq", "zero_point": False}, "awq with zero_point False"),
        ({"quant_method": "gptq", "bits": 8}, "gptq with bits 8"),
        ({"quant_method": "gptq", "dynamic": {"+:.*down": {"bits": 3}}}, "gptq with bits 3"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "checkpoint_format marlin"),
        (quantized.compressed_tensors("int-quantized", "int", 8), "weights of type int8"),
        (quantized.compressed_tensors("nvfp4-pack-quantized", "float", 4), "type float4"),
        (INT4 | {"format": "marlin-24"}, "format marlin-24"),
        (INT4 | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (INT4 | {"transform_config": {"config_groups": {}}}, "transform_config"),
    ],
)
def test_an_unsupported_variant_is_refused_from_the_config_alone(tmp_path, config, named):
    with pytest.raises(StartupError, match=rf"{named} is not supported: use fp8 .*awq.*gptq"):
        read_config(config_only(tmp_path, quantization_config=config))


@pytest.mark.parametrize("name", ["fp8 experts", "mxfp4", "awq", "compressed int4 zero points"])
def test_dummy_weights_have_the_configs_format_and_ordinary_activations(written, name):
    folder = written(name)[0]
    runner = start(folder, load_format="dummy")
    assert runner.model.description.endswith(start(folder).model.description.split(", ")[-1])
    logprobs = [token.logprob for token in score(runner, TOKENS, 40)]
    assert -8 < np.mean(logprobs) < -5 and np.std(logprobs) > 0.3


@pytest.mark.parametrize(
    ("config", "gigabytes"),
    [
        # 6.98 billion weights in the layers, and 2.10 GB of embedding and head in bf16.
        (quantized.awq(128).config, 2.10 + 6.98 * (0.5 + 3 / 128)),
        (FORMATS["fp8 blocks"][1].config, 2.10 + 6.98 * (1 + 4 / 128)),
        ({"quant_method": "fp8", "ignored_layers": ["model.layers.*.mlp"]}, 2.10 + 1.34 + 2 * 5.64),
    ],
)
def test_llama_8b_is_sized_by_its_format(tmp_path, config, gigabytes):
    model = read_config(config_only(tmp_path, quantization_config=config))
    backend = TorchBackend(CPU, torch.bfloat16, torch.bfloat16)
    weights = DummyWeights(model, torch.bfloat16, CPU)
    packer = Packer(EngineSettings(backend="torch"), backend, weights)
    assert packer.bytes_needed / 1e9 == pytest.approx(gigabytes, rel=0.005)


def test_loading_takes_little_more_memory_than_the_packed_weights(tmp_path, written):
    """The head alone, as it is stored, is over a third of the packed model."""
    start(written("awq")[0])  # Whatever a first load imports is not counted.
    sizes = {"vocab_size": 64_000, "hidden_size": 512, "intermediate_size": 2048}
    sizes |= {"num_hidden_layers": 16, "num_attention_heads": 8}
    folder = shutil.copytree(written("awq")[0], tmp_path / "model")
    edit_config(folder, sizes | {"attention_bias": False})
    tensors = {}
    for parameter in read_config(folder).table:
        if "_proj" not in (name := parameter.name):
            tensors[name] = torch.ones(parameter.shape(), dtype=torch.bfloat16)
            continue
        (outputs, inputs), module = parameter.shape(), name.removesuffix("weight")
        tensors[f"{module}qweight"] = torch.ones(inputs, outputs // 8, dtype=torch.int32)
        tensors[f"{module}qzeros"] = torch.ones(inputs // 64, outputs // 8, dtype=torch.int32)
        tensors[f"{module}scales"] = torch.ones(inputs // 64, outputs, dtype=torch.float16)
    save_file(tensors, folder / "model.safetensors")
    packed_bytes = sum(
        t.nbytes * (0.75 if t.dtype == torch.bfloat16 else 1) for t in tensors.values()
    )

    def peak_bytes():
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again.
    before = peak_bytes()
    load_model(EngineSettings(model=str(folder), threads=1, kv_blocks=2, max_num_batched_tokens=1))
    assert peak_bytes() - before < 1.2 * packed_bytes
