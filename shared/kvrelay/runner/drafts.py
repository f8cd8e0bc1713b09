"""Gives a step's chunks their final drafts. Only rank 0 does, so that every rank runs the same."""

from msgspec.structs import replace

from kvrelay.runner.grammar import Grammars
from kvrelay.scheduling.step import Chunk, Step


def finish_drafts(step: Step, grammars: Grammars) -> Step:
    """Cut the drafts that a grammar forbids, add those that it forces, and close the open rows."""
    if not any(chunk.drafts or chunk.open_rows for chunk in step.chunks):
        return step
    chunks = (_finished(chunk, grammars) if chunk.draft_rows else chunk for chunk in step.chunks)
    return replace(step, chunks=tuple(chunks))


def _finished(chunk: Chunk, grammars: Grammars) -> Chunk:
    drafts = chunk.drafts
    if grammar := chunk.sampling.grammar:
        drafts = grammars.drafts(grammar, chunk.draws[0].generated, drafts, chunk.draft_rows)
    return chunk.with_drafts(drafts)
