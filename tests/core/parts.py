"""Small values from which the pure core's tests are built."""

from msgspec.structs import replace

from kvrelay.protocol.actions import Send
from kvrelay.protocol.messages import Blocks, Load, Output, Peer, Status, Submit, WorkerInfo
from kvrelay.protocol.sampling import Sampling, Token
from kvrelay.scheduling.scheduler import Limits
from kvrelay.scheduling.step import ChunkResult
from kvrelay.worker.core import WorkerConfig, WorkerCore

FRONTEND = Peer("frontend")
PREFILL = Peer("prefill", "tcp://prefill")
DECODE = Peer("decode", "tcp://decode")
BLOCK_SIZE = 4
DRAWN = 7


def info(peer, *, num_blocks=1000, fingerprint="weights", node="", capabilities=None):
    role = "prefill" if peer.id.startswith("prefill") else "decode"
    return WorkerInfo(
        peer, role, 0, fingerprint, "words", 50, 4000, BLOCK_SIZE, 1, num_blocks, node, capabilities
    )


def status(peer, *, rooms=(), ping_s=0.0, state="ready", budget=2, **details):
    """`budget` is the prompt tokens of a step. By default, hardly any prompt fits."""
    load = Load(0, 0, 0, 0, Blocks(0, 0, 0, 0), max_running=64, step_prompt_tokens=budget)
    return Status(ping_s, info(peer, **details), state, load, rooms)


def worker_core(
    peer,
    role,
    *,
    num_blocks=1000,
    prompt_tokens=8,
    step_tokens=32,
    slow_steps=False,
    speculation="off",
    always_drafts=False,
    max_seqs=8,
    **footprint,
):
    drafting = speculation, always_drafts
    limits = Limits(max_seqs, step_tokens, prompt_tokens, None, slow_steps, *drafting)
    config = WorkerConfig(limits, 100, heartbeat_timeout_s=1.5, step_timeout_s=10)
    own = replace(info(peer, num_blocks=num_blocks), step_tokens=step_tokens, **footprint)
    return WorkerCore(own, b"", config, role)


def local_submit(room, prompt, **sampling):
    """A prompt that the decode worker computes itself."""
    return Submit(room, tuple(prompt), (), (0,), Sampling(**sampling), None, DECODE)


def handoff_submit(room, *, retry=False):
    """A prompt that prefill computes and hands to decode."""
    return Submit(room, (room,) * 8, (), (0,), Sampling(2), PREFILL, DECODE, retry=retry)


def finish(core, step, token=DRAWN, now_s=0.0):
    results = [ChunkResult((Token(token),) * len(chunk.draws)) for chunk in step.chunks]
    core.finish_step(results, now_s)


def reports(core):
    sent = [action.message for action in core.take_actions() if isinstance(action, Send)]
    return [report for each in sent if isinstance(each, Output) for report in each.reports]


class Recorder:
    def __init__(self):
        self.tokens, self.ends = [], []

    def on_prompt(self, prompt_index, cached_tokens, scores):
        pass

    def on_token(self, prompt_index, choice, token, finish):
        self.tokens.append(token.id)
        return False

    def on_drafts(self, accepted, rejected):
        pass

    def on_end(self, error):
        self.ends.append(error)
