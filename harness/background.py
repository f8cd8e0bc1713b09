"""A client of a background response, which goes to another frontend when its stream breaks."""

import contextlib
import http.client
import re
import time

import orjson

_ENDINGS = ("response.completed", "response.incomplete", "response.failed")
_PATIENCE_S = 180
_RETRY_S = 0.05


class Follower:
    def __init__(self, body, first_port, other_port):
        self._body = orjson.dumps(body | {"background": True, "stream": True})
        self.port, self._other_port = first_port, other_port
        self.id = None
        self.events, self.arrivals_s = [], []

    def run(self):
        """Read to the response's end."""
        deadline_s = time.monotonic() + _PATIENCE_S
        while not (self.events and self.events[-1]["type"] in _ENDINGS):
            assert time.monotonic() < deadline_s, f"{self.id} has not ended"
            with contextlib.suppress(ConnectionError, http.client.HTTPException):
                self._read()
            self.port = self._other_port
        return self

    def essence(self):
        """The events, less what differs between two runs of one request: the id, the times, the
        cache's hits, and the events that only fill a silence."""
        numbers = [event["sequence_number"] for event in self.events]
        assert numbers == list(range(len(numbers))), f"{self.id} lost or repeated events"
        kept = [
            e for e in self.events if e["type"] not in ("response.queued", "response.in_progress")
        ]
        text = orjson.dumps(kept).replace(self.id.removeprefix("resp_").encode(), b"")
        varying = rb'"(sequence_number|created_at|completed_at|cached_tokens)":\d+'
        return re.sub(varying, b"", text)

    def _read(self):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=_PATIENCE_S)
        with contextlib.closing(connection):
            if self.id is None:
                connection.request("POST", "/v1/responses", self._body)
            else:
                query = f"stream=true&starting_after={len(self.events) - 1}"
                connection.request("GET", f"/v1/responses/{self.id}?{query}")
            reply = connection.getresponse()
            if reply.status != 200:
                error = orjson.loads(reply.read())["error"]
                assert error["code"] == "redis_unavailable", f"status {reply.status}: {error}"
                time.sleep(_RETRY_S)
                return
            self.id = reply.headers["x-request-id"]
            for line in reply:
                if line.startswith(b"data: ") and line.endswith(b"\n"):
                    self.arrivals_s.append(time.monotonic())
                    self.events.append(orjson.loads(line[6:]))
