"""`kvrelay up` with both workers on one GPU, over HTTP. Each is killed, and its memory counted."""

import math
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import psutil
import torch

from benchmarks.gpu_check.servers import (
    PATIENCE_S,
    Server,
    chat,
    config_of,
    kvrelay_up,
    serving,
    write_model,
)
from benchmarks.gpu_check.targets import FREED, named
from harness.cluster import frozen, has_ended
from harness.gpu.rig import Checks, Rig, Skipped, random_prompt
from harness.streams import Stream, answer_of
from harness.waiting import wait_until
from kvrelay.models.config import read_config
from kvrelay.models.groups import kv_layout
from kvrelay.models.table import WHOLE
from kvrelay.runtime.settings import EngineSettings

_LEAST_GPU_BYTES = 60 * 10**9
_WATCH_S = 10
"""Memory that is not free by then is taken never to be."""


def checks(rig: Rig) -> Checks:
    if not rig.rehearsal and torch.cuda.mem_get_info(rig.device)[1] < _LEAST_GPU_BYTES:
        raise Skipped("this GPU cannot hold two workers of the 8B shape")
    with ExitStack() as stack:
        cluster = Cluster(rig)
        yield "starts", partial(cluster.start, stack)
        if not cluster.server:
            raise Skipped("the cluster did not start")
        # In this order, prefill then writes to a peer that is not its first: see handoff.py.
        for role in ("prefill", "decode"):
            yield f"{role} is killed", partial(cluster.kill, role)
        yield "a long prompt", cluster.long_prompt
        yield "under load", lambda: chat(rig, cluster.server)[1]


class Cluster:
    def __init__(self, rig: Rig) -> None:
        self.server: Server | None = None
        self._rig, self._model, self._prompts = rig, write_model(rig), 0
        spec, block_size = read_config(self._model).spec, EngineSettings().block_size
        self._layout = kv_layout(spec, torch.bfloat16, block_size, WHOLE)
        self._pools: dict[int, int] = {}
        """Each worker's bytes, by its pid."""
        self._used_before_bytes = self._used_bytes()

    def start(self, stack: ExitStack) -> str:
        command = kvrelay_up(
            self._rig, disaggregate="always", return_kv="always", pool_wait_s=PATIENCE_S
        )
        self.server = stack.enter_context(serving(command, self._model))
        self._front = self.server.endpoint
        blocks = {role: worker["blocks"]["total"] for role, worker in self._workers().items()}
        return f"ready in {self.server.ready_s:.0f} s, with KV blocks {blocks}"

    def long_prompt(self) -> str:
        request = self._request(self._rig.pick(8000, 20), max_tokens=2)
        started_s = time.perf_counter()
        self._front.complete(**request)
        took_s = time.perf_counter() - started_s
        (link, *_) = wait_until(lambda: self._worker("prefill")["links"], "a link's figures")
        return (
            f"{len(request['prompt'])} tokens in and 2 out take {took_s:.3f} s; handoffs go over "
            f"{link['transport']} at {link['bytes_per_s'] / 1e9:.1f} GB/s"
        )

    def kill(self, role: str) -> str:
        """A stream is open meanwhile, and a conversation has had each worker write to the other."""
        request = self._request(*self._rig.pick((1000, 200), (14, 6)))
        first_turn = self._front.complete(**request, return_token_ids=True)
        next_turn = [*request["prompt"], *first_turn["choices"][0]["token_ids"], 1]
        usage = self._front.complete(**request | {"prompt": next_turn, "max_tokens": 2})["usage"]
        returned = usage["prompt_tokens_details"]["cached_tokens"] > len(request["prompt"])
        victim = self._workers()[role]

        with Stream(self._front, **request) as stream, ThreadPoolExecutor(1) as reader:
            stream.read(1)
            pause_s = reader.submit(_longest_pause_s, stream)
            freed_s = self._rig.figures[named(role, FREED)] = self._kill_and_watch(victim)
            replacement = self._worker(role, but=victim["id"])
            pause_s.result()
            resumed = stream.answer()
        expected = answer_of(first_turn)
        before, after = victim["blocks"]["total"], replacement["blocks"]["total"]
        found = (
            f"its replacement has {after} KV blocks of its {before}; "
            f"an open stream paused for {pause_s.result():.1f} s"
        )
        if not returned:
            found += "; decode had returned no block, and so had not mapped prefill's pool"
        assert freed_s < math.inf, f"its memory was not free after {_WATCH_S} s; {found}"
        assert after == before, found
        assert resumed == expected, "the open stream's answer changed"
        assert answer_of(self._front.complete(**request)) == expected, "a new answer differs"
        return f"its memory was free in {freed_s:.2f} s, and answers were the same; {found}"

    def _kill_and_watch(self, victim: dict[str, Any]) -> float:
        """Two workers hold equal shares, so half must go. A pool that stayed would be far more
        than the allowance. `up` is stopped meanwhile, so that no replacement spoils the count."""
        held_bytes = self._used_bytes() - self._used_before_bytes
        left_bytes = self._used_before_bytes + held_bytes / 2 + self._pools[victim["pid"]] / 4
        with frozen([self.server.process.pid]):
            os.kill(victim["pid"], signal.SIGKILL)
            killed_s = time.perf_counter()
            with suppress(TimeoutError):
                wait_until(lambda: self._used_bytes() <= left_bytes, "memory", _WATCH_S)
                return time.perf_counter() - killed_s
        return math.inf

    def _used_bytes(self) -> int:
        """On the whole GPU. A rehearsal counts the pools of the workers that live."""
        if not self._rig.rehearsal:
            free_bytes, total_bytes = torch.cuda.mem_get_info(self._rig.device)
            return total_bytes - free_bytes
        used_bytes = 0
        for pid, pool_bytes in self._pools.items():
            with suppress(psutil.NoSuchProcess):
                used_bytes += 0 if has_ended(psutil.Process(pid)) else pool_bytes
        return used_bytes

    def _workers(self) -> dict[str, dict[str, Any]]:
        return {role: self._worker(role) for role in ("prefill", "decode")}

    def _worker(self, role: str, but: str = "") -> dict[str, Any]:
        def ready() -> list[dict[str, Any]]:
            assert self.server.process.poll() is None, "the cluster has exited: see the log"
            return [
                w for w in self._front.workers(role) if w["state"] == "ready" and w["id"] != but
            ]

        (worker,) = wait_until(ready, f"a {role} worker", PATIENCE_S)
        self._pools[worker["pid"]] = worker["blocks"]["total"] * self._layout.block_bytes
        return worker

    def _request(self, tokens_in: int, max_tokens: int) -> dict[str, Any]:
        """Its prompt is in no cache."""
        self._prompts += 1
        prompt = random_prompt(tokens_in, config_of(self._rig)["vocab_size"] - 1, self._prompts)
        sampling = {"seed": 1, "ignore_eos": True, "logprobs": 0}
        return {"prompt": list(prompt), "max_tokens": max_tokens} | sampling


def _longest_pause_s(stream: Stream) -> float:
    longest_s = 0.0
    while stream.events[-1] != "[DONE]" and not stream.errors:
        started_s, count = time.perf_counter(), len(stream.events)
        assert len(stream.read(1).events) > count, "the stream broke off"
        longest_s = max(longest_s, time.perf_counter() - started_s)
    return longest_s
