"""A few seeds of `make fuzz`."""

import json

import pytest

from kvrelay.loading.checkpoint import locate
from kvrelay.protocol import codec
from kvrelay.runtime.errors import StartupError
from tests.fuzz.run import findings


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "count"), [("bodies", 300), ("formats", 1000), ("messages", 200), ("checkpoints", 100)]
)
def test_damaged_input_is_taken_or_refused(name, count, tmp_path):
    assert not dict(findings(name, tmp_path, range(count), quick=True))


def test_a_planted_crash_is_found(tmp_path, monkeypatch):
    monkeypatch.setattr(codec, "DecodeError", KeyError)
    assert dict(findings("messages", tmp_path, range(5)))


@pytest.mark.parametrize(
    ("name", "cause"), [("\ud83d", "surrogates"), ("a" * 300, "aaa")], ids=["surrogate", "long"]
)
def test_an_index_that_names_an_impossible_file_is_refused(tmp_path, name, cause):
    for file in ("config.json", "tokenizer.json"):
        (tmp_path / file).write_text("{}")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": name}}))
    with pytest.raises(StartupError, match=cause):
        locate(str(tmp_path), None, weights=True)
