"""The text model inside a vision wrapper."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from harness import quantized
from harness.checkpoints import write_tiny_checkpoint
from kvrelay.loading.backends import choose_dtype
from kvrelay.loading.checkpoint import weight_files
from kvrelay.models.config import read_config
from kvrelay.models.quantization import parse_quantization
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.settings import EngineSettings
from tests.models.driving import start
from tests.support.families import VARIANTS


@pytest.fixture(scope="module")
def gemma(tmp_path_factory: pytest.TempPathFactory) -> Path:
    architecture, config = VARIANTS["gemma3"]
    return write_tiny_checkpoint(tmp_path_factory.mktemp("gemma"), architecture, **config)


@pytest.mark.parametrize("as_shipped", [True, False])
def test_a_wrapped_model_is_the_same_model(gemma: Path, tmp_path: Path, as_shipped: bool) -> None:
    text = transformers.AutoModelForCausalLM.from_pretrained(gemma)
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 32}
    config = transformers.Gemma3Config(
        text_config=text.config.to_dict(), vision_config=vision, mm_tokens_per_image=1
    )
    wrapper = transformers.Gemma3ForConditionalGeneration(config).to(torch.bfloat16)
    wrapper.model.language_model.load_state_dict(text.model.state_dict())
    wrapper.save_pretrained(tmp_path, save_original_format=as_shipped)
    shutil.copy(gemma / "tokenizer.json", tmp_path)

    trunk = "language_model.model" if as_shipped else "model.language_model"
    assert f"{trunk}.norm.weight" in load_file(tmp_path / "model.safetensors")
    assert start(tmp_path).model.fingerprint == start(gemma).model.fingerprint


def test_a_file_that_has_none_of_the_text_model_is_not_needed(gemma: Path, tmp_path: Path) -> None:
    shutil.copytree(gemma, tmp_path, dirs_exist_ok=True)
    tensors = load_file(gemma / "model.safetensors") | {"mtp.fc.weight": torch.ones(2)}
    (tmp_path / "model.safetensors").unlink()
    save_file(tensors, tmp_path / "text.safetensors")
    files = dict.fromkeys(tensors, "text.safetensors") | {"model.visual.w": "vision.safetensors"}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert weight_files(tmp_path) == [tmp_path / "text.safetensors"]
    assert start(tmp_path).model.fingerprint == start(gemma).model.fingerprint


def test_a_trunk_that_was_saved_nested_three_deep(gemma: Path, tmp_path: Path) -> None:
    shutil.copytree(gemma, tmp_path, dirs_exist_ok=True)
    tensors = {
        name.replace("model.", "model." + 3 * "language_model.", 1): tensor
        for name, tensor in load_file(gemma / "model.safetensors").items()
    }
    vision = {"model.language_model.visual.w": torch.ones(2)}
    save_file(tensors | vision, tmp_path / "model.safetensors")
    assert start(tmp_path).model.fingerprint == start(gemma).model.fingerprint


def test_a_quantization_config_names_modules_within_the_wrapper() -> None:
    module = "model.layers.0.linear_attn.in_proj_a"
    names = ["model.visual.merger", module.replace("model.", "model.language_model.")]
    compressed = quantized.compressed_tensors("float-quantized", "float", 8) | {"ignore": names}
    for fields in ({"quant_method": "fp8", "modules_to_not_convert": names}, compressed):
        quantization = parse_quantization(fields)
        assert quantization.scheme_of(module) is None
        assert quantization.scheme_of(module.replace("_a", "_z")) is not None


def test_a_terse_wrapper_from_transformers_4(tmp_path: Path) -> None:
    text = {"hidden_size": 2560, "num_hidden_layers": 12, "sliding_window": 1024}
    text |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    outer = {"model_type": "gemma3", "eos_token_id": [1, 106], "torch_dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps(outer | {"text_config": text}))
    terse = read_config(tmp_path)
    assert terse.card.eos_token_ids == (1, 106)
    assert [each.window for each in terse.spec.attention] == 2 * [*5 * [1024], None]
    complete = transformers.AutoConfig.from_pretrained(tmp_path)
    complete.to_json_file(tmp_path / "config.json", use_diff=False)
    assert read_config(tmp_path) == terse


def test_gemma_is_never_computed_in_float16(gemma: Path) -> None:
    config = read_config(gemma)
    assert choose_dtype(EngineSettings(device="cuda"), config) == torch.bfloat16
    assert choose_dtype(EngineSettings(dtype="float16"), config) == torch.float16
    with pytest.raises(StartupError, match="overflow float16: use --dtype bfloat16"):
        choose_dtype(EngineSettings(device="cuda", dtype="float16"), config)
