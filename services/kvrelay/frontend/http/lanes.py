"""Threads that tenants take turns at."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_T = TypeVar("_T")


class Lane:
    """A tenant may use all threads but one, and the rest of its work queues behind its own."""

    def __init__(self, name: str, threads: int) -> None:
        self._threads = ThreadPoolExecutor(threads, thread_name_prefix=name)
        self._all = asyncio.Semaphore(threads)
        self._own: dict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(threads - 1)
        )

    @contextlib.asynccontextmanager
    async def turn(self, tenant: str) -> AsyncIterator[None]:
        async with self._own[tenant], self._all:
            yield

    async def run(self, work: Callable[..., _T], *arguments: object) -> _T:
        """Call it within a turn. A thread cannot be stopped, so cancelling waits for it."""
        running = asyncio.wrap_future(self._threads.submit(work, *arguments))
        try:
            return await asyncio.shield(running)
        except asyncio.CancelledError:
            await asyncio.gather(running, return_exceptions=True)
            raise
        finally:
            del running  # An error's traceback holds this frame, and the cycle would hold the body.
