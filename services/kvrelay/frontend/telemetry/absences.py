"""The workers that should be there and are not, for the page. Pure."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from kvrelay.frontend.dispatch.roster import Worker
from kvrelay.protocol.messages import ROLES, RoleName, WorkerInfo

REMEMBERED_S = 600.0
"""How long a worker counts as silent, unless it answers again or another takes its place."""
NEWS_S = 30.0
"""How long a loss is reported even so. Its retries make queues, which are not a bottleneck."""


@dataclass(slots=True)
class _Loss:
    info: WorkerInfo
    at_s: float
    mended: bool = False


class Absences:
    def __init__(self) -> None:
        self._present: dict[str, Worker] = {}
        self._losses: dict[str, _Loss] = {}

    def sample(self, workers: Iterable[Worker], now_s: float) -> None:
        before, self._present = self._present, {worker.id: worker for worker in workers}
        for worker in before.values():
            if worker.id not in self._present and worker.draining_since_s is None:
                self._losses[worker.id] = _Loss(worker.info, now_s)
        for worker in self._present.values():
            if worker.id not in before:
                its_own = [self._losses[worker.id]] if worker.id in self._losses else []
                for loss in (its_own or self._silent(worker.info.role))[:1]:
                    loss.mended = True
        self._losses = {
            worker_id: loss
            for worker_id, loss in self._losses.items()
            if now_s - loss.at_s < (NEWS_S if loss.mended else REMEMBERED_S)
        }

    def view(self, desired: Mapping[RoleName, int | None], now_s: float) -> dict[str, Any]:
        """`desired` has the sizes that the pools' controller wants, if there is one."""
        silent: list[_Loss] = []
        starting = {}
        for role in ROLES:
            lost, wanted = self._silent(role), desired.get(role)
            staying = sum(
                worker.info.role == role and worker.draining_since_s is None
                for worker in self._present.values()
            )
            missing = len(lost) if wanted is None else max(0, wanted - staying)
            silent += lost[:missing]
            starting[role] = max(0, missing - len(lost))
        return {
            "lost": [key for key, loss in self._losses.items() if now_s - loss.at_s < NEWS_S],
            "silent": [
                {"id": loss.info.peer.id, "role": loss.info.role, "for_s": now_s - loss.at_s}
                for loss in silent
            ],
            "starting": starting,
        }

    def _silent(self, role: RoleName) -> list[_Loss]:
        return [
            each for each in self._losses.values() if each.info.role == role and not each.mended
        ]
