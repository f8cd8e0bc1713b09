"""Time to the first token of a session's short piece, beside the same tokens sent cold.

python benchmarks/sessions.py [--url http://127.0.0.1:8000] [--rounds 5]
"""

import argparse
import os
import secrets
import statistics
import time
from typing import Any, NamedTuple

import httpx
import orjson

TEXT = "The ferry left the harbour at dawn, and by noon the coast was a thin grey line behind it. "
ANSWER = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}


class Timing(NamedTuple):
    ttft_s: float
    cached_tokens: int
    text: str


def post(http: httpx.Client, path: str, **body: Any) -> Any:
    reply = http.post(path, json=body)
    if not reply.is_success:
        raise SystemExit(f"POST {path}: {reply.status_code} {reply.text}")
    return reply.json()


def timed(http: httpx.Client, path: str, **body: Any) -> Timing:
    body |= ANSWER | {"stream": True, "stream_options": {"include_usage": True}}
    first_s, received = None, b""
    started_s = time.perf_counter()
    with http.stream("POST", path, json=body) as reply:
        for data in reply.iter_bytes():
            first_s = first_s or time.perf_counter()
            received += data
    events = [orjson.loads(line[6:]) for line in received.splitlines() if line[:7] == b"data: {"]
    if first_s is None or not events or "error" in events[-1]:
        raise SystemExit(f"POST {path}: {reply.status_code} {received[-500:].decode()}")
    *chunks, last = events
    cached_tokens = last["usage"]["prompt_tokens_details"]["cached_tokens"]
    text = "".join(chunk["choices"][0]["text"] for chunk in chunks)
    return Timing(first_s - started_s, cached_tokens, text)


def one_round(http: httpx.Client, arguments: argparse.Namespace) -> tuple[Timing, Timing]:
    """Each side has a salt of its own, so neither finds what an earlier request cached."""
    needed = arguments.input + arguments.piece
    tokens = post(http, "/tokenize", prompt=TEXT * (needed // 10 + 1))["tokens"]
    opening, piece = tokens[: arguments.input], tokens[arguments.input : needed]
    path = "/v1/sessions/" + post(http, "/v1/sessions", cache_salt=secrets.token_hex())["id"]
    post(http, f"{path}/input", prompt=opening, max_tokens=arguments.output, ignore_eos=True)
    context = http.get(path).json()["token_ids"]
    warm = timed(http, f"{path}/input", prompt=piece)
    cold = timed(http, "/v1/completions", prompt=context + piece, cache_salt=secrets.token_hex())
    http.delete(path)
    return warm, cold


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--url", default=os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000"))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--input", type=int, default=1000, help="tokens in the first piece")
    parser.add_argument("--output", type=int, default=500, help="tokens generated after it")
    parser.add_argument("--piece", type=int, default=30, help="tokens in the piece that is timed")
    arguments = parser.parse_args()
    url, key = arguments.url.rstrip("/").removesuffix("/v1"), os.environ.get("OPENAI_API_KEY")
    headers = {"authorization": f"Bearer {key}"} if key else {}

    rounds = []
    print("| Round | Piece, ms | Cached | Cold, ms | Cached | Same answer |")
    print("|---|---|---|---|---|---|")
    with httpx.Client(base_url=url, headers=headers, timeout=600) as http:
        for number in range(1, arguments.rounds + 1):
            warm, cold = one_round(http, arguments)
            rounds.append((warm.ttft_s, cold.ttft_s))
            cells = [f"{each.ttft_s * 1000:.1f} | {each.cached_tokens}" for each in (warm, cold)]
            print(f"| {number} | {' | '.join(cells)} | {warm.text == cold.text} |", flush=True)
    warm_s, cold_s = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"\nMedians: {warm_s * 1000:.1f} ms for the piece and {cold_s * 1000:.1f} ms cold, "
        f"a ratio of {warm_s / cold_s:.3f}."
    )


if __name__ == "__main__":
    main()
