"""The workloads on real text, since random ids flatter or ruin a drafter.

They go through the chat route, so that an instructed model gets its own template.
"""

import hashlib
from collections.abc import Sequence
from itertools import chain, cycle, islice, pairwise

from kvrelay.bench import texts
from kvrelay.bench.arrivals import closed_loop
from kvrelay.bench.prompts import ChatRequest
from kvrelay.bench.results import Turn
from kvrelay.bench.summary import cached_share, drafted_share, median, stream_tok_s, ttfts_ms
from kvrelay.bench.workload import Context, Measured, Workload


class TextWorkload(Workload):
    real_text = True

    async def measure(self, context: Context) -> None:
        try:
            await super().measure(context)
        finally:
            context.run.answers = {
                hashlib.sha256(repr(stream.chat).encode()).hexdigest()[:16]: stream.answer
                for stream in context.client.streams
                if stream.succeeded
            }


class Prose(TextWorkload):
    lengths = (0, 96)
    tasks: Sequence[str] = texts.PROSE

    def plan(self) -> None:
        self._clients = self.settings.clients or 1
        self.requests = self.settings.requests or self._clients
        self.shape = (
            f"{self.requests} of {len(self.tasks)} texts, {self._clients} at once, "
            f"at most {self.lengths[1]:,} out"
        )

    async def send(self, context: Context) -> Measured:
        # Each repeat goes on to the next texts, since some drafters remember earlier answers.
        first = context.repeat * self.requests
        queue = (
            ChatRequest((("system", texts.SYSTEM), ("user", task)), self.lengths[1])
            for task in islice(cycle(self.tasks), first, first + self.requests)
        )
        streams = await closed_loop(context.client, [queue] * self._clients)
        name = context.run.workload
        return {
            f"{name}_tok_s": stream_tok_s(streams),
            f"{name}_drafted_share": drafted_share(streams),
        }


class Code(Prose):
    tasks = texts.CODE


class Edit(Prose):
    lengths = (0, 160)
    tasks = texts.EDITS


class Agent(TextWorkload):
    """Each turn sends the whole conversation: the last turn, its answer, and a tool's output."""

    lengths = (0, 64)

    def plan(self) -> None:
        self.requests = self.settings.requests or 1 + len(texts.AGENT_OUTPUTS)
        self.shape = f"{self.requests} turns, at most {self.lengths[1]:,} out"

    async def send(self, context: Context) -> Measured:
        streams, turns = context.client.streams, context.run.turns
        # The number keeps a cache from knowing the conversation from an earlier run.
        number = "-".join(map(str, context.prompts.fresh(2)))
        messages = [("system", f"Ticket {number}. {texts.AGENT_SYSTEM}")]
        for message in islice(chain([texts.AGENT_TASK], cycle(texts.AGENT_OUTPUTS)), self.requests):
            messages.append(("user", message))
            stream = await context.client.send(ChatRequest(tuple(messages), self.lengths[1]))
            if not stream.succeeded:
                break
            messages.append(("assistant", stream.answer))
            counts = stream.prompt_tokens, stream.cached_tokens, stream.output_tokens
            turns.append(Turn(*counts, ttft_ms=round(1e3 * stream.ttft_s, 1)))
        share = cached_share(streams[1:])
        return {
            "agent_ttft_ms": median(ttfts_ms(streams[1:])),
            "agent_cached_share": share,
            "agent_recomputed_tokens": None if share is None else _most_recomputed(turns),
        }


def _most_recomputed(turns: Sequence[Turn]) -> int:
    """The most tokens of a turn, prompt and answer, that the next one did not find cached."""
    return max(
        max(0, before.prompt_tokens + before.output_tokens - (turn.cached_tokens or 0))
        for before, turn in pairwise(turns)
    )
