"""The loop that resizes the pools: on a frontend's order, or on the planner's decision."""

import asyncio
import contextlib
import logging
import math
import time
from collections import Counter

from kvrelay.operator.driver import Driver, DriverError
from kvrelay.operator.planner import Decision, Planner
from kvrelay.operator.policy import ScalingPolicy, Sizes
from kvrelay.operator.watcher import Watcher
from kvrelay.protocol.messages import RoleName
from kvrelay.state.pools import ControllerReport, Mode, PoolReport, ResizeOrder, ScalingStore
from kvrelay.state.store import StoreError

log = logging.getLogger(__name__)

TICK_S = 1.0
_KEPT_ORDERS = 256


class Controller:
    def __init__(
        self,
        own_id: str,
        mode: Mode,
        policy: ScalingPolicy,
        driver: Driver,
        scaling_store: ScalingStore,
        secret: str | None,
    ) -> None:
        self.id = own_id
        self._mode = mode
        self._policy = policy
        self._driver = driver
        self._scaling_store = scaling_store
        self._watcher = None if mode == "manual" else Watcher(own_id, secret)
        self._planner = Planner(policy)
        self._planned_s = -math.inf
        self._refusals: dict[str, str | None] = {}
        self._logged: dict[RoleName, tuple[int, int, bool]] = {}
        self._standing_by = False
        self.sizes: Sizes = {}
        """Empty while they cannot be read."""
        self.decisions: dict[RoleName, Decision] = {}
        self.resizes: Counter[str] = Counter(dict.fromkeys(policy.bounds, 0))
        self.problem: str | None = None
        """What kept the last tick from its work."""
        self.ticked = asyncio.Event()

    async def run(self) -> None:
        """Work until cancelled."""
        try:
            async with asyncio.TaskGroup() as tasks:
                if self._watcher:
                    tasks.create_task(self._watcher.channel.run())
                while True:
                    await self.tick()
                    await asyncio.sleep(min(TICK_S, self._policy.interval_s))
        finally:
            with contextlib.suppress(StoreError):
                await self._scaling_store.retire(self.id)

    async def tick(self) -> None:
        try:
            await self._work()
        except (StoreError, DriverError) as error:
            if str(error) != self.problem:
                log.warning("%s; leaving the pools as they are", error)
            self.problem = str(error)
        else:
            if self.problem:
                log.info("the pools can be resized again")
            self.problem = None
        self.ticked.set()

    async def _work(self) -> None:
        failure = None
        try:
            self.sizes = await self._driver.sizes()
        except DriverError as error:
            # Orders still get an answer, which names this cause.
            self.sizes, failure = {}, error
        if await self._publish():
            for order in await self._scaling_store.take_orders():
                self._refusals[order.id] = str(failure) if failure else await self._carry_out(order)
                self._refusals = dict(list(self._refusals.items())[-_KEPT_ORDERS:])
                await self._publish()
            if self._watcher and not failure:
                addresses, now_s = await self._scaling_store.worker_addresses(), time.monotonic()
                self._planner.observe(now_s, *self._watcher.poll(addresses, now_s))
                if now_s - self._planned_s >= self._policy.interval_s:
                    await self._apply(self._planner.plan(now_s, self.sizes))
                    # After a failed resize the next tick tries again, so the problem stays in view.
                    self._planned_s = now_s
        if failure:
            raise failure

    async def _publish(self) -> bool:
        """Report the pools to the frontends. False if another controller has the lease."""
        pools = {}
        for role, bounds in self._policy.bounds.items():
            planned = self.decisions[role].reason if self.decisions else None
            reason = self.problem or self._driver.trouble(role) or planned
            pools[role] = PoolReport(self.sizes.get(role), bounds.least, bounds.most, reason)
        report = ControllerReport(
            self.id, self._driver.name, self._mode, pools, dict(self._refusals)
        )
        leading = await self._scaling_store.publish(report)
        if leading == self._standing_by:
            self._standing_by, self.decisions = not leading, {}
            log.info("took over the pools" if leading else "another controller has these pools")
        return leading

    async def _carry_out(self, order: ResizeOrder) -> str | None:
        """Carry an order out, or say why not."""
        refusal = self._policy.objection(self.sizes, order.sizes)
        if self._mode == "dry-run":
            refusal = "this is a dry run (--dry-run)"
        if refusal is None:
            try:
                await self._resize(order.sizes, dict.fromkeys(order.sizes, "it was asked for"))
            except DriverError as error:
                refusal = str(error)
        if refusal:
            log.info("refused to resize: %s", refusal)
        return refusal

    async def _apply(self, decisions: dict[RoleName, Decision]) -> None:
        self.decisions = decisions
        for role, decision in decisions.items():
            size = self.sizes[role]
            # The figures in a reason differ every time, so repeats go to the debug level.
            gist = size, decision.size, decision.needed is None
            level = logging.DEBUG if self._logged.get(role) == gist else logging.INFO
            self._logged[role] = gist
            if decision.size == size:
                log.log(level, "%s stays at %d: %s", role, size, decision.reason)
            elif self._mode == "dry-run":
                line = "dry run: would resize %s from %d to %d: %s"
                log.log(level, line, role, size, decision.size, decision.reason)
        if self._mode == "autoscale":
            sizes = {role: decision.size for role, decision in decisions.items()}
            await self._resize(sizes, {role: each.reason for role, each in decisions.items()})

    async def _resize(self, sizes: Sizes, reasons: dict[RoleName, str]) -> None:
        # Shrinking comes first, as it frees what growing needs.
        roles = sorted(sizes, key=lambda role: sizes[role] - self.sizes[role])
        if changes := {role: sizes[role] for role in roles if sizes[role] != self.sizes[role]}:
            await self._driver.resize(changes)
        for role, size in changes.items():
            log.info("resized %s from %d to %d: %s", role, self.sizes[role], size, reasons[role])
            self.sizes[role] = size
            self.resizes[role] += 1
