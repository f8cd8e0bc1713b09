"""A signal ends a session even if it lands in code that swallows every exception."""

import asyncio
import contextlib
import signal

import pytest

from kvrelay.bench.interrupts import Interrupts


@pytest.fixture
def interrupts():
    before = signal.getsignal(signal.SIGUSR1)
    yield Interrupts([signal.SIGUSR1])
    signal.signal(signal.SIGUSR1, before)


def swallow_a_signal():
    with contextlib.suppress(BaseException):
        signal.raise_signal(signal.SIGUSR1)


def test_a_signal_in_a_callback_cancels_the_work_and_lets_it_clean_up(interrupts):
    steps = []

    async def work():
        asyncio.get_running_loop().call_soon(swallow_a_signal)
        try:
            await asyncio.sleep(60)
            steps.append("went on")
        finally:
            await asyncio.sleep(0)
            steps.append("cleaned up")

    with pytest.raises(KeyboardInterrupt):
        interrupts.run(work)
    assert steps == ["cleaned up"]


def test_a_signal_between_two_runs_keeps_the_second_from_starting(interrupts):
    started = []

    async def work():
        started.append(True)

    interrupts.run(work)
    swallow_a_signal()
    with pytest.raises(KeyboardInterrupt):
        interrupts.run(work)
    assert started == [True]


def count_interrupts():
    try:
        signal.raise_signal(signal.SIGUSR1)
    except KeyboardInterrupt:
        return 1
    return 0


def test_outside_a_loop_the_first_signal_interrupts_and_a_second_spares_the_clean_up(interrupts):
    assert [count_interrupts(), count_interrupts()] == [1, 0]


def test_a_deferred_signal_interrupts_at_the_end(interrupts):
    with pytest.raises(KeyboardInterrupt), interrupts.deferred():
        meanwhile = count_interrupts()
    assert meanwhile == 0
