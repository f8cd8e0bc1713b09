"""A model's folder with no weights, a server's process on it, and clients over HTTP."""

import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import psutil
import uvloop
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from harness.cluster import KVRELAY, Endpoint, flags
from harness.gpu.rig import LLAMA_3_8B, TINY, Rig
from harness.ports import free_port
from harness.waiting import wait_until
from kvrelay.bench import summary
from kvrelay.bench.arrivals import closed_loop
from kvrelay.bench.client import Stream, connect
from kvrelay.bench.prompts import Prompts
from kvrelay.bench.settings import MeasureSettings

PATIENCE_S = 3600
"""A part's own limit ends a wait sooner."""
_QUIET_PEER = {
    "DO_NOT_TRACK": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
_END = "<|end|>"


def config_of(rig: Rig) -> dict[str, Any]:
    """With what other servers need of a config. The tiny one's vocabulary has room for bytes."""
    config = rig.pick(LLAMA_3_8B, TINY | {"vocab_size": 320})
    return config | {
        "architectures": ["LlamaForCausalLM"],
        "torch_dtype": "bfloat16",
        "bos_token_id": config["vocab_size"] - 1,
        "eos_token_id": config["vocab_size"] - 1,
    }


def write_model(rig: Rig) -> Path:
    """Every token has a text, so that each server detokenizes as it would with a real model."""
    config, folder = config_of(rig), Path(tempfile.mkdtemp(dir=rig.folder))
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces += [f"Ġw{number}" for number in range(len(pieces), config["vocab_size"] - 1)]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([_END])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _END}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def kvrelay_up(rig: Rig, **options: Any) -> list[str]:
    """Random weights repeat themselves, which would flatter drafts, so those are off."""
    rehearsed = {"backend": "triton", "enforce_eager": True, "kv_blocks": 32, "max_num_seqs": 2}
    # Workers that interpret kernels on a busy CPU can be silent for seconds.
    options |= rig.pick({}, rehearsed | {"heartbeat_timeout_s": 4})
    options |= {"device": str(rig.device), "load_format": "dummy", "deterministic": True}
    options |= {"speculation": "off"}
    return [*KVRELAY, "up", "--model", "{model}", "--port", "{port}", *flags(**options)]


@dataclass(frozen=True)
class Server:
    process: psutil.Process
    endpoint: Endpoint
    ready_s: float
    """How long it took to answer its first request."""


@contextmanager
def serving(command: Sequence[str], model: Path) -> Iterator[Server]:
    """Its output goes to the part's log. Afterwards none of its processes is left."""
    port, started_s = free_port(), time.monotonic()
    words = [word.replace("{model}", str(model)).replace("{port}", str(port)) for word in command]
    process = psutil.Popen(words, stdin=subprocess.DEVNULL, env=_QUIET_PEER | dict(os.environ))
    endpoint = Endpoint(port)

    def answers() -> bool:
        assert process.poll() is None, f"the server exited with {process.returncode}: see the log"
        with suppress(httpx.TransportError):
            if (listed := endpoint.http.get("/v1/models")).status_code == 200:
                body = {"model": listed.json()["data"][0]["id"], "prompt": [1], "max_tokens": 1}
                reply = endpoint.http.post("/v1/completions", json=body)
                assert not reply.is_client_error, f"the server refuses a request: {reply.text}"
                return reply.status_code == 200
            assert not listed.is_client_error, f"the server lists no model: {listed.text}"
        return False

    try:
        wait_until(answers, "the server's first answer", PATIENCE_S)
        yield Server(process, endpoint, time.monotonic() - started_s)
    finally:
        _end(process)


def _end(process: psutil.Popen) -> None:
    family = [process]
    with suppress(psutil.NoSuchProcess):
        family += process.children(recursive=True)
        process.send_signal(signal.SIGINT)
    with suppress(psutil.TimeoutExpired):
        process.wait(10)
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


def chat(rig: Rig, server: Server) -> tuple[float, str]:
    """The in-process check's workload, after a warm-up. Return tokens per second, and in words."""
    clients, rounds, tokens_in, tokens_out = rig.pick((256, 3, 226, 204), (2, 1, 3, 2))
    prompts = Prompts(config_of(rig)["vocab_size"] - 1, seed="gpu-check")

    async def measure() -> tuple[list[Stream], float]:
        async with connect(server.endpoint.url, MeasureSettings()) as client:
            await client.find_model()
            warm_up = [[prompts.request(tokens_in, rig.pick(16, 1))] for _ in range(clients)]
            await closed_loop(client, warm_up)
            queues = [
                [prompts.request(tokens_in, tokens_out) for _ in range(rounds)]
                for _ in range(clients)
            ]
            started_s, used_s = time.perf_counter(), time.thread_time()
            streams = await closed_loop(client, queues)
            return streams, (time.thread_time() - used_s) / (time.perf_counter() - started_s)

    # A client that fills its core is the limit, and makes any two servers look alike.
    streams, busy = uvloop.run(measure())
    errors = [stream.error for stream in streams if stream.error]
    assert not errors, f"{len(errors)} of {len(streams)} requests failed: {errors[0]}"
    rate = summary.output_tok_s(streams)
    return rate, (
        f"{clients} clients, {tokens_in} tokens in and {tokens_out} out: {rate:,.0f} output "
        f"tokens/s, median TTFT {summary.median(summary.ttfts_ms(streams)):.0f} ms, p99 gap "
        f"{summary.percentile(summary.gaps_ms(streams), 99) or 0:.0f} ms; "
        f"the client used {busy:.0%} of a core"
    )
