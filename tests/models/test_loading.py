"""What is found, what is refused and how, and what makes two workers a pair."""

import json
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay.loading import memory
from kvrelay.loading.checkpoint import locate, tokenizer_digest
from kvrelay.loading.weights import Weights
from kvrelay.models.config import SamplingDefaults, read_config
from kvrelay.models.families import FAMILIES
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.settings import DEFAULT_MODEL
from tests.models.driving import start

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def folder(tiny_llama: Path, tmp_path: Path) -> Path:
    return Path(shutil.copytree(tiny_llama, tmp_path / "model"))


def edit_config(folder: Path, changes: dict[str, Any], without: tuple[str, ...] = ()) -> None:
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: config[k] for k in config.keys() - without}))


def edit_tensors(folder: Path, edit: Callable[[dict[str, torch.Tensor]], object]) -> None:
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")


def refusal(model: Path | str, **settings: Any) -> str:
    with pytest.raises(StartupError) as caught:
        start(model, **settings)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gemma2", "architectures": ["Gemma2ForCausalLM"]}, "Gemma2ForCausalLM"),
        ({"model_type": "deepseek_v3", "architectures": None}, "deepseek_v3"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 4}}, "rope_type dynamic"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": -4}}, "factor"),
        (
            {"rope_parameters": {"rope_type": "longrope", "short_factor": [1], "long_factor": [1]}},
            "short_factor is not supported: it must have 32",
        ),
        ({"rope_scaling": {"type": "linear"}}, "missing required field `factor`"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 4}}, "low_freq_factor"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 1}}}, "rope_parameters"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"hidden_act": "gelu"}, "hidden_act gelu"),
        (
            {"model_type": "qwen3_5_text", "architectures": None, "num_hidden_layers": 4}
            | {"output_gate_type": "sigmoid"},
            "output_gate_type sigmoid",
        ),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantization hqq"),
        ({"num_local_experts": 8}, "num_local_experts"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "without a window"),
        ({"layer_types": ["full_attention"]}, "layer_types"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"head_dim": 15}, "head_dim"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": 3}, "lacks tensor model.layers.2."),
        ({"num_hidden_layers": 1}, "unexpected tensor model.layers.1."),
        ({"mlp_bias": True}, "lacks tensor model.layers.0.mlp.gate_proj.bias"),
        ({"vocab_size": 321}, "model.embed_tokens.weight has shape (320, 64)"),
    ],
)
def test_an_unsupported_config_is_refused_by_name(
    folder: Path, changes: dict[str, Any], named: str
) -> None:
    edit_config(folder, changes)
    assert named in refusal(folder)


def test_unsupported_tensors_are_refused_by_name(folder: Path) -> None:
    edit_tensors(folder, lambda tensors: tensors[UP].fill_(1e6))
    assert f"{UP} overflows float16" in refusal(folder, dtype="float16")
    edit_tensors(folder, lambda tensors: tensors.update({UP: tensors[UP].to(torch.int8)}))
    assert f"{UP} is I8" in refusal(folder)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_missing_file_is_named(folder: Path, name: str) -> None:
    (folder / name).unlink()
    assert f"has no {name}" in refusal(folder)


@pytest.mark.parametrize(
    "name", ["config.json", "generation_config.json", "tokenizer.json", "model.safetensors"]
)
def test_a_truncated_file_is_named(folder: Path, name: str) -> None:
    (folder / name).write_bytes((folder / name).read_bytes()[:-20])
    assert name in refusal(folder)


def test_configs_load_as_editors_and_python_save_them(tiny_llama: Path, folder: Path) -> None:
    edit_config(folder, {"time_step_limit": [0.0, float("inf")]})
    for file in folder.glob("*.json"):
        file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert start(folder).model.fingerprint == start(tiny_llama).model.fingerprint
    (folder / "config.json").write_text((tiny_llama / "config.json").read_text())
    edit_config(folder, {"rms_norm_eps": float("nan")})
    assert "rms_norm_eps" in refusal(folder)


def test_a_tied_model_may_keep_either_name_for_its_table(folder: Path) -> None:
    edit_config(folder, {"tie_word_embeddings": True})
    edit_tensors(folder, lambda tensors: tensors.pop("lm_head.weight"))
    usual = start(folder).model.fingerprint
    edit_tensors(folder, lambda t: t.update({"lm_head.weight": t.pop("model.embed_tokens.weight")}))
    assert start(folder).model.fingerprint == usual


