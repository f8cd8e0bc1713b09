"""Sizes pools of processes on this machine, for `kvrelay up`."""

import asyncio
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from kvrelay.operator.driver import DriverError
from kvrelay.operator.gpu_slices import GpuSlice, free_slice, spread
from kvrelay.operator.policy import Sizes
from kvrelay.protocol.messages import RoleName


class Process(Protocol):
    trouble: str | None
    """Why its last start failed, if it did."""

    async def keep_alive(self) -> None: ...
    async def drain(self) -> None: ...


P = TypeVar("P", bound=Process)


@dataclass(slots=True, eq=False)
class _Member(Generic[P]):
    """One worker of a pool."""

    role: RoleName
    process: P
    gpu_slice: GpuSlice | None
    removed: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when it is taken out of its pool. It then drains."""
    gone: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when it has exited after that."""


class LocalDriver(Generic[P]):
    name = "up"

    def __init__(
        self,
        sizes: Sizes,
        ranks: Sizes,
        gpus: range | None,
        prepare: Callable[[RoleName, int, GpuSlice | None], P],
        on_change: Callable[[list[P]], None],
    ) -> None:
        """`ranks` are each pool's tensor-parallel size. `on_change` hears of every process."""
        self._ranks = ranks
        self._gpus = gpus
        self._prepare = prepare
        self._on_change = on_change
        self._numbers = {role: itertools.count() for role in sizes}
        self._members: list[_Member[P]] = []
        self._added: asyncio.Queue[_Member[P]] = asyncio.Queue()
        roles = [role for role, size in sizes.items() for _ in range(size)]
        slices = spread([ranks[role] for role in roles], gpus) if gpus else [None] * len(roles)
        for role, gpu_slice in zip(roles, slices, strict=True):
            self._add(role, gpu_slice)

    @property
    def processes(self) -> list[P]:
        """With those that are draining."""
        return [member.process for member in self._members]

    async def run(self) -> None:
        """Keep the workers alive until cancelled, which leaves them running."""
        async with asyncio.TaskGroup() as tasks:
            while True:
                tasks.create_task(self._supervise(await self._added.get()))

    async def sizes(self) -> Sizes:
        return {role: len(self._pool(role)) for role in self._ranks}

    async def resize(self, changes: Sizes) -> None:
        """Makes all of the changes or none."""
        # The ones that fail to start go first, and then the newest, whose caches are coldest.
        leaving = [
            member
            for role, size in changes.items()
            for member in sorted(self._pool(role), key=lambda m: bool(m.process.trouble))[size:]
        ]
        coming = [
            role for role, size in changes.items() for _ in range(len(self._pool(role)), size)
        ]
        staying = [m for m in self._members if m not in leaving and not m.removed.is_set()]
        taken = [member.gpu_slice for member in staying if member.gpu_slice]
        slices: list[tuple[RoleName, GpuSlice | None]] = []
        for role in sorted(coming, key=lambda role: -self._ranks[role]):
            gpu_slice = None
            if self._gpus:
                if (gpu_slice := free_slice(self._ranks[role], self._gpus, taken)) is None:
                    raise DriverError(f"no GPU has memory left for another {role} worker")
                taken.append(gpu_slice)
            slices.append((role, gpu_slice))
        for member in leaving:
            member.removed.set()
        for role, gpu_slice in slices:
            self._add(role, gpu_slice)

    def trouble(self, role: RoleName) -> str | None:
        return next(filter(None, (member.process.trouble for member in self._pool(role))), None)

    def _pool(self, role: RoleName) -> list[_Member[P]]:
        return [m for m in self._members if m.role == role and not m.removed.is_set()]

    def _add(self, role: RoleName, gpu_slice: GpuSlice | None) -> None:
        member = _Member(role, self._prepare(role, next(self._numbers[role]), gpu_slice), gpu_slice)
        self._members.append(member)
        self._added.put_nowait(member)
        self._on_change(self.processes)

    async def _supervise(self, member: _Member[P]) -> None:
        async with asyncio.TaskGroup() as tasks:
            alive = tasks.create_task(self._start(member))
            await member.removed.wait()
            alive.cancel()
        await member.process.drain()
        self._members.remove(member)
        member.gone.set()
        self._on_change(self.processes)

    async def _start(self, member: _Member[P]) -> None:
        """A draining worker holds its GPUs' memory until it has exited."""
        for other in list(self._members):
            shared = (
                member.gpu_slice
                and other.gpu_slice
                and set(member.gpu_slice.gpus) & set(other.gpu_slice.gpus)
            )
            if shared and other.removed.is_set():
                await other.gone.wait()
        await member.process.keep_alive()
