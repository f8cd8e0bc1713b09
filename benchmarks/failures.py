"""Time start-up and the recovery from failures, and weigh an idle cluster, at default settings.

python -m benchmarks.failures [--model M] [--repeats 3]
"""

import argparse
import itertools
import os
import signal
import statistics
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from harness.checkpoints import write_tiny_checkpoint
from harness.cluster import Cluster, Endpoint, Service
from harness.redis_server import LocalRedis
from harness.requests import ANY, CONTEXT, ENDLESS, NAN_TOKEN, prompt
from harness.streams import Stream
from harness.waiting import wait_until
from kvrelay.loading.checkpoint import locate
from kvrelay.runtime.settings import DEFAULT_MODEL

IDLE_S = 5.0
BLOCK_SIZE = 16
WARM_UP_TOKENS, PROMPT_TOKENS = 1024, 64
TOKENS_BEFORE, TOKENS_AFTER = 16, 4


def show(what: str, seconds: Sequence[float]) -> None:
    print(f"{what}: median {statistics.median(seconds):.2f} s, worst {max(seconds):.2f} s")


def idle_cpu(front: Endpoint) -> None:
    up = psutil.Process(front.service.pid)
    processes = [up, *up.children(recursive=True)]

    def used_s() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    front.wait_until_idle()
    before_s = used_s()
    time.sleep(IDLE_S)
    share = (used_s() - before_s) / IDLE_S
    print(f"idle CPU of all {len(processes)} processes: {share:.1%} of a core")


def memory(front: Endpoint) -> None:
    """Call after one prompt. The pool takes memory only for the blocks that have been used."""
    block_bytes = front.workers("decode")[0]["kv_bytes_received"] // (WARM_UP_TOKENS // BLOCK_SIZE)
    for worker in sorted(front.workers(), key=lambda worker: worker["role"]):
        process = psutil.Process(worker["pid"])
        resident = process.memory_info().rss
        weight_bytes = sum(m.rss for m in process.memory_maps() if "kvrelay-weights" in m.path)
        pool = worker["blocks"]["cached"] * block_bytes
        print(
            f"memory of {worker['role']} beyond weights and KV pool: "
            f"{(resident - weight_bytes - pool) / 1e6:.0f} MB "
            f"(RSS {resident / 1e6:.0f}, weights {weight_bytes / 1e6:.0f}, KV {pool / 1e6:.0f})"
        )


def lose_decode(front: Endpoint, number: signal.Signals) -> tuple[float, float]:
    """Return how long the worker stayed listed, and the longest pause of its stream."""
    front.wait_for_pools(prefill=1, decode=2)
    with Stream(front, prompt=prompt(PROMPT_TOKENS), max_tokens=1500, ignore_eos=True) as stream:
        stream.read(TOKENS_BEFORE)
        worker_id = front.record(stream.id)["subrequests"][0]["decode"]
        pid = next(worker["pid"] for worker in front.workers() if worker["id"] == worker_id)
        os.kill(pid, number)
        struck_s = time.monotonic()
        with ThreadPoolExecutor() as threads:

            def missed_s() -> float:
                wait_until(lambda: all(w["pid"] != pid for w in front.workers()), "it to be missed")
                return time.monotonic()

            missed = threads.submit(missed_s)
            # Tokens that were on their way come first, so read on until after the notice.
            heard_s, after = [struck_s], 0
            while after < TOKENS_AFTER:
                stream.read(1)
                heard_s.append(time.monotonic())
                after += missed.done()
        assert not stream.errors and front.record(stream.id)["subrequests"][0]["attempt"] > 1
    if number == signal.SIGSTOP:
        os.kill(pid, signal.SIGCONT)
    return missed.result() - struck_s, max(b - a for a, b in itertools.pairwise(heard_s))


def fail_one_prompt(front: Endpoint, decode: Service) -> tuple[float, float]:
    """Return the time until the client has its error, and until no sibling runs.

    Both count from the request's start, so they include computing the prompt that fails.
    """
    prompts = [*(prompt(10) for _ in range(7)), [*prompt(2000), NAN_TOKEN]]
    front.wait_until_idle()
    sent_s = time.monotonic()
    with Stream(front, prompt=prompts, **ENDLESS) as stream:
        (error,) = stream.read().errors
    told_s = time.monotonic()
    assert error["code"] == "generation_failed" and len(stream.events) > len(prompts)
    # A worker's own metrics are current, while /workers is as old as the last heartbeat.
    wait_until(lambda: not decode.metric("kvrelay_running"), "the siblings to stop")
    return told_s - sent_s, time.monotonic() - sent_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    repeats = range(options.repeats)
    locate(options.model, None, weights=True)  # The download is no part of the start-up.

    with tempfile.TemporaryDirectory(prefix="kvrelay-") as folder:
        print(f"kvrelay up --model {options.model}")
        with Cluster(folder, model=options.model) as cluster:
            started_s = time.monotonic()
            front = cluster.up()
            print(f"start to ready: {time.monotonic() - started_s:.1f} s")
            front.complete(prompt=prompt(WARM_UP_TOKENS), max_tokens=32, ignore_eos=True)
            idle_cpu(front)
            memory(front)

        print(f"\nwith --decode 2, and a stream with a prompt of {PROMPT_TOKENS} tokens")
        with Cluster(folder, model=options.model) as cluster:
            front = cluster.up(decode=2)
            for name, number in (("freeze", signal.SIGSTOP), ("kill", signal.SIGKILL)):
                missed_s, pauses_s = zip(
                    *(lose_decode(front, number) for _ in repeats), strict=True
                )
                show(f"time to notice a {name}", missed_s)
                show(f"pause of the stream after a {name}", pauses_s)

        print("\na tiny model, and 8 prompts of which one gives NaN logits")
        tiny = write_tiny_checkpoint(
            Path(folder, "tiny"), nan_token=NAN_TOKEN, max_position_embeddings=CONTEXT
        )
        with LocalRedis() as redis, Cluster(folder, model=tiny, redis_url=redis.url) as cluster:
            _, decode = cluster.start("prefill"), cluster.start("decode")
            front = cluster.frontend()
            front.wait_for_pools(prefill=1, decode=1)
            # Else the workers would still be pairing when the first prompt fails.
            front.complete(prompt=[prompt(10), prompt(2000)], max_tokens=32, **ANY)
            told_s, freed_s = zip(*(fail_one_prompt(front, decode) for _ in repeats), strict=True)
            show("from the request to its error", told_s)
            show("from the request until no sibling runs", freed_s)


if __name__ == "__main__":
    main()
