import shutil
from collections.abc import Iterator
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, processors

from harness.checkpoints import VOCAB_SIZE, write_tiny_checkpoint
from kvrelay.frontend.text.model import ServedModel
from kvrelay.runtime.settings import FrontendSettings
from tests.api.scripted import Server, serve, wait_until


@pytest.fixture(scope="session")
def api_folder(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A byte-level model with more ids than its tokenizer has."""
    return write_tiny_checkpoint(tmp_path_factory.mktemp("api"), vocab_size=VOCAB_SIZE + 8)


@pytest.fixture(scope="session")
def model(api_folder: Path) -> ServedModel:
    return ServedModel.load(FrontendSettings(model=str(api_folder), served_model_name="org/tiny"))


@pytest.fixture(scope="session")
def sentencepiece_folder(api_folder: Path, tmp_path_factory: pytest.TempPathFactory) -> Path:
    """The same model with a tokenizer built like Llama 2's, saved with truncation and padding."""
    folder = Path(shutil.copytree(api_folder, tmp_path_factory.mktemp("api") / "sentencepiece"))
    merges = [("▁", "a"), ("a", "b"), ("▁a", "b"), ("▁", "▁"), ("▁", "é")]
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    names += ["▁", "a", "b", "é", *map("".join, merges)]
    vocabulary = {name: token_id for token_id, name in enumerate(names)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(names[:3])
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=4)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"bos_token": {"content": "<s>"}}')
    (folder / "chat_template.jinja").write_text(
        "{{ bos_token }}{% for m in messages %}{{ m.content }}{% endfor %}"
    )
    return folder


@pytest.fixture(scope="session")
def sentencepiece_model(sentencepiece_folder: Path) -> ServedModel:
    return ServedModel.load(FrontendSettings(model=str(sentencepiece_folder)))


@pytest.fixture(scope="module")
def running_server(model: ServedModel) -> Iterator[Server]:
    with serve(model) as running:
        yield running


@pytest.fixture
def server(running_server: Server) -> Iterator[Server]:
    """After every test, each submit has had exactly one release."""
    cluster = running_server.cluster
    cluster.reset()
    yield running_server
    wait_until(lambda: len(cluster.released) >= len(cluster.submitted))
    assert sorted(cluster.released) == sorted(cluster.submitted)
