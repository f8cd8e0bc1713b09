"""`--load-format dummy`: a model from its config alone."""

import json
import math
import subprocess
import sys

import pytest
import torch

from harness.gpu.rig import LLAMA_3_8B
from kvrelay.loading.weights import DummyWeights
from kvrelay.models.config import read_config
from tests.models.driving import generate, random_tokens, start

NARROW = {"vocab_size": 320, "hidden_size": 128, "intermediate_size": 448, "head_dim": 16}


def config_only(folder, **changes):
    (folder / "config.json").write_text(json.dumps(LLAMA_3_8B | changes))
    return folder


def test_dummy_weights_are_the_same_in_every_worker_and_unlike_real_ones(tiny_llama, tmp_path):
    (tmp_path / "config.json").write_bytes((tiny_llama / "config.json").read_bytes())
    first, second = (start(folder, load_format="dummy") for folder in (tmp_path, tiny_llama))
    answer = generate(first, random_tokens(20), 12)

    assert answer == generate(second, random_tokens(20), 12)
    assert answer != generate(first, random_tokens(20, seed=1), 12)
    assert (
        first.model.fingerprint == second.model.fingerprint != start(tiny_llama).model.fingerprint
    )
    assert "dummy bfloat16 weights" in first.model.description


@pytest.mark.parametrize(
    "changes", [NARROW, {"vocab_size": 320, "num_hidden_layers": 1}], ids=["deep", "wide"]
)
def test_logits_stay_moderate_at_the_depth_and_the_width_of_an_8b_model(tmp_path, changes):
    folder = config_only(tmp_path, torch_dtype="float16", **changes)
    runner = start(folder, load_format="dummy", kv_blocks=4, max_num_batched_tokens=8)

    for token in generate(runner, random_tokens(6), 2):
        # Neither one token takes all the mass, nor are all equally likely.
        assert 1 - math.log(320) < token.top[0][1] < -1


def test_no_two_rows_of_a_dummy_matrix_are_equal(tmp_path):
    config = read_config(config_only(tmp_path, hidden_size=64))
    head = DummyWeights(config, torch.float32, torch.device("cpu")).read(config.table[-1])
    assert len((head.double() @ torch.rand(64, dtype=torch.float64)).unique()) == 128256


def test_loading_needs_no_large_or_compiled_package_but_torch(tmp_path):
    script = f"""
import os, sys
for name in "transformers nixl zmq redis fastapi triton kvrelay.kernels.cpu._cpu".split():
    sys.modules[name] = None
from kvrelay.loading.loader import EngineSettings, load_model
model = dict(model={str(config_only(tmp_path, **NARROW))!r}, load_format="dummy", kv_blocks=2)
print(load_model(EngineSettings(**model, backend="torch")).description)
os.environ["TRITON_INTERPRET"] = "1"
load_model(EngineSettings(**model, backend="triton"))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "torch kernels" in done.stdout, done.stderr
    assert "StartupError: Triton is not installed" in done.stderr
