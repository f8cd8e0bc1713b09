"""What every rank has: a runner for its share of the model, a mover and a copier for its KV."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

import torch

from kvrelay.loading.host_cache import allocate_slots
from kvrelay.loading.loader import RankGroup, load_model
from kvrelay.protocol.actions import Copied, Copy, MoverAction, MoverEvent
from kvrelay.runner.runner import Runner
from kvrelay.runtime.settings import EngineSettings
from kvrelay.transport.copier import Copier
from kvrelay.transport.mover import Mover
from kvrelay.worker.ranks.fanout import rank_name
from kvrelay.worker.ranks.wire import RankError


@dataclass(frozen=True, slots=True)
class Rank:
    runner: Runner
    mover: Mover
    copier: Copier

    def do(self, action: MoverAction | Copy) -> None:
        if isinstance(action, Copy):
            self.copier.do(action)
        else:
            self.mover.do(action)


def load_rank(
    worker_id: str,
    settings: EngineSettings,
    group: RankGroup,
    emit: Callable[[MoverEvent | Copied], None],
    *,
    sends: bool,
    beside_bytes: int = 0,
) -> Rank:
    loaded = load_model(settings, group, beside_bytes)
    runner = Runner(settings, loaded)
    mover = Mover(
        rank_name(worker_id, group.shard.rank),
        runner.cache,
        emit,
        sends=sends,
        refuse_tcp=settings.refuse_tcp,
    )
    return Rank(runner, mover, Copier(runner.cache, allocate_slots(settings, runner.cache), emit))


def start_thread(body: Callable[[], None], fail: Callable[[Exception], None]) -> None:
    def guarded() -> None:
        try:
            body()
        except (torch.AcceleratorError, torch.OutOfMemoryError) as error:
            # After most CUDA errors every later call fails too, and only a new process recovers.
            fail(RankError("the device failed: " + str(error).partition("\n")[0]))
        except Exception as error:
            fail(error)

    threading.Thread(target=guarded, daemon=True).start()
