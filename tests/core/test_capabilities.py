"""A room goes only to workers that have the capabilities it needs."""

import itertools

import pytest

from kvrelay.frontend.dispatch.dispatcher import DispatchConfig, Dispatcher
from kvrelay.frontend.dispatch.prompt import Home, Prompt
from kvrelay.frontend.errors import ApiError
from kvrelay.protocol import capabilities
from kvrelay.protocol.capabilities import GRAMMAR, LOCAL_PREFILL
from kvrelay.protocol.codec import decode, encode
from kvrelay.protocol.messages import (
    Delta,
    Output,
    Peer,
    PromptResult,
    Submit,
)
from kvrelay.protocol.sampling import Sampling, Token
from tests.core.parts import DECODE, PREFILL, Recorder, status

POOL_WAIT_S = 10
PLAIN, GUIDED = Sampling(10), Sampling(10, grammar="start: /a+/")
UNLISTED = None


class Frontend:
    """Each worker is named for its role, and given as the capabilities that it lists."""

    def __init__(self, disaggregate="auto", budget=2, **workers):
        config = DispatchConfig(3, 1000, 1.5, POOL_WAIT_S, 3600, disaggregate)
        self.dispatcher = Dispatcher("words", config, itertools.count(1).__next__)
        self.workers, self._budget = workers, budget
        self.beat(0.0)

    def beat(self, now_s):
        for name, listed in self.workers.items():
            peer, offered = Peer(name, f"tcp://{name}"), None if listed is None else set(listed)
            beat = status(peer, ping_s=now_s, budget=self._budget, capabilities=offered)
            self.dispatcher.on_message(*decode(encode(peer, "", beat), ""), now_s)
        self.dispatcher.tick([], now_s)

    def submit(self, sampling, **details):
        request_id, listener = str(len(self.dispatcher.requests)), Recorder()
        self.dispatcher.submit(request_id, [Prompt((1, 2, 3), sampling, **details)], listener, 0.0)
        return listener

    def takers(self):
        """The workers that have been sent a room since the last call."""
        sends = self.dispatcher.take_sends()
        return {send.to.id for send in sends if isinstance(send.message, Submit)}


def test_only_the_rooms_that_need_a_capability_avoid_workers_without_it():
    frontend = Frontend(
        prefill1=[], prefill2=[GRAMMAR, "from_the_future"], decode1=[], decode2=[GRAMMAR]
    )
    for _ in range(4):
        frontend.submit(GUIDED)
    assert frontend.takers() == {"prefill2", "decode2"}
    frontend.submit(PLAIN)
    assert frontend.takers() == {"prefill1", "decode1"}


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_pool_without_a_capability_refuses_at_once_and_names_it(role):
    frontend = Frontend(**{"prefill": [GRAMMAR], "decode": [GRAMMAR], role: []})
    with pytest.raises(ApiError, match=f"No {role} worker .*: grammar") as raised:
        frontend.submit(GUIDED)
    assert (raised.value.status, raised.value.code) == (400, "missing_capability")
    assert not frontend.takers() and not frontend.dispatcher.admission.pending


def test_a_room_that_has_lost_its_only_capable_worker_waits_and_then_names_what_is_missing():
    frontend = Frontend(prefill=[GRAMMAR], decode1=[GRAMMAR], decode2=[])
    client = frontend.submit(GUIDED)
    assert frontend.takers() == {"prefill", "decode1"}
    del frontend.workers["decode1"]
    for now_s in range(1, POOL_WAIT_S + 4):
        frontend.beat(now_s)
    (error,) = client.ends
    assert not frontend.takers()
    assert error.code == "no_workers"
    assert error.message.endswith("no decode worker has a capability that it needs: grammar.")


def test_a_stream_resumes_on_decode_if_no_prefill_worker_is_capable_any_more():
    frontend = Frontend(prefill=[GRAMMAR], decode=[GRAMMAR, LOCAL_PREFILL])
    frontend.submit(GUIDED)
    first = PromptResult(1, 0, (), (Delta(1, 0, 0, Token(1), None),))
    frontend.dispatcher.on_message(PREFILL, Output((first,)), 0.0)
    assert frontend.takers() == {"prefill", "decode"}
    frontend.workers = {"prefill2": [], "decode": [GRAMMAR, LOCAL_PREFILL]}
    for now_s in 1, 2, 3:
        frontend.beat(now_s)
    assert frontend.takers() == {"decode"}


@pytest.mark.parametrize("details", [{}, {"home": Home(None, "decode", 2)}], ids=["short", "piece"])
@pytest.mark.parametrize(
    ("listed", "takers"), [([LOCAL_PREFILL], {"decode"}), ([], {"prefill", "decode"})]
)
def test_a_shortcut_needs_local_prefill(details, listed, takers):
    frontend = Frontend(budget=2 if details else 8, prefill=[], decode=listed)
    frontend.submit(PLAIN, **details)
    assert frontend.takers() == takers


def test_without_local_prefill_a_request_waits_for_prefill_unless_none_will_come():
    frontend = Frontend(decode=[GRAMMAR])
    assert frontend.submit(PLAIN).ends == [] and not frontend.takers()
    with pytest.raises(ApiError, match=LOCAL_PREFILL):
        Frontend("never", decode=[GRAMMAR]).submit(PLAIN)


def test_a_worker_that_lists_nothing_can_do_what_the_last_release_could():
    assert capabilities.of_worker(status(PREFILL)) == {GRAMMAR}
    assert capabilities.of_worker(status(DECODE)) == {GRAMMAR, LOCAL_PREFILL}
    frontend = Frontend(decode=UNLISTED)
    frontend.submit(GUIDED, n=2)
    assert frontend.takers() == {"decode"}


def test_listing_a_sampling_field_is_all_that_makes_it_a_capability(monkeypatch):
    monkeypatch.setattr(capabilities, "CAPABILITY_FIELDS", (GRAMMAR, "min_p"))
    frontend = Frontend(decode1=UNLISTED, decode2=capabilities.offered_by("decode"))
    for _ in range(4):
        frontend.submit(Sampling(10, min_p=0.1))
    assert frontend.takers() == {"decode2"}
    frontend.submit(PLAIN)
    assert frontend.takers() == {"decode1"}
