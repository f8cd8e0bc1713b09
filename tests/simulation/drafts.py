"""Drafts in the toy model, what must hold of them, and predictions that are mostly right."""

from msgspec.structs import replace

from kvrelay.scheduling.step import ChunkResult
from tests.simulation.violation import Violation

REJECTED = -1_000_003
"""Stands in memory wherever a rejected draft has written."""


def predict(rng, answer, vocab_size):
    """The answer with a few edits. They may be poison, which is harmless in a draft."""
    prediction = list(answer)
    for _ in range(rng.choice((0, 1, 1, 2))):
        at = rng.randint(0, len(prediction))
        prediction[at : at + rng.randint(0, 1)] = rng.choices(
            range(vocab_size), k=rng.randint(0, 1)
        )
    return tuple(prediction)


def fill(chunk, next_token):
    """As a draft model or a grammar would: with any number of tokens, of which most are right.

    `next_token` gives the true one after some tokens, at a position of the answer.
    """
    if not (chunk.ask or chunk.open_rows):
        return chunk
    (draw,) = chunk.draws
    known = chunk.ask.tokens if chunk.ask else draw.prompt + draw.generated
    drafts = () if chunk.ask else chunk.drafts
    while len(drafts) < chunk.draft_rows and (luck := hash((*known, *drafts)) % 8):
        right = next_token(known + drafts, draw.position + len(drafts))
        drafts += (right if luck > 1 else 0,)
    return chunk.with_drafts(drafts)


def verify(chunk, run, spoil):
    """Run a chunk row by row, and `spoil` the rows of the drafts after the first wrong draw."""
    (draw,), end = chunk.draws, chunk.start + len(chunk.tokens)
    row = chunk.with_drafts(())
    drawn, alive = run(row).drawn, True
    rejected = []
    for length, draft in enumerate(chunk.drafts, end + 1):
        if chunk.sampling.reads_history:
            draw = replace(draw, generated=(*draw.generated, draft))
        else:
            draw = replace(draw, left_out=draw.left_out + 1)
        state = row.saves[-1].blocks if row.saves else ()
        saves = tuple(save for save in chunk.saves if save.length == length)
        row = replace(
            row, tokens=(draft,), start=length - 1, draws=(draw,), state=state, saves=saves
        )
        result = run(row)
        if alive := alive and drawn[-1].id == draft:
            drawn += result.drawn
        else:
            rejected.append(row)
    for row in rejected:
        spoil(row)
    return ChunkResult(drawn, drafted=len(chunk.drafts))


def check_room(core, step, steps_in_flight):
    """Drafts take only what prompts leave of the streams' pause, and no step is behind them."""
    scheduler = core.scheduler
    if any(chunk.draft_rows for each in steps_in_flight for chunk in each.chunks):
        if len(steps_in_flight) > 1:
            raise Violation("a step with drafts is in flight with another")
        rows = [len(chunk.tokens) for chunk in step.chunks]
        drafts = sum(chunk.draft_rows for chunk in step.chunks)
        if drafts + sum(count for count in rows if count > 1) > scheduler.max_prompt_tokens:
            raise Violation(f"streams waited for {drafts} drafts")
        if drafts + sum(rows) > scheduler.footprint.step_tokens:
            raise Violation(f"{drafts} drafts overfill a step")


def check_cache(core, memory):
    for block in core.scheduler.pool._key_of:
        if REJECTED in memory[block]:
            raise Violation(f"block {block} is cached with what a rejected draft wrote")


def count(tally, step, results, footprint):
    for chunk, result in zip(step.chunks, results, strict=True):
        if result.drafted:
            source = "a model" if chunk.ask else "the lookup" if chunk.drafts else "a grammar"
            kinds = [f"of {source}", *["with a state"] * bool(chunk.state)]
            for kind in kinds + ["with a window"] * any(footprint.windows):
                tally[f"drafts {kind}: accepted"] += len(result.drawn) - 1
                tally[f"drafts {kind}: rejected"] += result.drafted - len(result.drawn) + 1
