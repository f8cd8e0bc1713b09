"""Turns signals into a KeyboardInterrupt that cannot get lost.

One that is raised wherever a signal happens to land can: aiohttp's parser reports it as a broken
reply, and a finalizer only prints it. So a signal is remembered, and in an event loop it cancels.
"""

import asyncio
import contextlib
import signal
from collections.abc import Awaitable, Callable, Iterable

import uvloop


class Interrupts:
    def __init__(self, numbers: Iterable[int]) -> None:
        """Takes over these signals for good."""
        self._came = self._in_loop = False
        self._task: asyncio.Task[None] | None = None
        for number in numbers:
            signal.signal(number, self._on_signal)

    def run(self, work: Callable[[], Awaitable[None]]) -> None:
        """Runs it in a new event loop. Raises KeyboardInterrupt if a signal has ever come."""
        self._in_loop = True
        try:
            with contextlib.suppress(asyncio.CancelledError):
                uvloop.run(self._unless_interrupted(work))
        finally:
            self._in_loop = False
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
        self._came = True
        if not self._in_loop:
            raise KeyboardInterrupt
        if self._task:
            self._task.get_loop().call_soon_threadsafe(self._task.cancel)
