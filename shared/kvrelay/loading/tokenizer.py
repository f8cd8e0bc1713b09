"""The tokenizer as a worker needs it, for grammars: each token's id, with no transformers."""

from pathlib import Path
from typing import Any

import msgspec

from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.files import read_json, read_text

_FLAGS = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)


class _Model(msgspec.Struct):
    vocab: msgspec.Raw


class _Tokenizer(msgspec.Struct):
    model: _Model
    added_tokens: list[dict[str, Any]] = []


class _AddedToken(msgspec.Struct):
    id: int
    content: str


class _Settings(msgspec.Struct):
    added_tokens_decoder: dict[int, dict[str, Any]] = {}


def tokenizer_json(file: Path) -> str:
    """The text of tokenizer.json, plus the tokens that only tokenizer_config.json adds.

    Raises StartupError if either is damaged.
    """
    source, settings_file = read_text(file), file.with_name("tokenizer_config.json")
    try:
        added = msgspec.json.decode(source, type=_Tokenizer).added_tokens
    except msgspec.DecodeError as error:
        raise StartupError(f"cannot read {file}: {error}") from error
    try:
        settings = msgspec.convert(read_json(settings_file, optional=True), _Settings, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(f"{settings_file} is invalid: {error}") from error
    known = {token.get("id") for token in added}
    more = [
        _FLAGS | token | {"id": token_id}
        for token_id, token in sorted(settings.added_tokens_decoder.items())
        if token_id not in known
    ]
    if not more:
        return source
    parts = msgspec.json.decode(source, type=dict[str, msgspec.Raw])
    return msgspec.json.encode(parts | {"added_tokens": added + more}).decode()


def token_names(file: Path) -> dict[int, str]:
    """By id. Raises StartupError if the tokenizer is damaged."""
    try:
        tokenizer = msgspec.json.decode(tokenizer_json(file), type=_Tokenizer)
        vocab = msgspec.json.decode(
            tokenizer.model.vocab, type=dict[str, int] | list[tuple[str, float]]
        )
        added = msgspec.convert(tokenizer.added_tokens, list[_AddedToken])
    except (msgspec.DecodeError, msgspec.ValidationError) as error:
        raise StartupError(f"cannot read {file}: {error}") from error
    if isinstance(vocab, list):  # Unigram's: each token with its score, in the order of the ids.
        vocab = {name: token_id for token_id, (name, _) in enumerate(vocab)}
    names = {token_id: name for name, token_id in vocab.items()}
    return names | {token.id: token.content for token in added}
