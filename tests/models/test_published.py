"""Published models are accepted, and sized as their checkpoints and their attention imply."""

import json
import math

import pytest
import torch

from harness.published import GPT_OSS_20B, LLAMA_3_1_8B, QWEN3_5_35B_A3B, QWEN3_30B_A3B
from kvrelay.cli import gpus, up
from kvrelay.kernels.reference import TorchBackend
from kvrelay.loading.checkpoint import fetch_model
from kvrelay.loading.memory import compromises, fit
from kvrelay.loading.packing import Packer
from kvrelay.loading.weights import open_weights
from kvrelay.models.groups import kv_layout
from kvrelay.models.table import WHOLE
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.settings import EngineSettings

CPU, BF16 = torch.device("cpu"), torch.bfloat16


def fetch(folder, raw):
    (folder / "config.json").write_text(json.dumps(raw))
    settings = EngineSettings(model=str(folder), load_format="dummy", backend="torch")
    return settings, fetch_model(settings, group_sizes=(1, 2, 4, 8))[1]


@pytest.mark.parametrize(
    ("raw", "parameters", "stored_bytes", "context"),
    [
        (QWEN3_30B_A3B, 30_532_122_624, 61_064_245_248, 40_960),
        # Every 32 of its experts' weights have a scale of one byte, which takes two in memory.
        (GPT_OSS_20B, 20_914_757_184, 13_761_264_768 + 19_110_297_600 // 32, 131_072),
        (QWEN3_5_35B_A3B, 34_660_610_688, 69_321_221_376, 262_144),  # Of the text model.
    ],
    ids=["Qwen3-30B-A3B", "gpt-oss-20b", "Qwen3.5-35B-A3B"],
)
def test_the_weights_take_what_the_checkpoint_does(
    tmp_path, raw, parameters, stored_bytes, context
):
    settings, config = fetch(tmp_path, raw)
    assert sum(math.prod(each.shape()) for each in config.table) == parameters
    assert config.card.context_len(None) == context
    weights = open_weights(settings, tmp_path, config, CPU, WHOLE)
    packer = Packer(settings, TorchBackend(CPU, BF16, BF16), weights)
    assert packer.bytes_needed == pytest.approx(stored_bytes, rel=0.002)


@pytest.mark.parametrize(
    ("raw", "token_bytes", "fixed_bytes"),
    [
        # Full layers x (keys, values) x KV heads x head_dim x 2 bytes.
        (QWEN3_30B_A3B, 48 * 2 * 4 * 128 * 2, 0),
        # The other 12 layers keep a window of 128 tokens.
        (GPT_OSS_20B, 12 * 2 * 8 * 64 * 2, 128 * 12 * 2 * 8 * 64 * 2),
        # The other 30 keep, in fp32, a matrix for each value head and 3 inputs of 8,192 channels.
        (QWEN3_5_35B_A3B, 10 * 2 * 2 * 256 * 2, 30 * (32 * 128 * 128 + 3 * 8192) * 4),
    ],
    ids=["Qwen3-30B-A3B", "gpt-oss-20b", "Qwen3.5-35B-A3B"],
)
def test_only_full_layers_grow_with_the_context(tmp_path, raw, token_bytes, fixed_bytes):
    layout = kv_layout(fetch(tmp_path, raw)[1].spec, BF16, 16, WHOLE)
    footprint = layout.footprint(step_tokens=512)
    for tokens in (4096, 32_768):
        blocks = footprint.count_kept(tokens, range(footprint.rows(tokens)))
        beyond = (blocks + footprint.state_blocks) * layout.block_bytes - tokens * token_bytes
        assert fixed_bytes <= beyond <= fixed_bytes + bool(fixed_bytes) * layout.block_bytes


GPU_24_GB = 22 << 30
"""What CUDA leaves of the smaller cards that are sold as 24 GB."""


def sized_8b(folder, monkeypatch, gpu_bytes, **options):
    on_cpu, config = fetch(folder, LLAMA_3_1_8B)
    weights = open_weights(on_cpu, folder, config, CPU, WHOLE)
    weight_bytes = Packer(on_cpu, TorchBackend(CPU, BF16, BF16), weights).bytes_needed
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (gpu_bytes - (1 << 29), gpu_bytes))
    settings = EngineSettings(device="cuda", **options)
    layout = kv_layout(config.spec, BF16, 16, WHOLE)
    sizing = fit(settings, torch.device("cuda"), config, weights.shapes, weight_bytes, layout)
    context_len = config.card.context_len(settings.max_model_len)
    return sizing, compromises(settings, sizing, layout, context_len)


def test_an_8b_model_fits_24_gb_with_a_shorter_step_and_context_and_says_so(tmp_path, monkeypatch):
    sizing, (step, context) = sized_8b(tmp_path, monkeypatch, GPU_24_GB)
    assert 1024 <= sizing.step_tokens < 8192 and sizing.blocks * 16 > 12_000
    assert f"a step takes {sizing.step_tokens} tokens" in step
    assert f"holds {sizing.blocks * 16} tokens" in context and "--gpu-memory-utilization" in context
    sizing, notes = sized_8b(tmp_path, monkeypatch, 80 << 30)
    assert (sizing.step_tokens, notes) == (8192, [])


def test_the_options_that_sizing_names_do_help(tmp_path, monkeypatch):
    with pytest.raises(StartupError, match=r"above 0\.80.*--prefill 0"):
        sized_8b(tmp_path, monkeypatch, GPU_24_GB, gpu_memory_utilization=0.45)
    assert sized_8b(tmp_path, monkeypatch, GPU_24_GB, gpu_memory_utilization=0.81)[0].blocks > 2
    assert "--kv-blocks 8192" in sized_8b(tmp_path, monkeypatch, 80 << 30, kv_blocks=2)[1][0]
    assert sized_8b(tmp_path, monkeypatch, 80 << 30, kv_blocks=8192)[1] == []


@pytest.mark.parametrize(
    ("count", "gpu_bytes", "options", "prefills"),
    [
        (1, GPU_24_GB, {}, 0),
        (1, GPU_24_GB, {"prefill": 1}, 1),
        (2, GPU_24_GB, {}, 1),
        (1, 80 << 30, {}, 1),
    ],
)
def test_up_does_without_a_prefill_worker_that_has_no_room(
    tmp_path, monkeypatch, count, gpu_bytes, options, prefills
):
    monkeypatch.setattr(gpus, "_count_gpus", lambda: count)
    monkeypatch.setattr(up, "total_bytes", lambda _: gpu_bytes)
    settings = up.LocalSettings(device="cuda", **options)
    needed_bytes = gpus.worker_bytes(tmp_path, fetch(tmp_path, LLAMA_3_1_8B)[1], 1)
    assert up._fit_gpus(settings, up._lay_out(settings), needed_bytes).sizes["prefill"] == prefills
