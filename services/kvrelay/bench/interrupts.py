"""Turns signals into a KeyboardInterrupt that cannot get lost, and does not cut a clean-up short.

One that is raised wherever a signal happens to land can get lost: aiohttp's parser reports it as a
broken reply, and a finalizer only prints it. So a signal is remembered, and in a loop it cancels.
"""

import asyncio
import contextlib
import signal
from collections.abc import Awaitable, Callable, Iterable, Iterator

import uvloop


class Interrupts:
    def __init__(self, numbers: Iterable[int]) -> None:
        """Takes over these signals for good. Only the first one that comes raises."""
        self._came = self._deferring = False
        self._task: asyncio.Task[None] | None = None
        for number in numbers:
            signal.signal(number, self._on_signal)

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """A signal that comes meanwhile raises at the end."""
        came_before, self._deferring = self._came, True
        try:
            yield
        finally:
            self._deferring = False
            if self._came and not came_before:
                raise KeyboardInterrupt

    def run(self, work: Callable[[], Awaitable[None]]) -> None:
        """Runs it in a new event loop. Raises KeyboardInterrupt if a signal has ever come."""
        with self.deferred():
            uvloop.run(self._unless_interrupted(work))
        if self._came:
            raise KeyboardInterrupt

    async def _unless_interrupted(self, work: Callable[[], Awaitable[None]]) -> None:
        self._task = asyncio.current_task()
        try:
            if not self._came:
                await work()
        finally:
            self._task = None

    def _on_signal(self, *_: object) -> None:
        came_before, self._came = self._came, True
        if self._task:
            self._task.get_loop().call_soon_threadsafe(self._task.cancel)
        elif not (came_before or self._deferring):
            raise KeyboardInterrupt
