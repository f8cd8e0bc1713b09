"""Published models are accepted, and sized as their checkpoints and their attention imply."""

import json
import math

import pytest
import torch

from harness.published import GPT_OSS_20B, QWEN3_5_35B_A3B, QWEN3_30B_A3B
from kvrelay.kernels.reference import TorchBackend
from kvrelay.loading.checkpoint import fetch_model
from kvrelay.loading.packing import Packer
from kvrelay.loading.weights import open_weights
from kvrelay.models.groups import kv_layout
from kvrelay.models.table import WHOLE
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
