"""Logprobs against those of transformers in fp32."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from harness.checkpoints import write_tiny_checkpoint
from harness.reference import Reference
from kvrelay.kernels.cpu.backend import instruction_sets
from kvrelay.kernels.reference import TorchBackend
from kvrelay.loading import loader as loading
from kvrelay.loading.checkpoint import locate
from kvrelay.protocol.sampling import Sampling, Token
from kvrelay.runtime.settings import DEFAULT_MODEL
from tests.models.driving import generate, random_tokens, score, start
from tests.support.families import LLAMA3, VARIANTS, WINDOW

TOKENS = random_tokens(200)
# Transformers shares neither the fp16 KV cache's rounding nor that of 16-bit fixed point.
TOLERANCE = 0.02


def expected_logprobs(folder: Path, tokens: tuple[int, ...]) -> Any:
    return Reference(folder).logprobs(tokens)[:-1]


def worst_error(tokens: list[Token], expected: Any) -> float:
    errors = [
        abs(logprob - row[token_id])
        for token, row in zip(tokens, expected, strict=True)
        for token_id, logprob in ((token.id, token.logprob), *token.top)
    ]
    return float(np.max(errors))


def assert_matches_transformers(folder: Path) -> None:
    reference = Reference(folder)
    for options in ({}, {"exact_weights": True}, {"backend": "torch"}):
        runner = start(folder, **options)
        for tokens, ours in (
            (TOKENS, score(runner, TOKENS, 77)),
            # LongRoPE makes a short text differ from the start of a long one.
            (TOKENS[:40], score(runner, TOKENS[:40], 1)),
            (TOKENS, generate(runner, TOKENS[:-1], 1)),
        ):
            worst, other_experts = reference.compare_scores(tokens, ours, TOLERANCE)
            assert worst < TOLERANCE and other_experts <= 3


@pytest.mark.parametrize("variant", VARIANTS)
def test_architecture(tmp_path: Path, variant: str) -> None:
    architecture, config = VARIANTS[variant]
    assert_matches_transformers(write_tiny_checkpoint(tmp_path, architecture, **config))


def test_a_config_from_transformers_4(tmp_path: Path) -> None:
    config = json.loads((write_tiny_checkpoint(tmp_path, "qwen2") / "config.json").read_text())
    for key in ("rope_parameters", "layer_types", "dtype"):
        del config[key]
    config |= WINDOW | {"max_window_layers": 1, "rope_theta": 500, "rope_scaling": LLAMA3}
    (tmp_path / "config.json").write_text(json.dumps(config | {"torch_dtype": "bfloat16"}))
    assert_matches_transformers(tmp_path)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_checkpoints_of_other_types_keep_their_precision(
    tmp_path: Path, dtype: torch.dtype
) -> None:
    file = write_tiny_checkpoint(tmp_path) / "model.safetensors"
    # Scaled so that bf16 cannot hold them.
    save_file({name: (t.float() * 1.003).to(dtype) for name, t in load_file(file).items()}, file)
    assert_matches_transformers(tmp_path)
    assert str(dtype).removeprefix("torch.") + " weights" in start(tmp_path).model.description
    rounded = score(start(tmp_path, dtype="bfloat16"), TOKENS, 77)
    assert worst_error(rounded, expected_logprobs(tmp_path, TOKENS)) > TOLERANCE


@pytest.mark.parametrize("scale", [1, -1])
def test_a_tied_checkpoint_that_also_stores_a_head(tmp_path: Path, scale: int) -> None:
    file = write_tiny_checkpoint(tmp_path, tie_word_embeddings=True) / "model.safetensors"
    tensors = load_file(file)
    save_file(tensors | {"lm_head.weight": scale * tensors["model.embed_tokens.weight"]}, file)
    assert_matches_transformers(tmp_path)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 0.1), (torch.bfloat16, 0.8)])
def test_the_torch_backend_in_the_types_that_it_has_on_a_gpu(
    tiny_llama: Path, monkeypatch: pytest.MonkeyPatch, dtype: torch.dtype, tolerance: float
) -> None:
    backend = TorchBackend(torch.device("cpu"), dtype, dtype)
    monkeypatch.setattr(loading, "make_backend", lambda *_: backend)
    scores = score(start(tiny_llama, backend="torch"), TOKENS, 77)
    assert worst_error(scores, expected_logprobs(tiny_llama, TOKENS)) < tolerance


@pytest.mark.cluster
def test_the_default_model_on_every_instruction_set(monkeypatch: pytest.MonkeyPatch) -> None:
    folder = locate(DEFAULT_MODEL, None, weights=True)
    question = "Name the planets of the solar system in order, and say which is the largest."
    text = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
    prompt = tuple(Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids)
    runner = start(DEFAULT_MODEL)
    answer = generate(runner, prompt, 120, Sampling(max_tokens=120, temperature=0, logprobs=3))
    tokens = prompt + tuple(token.id for token in answer)
    expected = expected_logprobs(folder, tokens)

    for token, row in zip(answer, expected[len(prompt) - 1 :], strict=True):
        assert row.max() - row[token.id] < 0.05, "greedy text may differ only at a near tie"
    scores = score(runner, tokens, 100)
    assert worst_error(scores, expected) < 0.05
    assert scores[len(prompt) - 1 :] == answer

    for instruction_set in instruction_sets()[1:]:
        monkeypatch.setenv("KVRELAY_CPU_ISA", instruction_set)
        scores = score(start(DEFAULT_MODEL), prompt, 100)
        assert worst_error(scores, expected[: len(prompt) - 1]) < 0.05


@pytest.mark.cluster
@pytest.mark.exhaustive
def test_int8_raises_the_default_models_perplexity_by_under_two_percent() -> None:
    tokenizer = Tokenizer.from_file(
        str(locate(DEFAULT_MODEL, None, weights=True) / "tokenizer.json")
    )
    tokens = tuple(tokenizer.encode((Path(__file__).parents[2] / "LICENSE").read_text()).ids[:1000])
    plain, int8 = start(DEFAULT_MODEL), start(DEFAULT_MODEL, quantization="int8")
    assert int8.model.fingerprint != plain.model.fingerprint
    before, after = score(plain, tokens, 256), score(int8, tokens, 256)
    assert before != after
    assert (
        np.exp(np.mean([a.logprob - b.logprob for a, b in zip(before, after, strict=True)])) < 1.02
    )
    assert score(int8, tokens[:20], 3) == after[:19]
