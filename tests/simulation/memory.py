"""A worker's device that now and then lacks the memory for a step."""

from contextlib import suppress

from kvrelay.protocol.sampling import Token
from kvrelay.scheduling.splitting import Fault, run_in_parts
from kvrelay.scheduling.step import ChunkResult
from tests.simulation.model import POISON, Model
from tests.simulation.violation import Violation

SHORTAGE_CHANCE = 0.05
_NO_MEMORY = Fault("a worker ran out of memory", out_of_memory=True)


class ShortOfMemory(Model):
    """Runs such a step in parts, as the runner does. Only in a storm may not even one row fit."""

    def __init__(self, world, num_blocks, footprint):
        super().__init__(num_blocks, footprint)
        self._world = world
        self._in_parts = False
        self._given_up = self._given_up_before = ()
        """The sampling of each chunk that this step has given up, and that the one before has."""

    def run(self, step):
        world, rng = self._world, self._world.rng
        self._given_up_before, self._given_up = self._given_up, ()
        self._in_parts = False
        if not step.chunks or rng.random() > SHORTAGE_CHANCE:
            return super().run(step)
        self._copy(step.copies)
        self._before, self._in_parts = self._last, True
        stormy = world.timeline.now_s < world.scenario.noise.until_s
        most_rows = rng.randint(0 if stormy else 1, 2)

        def run_part(chunks):
            rows = sum(len(c.tokens) + len(c.drafts) + len(c.draws[1:]) for c in chunks)
            # Memory may run out after the forward pass, which has written KV and states by then.
            if rows <= most_rows or rng.random() < 0.5:
                results = [self._run_any(self._resolve(chunk)) for chunk in chunks]
            return results if rows <= most_rows else _NO_MEMORY

        filled = [*map(self._fill, step.chunks)]
        self._last = run_part(filled)
        if self._last is _NO_MEMORY:
            self._last = run_in_parts(filled, _NO_MEMORY, run_part, self._copy)
            world.tally["steps run in parts"] += 1
        outcomes = zip(step.chunks, self._last, strict=True)
        self._given_up = [chunk.sampling for chunk, result in outcomes if result.retry]
        world.tally["chunks given up for lack of memory"] += len(self._given_up)
        return self._last

    def rerun(self, step):
        """A step's parts have replaced the state that the whole would read."""
        return self._last if self._in_parts else super().rerun(step)

    def _copy(self, pairs):
        for source, target in pairs:
            self.memory[target][:] = self.memory[source]

    def _resolve(self, chunk):
        if chunk.follows is not None and not self._before[chunk.follows].drawn:
            self._world.tally["chunks planned behind one that was given up"] += 1
            return chunk
        return super()._resolve(chunk)

    def _run_chunk(self, chunk):
        """One that was planned behind a chunk given up reads garbage. No client may hear of it."""
        if not any(chunk.sampling is sampling for sampling in self._given_up_before):
            return super()._run_chunk(chunk)
        with suppress(Violation):
            return super()._run_chunk(chunk)
        return ChunkResult((Token(POISON - 1),) * len(chunk.draws))
