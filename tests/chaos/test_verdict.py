"""Each check of a chaos run can fail, and the seed fixes what is done."""

from dataclasses import replace

import pytest

from tests.chaos.clients import Call
from tests.chaos.faults import Fault, Outcome, plan
from tests.chaos.verdict import Run, judge
from tests.chaos.workload import make_requests

(REQUEST,) = make_requests(1, seed=0)
CALM = Call(REQUEST, "", b"an answer", gaps=[(0.0, 0.5)])
PAUSED = replace(CALM, gaps=[(9.9, 12.0)])
KILL = Outcome(Fault("kill", "decode", False, 0), at_s=10.0, in_flight=1, retries=1)
IDLE = {"running": 0, "waiting": 0, "blocks": {"held": 0, "quarantined": 0}}
TIER = {"stored": 9, "loaded": 5, "held": 0}
IDLE["host_cache"] = TIER
SOUND = Run([CALM], 0, [PAUSED], [KILL], [IDLE], [{"frontend": 10**8}] * 8, returned_tokens=16)
SOUND = replace(SOUND, undrafted=[CALM], drafts=(9, 9))


@pytest.mark.parametrize(
    ("change", "missed"),
    [
        ({}, []),
        ({"reference_retries": 1}, ["undisturbed run"]),
        ({"calls": [replace(PAUSED, digest=b"another")]}, ["changed answers"]),
        ({"calls": [replace(PAUSED, digest=None, error="status 503")]}, ["client errors"]),
        ({"outcomes": [replace(KILL, retries=0)]}, ["faults"]),
        ({"outcomes": [replace(KILL, in_flight=0)]}, ["faults"]),
        ({"workers": [IDLE | {"blocks": {"held": 0, "quarantined": 1}}]}, ["leaked blocks"]),
        ({"returned_tokens": 0}, ["tokens returned to one prefill worker"]),
        ({"undrafted": [replace(CALM, digest=b"another")]}, ["changed answers"]),
        ({"drafts": (0, 9)}, ["drafts"]),
        ({"workers": []}, ["host tier", "leaked blocks"]),
        ({"workers": [IDLE | {"host_cache": TIER | {"held": 1}}]}, ["host tier"]),
        ({"workers": [IDLE | {"host_cache": TIER | {"loaded": 0}}]}, ["host tier"]),
        ({"memory_bytes": [{"frontend": n * 10**7} for n in range(8)]}, ["memory of frontend"]),
        (
            {"calls": [replace(CALM, gaps=[(9.9, 13.6)])]},
            ["longest pause of any stream after a kill"],
        ),
    ],
)
def test_each_miss_is_reported(change, missed):
    checks = judge(replace(SOUND, **change))

    assert [seen.partition(":")[0] for ok, seen in checks if not ok] == missed


def test_the_seed_fixes_requests_and_faults():
    for make in (make_requests, plan):
        assert make(50, seed=1) == make(50, seed=1) != make(50, seed=2)
