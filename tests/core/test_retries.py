"""What the dispatcher does when many rooms are lost, moved or left unread at once."""

import itertools

import pytest

from kvrelay.decode.role import DecodeRole
from kvrelay.frontend.dispatch.admission import UNREAD_FACTOR
from kvrelay.frontend.dispatch.dispatcher import (
    DispatchConfig,
    Dispatcher,
)
from kvrelay.frontend.dispatch.prompt import Prompt
from kvrelay.frontend.dispatch.retries import DRAIN_GRACE_S
from kvrelay.frontend.errors import ApiError
from kvrelay.prefill.role import PrefillRole
from kvrelay.protocol.actions import Linked, Send
from kvrelay.protocol.messages import (
    NO_TOKEN_LEFT,
    Delta,
    Failure,
    Grant,
    Offer,
    Output,
    Peer,
    PromptResult,
    Started,
    Submit,
)
from kvrelay.protocol.sampling import Sampling, Token
from tests.core.parts import (
    DECODE,
    FRONTEND,
    PREFILL,
    Recorder,
    finish,
    handoff_submit,
    status,
    worker_core,
)

POOL_WAIT_S = 10
OTHERS = [Peer(f"decode-{number}", f"tcp://{number}") for number in range(7)]


class Frontend:
    def __init__(self, *workers, max_pending=1000, budget=2):
        config = DispatchConfig(3, max_pending, 1.5, POOL_WAIT_S, 3600)
        self._budget = budget
        self.dispatcher = Dispatcher("words", config, itertools.count(1).__next__)
        self.states = dict.fromkeys(workers, "ready")
        self.submits = {}
        self.now_s = 0.0
        self.wait(0.2)

    def submit(self, *, n=1, max_tokens=10):
        request_id, listener = str(len(self.dispatcher.requests)), Recorder()
        prompts = [Prompt((1, 2, 3), Sampling(max_tokens), n)]
        self.dispatcher.submit(request_id, prompts, listener, self.now_s)
        self._take_submits()
        return listener

    def open(self, room):
        submit = self.submits[room]
        ends = "length" if submit.decode is None else None
        firsts = tuple(Delta(room, choice, 0, Token(1), ends) for choice in submit.choices)
        self.dispatcher.on_message(
            PREFILL, Output((PromptResult(room, 0, (), firsts),)), self.now_s
        )

    def report(self, worker, report):
        self.dispatcher.on_message(worker, Output((report,)), self.now_s)
        self._take_submits()

    def wait(self, duration_s):
        """Every worker in `states` answers each heartbeat, and has all of its rooms."""
        for _ in range(round(duration_s / 0.2)):
            self.now_s += 0.2
            for peer, state in self.states.items():
                known = self.dispatcher.roster.workers.get(peer.id)
                rooms = tuple(known.confirmed_s) if known else ()
                beat = status(
                    peer, rooms=rooms, ping_s=self.now_s, state=state, budget=self._budget
                )
                self.dispatcher.on_message(peer, beat, self.now_s)
            self.dispatcher.tick([], self.now_s)
            self._take_submits()

    def _take_submits(self):
        sent = (send.message for send in self.dispatcher.take_sends())
        self.submits |= {submit.room: submit for submit in sent if isinstance(submit, Submit)}

    def retries(self):
        return [submit for submit in self.submits.values() if submit.retry]


def test_the_choices_of_a_lost_room_stay_together_so_a_fatal_request_takes_one_worker_a_try():
    frontend = Frontend(PREFILL, DECODE, *OTHERS)
    frontend.submit(n=4)
    frontend.open(1)
    del frontend.states[frontend.submits[1].decode]
    frontend.wait(3)
    assert len(frontend.retries()) == 4
    assert len({submit.decode for submit in frontend.retries()}) == 1


def test_a_draining_worker_hands_on_all_of_its_rooms_at_once():
    frontend = Frontend(DECODE, PREFILL)
    for room in range(1, 101):
        frontend.submit()
        frontend.open(room)
    frontend.states |= {DECODE: "draining", OTHERS[0]: "ready"}
    frontend.wait(DRAIN_GRACE_S + 1)
    assert [submit.decode for submit in frontend.retries()] == [OTHERS[0]] * 100


def test_the_wait_for_a_pool_starts_when_its_last_worker_has_drained():
    frontend = Frontend(PREFILL, DECODE)
    frontend.states[DECODE] = "draining"
    frontend.wait(0.2)
    client = frontend.submit()
    frontend.wait(2 * POOL_WAIT_S)
    assert client.ends == []
    del frontend.states[DECODE]
    frontend.wait(POOL_WAIT_S + 2)
    assert [error.code for error in client.ends] == ["no_workers"]


def test_unread_answers_have_a_bound_of_their_own():
    frontend = Frontend(PREFILL, DECODE, max_pending=2)
    for room in range(1, 2 * UNREAD_FACTOR + 1):
        client = frontend.submit(max_tokens=1)
        frontend.open(room)
        assert client.ends == [None]
    with pytest.raises(ApiError, match="yet to read"):
        frontend.submit()


