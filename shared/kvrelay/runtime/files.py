"""Reads files that a person may have edited. A failure is a StartupError that names the file."""

import json
from pathlib import Path
from typing import Any

from kvrelay.runtime.errors import StartupError


def read_text(file: Path) -> str:
    """Less the byte-order mark that some editors put first."""
    try:
        return file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise StartupError(f"cannot read {file}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise StartupError(f"{file} is not UTF-8 text") from error


def read_json(file: Path, *, optional: bool = False) -> dict[str, Any]:
    """An object, which is empty for an `optional` file that is absent.

    Python writes a bare NaN or Infinity. These become strings, so only a key that is used fails.
    """
    if optional and not file.is_file():
        return {}
    try:
        content = json.loads(text := read_text(file), parse_constant=str)
        if "\\ud" in text.lower():
            json.dumps(content, ensure_ascii=False).encode()  # Raises on half a surrogate pair.
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{file} is invalid: {error}") from error
    if not isinstance(content, dict):
        raise StartupError(f"{file} is invalid: it must hold an object")
    return content
