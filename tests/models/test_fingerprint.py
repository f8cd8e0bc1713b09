"""Workers of two releases pair only if their fingerprints agree, so these values never change.

The first five are what the first release computes.
"""

import json

import pytest

from kvrelay.loading.loader import RankGroup, load_model
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.settings import EngineSettings

SIZES = {
    "vocab_size": 32,
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    ("config", "options", "recorded"),
    [
        ({"model_type": "llama"}, {}, "6ba3d7bda827d3f9a9ecbedc5f0de66e"),
        (
            {
                "model_type": "llama",
                "rope_scaling": LLAMA3,
                "rope_theta": 500000,
                "mlp_bias": True,
                "attention_bias": True,
            },
            {"quantization": "int8"},
            "f40f6e76e4cc2e135e23d15bd8ee0beb",
        ),
        (
            {"model_type": "mistral", "num_hidden_layers": 1},
            {"exact_weights": True},
            "dd0f85ee0df29ba8c51b795feb5bf3de",
        ),
        (
            {"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 1},
            {"dtype": "float16", "block_size": 5},
            "4bf058ff917e956dc4d8737ef477c946",
        ),
        (
            {"model_type": "qwen3", "tie_word_embeddings": True, "rms_norm_eps": 0},
            {"backend": "torch"},
            "83f2a68ee89da37304bc6bf5ba64e235",
        ),
        ({"model_type": "granite", "logits_scaling": 8}, {}, "753aada32bffceaa3979f4e8514fc424"),
        (
            {"model_type": "smollm3", "no_rope_layer_interval": 2},
            {},
            "7688578111936ab550e856392e221a1f",
        ),
        (
            {
                "model_type": "phi3",
                "partial_rotary_factor": 0.5,
                "rope_scaling": {"type": "su", "short_factor": [1, 2], "long_factor": [3, 4]},
            },
            {},
            "973c6cabd7ec7ea62e83d081b0d730ed",
        ),
        (
            {"model_type": "qwen3", "rope_scaling": {"type": "yarn", "factor": 4}},
            {},
            "90117ef7ddf91d29efdfc2dd4da23916",
        ),
    ],
)
def test_a_fingerprint_is_the_recorded_one(tmp_path, config, options, recorded):
    (tmp_path / "config.json").write_text(json.dumps(SIZES | config))
    settings = EngineSettings(model=str(tmp_path), load_format="dummy", kv_blocks=2, **options)
    assert load_model(settings).fingerprint == recorded


@pytest.fixture
def triton_fingerprint(tmp_path):
    def load(group=None, **options):
        (tmp_path / "config.json").write_text(json.dumps(SIZES | {"model_type": "llama"}))
        fields = {"model": str(tmp_path), "load_format": "dummy", "backend": "triton"}
        return load_model(EngineSettings(kv_blocks=2, **fields, **options), group).fingerprint

    return load


TAKES_OVER = "kvrelay.kernels.triton.attention_tuning._spans_take_over"


def test_triton_workers_that_promise_different_bits_do_not_pair(triton_fingerprint, monkeypatch):
    unsplit = triton_fingerprint(deterministic=True, kernel_tuning="off")
    assert unsplit == triton_fingerprint(), "the first release has one for both modes"
    assert unsplit != triton_fingerprint(deterministic=True) == "ce22d3d3b5fd6179f4690194a96effa9"
    monkeypatch.setattr(TAKES_OVER, lambda *_: False)
    assert triton_fingerprint(deterministic=True) == unsplit


def test_triton_ranks_that_promise_different_bits_do_not_start(triton_fingerprint):
    beside_unsplit = RankGroup(gather=lambda number: [number, 0 if number == 1 else number])
    with pytest.raises(StartupError, match="chose different attention kernels"):
        triton_fingerprint(beside_unsplit, deterministic=True)


def test_triton_fault_in_tuning_names_the_way_out(triton_fingerprint, monkeypatch):
    def fault(*_):
        raise RuntimeError("CUDA error: misaligned address\nFor debugging, ...")

    monkeypatch.setattr(TAKES_OVER, fault)
    with pytest.raises(StartupError, match=r"misaligned address\): try --kernel-tuning off"):
        triton_fingerprint(deterministic=True)
