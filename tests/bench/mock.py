"""A small OpenAI-compatible server. A request's `max_tokens` can choose how it goes wrong.

python tests/bench/mock.py PORT [WORD]
"""

import asyncio
import contextlib
import itertools
import json
import operator
import os
import sys
import threading

from aiohttp import web

REFUSED, ERROR_EVENT, CUT_OFF, SHORT, NO_USAGE, HANGS, GARBLED, CRASHES = range(901, 909)
TOKENS_PER_CHUNK = 3
CHAT_TOKENS, CHAT_DRAFTS = 5, 2


def _shared(one, other):
    return len(list(itertools.takewhile(bool, map(operator.eq, one, other))))


class Mock:
    def __init__(self, key=None, word="abc"):
        """A chat's answer is `word`, `CHAT_TOKENS` times. A token is a word of a message."""
        self.key, self.word = key, word
        self.bodies, self.open, self.most_open = [], 0, 0
        self.app = web.Application()
        self.app.router.add_get("/v1/models", self._models)
        self.app.router.add_post("/v1/completions", self._complete)
        self.app.router.add_post("/v1/chat/completions", self._chat)

    async def _models(self, request):
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            return web.json_response({"error": {"message": "who are you?"}}, status=401)
        return web.json_response({"data": [{"id": "first"}, {"id": "second"}]})

    async def _complete(self, request):
        body = await request.json()
        seen = [_shared(body["prompt"], each["prompt"]) for each in self.bodies]
        self.bodies.append(body)
        if body["max_tokens"] == REFUSED:
            return web.json_response({"error": {"message": "too [busy]"}}, status=429)
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        try:
            return await self._stream(request, body["max_tokens"], max(seen, default=0))
        finally:
            self.open -= 1

    async def _chat(self, request):
        """Like a server that caches prompts, and not its answers."""
        body = await request.json()
        body["prompt"] = [word for each in body["messages"] for word in each["content"].split()]
        cached = max((_shared(body["prompt"], each["prompt"]) for each in self.bodies), default=0)
        self.bodies.append(body)
        deltas = [
            {"role": "assistant", "content": ""},
            *[{"content": f"{self.word} "}] * CHAT_TOKENS,
        ]
        usage = {
            "prompt_tokens": len(body["prompt"]),
            "completion_tokens": CHAT_TOKENS,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"accepted_prediction_tokens": CHAT_DRAFTS},
        }
        reply = web.StreamResponse()
        await reply.prepare(request)
        for event in (*({"choices": [{"delta": delta}]} for delta in deltas), {"usage": usage}):
            await reply.write(f"data: {json.dumps(event)}\n\n".encode())
            await asyncio.sleep(0.001)
        return reply

    async def _stream(self, request, tokens, cached):
        reply = web.StreamResponse()
        await reply.prepare(request)

        async def send(event):
            data = f": ping\r\n\r\ndata: {json.dumps(event)}\r\n\r\n".encode()
            await reply.write(data[:25])  # An event may arrive in pieces.
            await asyncio.sleep(0.001)
            await reply.write(data[25:])

        if tokens == CRASHES:
            os._exit(1)
        if tokens == HANGS:
            await asyncio.Event().wait()
        for _ in range(0, tokens if tokens < REFUSED else 1, TOKENS_PER_CHUNK):
            await send({"choices": [{"text": "abc"}], "usage": None})
        if tokens == ERROR_EVENT:
            await send({"error": {"message": "a worker died"}})
        elif tokens == GARBLED:
            await reply.write(b"data: {oops\n\n")
        elif tokens == CUT_OFF:
            request.transport.close()
            return reply
        elif tokens != NO_USAGE:
            usage = {"completion_tokens": 1 if tokens == SHORT else tokens}
            usage["prompt_tokens_details"] = {"cached_tokens": cached}
            await send({"choices": [], "usage": usage})
        await reply.write(b"data: [DONE]\n\n")
        return reply


@contextlib.contextmanager
def serving(**options):
    mock, loop = Mock(**options), asyncio.new_event_loop()
    runner = web.AppRunner(mock.app, handler_cancellation=True)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    mock.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield mock
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


if __name__ == "__main__":
    app = Mock(None, *sys.argv[2:]).app
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), handler_cancellation=True)
