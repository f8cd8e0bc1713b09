"""Kill a frontend under background streams, and time how soon they go on from another.

python -m benchmarks.takeover [--streams 50] [--tokens 400] [--model M]

A stream's time to resume runs from the kill to the end of its longest silence after it.
"""

import argparse
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

from harness.background import Follower
from harness.checkpoints import write_tiny_checkpoint
from harness.cluster import Cluster, Endpoint
from harness.redis_server import LocalRedis
from harness.waiting import wait_until

EVENTS_BEFORE = 12
"""Every stream has had this many, and so some tokens, when the frontend is killed."""


def followers(count: int, tokens: int, first: Endpoint, other: Endpoint) -> list[Follower]:
    body = {"max_output_tokens": tokens, "ignore_eos": True}
    ports = first.service.port, other.service.port
    return [Follower(body | {"input": f"Tell story {i}.", "seed": i}, *ports) for i in range(count)]


def resumed_after_s(stream: Follower, killed_s: float) -> float:
    times_s = [killed_s, *(at_s for at_s in stream.arrivals_s if at_s > killed_s)]
    _, end_s = max(pairwise(times_s), key=lambda gap: gap[1] - gap[0], default=(0, killed_s))
    return end_s - killed_s


def measure(cluster: Cluster, count: int, tokens: int) -> bool:
    for role in ("prefill", "decode"):
        cluster.start(role, threads=None, kv_blocks=count * (tokens // 16 + 8))
    doomed, other = cluster.frontend(), cluster.frontend()
    for frontend in (doomed, other):
        frontend.wait_for_pools(prefill=1, decode=1)
    with ThreadPoolExecutor(count) as threads:
        calm = list(threads.map(Follower.run, followers(count, tokens, doomed, other)))
        streams = followers(count, tokens, doomed, other)
        running = threads.map(Follower.run, streams)
        wait_until(lambda: all(len(each.events) >= EVENTS_BEFORE for each in streams), "tokens")
        killed_s = time.monotonic()
        doomed.service.kill()
        list(running)
    taken = int(other.metric("kvrelay_takeovers_total"))
    same = sum(one.essence() == two.essence() for one, two in zip(calm, streams, strict=True))
    seconds = [resumed_after_s(each, killed_s) for each in streams]
    print(f"taken over: {taken} of {count}" + ("; raise --tokens" if taken < count else ""))
    print(f"time to resume: median {statistics.median(seconds):.2f} s, worst {max(seconds):.2f} s")
    print(f"identical to an undisturbed run: {same} of {count}")
    return same == taken == count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=50)
    parser.add_argument("--tokens", type=int, default=400, help="in each answer")
    parser.add_argument("--model", help="a name or a folder (a tiny random model)")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, LocalRedis() as redis:
        model = options.model or write_tiny_checkpoint(Path(folder) / "model")
        with Cluster(folder, model=model, redis_url=redis.url) as cluster:
            sys.exit(0 if measure(cluster, options.streams, options.tokens) else 1)


if __name__ == "__main__":
    main()
