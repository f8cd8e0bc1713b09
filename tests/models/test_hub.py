"""Downloads, from a stand-in for the hub's client that records what it is asked for."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pytest
from huggingface_hub import errors

from kvrelay.loading import checkpoint
from kvrelay.loading.checkpoint import locate
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.settings import EngineSettings

SMALL = {"config.json", "tokenizer.json", "tokenizer_config.json", "generation_config.json"}
SHARDS = {"model-1.safetensors", "model-2.safetensors"}
INDEX = "model.safetensors.index.json"


@pytest.mark.parametrize("used_before", [False, True], ids=["empty", "filled by AutoTokenizer"])
def test_only_what_is_needed_is_downloaded_and_only_once(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch, used_before: bool
) -> None:
    remote, snapshot = tmp_path / "remote", tmp_path / "snapshots/c0ffee"
    if used_before:
        snapshot.mkdir(parents=True)
        for name in SMALL - {"generation_config.json"}:
            (snapshot / name).touch()
    remote.mkdir()
    for name in SMALL | SHARDS | {"consolidated.safetensors", "pytorch_model.bin"}:
        (remote / name).touch()
    (remote / INDEX).write_text(json.dumps({"weight_map": {name: name for name in SHARDS}}))
    revisions = []

    def download(
        model: str, revision: str, allow_patterns: list[str], local_files_only: bool = False
    ) -> str:
        if not local_files_only:
            revisions.append(revision)
            snapshot.mkdir(exist_ok=True, parents=True)
            (tmp_path / "trees").mkdir(exist_ok=True)
            (tmp_path / "trees/c0ffee.json").touch()
            for file in (file for pattern in allow_patterns for file in remote.glob(pattern)):
                shutil.copy(file, snapshot)
        elif not snapshot.exists():
            raise errors.LocalEntryNotFoundError("not cached")
        return str(snapshot)

    monkeypatch.setattr(checkpoint, "snapshot_download", download)
    for weights, expected in ((False, SMALL), (True, SMALL | SHARDS | {INDEX})):
        for _ in range(2):
            assert {
                f.name for f in locate("org/model", "v2", weights=weights).iterdir()
            } == expected
    assert revisions == ["c0ffee" if used_before else "v2", "c0ffee", "c0ffee"]


def http_error(kind: type[errors.HfHubHTTPError], status: int) -> Exception:
    response: Any = SimpleNamespace(status_code=status, headers={}, request=None)
    return kind("several\nlines", response=response)


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (http_error(errors.GatedRepoError, 403), "is gated"),
        (http_error(errors.RepositoryNotFoundError, 401), "check the name"),
        (http_error(errors.RevisionNotFoundError, 404), "has no revision v2"),
        (errors.OfflineModeIsEnabled(), "HF_HUB_OFFLINE"),
        (ConnectionError("no route\nto host"), "cannot download model org/model: no route$"),
    ],
)
def test_a_failed_download_is_one_line(
    monkeypatch: pytest.MonkeyPatch, error: Exception, cause: str
) -> None:
    def download(*_: Any, **options: Any) -> str:
        raise errors.LocalEntryNotFoundError("not cached") from error

    monkeypatch.setattr(checkpoint, "snapshot_download", download)
    with pytest.raises(StartupError, match=cause):
        locate("org/model", "v2", weights=False)


def test_an_unsupported_family_is_refused_before_its_weights_are_asked_for(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    (tmp_path / "config.json").write_text('{"model_type": "deepseek_v3"}')
    (tmp_path / "tokenizer.json").touch()

    def download(*_: Any, allow_patterns: list[str], **options: Any) -> str:
        assert not any("safetensors" in name for name in allow_patterns)
        return str(tmp_path)

    monkeypatch.setattr(checkpoint, "snapshot_download", download)
    with pytest.raises(StartupError, match=r"deepseek_v3 is not supported: use Llama.*Gemma3"):
        checkpoint.fetch_model(EngineSettings(model="org/model"))
