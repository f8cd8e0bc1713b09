"""The verdict on which part is the bottleneck, from made-up heartbeats."""

from types import SimpleNamespace

import pytest

from kvrelay.frontend.telemetry.pressure import WINDOW_S, Pressure
from kvrelay.protocol.messages import Blocks, Load, Work
from kvrelay.runtime.clock import HEARTBEAT_S


class Heartbeats:
    def __init__(self):
        self.pressure, self._now_s, self._work = Pressure(), 0.0, {}

    def play(self, seconds, rooms_per_s=2, running=64, rows=64, held=10, **workers):
        """Each worker, named for its role, is (the share of time that it is busy, its queue).

        It has places for 64 sequences and 100 blocks, and each of its steps computes `rows`.
        """
        for _ in range(round(seconds / HEARTBEAT_S)):
            self._now_s += HEARTBEAT_S
            seen = []
            for name, (busy, waiting) in workers.items():
                busy_s, rooms = self._work.get(name, (0.0, 0.0))
                self._work[name] = busy_s + busy * HEARTBEAT_S, rooms + rooms_per_s * HEARTBEAT_S
                steps = int(100 * busy_s)
                work = Work(int(rooms), computed_tokens=rows * steps, steps=steps, busy_s=busy_s)
                load = Load(
                    running, waiting, 0, 0, Blocks(100, held, 0, 0), work=work, max_running=64
                )
                info = SimpleNamespace(role=name.rstrip("12"))
                seen.append(SimpleNamespace(id=name, info=info, status=SimpleNamespace(load=load)))
            self.pressure.sample(seen, self._now_s)
        return self.pressure.bottlenecks()


@pytest.mark.parametrize(
    ("workers", "verdict"),
    [
        pytest.param({}, [], id="no workers"),
        pytest.param({"prefill": (1, 0), "decode": (1, 0)}, [], id="busy with no queue"),
        # Decode's queue holds every room of prefill's as well.
        pytest.param({"prefill": (1, 9), "decode": (1, 9)}, ["prefill"], id="prefill"),
        pytest.param({"prefill": (0.2, 0), "decode": (1, 9)}, ["decode"], id="decode"),
        pytest.param({"prefill": (0.2, 50), "decode": (1, 59)}, ["decode"], id="decode backs up"),
        pytest.param({"prefill": (1, 9), "decode": (1, 18)}, ["prefill", "decode"], id="both"),
        pytest.param({"prefill": (0.2, 5), "decode": (0.3, 9)}, ["transfer"], id="neither works"),
        pytest.param(
            {"prefill1": (1, 9), "prefill2": (0, 0), "decode": (1, 9)}, ["prefill"], id="uneven"
        ),
    ],
)
def test_a_steady_load(workers, verdict):
    assert Heartbeats().play(WINDOW_S, **workers) == verdict


@pytest.mark.parametrize(
    ("holding", "verdict"),
    [
        pytest.param({"running": 8, "rows": 8, "held": 95}, ["decode"], id="out of blocks"),
        pytest.param({"running": 8, "rows": 6, "held": 30}, ["transfer"], id="room to spare"),
        pytest.param({"running": 64, "rows": 5}, ["transfer"], id="places taken by transfers"),
    ],
)
def test_a_busy_decode_worker_is_not_blamed_for_a_slow_link(holding, verdict):
    assert Heartbeats().play(WINDOW_S, **holding, prefill=(0.2, 0), decode=(1, 9)) == verdict


def test_a_queue_that_moves_quickly_is_no_bottleneck():
    assert Heartbeats().play(WINDOW_S, rooms_per_s=500, prefill=(1, 9), decode=(1, 9)) == []


def test_a_burst_is_never_blamed_on_the_transfer_and_its_verdict_passes():
    heartbeats, idle = Heartbeats(), {"prefill": (0, 0), "decode": (0, 0)}
    heartbeats.play(WINDOW_S, **idle)
    rising = [heartbeats.play(1, prefill=(1, 40), decode=(1, 40)) for _ in range(12)]
    falling = [heartbeats.play(1, **idle) for _ in range(12)]

    assert (rising[-1], falling[-1]) == (["prefill"], [])
    assert all(verdict in ([], ["prefill"]) for verdict in rising + falling)


def test_a_new_worker_is_judged_by_its_own_time():
    heartbeats = Heartbeats()
    heartbeats.play(WINDOW_S, prefill1=(0.1, 0), decode=(1, 0))
    heartbeats.play(2, prefill2=(0.9, 0), decode=(1, 0))
    assert heartbeats.pressure.pool("prefill").busy == pytest.approx(0.9)


@pytest.mark.parametrize(
    ("burst", "pool"),
    [
        ({"running": 2, "prefill": (1, 5), "decode": (1, 6)}, "prefill"),
        ({"running": 64, "prefill": (0.2, 0), "decode": (1, 5)}, "decode"),
        ({"running": 2, "decode": (1, 5)}, "decode"),
    ],
)
def test_the_pool_that_a_short_burst_waited_for_is_named(burst, pool):
    heartbeats = Heartbeats()
    idle = {name: (0, 0) for name in burst if name != "running"}
    heartbeats.play(WINDOW_S, rooms_per_s=0, running=0, **idle)
    assert heartbeats.pressure.waited_for() == []
    assert heartbeats.play(0.6, rooms_per_s=10, **burst) == []
    assert heartbeats.pressure.waited_for() == [pool]


def test_the_queue_that_a_lost_worker_leaves_is_not_blamed_on_the_transfer():
    heartbeats, waiting = Heartbeats(), {"prefill": (0.2, 5), "decode1": (0.3, 9)}
    heartbeats.play(WINDOW_S, prefill=(1, 9), decode1=(1, 5), decode2=(1, 4))
    assert all("transfer" not in heartbeats.play(1, **waiting) for _ in range(9))
    assert heartbeats.play(2, **waiting) == ["transfer"]
