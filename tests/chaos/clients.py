"""Clients that keep requests in flight, and note what came back and when."""

import contextlib
import hashlib
import http.client
import threading
import time
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise

import orjson

from harness.background import Follower
from harness.waiting import wait_until
from tests.chaos.workload import BACKGROUND_PATH, Request

_TIMEOUT_S = 180
_NOTABLE_GAP_S = 0.05


@dataclass(eq=False)
class Call:
    request: Request
    salt: str
    digest: bytes | None = None
    """Of all that must not depend on how or where the request ran."""
    error: str | None = None
    gaps: list[tuple[float, float]] = field(default_factory=list)
    """From when to when a streamed choice was silent, the wait for its first token included."""
    follower: Follower | None = None
    """While it follows a background response."""


class Clients(contextlib.AbstractContextManager):
    """Makes `calls`, `count` at a time. Leaving the block waits until they have run out.

    A background response starts at `background_port()`, and is resumed at `port`.
    """

    def __init__(self, port, background_port, calls, count):
        self._port, self._background_port, self._calls = port, background_port, calls
        self._lock = threading.Lock()
        self._open, self.ended = set(), []
        self._skips_background = False
        self._threads = [threading.Thread(target=self._work, daemon=True) for _ in range(count)]
        for thread in self._threads:
            thread.start()

    def in_flight(self):
        with self._lock:
            return set(self._open)

    @contextlib.contextmanager
    def without_background(self):
        """Meanwhile no background response runs. Those whose turn comes are left out."""
        self._skips_background = True
        try:
            wait_until(lambda: not any(map(_is_background, self.in_flight())), "responses to end")
            yield
        finally:
            self._skips_background = False

    def __exit__(self, kind, *error):
        for thread in self._threads if kind is None else ():
            thread.join()

    def _work(self):
        while True:
            with self._lock:
                if (call := next(self._calls, None)) is None:
                    return
                if self._skips_background and _is_background(call):
                    continue
                self._open.add(call)
            try:
                call.digest = hashlib.sha256(orjson.dumps(self._ask(call))).digest()
            except Exception as error:  # Whatever it is, a client has gone without its answer.
                call.error = repr(error)
            with self._lock:
                self._open.remove(call)
                self.ended.append(call)

    def _ask(self, call):
        body = call.request.body | {"cache_salt": call.salt}
        if _is_background(call):
            return self._follow(call, body)
        answers = [self._post(call, body)]
        for added in call.request.later_turns:
            (_, parts), *_ = answers[-1][0]
            answer = [token for part in parts for token in part["token_ids"] or ()]
            body["prompt"] = body["prompt"] + answer + added
            answers.append(self._post(call, body))
        return answers

    def _post(self, call, body):
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=_TIMEOUT_S)
        with contextlib.closing(connection):
            sent_s = time.monotonic()
            connection.request("POST", call.request.path, orjson.dumps(body))
            reply = connection.getresponse()
            if reply.status != 200:
                raise RuntimeError(f"status {reply.status}: {reply.read().decode()}")
            streamed = body.get("stream")
            events = _events(reply, call, sent_s) if streamed else [orjson.loads(reply.read())]
            return _answer(events)

    def _follow(self, call, body):
        follower = call.follower = Follower(body, self._background_port(), self._port)
        try:
            last = follower.run().events[-1]
        finally:
            call.follower = None
        if last["type"] == "response.failed":
            raise RuntimeError(f"it failed: {last['response']['error']}")
        call.gaps += [(a, b) for a, b in pairwise(follower.arrivals_s) if b - a > _NOTABLE_GAP_S]
        return follower.essence().decode()


def _is_background(call):
    return call.request.path == BACKGROUND_PATH


def _events(reply, call, sent_s):
    heard_s = {}
    for line in reply:
        if line.startswith(b"data: [DONE]"):
            return
        if line.startswith(b"data: "):
            event, now_s = orjson.loads(line[6:]), time.monotonic()
            if "error" in event:
                raise RuntimeError(f"error event: {event['error']}")
            for choice in event["choices"]:
                since_s = heard_s.get(choice["index"], sent_s)
                if now_s - since_s > _NOTABLE_GAP_S:
                    call.gaps.append((since_s, now_s))
                heard_s[choice["index"]] = now_s
            yield event
    raise RuntimeError("the stream ended without [DONE]")


def _answer(events):
    """Every part of every choice, as it came. Only the order between choices is left out."""
    parts, usage = defaultdict(list), None
    for event in events:
        usage = event.get("usage") or usage
        for choice in event["choices"]:
            parts[choice["index"]].append(choice)
    return sorted(parts.items()), usage["prompt_tokens"], usage["completion_tokens"]
