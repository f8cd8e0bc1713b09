"""Calls as Qwen2.5-Coder writes them, in a code fence or in `<tools>`:

```json
{"name": "weather", "arguments": {"city": "Oslo"}}
```

Its template is Qwen2.5's and asks for Hermes's tags, so these are read as slips of that format.
Under a grammar it writes the tags.
"""

from kvrelay.frontend.generation import ExpectedCalls
from kvrelay.frontend.text.formats import json_calls
from kvrelay.frontend.text.formats.marked_calls import CallReader
from kvrelay.frontend.text.formats.scanner import Scanner, Waits

_FENCE = "```"


def _read_fenced(scanner: Scanner, start: int, calls: ExpectedCalls) -> Waits[bool]:
    language = yield from scanner.peek_any(("json", "xml"), start)
    start = language[1] if language else start
    return (yield from json_calls.read_list(scanner, start, calls, _FENCE))


def _read_tagged(scanner: Scanner, start: int, calls: ExpectedCalls) -> Waits[bool]:
    return json_calls.read_list(scanner, start, calls, "</tools>")


READERS: dict[str, CallReader] = {_FENCE: _read_fenced, "<tools>": _read_tagged}
