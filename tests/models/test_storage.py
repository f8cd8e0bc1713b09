"""However a checkpoint's tensors are arranged and divided among files."""

import json
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file

from harness.checkpoints import write_tiny_checkpoint
from kvrelay.loading import tensors
from tests.models.driving import random_tokens, score, start
from tests.support.families import VARIANTS


def test_qwen3s_experts_may_be_separate_or_stacked(tmp_path):
    family, config = VARIANTS["qwen3_moe"]
    separate, stacked = write_tiny_checkpoint(tmp_path / "a", family, **config), tmp_path / "b"
    model = transformers.AutoModelForCausalLM.from_pretrained(separate)
    model.save_pretrained(stacked, save_original_format=False)
    shutil.copy(separate / "tokenizer.json", stacked)
    for folder, name in ((separate, "0.up_proj.weight"), (stacked, "gate_up_proj")):
        assert f"model.layers.0.mlp.experts.{name}" in load_file(folder / "model.safetensors")
    tokens = random_tokens(20)
    assert score(start(stacked), tokens, 20) == score(start(separate), tokens, 20)


def test_scales_in_another_file_do_not_cost_an_opening_for_each_matrix(tmp_path, monkeypatch):
    files = {}
    for ending in ("weight", "scale"):
        stored = {f"{index}.{ending}": torch.ones(4) for index in range(2560)}
        save_file(stored, tmp_path / ending)
        files |= dict.fromkeys(stored, ending)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    checkpoint, opened, safe_open = tensors.TensorFiles(tmp_path), [], tensors.safe_open

    def counted(path, **options):
        opened.append(path.name)
        return safe_open(path, **options)

    monkeypatch.setattr(tensors, "safe_open", counted)
    for index in range(20):
        assert torch.equal(checkpoint.read(f"{index}.weight"), checkpoint.read(f"{index}.scale"))
    assert opened == ["weight", "scale"]
