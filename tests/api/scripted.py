"""A stand-in for the cluster that plays a script, and a real HTTP server in front of it."""

import asyncio
import contextlib
import json
import socket
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import httpx
import uvloop
from msgspec.structs import replace

from kvrelay.frontend.dialects import chat, completions
from kvrelay.frontend.dialects.base import Encoder
from kvrelay.frontend.dispatch.prompt import Listener, Prompt
from kvrelay.frontend.errors import ApiError
from kvrelay.frontend.generation import Generation
from kvrelay.frontend.http.app import create_app
from kvrelay.frontend.text.answer import Answer
from kvrelay.frontend.text.model import ServedModel
from kvrelay.protocol.sampling import Token, finish_reason
from kvrelay.runtime.http import HttpServer, listen
from kvrelay.runtime.settings import FrontendSettings
from kvrelay.state.records import RequestRecord, SubrequestRecord

CACHED_TOKENS = 1
RIVAL_IDS = (40, 41, 42)
Script = Callable[[int, int], Sequence[int]]
"""(prompt index, choice) -> the tokens to generate. They repeat if more are asked for."""


def play(prompts: Sequence[Prompt], listener: Listener, script: Script) -> Iterator[None]:
    """Generate as the cluster would, pausing after each step. Later choices go first."""
    running = []
    for index, prompt in reversed(list(enumerate(prompts))):
        scored = prompt.tokens[1:] if prompt.sampling.score_prompt else ()
        scores = [_token(prompt, token_id) for token_id in scored]
        if prompt.sampling.rank_prompt:
            scores = [replace(token, rank=token.id + 4) for token in scores]
        listener.on_prompt(index, CACHED_TOKENS, tuple(scores))
        if prompt.sampling.max_tokens:
            running += [(index, choice) for choice in reversed(range(prompt.n))]
    position = 0
    while running:
        for index, choice in list(running):
            tokens, prompt = script(index, choice), prompts[index]
            token = _token(prompt, tokens[position % len(tokens)])
            finish = finish_reason(prompt.sampling, token.id, position)
            if listener.on_token(index, choice, token, finish) or finish:
                running.remove((index, choice))
        position += 1
        yield


def chat_generation(model: ServedModel, fields: dict[str, Any]) -> Generation:
    return chat.parse(model, fields)[0]


def completion_generation(model: ServedModel, fields: dict[str, Any]) -> Generation:
    return completions.parse(model, fields)[0]


def reply(
    model: ServedModel, generation: Generation, encoder: Encoder, tokens: Sequence[int]
) -> bytes:
    """The body that these tokens become, with no server. A stream lacks its ending."""
    answer = Answer(generation, model.vocabulary, stream=encoder.stream, when_ended=lambda: None)
    list(play(generation.prompts, answer, lambda *_: tokens))
    answer.on_end(None)
    updates, _ = asyncio.run(answer.take())
    if not encoder.stream:
        return encoder.whole(updates, answer.usage)
    start = encoder.start(answer.usage)
    return start + b"".join(encoder.update(update, answer.usage) for update in updates)


def _token(prompt: Prompt, token_id: int) -> Token:
    if prompt.sampling.logprobs is None:
        return Token(token_id)
    top = tuple(zip(RIVAL_IDS, (-0.5, -0.75, float("-inf")), strict=True))
    return Token(token_id, -token_id / 4, top[: prompt.sampling.logprobs])


class ScriptedCluster:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.script: Script = lambda prompt_index, choice: [70]
        self.before_placing: Callable[[], Awaitable[None]] | None = None
        self.after_step: Callable[[], Awaitable[None]] | None = None
        self.fits: int | None = None
        self.unready: str | None = None
        self.submitted: dict[str, Sequence[Prompt]] = {}
        self.released: list[str] = []
        self.ended: dict[str, ApiError | None] = {}
        self.steps = 0
        self._running: dict[str, tuple[asyncio.Task[None], Listener]] = {}

    @property
    def last_prompts(self) -> Sequence[Prompt]:
        return list(self.submitted.values())[-1]

    async def submit(
        self, request_id: str, prompts: Sequence[Prompt], listener: Listener, traceparent: str = ""
    ) -> None:
        self.submitted[request_id] = prompts
        if self.before_placing:
            await self.before_placing()
        task = asyncio.create_task(self._run(request_id, prompts, listener))
        self._running[request_id] = task, listener

    async def _run(
        self, request_id: str, prompts: Sequence[Prompt], listener: Listener, traceparent: str = ""
    ) -> None:
        error = None
        try:
            for _ in play(prompts, listener, self.script):
                self.steps += 1
                await (self.after_step() if self.after_step else asyncio.sleep(0))
        except ApiError as raised:
            error = raised
        self.ended[request_id] = error
        listener.on_end(error)

    def release(self, request_id: str) -> None:
        if request_id in self._running:
            self._running.pop(request_id)[0].cancel()
        self.released.append(request_id)

    def max_tokens_that_fit(self, prompt_len: int) -> int | None:
        return self.fits

    def longest_context(self) -> int | None:
        return None

    def fingerprint(self, request_id: str) -> str | None:
        return "scripted"

    async def describe(self, request_id: str) -> RequestRecord | None:
        if request_id not in self.submitted:
            return None
        subrequest = SubrequestRecord(0, str(2**62), 1, "decoding", None, "p0", "d0")
        return RequestRecord(request_id, "decoding", (subrequest,))

    async def abort(self, request_id: str) -> RequestRecord | None:
        if request_id in self._running:
            task, listener = self._running.pop(request_id)
            task.cancel()
            listener.on_end(ApiError(409, "The request was aborted.", code="aborted"))
        return await self.describe(request_id)

    def workers(self) -> list[dict[str, Any]]:
        return [{"id": "p0", "role": "prefill"}]

    def not_ready(self) -> str | None:
        return self.unready

    def metrics(self) -> bytes:
        return b"kvrelay_up 1\n"


@dataclass
class Server:
    cluster: ScriptedCluster
    http: httpx.Client
    port: int

    def complete(self, **fields: Any) -> httpx.Response:
        return self.http.post("/v1/completions", json={"prompt": "Hello"} | fields)

    def chat(self, **fields: Any) -> httpx.Response:
        messages = [{"role": "user", "content": "Hello"}]
        return self.http.post("/v1/chat/completions", json={"messages": messages} | fields)

    def send_and_never_read(self, **fields: Any) -> socket.socket:
        body = json.dumps({"prompt": "Hello"} | fields).encode()
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", self.port))
        head = b"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n"
        connection.sendall(head % len(body) + body)
        return connection


@contextlib.contextmanager
def serve(model: ServedModel, **settings: Any) -> Iterator[Server]:
    cluster: Any = ScriptedCluster()
    app = create_app(FrontendSettings(**settings), model, cluster)
    server, loop = HttpServer(app, listen("127.0.0.1", 0)), uvloop.new_event_loop()

    def run() -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(server.run())

    thread, port = threading.Thread(target=run, daemon=True), server.port
    thread.start()
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as http:
            yield Server(cluster, http, port)
    finally:
        loop.call_soon_threadsafe(server.finish)
        thread.join(30)


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.002)


async def forever() -> None:
    await asyncio.Event().wait()


def events(response: httpx.Response) -> list[dict[str, Any]]:
    """A stream's events. It must end with the only [DONE]."""
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    *lines, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert all(line.startswith("data: ") for line in lines)
    return [json.loads(line.removeprefix("data: ")) for line in lines]
