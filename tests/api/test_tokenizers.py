"""Tokenizers as fine-tunes leave them, against what transformers makes of the same files."""

import json
import shutil

import pytest
from llguidance import LLTokenizer
from tokenizers import Tokenizer, processors
from transformers import AutoTokenizer

from harness.checkpoints import VOCAB_SIZE
from kvrelay.frontend.dialects import chat, completions
from kvrelay.frontend.errors import ApiError
from kvrelay.frontend.text.model import ServedModel
from kvrelay.loading.tokenizer import tokenizer_json
from kvrelay.runtime.settings import FrontendSettings
from tests.api.scripted import chat_generation, completion_generation, reply


@pytest.fixture
def folder(api_folder, tmp_path):
    return shutil.copytree(api_folder, tmp_path / "model")


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def load(folder):
    return ServedModel.load(FrontendSettings(model=str(folder)))


def ids(model, text):
    return list(completion_generation(model, {"prompt": text}).prompts[0].tokens)


def test_a_token_that_only_the_tokenizers_config_names_is_one_token_and_can_be_the_eos(folder):
    added = {str(VOCAB_SIZE): {"content": "<|turn|>", "special": True, "normalized": False}}
    edit(folder / "tokenizer_config.json", added_tokens_decoder=added, eos_token="<|turn|>")
    model, text = load(folder), "Hello<|turn|> world<|im_end|>"
    assert ids(model, text) == AutoTokenizer.from_pretrained(folder).encode(text)
    assert VOCAB_SIZE in ids(model, text)
    sampling = completion_generation(model, {"prompt": "Hi"}).prompts[0].sampling
    assert sampling.stop_token_ids == (2, VOCAB_SIZE)
    for_grammars = LLTokenizer(tokenizer_json(folder / "tokenizer.json"), eos_token=2)
    assert for_grammars.is_special_token(VOCAB_SIZE)


@pytest.mark.parametrize(("template", "first"), [("$A E", []), ("B $A E E", [1])])
def test_a_prompt_does_not_end_in_an_eos_that_the_tokenizer_appends(folder, model, template, first):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing(
        template, special_tokens=[("B", 1), ("E", 2)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    appending = load(folder)
    for text in ("Hello", "Hello<|im_end|>", "<|im_end|>Hello"):
        assert ids(appending, text) == first + ids(model, text)


@pytest.mark.parametrize(
    ("model_type", "normalized", "legacy"),
    [
        ("llama", False, False),
        ("llama", True, False),
        ("llama", False, True),
        ("mistral", False, False),
        ("phi3", False, False),
    ],
)
def test_a_legacy_sentencepiece_tokenizer(
    sentencepiece_folder, tmp_path, model_type, normalized, legacy
):
    folder = shutil.copytree(sentencepiece_folder, tmp_path / "model")
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    added = [token | {"normalized": normalized} for token in added]
    edit(folder / "tokenizer.json", added_tokens=added, padding=None, truncation=None)
    edit(folder / "config.json", model_type=model_type, architectures=None)
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": legacy, "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    model, reference = load(folder), AutoTokenizer.from_pretrained(folder)
    for text in ("ab</s>ab", "a</s>\nab é", " ab  a"):
        assert ids(model, text) == reference.encode(text)


def test_a_byte_level_tokenizer_that_claims_llamas_class(folder, model):
    edit(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    assert ids(load(folder), "Hello world") == ids(model, "Hello world")


def test_files_may_start_with_a_byte_order_mark(folder, model):
    for file in folder.glob("*.json"):
        file.write_text(file.read_text(), encoding="utf-8-sig")
    request = {"messages": [{"role": "user", "content": "Hello"}], "seed": 1}
    assert chat_generation(load(folder), request) == chat_generation(model, request)


def test_only_a_new_turn_loses_sentencepieces_first_space(sentencepiece_model):
    model, user = sentencepiece_model, {"role": "user", "content": "a"}
    tokens = ids(model, "ab a")[1:]

    def answer(dialect, **fields):
        return json.loads(reply(model, *dialect.parse(model, fields | {"max_tokens": 2}), tokens))[
            "choices"
        ][0]

    assert answer(chat, messages=[user])["message"]["content"] == "ab a"
    started = [user, {"role": "assistant", "content": "b"}]
    continued = answer(chat, messages=started, continue_final_message=True)
    assert continued["message"]["content"] == " ab a"
    assert answer(completions, prompt="b")["text"] == " ab a"


def test_an_image_is_refused_by_name(model):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    with pytest.raises(ApiError, match="reads text, not image_url") as caught:
        chat_generation(model, {"messages": [{"role": "user", "content": [image]}]})
    assert (caught.value.status, caught.value.param) == (400, "messages[0].content[0].type")
