"""Clients that once hurt their neighbours, and ordinary ones that load a cluster as much.

Each runs in a process of its own, and repeats its request until it is killed:

    python -m harness.abusers NAME PORT KEY
"""

import contextlib
import http.client
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

FAULTY_STOP = "<fault>"
"""`harness.faulty_frontend` raises while it reads an answer that has this stop."""
_REFUSED_PAUSE_S = 0.1
_STALLED_BYTES = 16_000_000


@dataclass(frozen=True)
class Client:
    connections: int
    body: Callable[[int], bytes]
    """Of the request with this number."""
    ordinary: str = ""
    """Which of ORDINARY asks as much of the workers."""
    path: str = "/v1/completions"
    missing_bytes: int = 0
    """Declared, and never sent."""


def _json(**fields: Any) -> bytes:
    return json.dumps(fields, separators=(",", ":")).encode()


def _same(make: Callable[[], bytes]) -> Callable[[int], bytes]:
    once = cache(make)
    return lambda _: once()


def _ids(count: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(40, 240), k=count)


def _completion(number: int, prompt_tokens: int = 8, **fields: Any) -> bytes:
    usual = {"prompt": _ids(prompt_tokens, number), "max_tokens": 1000, "ignore_eos": True}
    return _json(**usual | {"stream": True} | fields)


def _regex(pattern: str) -> Callable[[int], bytes]:
    """An @ in the pattern becomes one of 12 numbers."""
    return lambda n: _completion(n, regex=pattern.replace("@", str(24 + n % 12)), max_tokens=200)


@cache
def _batch() -> bytes:
    return _json(prompt=[_ids(1500, i) for i in range(2047)], max_tokens=2)


def _long_arguments() -> bytes:
    call = {"id": "c", "function": {"name": "f", "arguments": f"[{'1,' * 5_000_000}1]"}}
    return _json(messages=[{"role": "assistant", "tool_calls": [call]}])


_CHAT = "/v1/chat/completions"
_STOPS = ["a" * k + "b" + "a" * 400 for k in range(256)]
_LOGPROBS = _json(
    messages=[{"role": "user", "content": "Go on."}],
    n=128,
    logprobs=True,
    top_logprobs=20,
    max_tokens=1000,
    ignore_eos=True,
)
ORDINARY = {
    **{f"{count}-streams": Client(count, _completion) for count in (1, 16, 64, 128)},
    "long-prompts": Client(128, partial(_completion, prompt_tokens=1500, max_tokens=2)),
}
ABUSERS = {
    "stops": Client(1, partial(_completion, stop=_STOPS, regex="a{5000}", n=16), "16-streams"),
    "same-regex": Client(16, _regex(".*[aeiou].{24}"), "16-streams"),
    "ambiguous-regex": Client(1, _regex(r"(\w{1,20}\s?){1,30}"), "1-streams"),
    "many-regexes": Client(12, _regex(".*[aeiou].{@}"), "16-streams"),
    "tokenize": Client(4, _same(lambda: _json(prompt="1,2;" * 2**21)), "1-streams", "/tokenize"),
    "stalled-uploads": Client(
        100, _same(lambda: b" " * _STALLED_BYTES), "1-streams", missing_bytes=1
    ),
    "unstreamed-logprobs": Client(1, lambda _: _LOGPROBS, "128-streams", _CHAT),
    "million-ids": Client(4, _same(lambda: b'{"prompt":[%b1]}' % (b"1," * 8_000_000)), "1-streams"),
    "long-arguments": Client(4, _same(_long_arguments), "1-streams", _CHAT),
    "batch": Client(1, lambda n: b'{"cache_salt":"%d",%b' % (n, _batch()[1:]), "long-prompts"),
    "prompts-times-n": Client(1, partial(_completion, prompt=["a"] * 16, n=128), "128-streams"),
    "n-64": Client(1, partial(_completion, n=64), "64-streams"),
    "parser-fault": Client(1, partial(_completion, stop=FAULTY_STOP), "1-streams"),
}


@contextlib.contextmanager
def running(name: str, port: int, key: str = "none") -> Iterator[Counter[str]]:
    """Runs one of ABUSERS or ORDINARY. Afterwards the counter has the statuses that it got."""
    statuses: Counter[str] = Counter()
    # Without -P, `harness/http.py` would hide the standard library's package.
    command = [sys.executable, "-P", __file__, name, str(port), key]
    with tempfile.TemporaryFile("w+") as lines:
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=lines) as process:
            try:
                assert process.stdout
                assert process.stdout.readline(), f"{name} did not start"
                yield statuses
                assert process.poll() is None, f"{name} has ended"
            finally:
                process.kill()
        lines.seek(0)
        statuses.update(lines.read().splitlines())


def _repeat(client: Client, port: int, key: str, numbers: Iterator[int]) -> None:
    for number in numbers:
        body, status = client.body(number), "dropped"
        length = str(len(body) + client.missing_bytes)
        headers = {"authorization": f"Bearer {key}", "content-length": length}
        connection = http.client.HTTPConnection("127.0.0.1", port)
        with (
            contextlib.closing(connection),
            contextlib.suppress(OSError, http.client.HTTPException),
        ):
            connection.request("POST", client.path, body, headers)
            reply = connection.getresponse()
            status, tail = str(reply.status), b""
            while part := reply.read1(2**16):
                tail = (tail + part)[-1024:]
            if reply.status == 200 and b'data: {"error"' in tail:
                status = "error event"
        os.write(2, f"{status}\n".encode())
        if status != "200":
            time.sleep(_REFUSED_PAUSE_S * client.connections)


def main(name: str, port: str, key: str) -> None:
    client, numbers = (ABUSERS | ORDINARY)[name], itertools.count(os.getpid() * 10**6)
    client.body(0)
    for _ in range(client.connections):
        threading.Thread(target=_repeat, args=(client, int(port), key, numbers)).start()
    print("started", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