def test_impossible_settings_are_refused(folder: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    assert "does not exist" in refusal(folder / "missing")
    assert "is a file" in refusal(folder / "config.json")
    assert "valid Hugging Face model name" in refusal("no such name!")
    assert "limit of 2048" in refusal(folder, max_model_len=2049)
    assert "only on the CPU" in refusal(folder, device="cuda", backend="native")
    assert "CUDA" in refusal(folder, device="cuda:99")
    assert "lower --kv-blocks" in refusal(folder, kv_blocks=10**12)
    assert "needs the native kernels" in refusal(folder, quantization="int8", backend="torch")
    assert "needs the native kernels" in refusal(folder, quantization="int8", device="cuda")
    assert "--exact-weights" in refusal(folder, quantization="int8", exact_weights=True)
    assert "rules out --backend torch" in refusal(folder, backend="torch", deterministic=True)
    monkeypatch.setenv("KVRELAY_CPU_ISA", "mmx")
    assert "KVRELAY_CPU_ISA is mmx" in refusal(folder)


def test_triton_on_the_cpu_needs_its_interpreter(
    folder: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert "needs --device cuda, or TRITON_INTERPRET=1" in refusal(folder, backend="triton")


def test_too_little_memory_is_noticed_before_any_weight_is_read(
    folder: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(memory, "free_host_bytes", lambda: 100_000)
    monkeypatch.delattr(Weights, "chunks")
    assert "not enough memory" in refusal(folder, kv_blocks=None)


def test_a_folder_may_start_with_a_tilde(folder: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("HOME", str(folder.parent))
    assert locate("~/model", None, weights=True) == folder


def test_the_generation_config_adds_eos_ids_and_defaults(folder: Path) -> None:
    (folder / "generation_config.json").write_text('{"eos_token_id": [9, 4], "top_p": 0.8}')
    config = read_config(folder).card
    assert config.eos_token_ids == (2, 4, 9)
    assert config.sampling_defaults == SamplingDefaults(top_p=0.8)
    assert (config.context_len(None), config.context_len(100)) == (2048, 100)


@pytest.mark.parametrize("family", FAMILIES)
def test_absent_keys_take_the_defaults_of_transformers(tmp_path: Path, family: str) -> None:
    from transformers import AutoConfig

    sizes = {
        "vocab_size": 200_000,
        "hidden_size": 128,
        "intermediate_size": 8,
        "num_hidden_layers": 30,
    }
    sizes |= {"num_attention_heads": 64, "use_sliding_window": True}
    (tmp_path / "config.json").write_text(json.dumps(sizes | {"model_type": family}))
    terse = read_config(tmp_path)
    AutoConfig.from_pretrained(tmp_path).to_json_file(tmp_path / "config.json", use_diff=False)
    assert read_config(tmp_path) == terse


def test_yarn_lengthens_the_context(folder: Path) -> None:
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
    edit_config(folder, {"rope_scaling": yarn})
    assert read_config(folder).card.context_len(None) == 4096


def test_the_fingerprint_ignores_sharding_and_limits(tiny_llama: Path, folder: Path) -> None:
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").rename(folder / "consolidated.safetensors")
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(3)
    shards = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({name: t for name, t in tensors.items() if shards[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    other = start(folder, threads=2, kv_blocks=9, max_num_batched_tokens=7, dtype="bfloat16")
    assert other.model.fingerprint == start(tiny_llama).model.fingerprint
    assert other.model.tokenizer_digest == tokenizer_digest(tiny_llama)
    (folder / "part-1.safetensors").unlink()
    assert "has no part-1.safetensors" in refusal(folder)


def test_the_fingerprint_sees_whatever_changes_a_block(folder: Path) -> None:
    changes = {"block_size": 32, "dtype": "float16", "exact_weights": True, "quantization": "int8"}
    seen = [start(folder, **{name: value}).model.fingerprint for name, value in changes.items()]
    seen.append(start(folder).model.fingerprint)
    edit_tensors(folder, lambda tensors: tensors[UP][50, 7].neg_())
    seen.append(start(folder).model.fingerprint)
    edit_config(folder, {"rope_theta": 5000}, without=("rope_parameters",))
    seen.append(start(folder).model.fingerprint)
    assert len(set(seen)) == len(seen)


@pytest.mark.cluster
def test_a_worker_is_lean_and_starts_offline_once_cached() -> None:
    locate(DEFAULT_MODEL, None, weights=True)
    script = """
import os, sys
os.environ["HF_HUB_OFFLINE"] = "1"
from kvrelay.loading import checkpoint
from kvrelay.models import config
assert "torch" not in sys.modules
import psutil
from kvrelay.runner.runner import EngineSettings, Runner, load_model
before = psutil.Process().memory_info().rss
loaded = load_model(EngineSettings())
print(psutil.Process().memory_info().rss - before)
runner = Runner(EngineSettings(), loaded)
assert "transformers" not in sys.modules
print(psutil.Process().memory_info().rss)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "\r" not in done.stderr
    # One copy of the weights is 269 MB. A second embedding table would be 57 MB more.
    model_bytes, process_bytes = map(int, done.stdout.split())
    assert model_bytes < 320e6
    assert process_bytes < 269e6 + 600e6
