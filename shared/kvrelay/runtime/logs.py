"""Log lines, as text or as JSON. A line about a request names it in fields, not in its message."""

import logging
from datetime import UTC, datetime

import msgspec

Field = str | int | float | None

_FIELDS = "kvrelay_fields"
_ESCAPES = {code: ascii(chr(code))[1:-1] for code in (*range(32), *range(127, 160), 0x2028, 0x2029)}


def fields(**values: Field) -> dict[str, object]:
    """The `extra` of a log call. Give a room as a string: JSON's readers round 63-bit numbers."""
    return {_FIELDS: {name: value for name, value in values.items() if value is not None}}


class TextFormatter(logging.Formatter):
    def __init__(self, service: str) -> None:
        super().__init__()
        self._service = service

    def format(self, record: logging.LogRecord) -> str:
        pairs = (f"{name}={value}" for name, value in getattr(record, _FIELDS, {}).items())
        # A reason may quote a client or a peer, who must not be able to forge a line.
        said = " ".join([record.getMessage().rstrip(), *pairs]).translate(_ESCAPES)
        line = f"{self.formatTime(record)} {record.levelname} {self._service}: {said}"
        return f"{line}\n{self.formatException(record.exc_info)}" if record.exc_info else line


class JsonFormatter(logging.Formatter):
    def __init__(self, service: str) -> None:
        super().__init__()
        self._service = service

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname.lower(),
            "service": self._service,
            "logger": record.name,
            "message": _encodable(record.getMessage()),
            **getattr(record, _FIELDS, {}),
        }
        if record.exc_info:
            line["exception"] = _encodable(self.formatException(record.exc_info))
        return msgspec.json.encode(line).decode()


def _encodable(text: str) -> str:
    """A path that is not UTF-8 holds lone surrogates."""
    return text.encode(errors="backslashreplace").decode()
