"""Seeded streams and sessions, and clients that repeat them and compare the answers."""

import contextlib
import itertools
import random
import threading
from collections import defaultdict
from dataclasses import dataclass

from harness.streams import Stream
from harness.waiting import wait_until
from tests.chaos.workload import make_requests

_STREAMS, _LONG_STREAMS, _SESSIONS, _PIECES = 40, 4, 6, 4
_WORDS = "the user asks a question and one worker writes an answer Hello world! Café 日本語"


@dataclass(eq=False)
class StreamScript:
    path: str
    body: dict

    def run(self, balancer, cache_salt):
        return _answer(balancer, self.path, self.body | {"cache_salt": cache_salt})


@dataclass(eq=False)
class SessionScript:
    """Each piece goes to the next frontend, so old and new ones take up each other's sessions."""

    pieces: list[dict]

    def run(self, balancer, cache_salt):
        return self.finish(balancer, *self.begin(balancer))

    def begin(self, balancer):
        """Make the session and send half of its pieces. Return its path and their answers."""
        with balancer.frontend() as frontend:
            created = frontend.http.post("/v1/sessions", json={}).raise_for_status().json()
        path, pieces = f"/v1/sessions/{created['id']}", self.pieces[: _PIECES // 2]
        return path, [_answer(balancer, f"{path}/input", piece) for piece in pieces]

    def finish(self, balancer, path, answers):
        """Send the rest. Return every answer, and the tokens that the session holds."""
        rest = [_answer(balancer, f"{path}/input", each) for each in self.pieces[len(answers) :]]
        with balancer.frontend() as frontend:
            return answers + rest, frontend.http.get(path).raise_for_status().json()["token_ids"]


def make_scripts(seed):
    """Return the streams and the sessions. Every one of them asks for logprobs."""
    rng = random.Random(f"upgrade {seed}")

    def completion(words, max_tokens):
        prompt = " ".join(rng.choices(_WORDS.split(), k=words))
        sampling = {"seed": rng.randrange(2**31), "logprobs": 1, "ignore_eos": True}
        return {"prompt": prompt, "max_tokens": max_tokens, **sampling}

    chat = {"logprobs": True, "top_logprobs": 1}
    streams = [
        StreamScript(each.path, each.body | (chat if "messages" in each.body else {"logprobs": 1}))
        for each in make_requests(_STREAMS, seed, for_any_release=True)
    ]
    # Long enough to be open when a worker drains.
    streams += [StreamScript("/v1/completions", completion(40, 1500)) for _ in range(_LONG_STREAMS)]
    sessions = [
        SessionScript([completion(rng.choice((2, 40)), 30) for _ in range(_PIECES)])
        for _ in range(_SESSIONS)
    ]
    return streams, sessions


def _answer(balancer, path, body):
    """Each choice's text, tokens, logprobs and end. Fields that a release may add are left out."""
    with balancer.frontend() as frontend:
        stream = Stream(frontend, path, **body)
    with stream:
        *events, last = stream.read().events
    assert not stream.errors and last == "[DONE]", stream.errors or "the stream was cut short"
    choices = defaultdict(lambda: defaultdict(list))
    for part in (choice for event in events for choice in event["choices"]):
        choice, logprobs = choices[part["index"]], part["logprobs"] or {}
        choice["text"] += part.get("text") or part.get("delta", {}).get("content") or ""
        choice["ends"] += filter(None, [part["finish_reason"]])
        for name in ("tokens", "token_logprobs", "top_logprobs", "content"):
            choice[name] += logprobs.get(name) or []
    generated = events[-1]["usage"]["completion_tokens"]
    if len(choices) == 1 and generated > 1:
        balancer.decoded_request_ids.append(stream.id)
    return choices, generated


class Traffic(contextlib.AbstractContextManager):
    """Runs the scripts over and over, `clients` at a time, until the block is left."""

    def __init__(self, balancer, reference, clients, seed):
        """`reference` has the right answer for each script."""
        self._balancer, self._reference = balancer, reference
        scripts = random.Random(seed).sample(list(reference), len(reference))
        self._scripts = enumerate(itertools.cycle(scripts))
        self._lock, self._enough = threading.Lock(), threading.Event()
        self.answers, self.failures, self.differences = 0, [], []
        self._threads = [threading.Thread(target=self._work, daemon=True) for _ in range(clients)]
        for thread in self._threads:
            thread.start()

    def wait_for_answers(self, count):
        goal = self.answers + count
        wait_until(lambda: self.answers >= goal, f"{count} more answers")

    def __exit__(self, kind, *error):
        self._enough.set()
        for thread in self._threads if kind is None else ():
            thread.join()

    def _work(self):
        while not self._enough.is_set():
            with self._lock:
                number, script = next(self._scripts)
            try:
                # A new salt, so that the whole prompt is computed and its blocks are handed over.
                if script.run(self._balancer, f"run {number}") != self._reference[script]:
                    self.differences.append(f"another answer to {script!r:.300}")
            except Exception as error:  # Whatever it is, a client has gone without its answer.
                self.failures.append(f"{error!r:.300} from {script!r:.300}")
            with self._lock:
                self.answers += 1
