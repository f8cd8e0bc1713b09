"""The stored form of a session, and the rules that both kinds of table keep."""

import asyncio
import itertools
import time

import pytest

from kvrelay.frontend.errors import ApiError
from kvrelay.frontend.sessions.context import vocabulary_digest
from kvrelay.frontend.sessions.locks import SessionLocks
from kvrelay.runtime.settings import FrontendSettings
from kvrelay.state import sessions
from kvrelay.state.sessions import LocalSessions, OpenText, RedisSessions, Session
from kvrelay.state.store import Store, StoreError

# Released. Whatever changes, this key and this value must still open: never edit them.
FORMAT_1_KEY = "kvrelay:v1:session:sess-0123456789abcdef0123456789abcdef"
FORMAT_1 = (
    '{"version":1,"vocabulary":"78143d6639f6cfd0","keep_output":"all_but_last",'
    '"keep_stop_token":false,"retokenize":true,"cache_salt":"tenant","token_ids":[1,504,3575],'
    '"open_text":{"start":1,"text":"The café","add_special_tokens":false},'
    '"prefill":"prefill-1","decode":"decode-2","decode_tokens":2}'
)


def session_of(*token_ids):
    return Session(
        vocabulary="v",
        keep_output="all",
        keep_stop_token=True,
        retokenize=False,
        cache_salt="",
        token_ids=token_ids,
    )


@pytest.fixture
def run():
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture
def store(run, empty_database):
    store = Store(empty_database())
    yield store
    run(store.close())


@pytest.fixture(params=["redis", "local"])
def make_table(request, store):
    return LocalSessions if request.param == "local" else lambda ttl_s: RedisSessions(store, ttl_s)


def test_a_session_stored_in_format_1_opens(run, store):
    run(store.redis.set(FORMAT_1_KEY, FORMAT_1))

    assert run(RedisSessions(store, 60).read(FORMAT_1_KEY.rpartition(":")[2])) == Session(
        vocabulary=vocabulary_digest([b"<s>", b"", b" a", b"\xe2", b""]),
        keep_output="all_but_last",
        keep_stop_token=False,
        retokenize=True,
        cache_salt="tenant",
        token_ids=(1, 504, 3575),
        open_text=OpenText(1, "The café", add_special_tokens=False),
        prefill="prefill-1",
        decode="decode-2",
        decode_tokens=2,
    )


def test_only_the_first_ticket_writes(run, make_table):
    table = make_table(60)
    run(table.create("s", session_of()))

    assert [run(table.stand("s", ticket, joining=True)) for ticket in "abca"] == [0, 1, 2, 0]
    assert run(table.write("s", "b", session_of(2))) == "lapsed"
    assert [run(table.write("s", "a", session_of(1))) for _ in range(2)] == [None, None]
    run(table.leave("s", "a"))
    assert run(table.write("s", "a", session_of(3))) == "lapsed"
    assert [run(table.stand("s", ticket, joining=False)) for ticket in "abc"] == ["lapsed", 0, 1]
    assert run(table.read("s")) == session_of(1)


def test_a_queue_is_bounded_and_a_deleted_session_stays_deleted(run, make_table):
    table, most = make_table(60), sessions.MAX_QUEUED_PIECES
    run(table.create("s", session_of()))

    places = [run(table.stand("s", str(ticket), joining=True)) for ticket in range(most + 1)]
    assert places == [*range(most), "full"]
    assert [run(table.delete("s")) for _ in range(2)] == [True, False]
    assert run(table.write("s", "0", session_of(1))) == "gone"
    assert run(table.stand("s", "0", joining=True)) == "gone"
    run(table.leave("s", "0"))
    assert run(table.read("s")) is None


def test_a_lapsed_ticket_may_write_until_another_has_passed_it(run, store):
    table = RedisSessions(store, 60)
    run(table.create("s", session_of()))
    run(table.stand("s", "frozen", joining=True))
    run(store.redis.hset("kvrelay:v1:session-leases:s", "frozen", "0"))

    assert run(table.write("s", "frozen", session_of(1))) is None
    assert run(table.stand("s", "later", joining=True)) == 0
    assert run(table.write("s", "frozen", session_of(2))) == "lapsed"
    assert run(table.read("s")) == session_of(1)


def test_a_session_expires_only_while_idle(run, make_table):
    table = make_table(1)

    def hold_until_expired(held, idle):
        deadline_s = time.monotonic() + 60
        while run(table.read(idle)):
            assert time.monotonic() < deadline_s
            assert held is None or run(table.stand(held, "a", joining=True)) == 0
            run(asyncio.sleep(0.03))

    run(table.create("busy", session_of()))
    run(table.stand("busy", "a", joining=True))
    run(table.create("idle", session_of()))
    hold_until_expired("busy", "idle")
    assert run(table.read("busy"))
    run(table.leave("busy", "a"))
    hold_until_expired(None, "busy")


def test_a_frontend_alone_holds_a_bounded_number(run):
    table, names = LocalSessions(600), map(str, itertools.count())

    async def fill():
        return [await table.create(next(names), session_of()) for _ in range(1025)]

    assert run(fill()) == [True] * sessions.MAX_LOCAL_SESSIONS + [False]
    run(table.delete("0"))
    assert run(table.create("another", session_of()))


def test_a_frontend_bounds_a_pieces_wait(run):
    table = LocalSessions(60)
    locks = SessionLocks(table, FrontendSettings(request_timeout_s=0.01))

    async def main():
        await table.create("s", session_of())
        with locks.take("s") as first:
            await first.wait()
            with locks.take("s") as second, pytest.raises(ApiError, match="earlier pieces"):
                await second.wait()

    run(main())


@pytest.mark.parametrize(
    ("reply_lost", "passed", "code", "kept"),
    [
        (True, False, None, (1,)),
        (False, True, "piece_superseded", ()),
        (True, True, "piece_unconfirmed", (1,)),
    ],
)
def test_a_commit_never_misreports_what_it_did(run, reply_lost, passed, code, kept):
    class Unreliable(LocalSessions):
        losing = reply_lost

        async def write(self, session_id, ticket, session):
            losing, self.losing = self.losing, False
            if losing:
                await super().write(session_id, ticket, session)
            if passed:
                await self.leave(session_id, ticket)
            if losing:
                raise StoreError("no reply")
            return await super().write(session_id, ticket, session)

    table = Unreliable(60)

    async def commit():
        await table.create("s", session_of())
        with SessionLocks(table, FrontendSettings()).take("s") as lock:
            await lock.wait()
            try:
                return await lock.commit(session_of(1))
            except ApiError as error:
                return error.code

    assert run(commit()) == code
    assert run(table.read("s")).token_ids == kept
