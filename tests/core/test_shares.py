"""Fair shares in admission, pacing and a worker's queue; and tenants with their limits."""

import itertools
from collections import Counter

import pytest
from msgspec.structs import replace
from pydantic import ValidationError

from kvrelay.decode.role import DecodeRole
from kvrelay.frontend.dispatch.dispatcher import DispatchConfig, Dispatcher
from kvrelay.frontend.dispatch.pacing import WINDOW_TOKENS
from kvrelay.frontend.dispatch.prompt import Prompt
from kvrelay.frontend.errors import ApiError
from kvrelay.prefill.role import PrefillRole
from kvrelay.protocol.messages import Delta, Output, PromptResult, Share, Submit
from kvrelay.protocol.sampling import Sampling, Token
from kvrelay.runtime import clock
from kvrelay.runtime.settings import FrontendSettings
from kvrelay.runtime.tenants import Tenant
from tests.core.parts import (
    DECODE,
    FRONTEND,
    PREFILL,
    Recorder,
    finish,
    local_submit,
    reports,
    status,
    worker_core,
)


class Frontend:
    def __init__(self, *tenants, max_pending=2048):
        config = DispatchConfig(3, max_pending, 1.5, 10, 3600, "always", tenants)
        self.dispatcher = Dispatcher("words", config, itertools.count(1).__next__)
        self.sent, self.now_s = {}, 0.0
        self.beat()

    def ask(self, tenant="a", *, prompts=1, n=1, length=3):
        """Return the error, if it is refused."""
        batch = [Prompt((1,) * length, Sampling(50), n, tenant=tenant)] * prompts
        try:
            self.dispatcher.submit(
                str(len(self.dispatcher.requests)), batch, Recorder(), self.now_s
            )
        except ApiError as error:
            return error
        self._take()
        return None

    def beat(self, elapsed_s=0.2):
        self.now_s += elapsed_s
        for peer in PREFILL, DECODE:
            beat = status(peer, rooms=tuple(self.sent), ping_s=self.now_s)
            self.dispatcher.on_message(peer, beat, self.now_s)
        self.dispatcher.tick([], self.now_s)
        self._take()

    def _take(self):
        messages = (send.message for send in self.dispatcher.take_sends())
        self.sent |= {each.room: each for each in messages if isinstance(each, Submit)}


@pytest.mark.parametrize("neighbour", ["a", "b"])
def test_a_request_that_takes_all_of_max_pending_keeps_nobody_out(neighbour):
    frontend = Frontend()
    assert frontend.ask(prompts=16, n=128) is None
    assert [frontend.ask(neighbour) for _ in range(100)] == [None] * 100
    assert frontend.ask(prompts=16, n=128).code == "overloaded"


def test_a_full_frontend_admits_each_tenant_up_to_its_weight():
    frontend = Frontend(Tenant("a", 1), Tenant("b", 3), max_pending=100)
    admitted = [sum(frontend.ask(name) is None for _ in range(200)) for name in "ab"]
    assert admitted == [100, 75]


def test_a_batch_goes_out_as_workers_confirm_it_and_neither_fills_their_queues_nor_times_out():
    frontend = Frontend()
    frontend.ask(prompts=2047, length=1500)
    counts = [len(frontend.sent)]
    for _ in range(60):
        frontend.beat()
        counts.append(len(frontend.sent))
    assert 0 < counts[0] < counts[1] and counts[0] * 1500 <= WINDOW_TOKENS
    assert counts[-1] == 2048 // 5 + 1 and frontend.dispatcher.admission.pending == 2047
    frontend.ask()
    assert len(frontend.sent) == counts[-1] + 1


def test_the_clock_waits_for_a_late_heartbeat(monkeypatch):
    monkeypatch.setattr(clock.time, "monotonic", itertools.count(0, 0.3).__next__)
    awake = clock.AwakeClock()
    beat_s = awake.beat()
    assert max(awake.now_s() for _ in range(20)) == beat_s + 2 * clock.HEARTBEAT_S


def test_a_rate_of_requests_says_how_long_to_wait_and_binds_no_other_tenant():
    frontend = Frontend(Tenant("a", requests_per_min=2))
    *admitted, error = (frontend.ask() for _ in range(3))
    assert admitted == [None, None] and frontend.ask("b") is None
    assert (error.status, error.code, error.retry_after_s) == (429, "rate_limit_exceeded", 30)
    frontend.beat(29)
    assert frontend.ask()
    frontend.beat(1.01)
    assert frontend.ask() is None


def test_a_rate_of_tokens_counts_prompts_and_answers():
    frontend = Frontend(Tenant("a", tokens_per_min=60))
    frontend.ask(length=40)
    first, *later = (Delta(1, 0, position, Token(1), None) for position in range(30))
    output = Output((PromptResult(1, 0, (), (first,)), *later))
    frontend.dispatcher.on_message(DECODE, output, frontend.now_s)
    assert frontend.ask().retry_after_s == 11
    account = frontend.dispatcher.admission.accounts["a"]
    assert (account.prompt_tokens, account.generated_tokens, account.refusals) == (40, 30, 1)


