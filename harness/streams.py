"""Reads a streamed completion a little at a time, so that a test can act in the middle."""

import contextlib
import json
from collections import defaultdict


class Stream(contextlib.AbstractContextManager):
    def __init__(self, endpoint, path="/v1/completions", **body):
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        request = endpoint.http.build_request("POST", path, json=body)
        self._reply = endpoint.http.send(request, stream=True)
        assert self._reply.status_code == 200, self._reply.read()
        self._lines = (line[6:] for line in _lines(self._reply) if line.startswith("data: "))
        self.id = self._reply.headers["x-request-id"]
        self.events = []
        """Chunks and errors as dicts, and "[DONE]"."""

    def read(self, count=None):
        """Read `count` more events, or all the rest."""
        for number, line in enumerate(self._lines, 1):
            self.events.append(line if line == "[DONE]" else json.loads(line))
            if number == count:
                break
        return self

    @property
    def errors(self):
        return [event["error"] for event in self.events if "error" in event]

    def answer(self):
        """Read to the end, and return what `answer_of` gives for the same request unstreamed."""
        self.read()
        assert not self.errors, self.errors
        assert self.events[-1] == "[DONE]"
        pieces = defaultdict(list)
        for event in self.events[:-1]:
            for choice in event["choices"]:
                pieces[choice["index"]].append(choice)
        return _answer([pieces[index] for index in sorted(pieces)], self.events[-2]["usage"])

    def __exit__(self, *error):
        self._reply.close()


def _lines(reply):
    """httpx's own `iter_lines` also splits at U+2028 and U+0085, which answers may hold."""
    rest = b""
    for data in reply.iter_bytes():
        *lines, rest = (rest + data).split(b"\n")
        yield from (line.decode() for line in lines)


def answer_of(completion):
    """All that must not depend on how or where a request ran."""
    return _answer([[choice] for choice in completion["choices"]], completion["usage"])


def _answer(choices, usage):
    def joined(pieces, field):
        return [item for piece in pieces for item in (piece["logprobs"] or {}).get(field, [])]

    return {
        "choices": [
            {
                "text": "".join(piece["text"] for piece in pieces),
                "tokens": joined(pieces, "tokens"),
                "logprobs": joined(pieces, "token_logprobs"),
                "finishes": [piece["finish_reason"] for piece in pieces if piece["finish_reason"]],
            }
            for pieces in choices
        ],
        "usage": (usage["prompt_tokens"], usage["completion_tokens"]),
    }
