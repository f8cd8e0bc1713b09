"""What a chaos run saw, and whether that keeps the promises."""

from collections import Counter
from dataclasses import dataclass, field
from statistics import median

RESUME_S = 3.0
"""A killed worker's streams resume within this, plus the recompute."""
GROWTH_BYTES = 16 * 2**20
"""Above what the bounded tables of ended rooms and requests take as they fill."""
_MUST_HIT = 0.9
"""The share of kills and freezes that must cause a retry, or the run has shown too little."""


@dataclass(frozen=True)
class Run:
    reference: list
    reference_retries: int
    calls: list
    outcomes: list
    workers: list
    """As /workers lists them once all is quiet."""
    memory_bytes: list[dict[str, int]]
    """Of the processes that last, after each fault."""
    returned_tokens: int
    """Among the faults."""
    abused: dict[str, list] = field(default_factory=dict)
    """By abusive client, the calls that were made beside it."""
    undrafted: list = field(default_factory=list)
    """The same requests on a server with `--speculation off`. Theirs are the right answers."""
    drafts: tuple[int, int] = (0, 0)
    """How many the decode worker that lasts has accepted and rejected during the faults."""


def judge(run):
    """Return (whether it is as it should be, what was seen) for each check."""
    shown = _hits(run), _drafts(run), _returns(run), _host_tier(run)
    return [_reference(run), *_answers(run), *shown, _blocks(run), *_memory(run), _pauses(run)]


def _reference(run):
    errors = [call.error for call in (*run.undrafted, *run.reference) if call.error]
    seen = f"{len(run.reference)} requests, {len(errors)} errors, {run.reference_retries} retries"
    return not errors and not run.reference_retries, f"undisturbed run: {seen}{_some(errors)}"


def _answers(run):
    expected = {call.request.number: call.digest for call in run.undrafted}
    calls = [(f"request {call.request.number}", call) for call in run.calls]
    calls += [(f"request {call.request.number}, undisturbed", call) for call in run.reference]
    for abuser, own in run.abused.items():
        calls += [(f"request {call.request.number} beside {abuser}", call) for call in own]
    errors = [f"{name}: {call.error}" for name, call in calls if call.error]
    changed = [
        name
        for name, call in calls
        if not call.error and call.digest != expected[call.request.number]
    ]
    yield not changed, f"changed answers: {len(changed)} of {len(calls)}{_some(changed)}"
    yield not errors, f"client errors: {len(errors)}{_some(errors)}"


def _drafts(run):
    accepted, rejected = run.drafts
    return min(run.drafts) > 0, f"drafts: {accepted} accepted and {rejected} rejected on one worker"


def _hits(run):
    kinds = Counter(each.fault.kind for each in run.outcomes)
    losses = [each for each in run.outcomes if each.fault.kind in ("kill", "freeze")]
    hits = sum(each.retries > 0 for each in losses)
    loaded = sum(each.in_flight > 0 for each in run.outcomes)
    return loaded == len(run.outcomes) and hits >= _MUST_HIT * len(losses), (
        f"faults: {', '.join(f'{count} {kind}' for kind, count in sorted(kinds.items()))}; "
        f"{loaded} of {len(run.outcomes)} with requests in flight; {hits} of {len(losses)} kills "
        f"and freezes caused retries; {sum(each.retries for each in run.outcomes)} retries in all"
    )


def _returns(run):
    return run.returned_tokens > 0, f"tokens returned to one prefill worker: {run.returned_tokens}"


def _blocks(run):
    leaked = sum(each["blocks"]["held"] + each["blocks"]["quarantined"] for each in run.workers)
    left = sum(each["running"] + each["waiting"] for each in run.workers)
    seen = f"leaked blocks: {leaked}, and {left} sequences, on {len(run.workers)} workers"
    return bool(run.workers) and not leaked and not left, seen


def _host_tier(run):
    """If nothing came back from it, the answers say nothing of it."""
    stored, loaded, held = (
        sum(each["host_cache"][name] for each in run.workers)
        for name in ("stored", "loaded", "held")
    )
    seen = f"host tier: {stored} blocks stored, {loaded} loaded and {held} slots leaked"
    return loaded > 0 and not held, seen


def _memory(run):
    """The second quarter of the run against the last. The first is for warming up."""
    quarter = max(1, len(run.memory_bytes) // 4)
    early, late = run.memory_bytes[quarter : 2 * quarter], run.memory_bytes[-quarter:]
    for name in late[0]:
        before, after = (median(sample[name] for sample in part) for part in (early, late))
        seen = f"memory of {name}: {before / 2**20:.1f} MiB, then {after / 2**20:.1f} MiB"
        yield after - before <= GROWTH_BYTES, seen


def _pauses(run):
    # The longest wait with no fault is that for the first token of a long prompt in a queue.
    recompute_s = max((end - start for c in run.reference for start, end in c.gaps), default=0)
    gaps = [gap for call in run.calls for gap in call.gaps]
    following_s = [*(each.at_s for each in run.outcomes[1:]), float("inf")]
    pauses_s = [
        max(
            (end - max(start, kill.at_s) for start, end in gaps if kill.at_s < end <= until_s),
            default=0,
        )
        for kill, until_s in zip(run.outcomes, following_s, strict=True)
        if kill.fault.kind == "kill"
    ]
    return max(pauses_s) <= RESUME_S + recompute_s, (
        f"longest pause of any stream after a kill: median {median(pauses_s):.2f} s, worst "
        f"{max(pauses_s):.2f} s (allowed: {RESUME_S:g} s plus {recompute_s:.2f} s to recompute)"
    )


def _some(items):
    return "".join(f"\n        {item}" for item in items[:10])
