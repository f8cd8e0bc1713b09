"""Find a model's files: in a folder, in the hub's cache, or on the hub."""

import hashlib
import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from kvrelay.loading.tokenizer import tokenizer_json
from kvrelay.models.config import ModelConfig, read_config
from kvrelay.models.table import check_divisible
from kvrelay.models.wrappers import table_name
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.files import read_json
from kvrelay.runtime.settings import EngineSettings

log = logging.getLogger(__name__)

_INDEX = "model.safetensors.index.json"
_UNSHARDED = "model.safetensors"
_CONFIG, _TOKENIZER = "config.json", "tokenizer.json"
_OPTIONAL = [
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    "chat_template.json",
]


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def fetch_model(
    settings: EngineSettings, group_sizes: Iterable[int] = ()
) -> tuple[Path, ModelConfig]:
    """The config comes first, so that a model is refused before its weights are downloaded.

    It must be divisible among each of `group_sizes` ranks, or else among the settings' own.
    """
    folder = locate(settings.model, settings.revision, weights=False)
    config = read_config(folder)
    config.card.context_len(settings.max_model_len)
    for ranks in group_sizes or [settings.tensor_parallel_size]:
        check_divisible(config.table, ranks)
    if file := tokenizer_file(folder):
        tokenizer_json(file)
    if settings.load_format != "dummy":
        folder = locate(settings.model, settings.revision, weights=True)
    return folder, config


def locate(model: str, revision: str | None, *, weights: bool) -> Path:
    """Return a folder with the model's config and, if asked, its weights.

    Real weights must come with a tokenizer. Without them it is fetched only if there is one.
    """
    folder = _local_folder(model)
    on_hub = folder is None
    if folder is None:
        folder = _fetch(model, revision, [_CONFIG, _TOKENIZER], _OPTIONAL)
    _require(model, [folder / _CONFIG])
    if weights:
        _require(model, [folder / _TOKENIZER])
        if on_hub:
            _fetch_weights(model, folder)
        _require(model, weight_files(folder))
    return folder


def commit_of(folder: Path) -> str | None:
    """The commit whose files a folder holds, if it is in the hub's cache."""
    return folder.name if folder.parent.name == "snapshots" else None


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files that hold the text model. Any others in the folder are not read."""
    if (folder / _UNSHARDED).is_file() or not (folder / _INDEX).is_file():
        return [folder / _UNSHARDED]
    try:
        index = msgspec.convert(read_json(folder / _INDEX), _Index)
    except msgspec.ValidationError as error:
        raise StartupError(f"cannot read {folder / _INDEX}: {error}") from error
    names = {file for tensor, file in index.weight_map.items() if table_name(tensor)}
    return [folder / name for name in sorted(names)]


def tokenizer_file(folder: Path) -> Path | None:
    return folder / _TOKENIZER if (folder / _TOKENIZER).is_file() else None


def tokenizer_digest(folder: Path) -> str:
    if (file := tokenizer_file(folder)) is None:
        return "none"
    try:
        return hashlib.sha256(file.read_bytes()).hexdigest()[:32]
    except OSError as error:
        raise StartupError(f"cannot read {file}: {error.strerror}") from error


def snapshot_download(model: str, **options: Any) -> str:
    # The hub's client takes a third of a second to import, and a local folder does not need it.
    import huggingface_hub

    folder: str = huggingface_hub.snapshot_download(model, **options)
    return folder


def _local_folder(model: str) -> Path | None:
    """None means that `model` is a name on the hub."""
    try:
        path = Path(model).expanduser()
        if model and path.is_dir():
            return path.absolute()
        if path.is_file():
            raise StartupError(f"{model} is a file: --model takes a folder or a hub name")
    except (OSError, RuntimeError) as error:
        raise StartupError(f"cannot open the model folder {model}: {error}") from error
    if model.startswith(("/", ".", "~")) or model.count("/") > 1:
        raise StartupError(f"the model folder {model} does not exist")
    return None


def _require(model: str, files: list[Path]) -> None:
    for file in files:
        if not os.path.isfile(file):
            hint = ": only safetensors weights are supported" if file.name == _UNSHARDED else ""
            raise StartupError(f"model {model} has no {file.name}{hint}")


def _fetch_weights(model: str, folder: Path) -> None:
    # A snapshot is named for its commit, so the weights match the config even if the branch moved.
    commit = folder.name
    if not (folder / _UNSHARDED).is_file() and not (folder / _INDEX).is_file():
        _download(model, commit, [_UNSHARDED, _INDEX])
    missing = [file for file in weight_files(folder) if not file.is_file()]
    if missing and (folder / _INDEX).is_file():
        _download(model, commit, [file.relative_to(folder).as_posix() for file in missing])


def _fetch(model: str, revision: str | None, required: list[str], optional: list[str]) -> Path:
    """Prefer the cache, so that a restart needs no network and stays on the same commit."""
    names = required + optional
    try:
        cached = Path(
            snapshot_download(model, revision=revision, allow_patterns=names, local_files_only=True)
        )
    except (OSError, ValueError):
        return _download(model, revision, names)
    if not all((cached / name).is_file() for name in required):
        return _download(model, revision, names)
    # The hub's client has checked the snapshot against this list of the commit's files. With no
    # list, another program filled the cache, and may never have asked for a file that is absent.
    if not (cached.parents[1] / "trees" / f"{cached.name}.json").is_file():
        try:
            _download(model, cached.name, names)
        except StartupError as error:
            log.warning("using the cached files, which may be incomplete: %s", error)
    return cached


def _download(model: str, revision: str | None, names: list[str]) -> Path:
    try:
        return Path(snapshot_download(model, revision=revision, allow_patterns=names))
    except Exception as error:  # The hub's client lets its HTTP library's own errors through.
        raise StartupError(_explain(model, revision, error)) from error


def _explain(model: str, revision: str | None, error: BaseException) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ is not None:
        error = error.__cause__
    match error:
        case errors.HFValidationError():
            return f"{model!r} is neither a folder nor a valid Hugging Face model name"
        case errors.GatedRepoError():
            return f"model {model} is gated: accept its terms on Hugging Face and set HF_TOKEN"
        case errors.RevisionNotFoundError():
            return f"model {model} has no revision {revision or 'main'}"
        case errors.HfHubHTTPError() if error.response.status_code in (401, 403, 404):
            return (
                f"model {model} is neither a folder nor available on Hugging Face "
                f"(HTTP {error.response.status_code}): check the name, or set HF_TOKEN"
            )
        case errors.OfflineModeIsEnabled():
            return f"model {model} is not in the cache, and HF_HUB_OFFLINE forbids a download"
    cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
    return f"cannot download model {model}: {cause}"