def test_a_tenant_holds_no_more_than_its_limit():
    frontend = Frontend(Tenant("a", max_pending=4))
    assert frontend.ask(n=5).status == 400
    assert frontend.ask(n=3) is None and frontend.ask(n=2).status == 429
    frontend.dispatcher.abort("0", "enough")
    assert frontend.ask(n=4) is None


def test_keys_are_tenants():
    entries = " name=a key=x= key=y weight=2.5\tmax_pending=3 , name=b key=z"
    found = FrontendSettings(tenant=entries, api_key="p=q,z").tenants
    first = Tenant("a", 2.5, max_pending=3)
    assert found == {"p=q": Tenant("key-1"), "x=": first, "y": first, "z": Tenant("b")}


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ("SECRET", "word 1 is not FIELD=VALUE"),
        ("name=a SECRET=", "word 2"),
        ("name=a;key=SECRET", "spaces between"),
        ("name=a,key=SECRET", "spaces between"),
        ("name=a key=k weight=SECRET", "weight"),
        ("name=a key=SECRET weight=nan", "weight"),
        ("name=a key=SECRET max_pending=0", "max_pending"),
        ("name=a key=SECRET name=b key=k", "commas"),
        ("name=a key=SECRET,name=b key=SECRET", "tenant 2: an earlier one has its key"),
    ],
)
def test_a_bad_tenant_is_refused_without_its_key(entries, cause):
    with pytest.raises(ValidationError) as raised:
        FrontendSettings(tenant=entries)
    message = raised.value.errors()[0]["msg"]
    assert cause in message and "SECRET" not in message


def computed_in_order(shares, steps):
    """The shares of the prompts that a prefill worker computes, one to a step."""
    core = worker_core(PREFILL, PrefillRole, step_tokens=8)
    for room, share in enumerate(shares):
        prompt = (room % 50, room // 50) * 4
        submit = Submit(room, prompt, (), (0,), Sampling(1), PREFILL, None, share=share)
        core.on_message(FRONTEND, submit, 0.0)
    for _ in range(steps):
        finish(core, core.next_step(0.0))
    return [shares[each.room] for each in reports(core) if isinstance(each, PromptResult)]


def test_prefill_serves_tenants_by_weight_and_a_tenants_requests_equally():
    batch, other, heavy = Share("batch", "a"), Share("other", "a"), Share("heavy", "b", 3)
    served = Counter(computed_in_order([batch] * 40 + [other] * 10 + [heavy] * 40, 40))
    assert served == {batch: 5, other: 5, heavy: 30}


def test_priority_orders_a_tenants_own_requests_and_no_others():
    late, early = Share("late", "b", priority=1), Share("early", "b", priority=-5)
    other = Share("other", "a", priority=9)
    served = computed_in_order([late] * 2 + [early] * 2 + [other] * 4, 8)
    assert served == [other, early] * 2 + [other, late] * 2


def test_a_request_alone_has_every_seat_and_its_choices_take_turns_with_a_newcomer():
    core = worker_core(DECODE, DecodeRole)
    seats = core.scheduler.max_seqs

    def tokens(steps):
        for _ in range(steps):
            finish(core, core.next_step(0.0))
        return Counter((d.room, d.choice) for d in reports(core) if isinstance(d, Delta))

    greedy = replace(local_submit(1, (1, 2), max_tokens=99), choices=tuple(range(2 * seats)))
    core.on_message(FRONTEND, greedy, 0.0)
    tokens(1)
    assert list(tokens(2).values()) == [1] * 2 * seats
    core.on_message(FRONTEND, local_submit(2, (3, 4), max_tokens=99), 0.0)
    tokens(2)
    shared = tokens(2 * seats)
    assert shared.pop((2, 0)) == 2 * seats and set(shared.values()) == {seats - 1}


def test_a_stream_that_resumes_does_not_wait_for_a_seat():
    core = worker_core(DECODE, DecodeRole)
    seats = core.scheduler.max_seqs
    for room in range(seats + 1):
        core.on_message(FRONTEND, local_submit(room, (1, 2), max_tokens=99), 0.0)
    resumed = replace(local_submit(99, (1, 2), max_tokens=99), generated=(3,))
    finish(core, core.next_step(0.0))
    core.on_message(FRONTEND, resumed, 0.0)
    for _ in range(4):
        finish(core, core.next_step(0.0))
    assert {each.room for each in reports(core) if isinstance(each, Delta)} == {*range(seats), 99}


@pytest.mark.parametrize(("length", "admitted"), [(8, True), (120, False)])
def test_streams_give_up_blocks_to_a_newcomer_unless_it_would_hold_more(length, admitted):
    core = worker_core(DECODE, DecodeRole, num_blocks=40)
    greedy = replace(local_submit(1, (1, 2), max_tokens=99), choices=(0, 1, 2, 3))
    core.on_message(FRONTEND, greedy, 0.0)
    while core.scheduler.pool.free:
        finish(core, core.next_step(0.0))
    core.on_message(FRONTEND, local_submit(2, (3,) * length, max_tokens=5), 0.0)
    for _ in range(2):
        finish(core, core.next_step(0.0))
    rooms = [each.submit.room for each in core.scheduler.running]
    assert rooms == [1, 1, 1, 2 if admitted else 1]
