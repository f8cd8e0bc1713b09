"""Qwen3.5's recurrent state in the runner, and its checkpoints as they are published."""

import json
import shutil

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from harness.checkpoints import write_tiny_checkpoint
from kvrelay.models.config import read_config
from kvrelay.models.groups import group_layers
from kvrelay.scheduling.step import Save, Step
from tests.models.driving import Held, follower, generate, random_tokens, start, whole_prompt
from tests.support.families import VARIANTS

PROMPT = random_tokens(21)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    family, config = VARIANTS["qwen3.5 experts"]
    return write_tiny_checkpoint(tmp_path_factory.mktemp("hybrid"), family, **config)


@pytest.fixture(scope="module")
def runner(checkpoint):
    return start(checkpoint)


def begin(runner, half, **fields):
    """Compute the prompt in one half of the pool. Return what holds it, and its next chunk."""
    size = runner.cache.num_blocks // 2
    held = Held(runner, range(half * size, (half + 1) * size))
    chunk = held.with_state(whole_prompt(PROMPT, held.table, **fields))
    (result,) = runner.run(Step((chunk,)))
    return held.with_state(follower(chunk, None, result.drawn[0].id))


def test_a_step_that_fails_after_its_forward_pass_advances_no_state_twice(runner, monkeypatch):
    expected = generate(runner, PROMPT, 2)[1]
    chunks = begin(runner, 0), begin(runner, 1)
    head, failures = runner.model.decoder.head, [RuntimeError("once")]

    def fails_once(*arguments):
        if failures:
            raise failures.pop()
        head(*arguments)

    monkeypatch.setattr(runner.model.decoder, "head", fails_once)
    assert [result.drawn for result in runner.run(Step(chunks))] == [(expected,)] * 2
    assert not failures


def test_a_prompt_too_large_for_memory_gives_the_same_bits_and_states_in_parts(runner, monkeypatch):
    size = runner.cache.layout.state.blocks
    cached = Save(16, tuple(range(runner.cache.num_blocks - size, runner.cache.num_blocks)))

    def prompt_and_next_step():
        runner.cache.tensor.zero_()
        held = Held(runner, range(runner.cache.num_blocks // 2))
        chunk = held.with_state(whole_prompt(PROMPT, held.table, scored=PROMPT[1:]))
        first = runner.launch(Step((replace(chunk, saves=(cached, *chunk.saves)),)))
        second = runner.launch(Step((held.with_state(follower(chunk, 0)),)))
        return first(), second(), runner.cache.tensor[list(cached.blocks)].numpy().tobytes()

    expected, launch, sizes = prompt_and_next_step(), runner._launch, []

    def launch_few(batch, cache):
        launched = launch(batch, cache)
        sizes.append(len(batch.rows.tokens))
        if sizes[-1] > 3:
            raise MemoryError
        return launched

    monkeypatch.setattr(runner, "_launch", launch_few)
    assert prompt_and_next_step() == expected
    assert sizes[:4] == [21, 10, 5, 2] and not expected[0][0].error


def test_drafts_leave_the_saved_state_alone(runner):
    expected = generate(runner, PROMPT, 2)[1]
    (result,) = runner.run(Step((begin(runner, 0, drafts=(1, 2, 3)),)))
    assert result.drawn == (expected,)


def test_a_bad_state_fails_only_its_own_chunk(runner):
    good, other = begin(runner, 0), begin(runner, 1)
    (save,), outside = other.saves, (runner.cache.num_blocks,) * len(other.state)
    for change in (
        {"state": ()},
        {"state": other.state[1:]},
        {"saves": (Save(save.length, outside),)},
        {"saves": (Save(save.length + 1, save.blocks),)},
    ):
        results = runner.run(Step((replace(other, **change), good)))
        assert results[0].error
        assert results[1] == runner.run(Step((good,)))[0]


def test_a_wrapper_with_stacked_experts_and_mtp_is_the_same_model(checkpoint, runner, tmp_path):
    tensors = load_file(checkpoint / "model.safetensors")
    for module in {name.partition(".0.gate_proj")[0] for name in tensors} - tensors.keys():
        gate, up, down = (
            torch.stack([tensors.pop(f"{module}.{expert}.{name}.weight") for expert in range(4)])
            for name in ("gate_proj", "up_proj", "down_proj")
        )
        tensors |= {f"{module}.gate_up_proj": torch.cat((gate, up), 1), f"{module}.down_proj": down}
    assert any(name.endswith("gate_up_proj") for name in tensors)
    tensors = {name.replace("model.", "model.language_model."): t for name, t in tensors.items()}
    unused = {name: torch.ones(2) for name in ("mtp.fc.weight", "model.visual.pos_embed.weight")}
    save_file(tensors | unused, tmp_path / "model.safetensors")
    text = json.loads((checkpoint / "config.json").read_text())
    text["rope_parameters"] |= {"mrope_interleaved": True, "mrope_section": [2, 1, 1]}
    config = {"model_type": "qwen3_5_moe", "text_config": text}
    config["architectures"] = ["Qwen3_5MoeForConditionalGeneration"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    shutil.copy(checkpoint / "tokenizer.json", tmp_path)

    assert generate(start(tmp_path), PROMPT, 3) == generate(runner, PROMPT, 3)


@pytest.mark.parametrize(
    ("config", "size", "windows"),
    [
        ({"model_type": "gemma3_text", "num_hidden_layers": 26}, 4, (None, *6 * [9])),
        ({"model_type": "gemma3_text", "num_hidden_layers": 62}, 10, (None, *6 * [9])),
        ({"model_type": "gemma3_text", "num_hidden_layers": 5}, 5, (9,)),
        ({"model_type": "gpt_oss", "num_hidden_layers": 24}, 12, (None, 9)),
        # The first release's workers have all layers in one block, and must still pair with ours.
        ({"model_type": "mistral", "num_hidden_layers": 32}, 32, (None,)),
        ({"model_type": "qwen2", "num_hidden_layers": 32, "use_sliding_window": True}, 32, (None,)),
    ],
)
def test_layers_form_groups_by_their_windows(tmp_path, config, size, windows):
    sizes = {"vocab_size": 8, "hidden_size": 256, "intermediate_size": 8, "sliding_window": 9}
    (tmp_path / "config.json").write_text(json.dumps(config | sizes | {"num_attention_heads": 32}))
    groups = group_layers(read_config(tmp_path).spec)
    assert (groups.size, groups.windows) == (size, windows)
    assert len(set(groups.places)) == config["num_hidden_layers"]
