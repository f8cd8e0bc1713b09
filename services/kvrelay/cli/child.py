"""One process under `kvrelay up`, restarted whenever it dies."""

import asyncio
import contextlib
import ctypes
import logging
import os
import signal
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kvrelay.runtime.errors import StartupError

log = logging.getLogger(__name__)

CAUSE_FILE_VARIABLE = "_KVRELAY_CAUSE_FILE"
"""A child that cannot start says why in this file, so that one cause is printed only once."""

_FIRST_DELAY_S, _LONGEST_DELAY_S = 0.1, 30.0
_NOTICE_S = 2.0
"""Time for `up` to see that a child was serving just before it died, even on a busy machine."""
_PR_SET_PDEATHSIG = 1


def _die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


@dataclass(frozen=True, slots=True)
class ChildConfig:
    """What the children of one `up` share."""

    folder: Path
    """A temporary one that only this user may read."""
    drain_s: float


class Child:
    def __init__(
        self,
        name: str,
        arguments: Sequence[str],
        variables: Mapping[str, str],
        child_config: ChildConfig,
    ) -> None:
        self.name = name
        self.variables = variables
        self.trouble: str | None = None
        """Why it keeps exiting soon after it starts, if it does."""
        self.restartable = False
        """Set once it has served or the cluster is ready. Until then its exit ends the cluster."""
        self._arguments = arguments
        self._child_config = child_config
        self._cause_file = child_config.folder / f"{name}.cause"
        self._process: asyncio.subprocess.Process | None = None

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    async def keep_alive(self) -> None:
        """Run until cancelled. Failing to start with the cluster is a StartupError."""
        delay_s = _FIRST_DELAY_S
        while True:
            started_s = time.monotonic()
            self._process = await asyncio.create_subprocess_exec(
                *self._arguments,
                env={**os.environ, **self.variables, CAUSE_FILE_VARIABLE: str(self._cause_file)},
                stdin=asyncio.subprocess.DEVNULL,
                # In a session of its own it misses Ctrl-C, so `up` can stop children in order.
                start_new_session=True,
                preexec_fn=_die_with_parent,
            )
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LONGEST_DELAY_S):
                    await self._process.wait()
            self.trouble = None
            code = await self._process.wait()
            # It may have been serving before the whole cluster was up. If so, it is restarted.
            if not (self.restartable or self._cause_file.exists()):
                await asyncio.sleep(_NOTICE_S)
            cause = self._cause(code)
            if not self.restartable:
                raise StartupError(cause)
            failing = code > 0 and time.monotonic() - started_s < _LONGEST_DELAY_S
            delay_s = min(4 * delay_s, _LONGEST_DELAY_S) if failing else _FIRST_DELAY_S
            self.trouble = cause if failing else None
            log.warning("%s; restarting %s", cause, self.name)
            await asyncio.sleep(delay_s)

    async def drain(self) -> None:
        """End it for good. `keep_alive` must have been cancelled."""
        self.send_signal(signal.SIGTERM)
        self.send_signal(signal.SIGCONT)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._child_config.drain_s):
                await self.wait()
        self.send_signal(signal.SIGKILL)
        await self.wait()

    def send_signal(self, number: signal.Signals) -> None:
        if self._process and self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._process.pid, number)

    async def wait(self) -> None:
        if self._process:
            await self._process.wait()

    def _cause(self, code: int) -> str:
        if self._cause_file.exists():
            cause = self._cause_file.read_text()
            self._cause_file.unlink()
            return cause
        if code == -signal.SIGKILL:
            return f"{self.name} was killed, perhaps for lack of memory"
        if code < 0:
            return f"{self.name} died: {signal.strsignal(-code)}"
        return f"{self.name} exited with status {code}"