def pairs(frontend):
    return [(submit.prefill, submit.decode) for submit in frontend.submits.values()]


def test_a_declined_shortcut_goes_through_prefill_at_once_and_is_no_retry():
    frontend = Frontend(PREFILL, DECODE, budget=8)
    frontend.submit()
    frontend.report(DECODE, Failure(1, "declined", "not cached"))
    assert pairs(frontend) == [(None, DECODE), (PREFILL, DECODE)]
    events = [event.state for event in frontend.dispatcher.take_room_events()]
    assert events == ["queued", "rerouted", "queued"]
    assert not frontend.retries() and not frontend.dispatcher.retry_counts


def test_a_burst_of_short_prompts_gives_decode_one_step_s_worth():
    frontend = Frontend(PREFILL, DECODE, budget=8)
    for _ in range(10):
        frontend.submit()
    assert pairs(frontend) == [(None, DECODE)] * 2 + [(PREFILL, DECODE)] * 8


def test_what_queues_on_decode_goes_to_a_prefill_pool_that_is_back():
    frontend = Frontend(DECODE)
    for _ in range(3):
        frontend.submit()
    frontend.report(DECODE, Started(1))
    frontend.states[PREFILL] = "ready"
    frontend.wait(1)
    assert pairs(frontend) == [(None, DECODE)] * 3 + [(PREFILL, DECODE)] * 2


def test_a_draining_prefill_worker_finishes_what_no_other_can_take():
    frontend = Frontend(PREFILL, DECODE)
    frontend.submit()
    frontend.states[PREFILL] = "draining"
    frontend.wait(DRAIN_GRACE_S + 1)
    frontend.submit()
    assert pairs(frontend) == [(PREFILL, DECODE), (None, DECODE)]


@pytest.mark.parametrize(("budget", "roles"), [(2, "ppp"), (8, "dpp")], ids=["long", "short"])
def test_a_prompt_that_kills_the_only_prefill_worker_waits_for_the_next(budget, roles):
    frontend, killed = Frontend(PREFILL, DECODE, *OTHERS, budget=budget), []
    client = frontend.submit(n=4)
    while not client.ends:
        latest = frontend.submits[max(frontend.submits)]
        killed.append(latest.prefill or latest.decode)
        frontend.report(killed[-1], Started(latest.room))
        del frontend.states[killed[-1]]
        frontend.wait(3)
        if latest.prefill:
            frontend.states[Peer(f"prefill-{len(killed)}", "tcp://next")] = "ready"
            frontend.wait(0.2)
    assert "".join(peer.id[0] for peer in killed) == roles
    assert [error.code for error in client.ends] == ["attempts_exhausted"]


def test_only_the_prompts_that_a_lost_prefill_worker_had_begun_are_kept_from_decode():
    frontend = Frontend(PREFILL, DECODE)
    begun, queued = frontend.submit(), frontend.submit()
    frontend.report(PREFILL, Started(1))
    del frontend.states[PREFILL]
    frontend.wait(POOL_WAIT_S + 3)
    assert [(each.request, each.prefill) for each in frontend.retries()] == [("1-p0", None)]
    assert queued.ends == []
    assert [error.code for error in begun.ends] == ["no_workers"]
    assert "no prefill worker has replaced the one that was lost" in begun.ends[0].message


def test_prefill_computes_retries_before_new_rooms():
    core, computed = worker_core(PREFILL, PrefillRole, step_tokens=8), []
    for room in 1, 2, 3, 4:
        core.on_message(FRONTEND, handoff_submit(room, retry=room > 2), 0.0)
    while step := core.next_step(0.0):
        computed.append(step.chunks[0].tokens[0])
        finish(core, step)
    assert computed == [3, 4, 1, 2]


def test_decode_grants_a_retry_before_new_rooms():
    core = worker_core(DECODE, DecodeRole)
    for room in 1, 2, 3:
        core.on_message(FRONTEND, handoff_submit(room, retry=room == 3), 0.0)
        core.on_message(PREFILL, Offer(room), 0.0)
    core.on_mover(Linked(PREFILL.id), 0.0)
    core.next_step(0.0)
    sent = [action.message for action in core.take_actions() if isinstance(action, Send)]
    assert [grant.room for grant in sent if isinstance(grant, Grant)] == [3, 1, 2]


@pytest.mark.parametrize(
    ("reason", "status", "code"),
    [(NO_TOKEN_LEFT, 400, "no_token_left"), ("the logits are NaN", 500, "generation_failed")],
)
def test_only_rules_that_leave_no_token_are_the_client_s_fault(reason, status, code):
    frontend = Frontend(PREFILL, DECODE)
    frontend.submit()
    frontend.report(DECODE, Failure(1, "error", reason))
    (request,) = frontend.dispatcher.requests.values()
    assert (request.error.status, request.error.code) == (status, code)
