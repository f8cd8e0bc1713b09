"""Reduces streams to figures. A figure that no stream supports is left out, never made up."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from kvrelay.bench.client import Stream

Figures = dict[str, float]


@dataclass(frozen=True, slots=True)
class Targets:
    ttft_s: float
    pause_ms: float

    def miss(self, stream: Stream, now_s: float) -> str | None:
        """Why a request has missed, if that is certain by now. It may still be open."""
        if stream.error:
            return "error"
        if (stream.chunks_s[0] if stream.chunks_s else now_s) - stream.sent_s > self.ttft_s:
            return "ttft"
        return "pause" if 1e3 * stream.pause_s > self.pause_ms else None

    def met_share(self, streams: Sequence[Stream]) -> float:
        return sum(self.miss(stream, math.inf) is None for stream in streams) / len(streams)

    def __str__(self) -> str:
        return f"TTFT {self.ttft_s:g} s, pause {self.pause_ms:g} ms"


def percentile(values: Iterable[float], percent: float) -> float | None:
    """Interpolated, so that the 50th is the usual median."""
    if not (ordered := sorted(values)):
        return None
    place = (len(ordered) - 1) * percent / 100
    low, high = ordered[math.floor(place)], ordered[math.ceil(place)]
    return low + (high - low) * (place % 1)


def median(values: Iterable[float]) -> float | None:
    return percentile(values, 50)


def ttfts_ms(streams: Iterable[Stream]) -> list[float]:
    return [1e3 * stream.ttft_s for stream in streams if stream.succeeded]


def gaps_ms(streams: Iterable[Stream]) -> list[float]:
    pairs = (itertools.pairwise(stream.chunks_s) for stream in streams if stream.succeeded)
    return [1e3 * (later - earlier) for earlier, later in itertools.chain.from_iterable(pairs)]


def pause_ms(streams: Iterable[Stream]) -> float | None:
    """The median stream's longest pause. A percentile of all gaps would hide a few long stalls."""
    return median(1e3 * s.pause_s for s in streams if s.succeeded and len(s.chunks_s) > 1)


def stream_tok_s(streams: Iterable[Stream]) -> float | None:
    """The median stream's speed after its first token."""
    return median(
        (s.output_tokens - 1) / (s.chunks_s[-1] - s.chunks_s[0])
        for s in streams
        if s.succeeded and s.output_tokens > 1 and s.chunks_s[-1] > s.chunks_s[0]
    )


def output_tok_s(streams: Sequence[Stream]) -> float | None:
    """Failed requests add their time, and no tokens."""
    tokens = sum(stream.output_tokens for stream in streams)
    return tokens / _duration_s(streams) if tokens else None


def cached_share(streams: Sequence[Stream]) -> float | None:
    """Some servers report cached tokens only where there are any."""
    if all(stream.cached_tokens is None for stream in streams):
        return None
    prompt_tokens = sum(stream.prompt_tokens for stream in streams if stream.succeeded)
    return sum(stream.cached_tokens or 0 for stream in streams) / prompt_tokens


def drafted_share(streams: Sequence[Stream]) -> float | None:
    """Of the output's tokens, where a server reports accepted drafts."""
    if all(stream.drafted_tokens is None for stream in streams):
        return None
    drafted = sum(stream.drafted_tokens or 0 for stream in streams)
    return drafted / max(1, sum(stream.output_tokens for stream in streams))


def chunkless_share(streams: Sequence[Stream]) -> float:
    """Of the tokens. A server may join tokens, or send nothing for an unfinished character."""
    chunkless = sum(max(0, stream.output_tokens - len(stream.chunks_s)) for stream in streams)
    return chunkless / max(1, sum(stream.output_tokens for stream in streams))


def latencies(streams: Sequence[Stream]) -> Figures:
    figures = {"pause_p50_ms": pause_ms(streams)}
    for name, values in (("ttft", sorted(ttfts_ms(streams))), ("gap", sorted(gaps_ms(streams)))):
        for label, percent in (("p50", 50), ("p90", 90), ("p99", 99), ("max", 100)):
            figures[f"{name}_{label}_ms"] = percentile(values, percent)
    return known(figures)


def summarize(streams: Sequence[Stream]) -> Figures:
    """What every workload reports, from the requests that have ended."""
    if not (ended := [stream for stream in streams if stream.ended_s is not None]):
        return {}
    duration_s = _duration_s(ended)
    totals = {
        "duration_s": duration_s,
        "served_req_s": sum(stream.succeeded for stream in ended) / duration_s,
        "output_tok_s": output_tok_s(ended),
        "cached_share": cached_share(ended),
    }
    return known(totals) | latencies(ended)


def known(figures: Mapping[str, float | None]) -> Figures:
    return {name: float(f"{value:.5g}") for name, value in figures.items() if value is not None}


def _duration_s(streams: Sequence[Stream]) -> float:
    return max(s.ended_s or s.sent_s for s in streams) - min(s.sent_s for s in streams)
