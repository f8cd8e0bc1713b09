"""Time a prompt's first token when it is computed, and when it comes from the host tier.

python -m benchmarks.host_tier [--model M] [--tokens 1536] [--prompts 3] [--tiers prefill]

Each KV pool holds one prompt, so every prompt evicts the one before it. Each is sent twice, and is
computed only the first time. The second time includes storing its predecessor, loading the prompt,
and computing its last block. With a tier on prefill alone, all of its KV is also handed to decode.
"""

import argparse
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from typing import Any

from harness.cluster import Cluster, Endpoint
from harness.ports import free_port
from harness.requests import prompt
from harness.streams import Stream

BLOCK_SIZE = 16
ANSWER_TOKENS = 4


@dataclass(frozen=True)
class Timed:
    first_token_s: float
    second_token_s: float
    """Decode makes it, and so it follows the whole handoff."""
    cached_tokens: int
    answer: dict[str, Any]


def ask(front: Endpoint, tokens: list[int]) -> Timed:
    body = {"max_tokens": ANSWER_TOKENS, "temperature": 0, "logprobs": 5, "ignore_eos": True}
    started_s, arrivals_s = time.perf_counter(), []
    with Stream(front, prompt=tokens, **body) as stream:
        while len(arrivals_s) < 2:
            (choice,) = stream.read(1).events[-1]["choices"]
            count = len((choice["logprobs"] or {}).get("tokens", ()))
            arrivals_s += count * [time.perf_counter() - started_s]
        answer = stream.answer()
    cached = stream.events[-2]["usage"]["prompt_tokens_details"]["cached_tokens"]
    front.wait_until_idle()
    return Timed(*arrivals_s[:2], cached, answer)


def start(cluster: Cluster, options: argparse.Namespace) -> Endpoint:
    addresses = []
    for role in ("prefill", "decode"):
        port, tiered = free_port(), options.tiers in (role, "both")
        cluster.start(
            role,
            threads=None,
            control_port=port,
            device=options.device,
            kv_blocks=options.tokens // BLOCK_SIZE + 2,
            host_cache_gb=options.host_cache_gb if tiered else 0,
        ).wait_for_log("ready at")
        addresses.append(f"tcp://127.0.0.1:{port}")
    front = cluster.frontend(worker_address=",".join(addresses), disaggregate="always")
    front.wait_for_pools(prefill=1, decode=1)
    return front


def measure(front: Endpoint, length: int, count: int) -> bool:
    ask(front, prompt(2 * BLOCK_SIZE, seed="warm-up"))  # This opens the link.
    prompts = [prompt(length, seed) for seed in range(count)]
    cold = [ask(front, each) for each in prompts]
    (before,) = front.workers("prefill")
    warm = [ask(front, each) for each in prompts]
    (after,) = front.workers("prefill")

    for name in ("first_token_s", "second_token_s"):
        computed, loaded = ([getattr(each, name) for each in runs] for runs in (cold, warm))
        ratio = statistics.median(computed) / statistics.median(loaded)
        print(
            f"{name[:-2].replace('_', ' ')}: computed {_seconds(computed)}; "
            f"from the tier {_seconds(loaded)}; {ratio:.1f}x faster"
        )
    blocks = (after["host_cache"]["loaded"] - before["host_cache"]["loaded"]) / count
    megabytes = (after["kv_bytes_sent"] - before["kv_bytes_sent"]) / count / 1e6
    cached = min(each.cached_tokens for each in warm)
    print(
        f"for each prompt: at least {cached} of {length} tokens cached, {blocks:.0f} blocks loaded "
        f"by prefill, {megabytes:.0f} MB handed to decode"
    )
    same = sum(one.answer == two.answer for one, two in zip(cold, warm, strict=True))
    print(f"tokens and logprobs equal to the computed prompt's: {same} of {count}")
    return same == count and blocks > 0 and cached >= length - BLOCK_SIZE


def _seconds(times_s: list[float]) -> str:
    return f"{statistics.median(times_s):.3f} s ({min(times_s):.3f} to {max(times_s):.3f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tokens", type=int, default=1536, help="in each prompt")
    parser.add_argument("--prompts", type=int, default=3, help="2 or more")
    parser.add_argument("--host-cache-gb", type=float, default=1.5, help="to hold all the prompts")
    parser.add_argument("--tiers", choices=("prefill", "both"), default="prefill")
    options = parser.parse_args()
    if options.prompts < 2:
        parser.error("one prompt would stay in the KV pool")
    with tempfile.TemporaryDirectory() as folder, Cluster(folder, model=options.model) as cluster:
        sys.exit(0 if measure(start(cluster, options), options.tokens, options.prompts) else 1)


if __name__ == "__main__":
    main()
