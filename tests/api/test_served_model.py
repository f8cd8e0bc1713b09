"""Loading a model's tokenizer, template and defaults."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import pytest

from kvrelay.frontend.errors import ApiError
from kvrelay.frontend.text.model import ServedModel
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.settings import FrontendSettings
from tests.api.scripted import chat_generation, completion_generation

USER = {"role": "user", "content": "Hi"}


@pytest.fixture
def folder(api_folder: Path, tmp_path: Path) -> Path:
    return Path(shutil.copytree(api_folder, tmp_path / "model"))


def load(folder: Path, **settings: Any) -> ServedModel:
    return ServedModel.load(FrontendSettings(model=str(folder), **settings))


def rendered(model: ServedModel, *messages: dict[str, Any], **fields: Any) -> str:
    tokens = chat_generation(model, {"messages": list(messages)} | fields).prompts[0].tokens
    return model.vocabulary.decode(tokens, skip_special=False)


def test_content_parts_are_joined_for_every_role(model):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    for role in ("system", "developer", "user", "assistant", "tool"):
        shown = "system" if role == "developer" else role
        expected = f"<|im_start|>{shown}\na\nb<|im_end|>\n<|im_start|>assistant\n"
        assert rendered(model, {"role": role, "content": parts}) == expected


def test_the_last_message_can_be_continued_or_left_closed(model):
    started = {"role": "assistant", "content": "Once", "tool_calls": None}
    assert rendered(model, USER, started, continue_final_message=True).endswith("assistant\nOnce")
    assert rendered(model, USER, add_generation_prompt=False).endswith("Hi<|im_end|>\n")


def test_a_given_template_sees_special_tokens_and_the_requests_variables(folder):
    template = folder / "mine.jinja"
    template.write_text("{{ messages[0].content }}{{ 6 // parts }}{{ eos_token }}")
    model = load(folder, chat_template=str(template))
    assert rendered(model, USER, chat_template_kwargs={"parts": 2}) == "Hi3<|im_end|>"
    with pytest.raises(ApiError, match="division") as caught:
        rendered(model, USER, chat_template_kwargs={"parts": 0})
    assert (caught.value.status, caught.value.param) == (400, "messages")


def test_a_given_template_loses_its_byte_order_mark(folder):
    (folder / "mine.jinja").write_text("{{ messages[0].content }}", encoding="utf-8-sig")
    assert rendered(load(folder, chat_template=str(folder / "mine.jinja")), USER) == "Hi"


@pytest.mark.parametrize("content", ["", "\ufeff\n", "chatml\n"])
def test_a_given_template_that_would_drop_the_messages_is_refused(folder, content):
    (folder / "mine.jinja").write_text(content)
    with pytest.raises(StartupError, match=r"mine\.jinja is no chat template"):
        load(folder, chat_template=str(folder / "mine.jinja"))


def test_a_model_without_a_template_serves_only_completions(folder):
    (folder / "tokenizer_config.json").unlink()
    model = load(folder)
    assert completion_generation(model, {"prompt": "Hi"}).prompts
    with pytest.raises(ApiError, match="--chat-template"):
        rendered(model, USER)


def test_every_eos_id_counts_but_sampling_defaults_apply_only_on_request(folder):
    config = {"eos_token_id": [2, 7], "temperature": 0.6, "top_k": 20}
    (folder / "generation_config.json").write_text(json.dumps(config))
    fields = {"prompt": "Hi", "temperature": None, "top_k": 5}
    for on, temperature in [(False, 1.0), (True, 0.6)]:
        sampling = (
            completion_generation(load(folder, generation_config=on), fields).prompts[0].sampling
        )
        assert (sampling.temperature, sampling.top_k) == (temperature, 5)
        assert sampling.stop_token_ids == (2, 7)


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("chat_template.jinja", "{% for %}", "chat template is invalid at line 1"),
        ("tokenizer.json", "{}", "cannot read .*tokenizer.json"),
        ("tokenizer_config.json", "{", "tokenizer_config.json is invalid"),
        ("generation_config.json", '{"top_p": 3}', "invalid top_p"),
    ],
)
def test_a_broken_file_is_named_at_startup(folder, file, content, cause):
    (folder / file).write_text(content)
    with pytest.raises(StartupError, match=cause):
        load(folder, generation_config=True)


def test_a_missing_template_or_an_unknown_decoder_is_named_at_startup(folder):
    with pytest.raises(StartupError, match=r"absent\.jinja"):
        load(folder, chat_template=str(folder / "absent.jinja"))
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["decoder"] = {"type": "WordPiece", "prefix": "##", "cleanup": True}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(StartupError, match="WordPiece"):
        load(folder)


def test_serving_chat_imports_no_torch_and_prints_nothing(api_folder):
    program = f"""
import sys
from kvrelay.frontend.dialects import chat
from kvrelay.frontend.http import app
model = app.ServedModel.load(app.FrontendSettings(model={str(api_folder)!r}))
chat.parse(model, {{"messages": [{USER!r}]}})
assert "torch" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
