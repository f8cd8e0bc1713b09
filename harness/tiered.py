"""One worker's scheduler, runner and copier in this process, with no roles and no network."""

import queue
import threading

from kvrelay.kv.pool import BlockPool
from kvrelay.loading.host_cache import allocate_slots
from kvrelay.protocol.actions import Copied
from kvrelay.protocol.messages import Submit
from kvrelay.protocol.sampling import Sampling, Token
from kvrelay.runner.runner import Runner
from kvrelay.runtime.settings import EngineSettings
from kvrelay.scheduling.scheduler import Limits, Scheduler
from kvrelay.scheduling.sequence import Sequence
from kvrelay.transport.copier import Copier

TIMEOUT_S = 60


class Tiered:
    def __init__(self, settings: EngineSettings) -> None:
        self.runner = runner = Runner(settings)
        self.copied: queue.SimpleQueue[Copied] = queue.SimpleQueue()
        self.copier = Copier(runner.cache, allocate_slots(settings, runner.cache), self.copied.put)
        threading.Thread(target=self.copier.run, daemon=True).start()
        budget = runner.model.step_tokens
        self.scheduler = Scheduler(
            BlockPool(runner.cache.num_blocks),
            runner.cache.layout.footprint(budget),
            Limits(settings.max_num_seqs, budget, budget),
            host_blocks=len(self.copier.slots),
        )

    def first_token(self, prompt: tuple[int, ...]) -> tuple[Token, int]:
        """A prompt's next token with the likeliest few, and how much of the prompt was cached."""
        scheduler, sampling = self.scheduler, Sampling(max_tokens=1, logprobs=5)
        sequence = Sequence(Submit(0, prompt, (), (0,), sampling, None, None), (0,))
        scheduler.add(sequence)
        while True:
            step, _ = scheduler.schedule()
            scheduler.tier.keep_headroom(spare=0)
            for copy in scheduler.tier.take_copies():
                self.copier.do(copy)
            results = scheduler.complete(self.runner.run(step)) if step else []
            while scheduler.tier.busy:
                scheduler.finish_copy(self.copied.get(timeout=TIMEOUT_S).index)
            for _, result in results:
                assert result.error is None, result.error
                if result.drawn:
                    scheduler.remove(sequence)
                    return result.drawn[0], sequence.cached_tokens
