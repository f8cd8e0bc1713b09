"""Measure how a cluster is shared: between two tenants who both want it all, and among 160 clients.

python -m benchmarks.shares [--model M] [--weights 3 1] [--seconds 30] [--clients 160]

One tenant sends single streams, and the other requests of several prompts and choices. The status
is 1 if a figure misses its target.
"""

import argparse
import asyncio
import itertools
import random
import secrets
import tempfile
import time
from pathlib import Path
from typing import Any

import aiohttp

from harness.cluster import Cluster, Endpoint
from kvrelay.runtime.settings import DEFAULT_MODEL

SEATS = 64
PROMPT_TOKENS, ANSWER_TOKENS = 40, 128
WARM_UP_S = 10.0
TOLERANCE, LONGEST_GAP_S = 0.1, 1.0
KEYS = {name: secrets.token_hex() for name in ("singles", "batches")}


def connect(front: Endpoint) -> aiohttp.ClientSession:
    timeout = aiohttp.ClientTimeout(total=None)
    return aiohttp.ClientSession(
        front.url, connector=aiohttp.TCPConnector(limit=0), timeout=timeout
    )


async def ask(
    http: aiohttp.ClientSession, tenant: str, prompts: int = 1, n: int = 1
) -> list[float]:
    """Return the time of each chunk. With logprobs, every token has one."""
    body: dict[str, Any] = {
        "prompt": [random.choices(range(10, 200), k=PROMPT_TOKENS) for _ in range(prompts)],
        "max_tokens": random.randint(ANSWER_TOKENS // 2, 3 * ANSWER_TOKENS // 2),
        "n": n,
        "ignore_eos": True,
        "stream": True,
        "logprobs": 0,
    }
    times_s = []
    async with http.post(
        "/v1/completions", json=body, headers={"x-api-key": KEYS[tenant]}
    ) as reply:
        reply.raise_for_status()
        async for line in reply.content:
            if line.startswith(b'data: {"error"'):
                raise SystemExit(line.decode())
            if line.startswith(b"data: {"):
                times_s.append(time.monotonic())
    return times_s


async def rivals(front: Endpoint, seconds: float) -> list[float]:
    """Each tenant's tokens over a time in which both had more waiting than there are seats."""

    async def keep_asking(tenant: str, prompts: int, n: int) -> None:
        while True:
            await ask(http, tenant, prompts, n)

    async def count() -> list[float]:
        names = (f'kvrelay_tenant_generated_tokens_total{{tenant="{name}"}}' for name in KEYS)
        return await asyncio.to_thread(lambda: [front.metric(name) for name in names])

    loads = [("singles", 1, 1)] * (SEATS + 16) + [("batches", 8, 4)] * 4
    async with connect(front) as http, asyncio.TaskGroup() as group:
        tasks = [group.create_task(keep_asking(*load)) for load in loads]
        await asyncio.sleep(WARM_UP_S)
        before = await count()
        await asyncio.sleep(seconds)
        after = await count()
        for task in tasks:
            task.cancel()
    return [late - early for early, late in zip(before, after, strict=True)]


async def longest_gap_s(front: Endpoint, clients: int) -> float:
    async with connect(front) as http:
        streams = await asyncio.gather(*(ask(http, "singles") for _ in range(clients)))
    return max(late - early for each in streams for early, late in itertools.pairwise(each))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--weights", type=float, nargs=2, default=[3, 1])
    parser.add_argument("--seconds", type=float, default=30, help="for which tokens are counted")
    parser.add_argument("--clients", type=int, default=160, help="0 leaves that figure out")
    arguments = parser.parse_args()
    weights, admin_key = dict(zip(KEYS, arguments.weights, strict=True)), secrets.token_hex()
    tenants = ",".join(f"name={name} key={KEYS[name]} weight={weights[name]}" for name in KEYS)

    with (
        tempfile.TemporaryDirectory() as folder,
        Cluster(Path(folder), model=arguments.model) as cluster,
    ):
        front = cluster.up(admin_key, admin_key=admin_key, tenant=tenants, max_num_seqs=SEATS)
        tokens, met = asyncio.run(rivals(front, arguments.seconds)), True
        print("| Tenant | Tokens | Share | Due | Off by |\n|---|---|---|---|---|")
        for name, own in zip(KEYS, tokens, strict=True):
            share, due = own / sum(tokens), weights[name] / sum(weights.values())
            met &= abs(share / due - 1) <= TOLERANCE
            print(f"| {name} | {own:.0f} | {share:.1%} | {due:.1%} | {share / due - 1:+.1%} |")
        if arguments.clients:
            front.wait_until_idle()
            gap_s = asyncio.run(longest_gap_s(front, arguments.clients))
            met &= gap_s < LONGEST_GAP_S
            print(f"\nThe longest gap at {arguments.clients} clients: {gap_s:.2f} s")
    raise SystemExit(not met)


if __name__ == "__main__":
    main()
