"""Streams completions from one server and notes when each chunk arrives.

The client often shares its cores with the server, so a token costs one decode and one append.
"""

import contextlib
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field

import aiohttp
import msgspec

from kvrelay.bench.prompts import ChatRequest, Request
from kvrelay.bench.settings import MeasureSettings
from kvrelay.runtime.errors import StartupError

_CONNECT_TIMEOUT_S = 30
_CAUSE_CHARACTERS = 300
_FAILURES = (aiohttp.ClientError, OSError, ValueError, msgspec.MsgspecError)


@dataclass(slots=True)
class Stream:
    """One request, as far as it has got. Times are those of `time.perf_counter`."""

    sent_s: float
    chunks_s: list[float] = field(default_factory=list)
    pause_s: float = 0.0
    """The longest gap between two chunks."""
    prompt_tokens: int = 0
    output_tokens: int = 0
    """From the server's usage, since a chunk may hold several tokens or none."""
    cached_tokens: int | None = None
    drafted_tokens: int | None = None
    """Those of the output that were drafts, if the server says."""
    chat: ChatRequest | None = None
    answer: str = ""
    """The text of a chat's."""
    error: str | None = None
    ended_s: float | None = None
    """Stays None if we cancel the request."""

    @property
    def succeeded(self) -> bool:
        return self.ended_s is not None and self.error is None

    @property
    def ttft_s(self) -> float:
        return self.chunks_s[0] - self.sent_s


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Drafts(msgspec.Struct):
    accepted_prediction_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Drafts | None = None


class _Delta(msgspec.Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _ChatChoice(msgspec.Struct):
    delta: _Delta | None = None


class _Chunk(msgspec.Struct):
    choices: list[msgspec.Raw] | None = None
    usage: _Usage | None = None
    error: object = None


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_Model]


class _Refusal(ValueError):
    """The server answered, but not with what was asked for."""


_decode_chunk = msgspec.json.Decoder(_Chunk).decode
_decode_chat_choice = msgspec.json.Decoder(_ChatChoice).decode


class Client:
    def __init__(self, http: aiohttp.ClientSession, url: str, settings: MeasureSettings) -> None:
        self._http, self._url, self._settings = http, url, settings
        self.model = settings.model
        self.streams: list[Stream] = []
        """Every request sent, the open ones too."""
        self.on_end: Callable[[], None] = lambda: None

    def aside(self) -> "Client":
        """A client of the same server, for requests that are no part of the measurement."""
        other = Client(self._http, self._url, self._settings)
        other.model = self.model
        return other

    async def find_model(self) -> str:
        if self.model is None:
            try:
                async with self._http.get(f"{self._url}/v1/models") as reply:
                    await _check_status(reply)
                    models = msgspec.json.decode(await reply.read(), type=_Models).data
                if not models:
                    raise _Refusal("it lists none; give --model")
            except _FAILURES as error:
                raise StartupError(f"cannot list its models: {self._cause(error)}") from None
            self.model = models[0].id
        return self.model

    async def send(self, request: Request | ChatRequest) -> Stream:
        """A failure is not raised: it becomes the stream's `error`."""
        body: dict[str, object] = {
            "model": self.model,
            "max_tokens": request.output_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if isinstance(request, ChatRequest):
            body["messages"] = [{"role": role, "content": text} for role, text in request.messages]
            route, stream = "chat/completions", Stream(0, chat=request)
        else:
            body |= {"prompt": request.prompt, "ignore_eos": True}
            route, stream = "completions", Stream(0, prompt_tokens=len(request.prompt))
        data = aiohttp.BytesPayload(msgspec.json.encode(body), content_type="application/json")
        stream.sent_s = time.perf_counter()
        self.streams.append(stream)
        try:
            async with self._http.post(f"{self._url}/v1/{route}", data=data) as reply:
                await _check_status(reply)
                usage = await _read(reply.content, stream)
            _count(stream, usage, request.output_tokens)
        except _FAILURES as error:
            stream.error = self._cause(error)
        stream.ended_s = time.perf_counter()
        self.on_end()
        return stream

    def _cause(self, error: Exception) -> str:
        if isinstance(error, TimeoutError) and not str(error):
            return f"no complete answer within {self._settings.timeout_s:g} s (--timeout-s)"
        text = str(error) or type(error).__name__
        if isinstance(error, msgspec.MsgspecError):
            text = f"the reply is not in OpenAI's format: {text}"
        return "".join(c for c in " ".join(text.split()) if c.isprintable())[:_CAUSE_CHARACTERS]


@contextlib.asynccontextmanager
async def connect(url: str, settings: MeasureSettings) -> AsyncIterator[Client]:
    """Each request has a connection of its own, so none waits for another and cancelling shows."""
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(total=settings.timeout_s, sock_connect=_CONNECT_TIMEOUT_S),
        headers={"Authorization": f"Bearer {settings.api_key[0]}"} if settings.api_key else None,
    ) as http:
        yield Client(http, url, settings)


async def _read(content: aiohttp.StreamReader, stream: Stream) -> _Usage | None:
    usage, rest, chunks_s = None, b"", stream.chunks_s
    while data := await content.readany():
        now_s = time.perf_counter()
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            if line.startswith((b"data: {", b"data:{")):
                chunk = _decode_chunk(line[5:])
                if chunk.error:
                    raise _Refusal(f"error in mid-stream: {_message(line[5:])}")
                usage = chunk.usage or usage
                if chunk.choices and (not stream.chat or _take_text(chunk.choices[0], stream)):
                    if chunks_s and now_s - chunks_s[-1] > stream.pause_s:
                        stream.pause_s = now_s - chunks_s[-1]
                    chunks_s.append(now_s)
            elif line.startswith(b"error:"):  # Older llama.cpp.
                raise _Refusal(f"error in mid-stream: {_message(line[6:])}")
    return usage


def _take_text(choice: msgspec.Raw, stream: Stream) -> bool:
    """False for a chunk with no token: a server may send the role before it has computed any."""
    delta = _decode_chat_choice(choice).delta or _Delta()
    stream.answer += delta.content or ""
    return bool(delta.content or delta.reasoning or delta.reasoning_content)


def _count(stream: Stream, usage: _Usage | None, asked_tokens: int) -> None:
    if not stream.chunks_s:
        raise _Refusal("the reply held no streamed token")
    if usage is None or usage.completion_tokens is None:
        raise _Refusal("the stream ended without usage, which stream_options asked for")
    if stream.chat:
        if not usage.prompt_tokens:
            raise _Refusal("the usage has no prompt_tokens")
        stream.prompt_tokens = usage.prompt_tokens
    elif usage.completion_tokens != asked_tokens:
        raise _Refusal("the answer's length was not max_tokens; the server must honour ignore_eos")
    stream.output_tokens = usage.completion_tokens
    if usage.prompt_tokens_details:
        stream.cached_tokens = usage.prompt_tokens_details.cached_tokens
    if usage.completion_tokens_details:
        stream.drafted_tokens = usage.completion_tokens_details.accepted_prediction_tokens


async def _check_status(reply: aiohttp.ClientResponse) -> None:
    if reply.status != 200:
        hint = " (check --api-key)" if reply.status in (401, 403) else ""
        raise _Refusal(f"HTTP {reply.status}{hint}: {_message(await reply.read())}")


def _message(body: bytes) -> str:
    with contextlib.suppress(msgspec.DecodeError, ValueError, AttributeError, KeyError, TypeError):
        fields = msgspec.json.decode(body)
        return str(fields.get("error", fields)["message"])
    return body.decode(errors="replace")
