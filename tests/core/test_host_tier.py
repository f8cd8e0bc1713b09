"""What goes to the host tier and comes back, and who waits for that. Pure cores only."""

from msgspec.structs import replace

from kvrelay.decode.role import DecodeRole
from kvrelay.frontend.dispatch.cache_map import CacheMap
from kvrelay.kv.prefix import Prefix
from kvrelay.prefill.role import PrefillRole
from kvrelay.protocol.actions import Copied, Copy, Linked, Send
from kvrelay.protocol.messages import Abort, Grant, Offer, Submit
from kvrelay.protocol.sampling import Sampling
from kvrelay.worker.ranks.fanout import Fanout
from tests.core.parts import BLOCK_SIZE, DECODE, FRONTEND, PREFILL, finish, info, worker_core

ROWS = 8
LENGTH = ROWS * BLOCK_SIZE + 1


class Worker:
    """A core whose steps and copies end when the test says so. Its pool holds one prompt."""

    def __init__(self, role=PrefillRole, num_blocks=ROWS + 4, host_blocks=100, **options):
        self._peer = PREFILL if role is PrefillRole else DECODE
        self.core = worker_core(
            self._peer, role, num_blocks=num_blocks, host_blocks=host_blocks, **options
        )
        self.steps, self.copies, self.sent, self._rooms = [], [], [], 0

    def submit(self, token, length=LENGTH, salt="", max_tokens=1, prefill=None):
        self._rooms += 1
        workers = (PREFILL, None) if self._peer is PREFILL else (prefill, DECODE)
        sampling = Sampling(max_tokens)
        self.tell(Submit(self._rooms, (token,) * length, (), (0,), sampling, *workers, salt))
        return self._rooms

    def tell(self, message, sender=FRONTEND):
        self.core.on_message(sender, message, 0.0)
        self.flush()

    def flush(self):
        self.steps += iter(lambda: self.core.next_step(0.0), None)
        actions = self.core.take_actions()
        self.copies += [action for action in actions if isinstance(action, Copy)]
        self.sent += [action.message for action in actions if isinstance(action, Send)]

    def end_step(self):
        finish(self.core, self.steps.pop(0))
        self.flush()

    def end_copy(self):
        self.core.on_copied(Copied(self.copies.pop(0).index), 0.0)
        self.flush()

    def settle(self):
        while self.steps or self.copies:
            self.end_copy() if self.copies else self.end_step()

    def computed_for(self, token, **options):
        """Serve one prompt, and say how many of its tokens were computed."""
        before = self.core.load().work.computed_tokens
        self.submit(token, **options)
        self.settle()
        return self.core.load().work.computed_tokens - before


def test_evicted_prompts_come_back_but_only_under_their_own_salt():
    worker = Worker()
    assert [worker.computed_for(token) for token in (1, 2, 3)] == [LENGTH] * 3
    assert worker.computed_for(1, salt="another") == LENGTH
    assert [worker.computed_for(token) for token in (1, 2, 3)] == [1] * 3
    assert worker.core.load().host_cache.loaded == 3 * ROWS


def test_a_full_tier_drops_the_end_of_the_oldest_prompt():
    worker = Worker(host_blocks=ROWS + ROWS // 2)
    for token in (1, 2, 3):
        worker.computed_for(token)
    assert 1 < worker.computed_for(1) < LENGTH


def test_a_tier_smaller_than_the_pool_still_adds_to_it():
    worker = Worker(num_blocks=4 * ROWS + 1, host_blocks=3 * ROWS)
    for token in range(5):
        worker.computed_for(token)
    assert [worker.computed_for(token) for token in range(5)] == [1] * 5


def evicted_from_a_wide_pool(**options):
    """Prompt 1 is wholly in the tier, and the pool has room for several."""
    worker = Worker(num_blocks=4 * ROWS, **options)
    for token in range(1, 6):
        worker.computed_for(token)
    return worker


def test_a_load_begins_during_a_step_and_holds_up_no_other_prompt():
    worker = evicted_from_a_wide_pool()
    worker.submit(6, length=3)
    worker.submit(1)
    assert worker.steps and sum(len(copy.loads) for copy in worker.copies) == ROWS

    worker.submit(7, length=3)
    worker.end_step()
    assert [chunk.tokens for step in worker.steps for chunk in step.chunks] == [(7, 7, 7)]


def test_prompts_with_one_prefix_share_its_load():
    worker = evicted_from_a_wide_pool()
    before = worker.core.load()
    for _ in range(3):
        worker.submit(1)
    assert not worker.steps
    worker.settle()
    after = worker.core.load()
    assert (after.host_cache.loaded, after.work.computed_tokens) == (
        before.host_cache.loaded + ROWS,
        before.work.computed_tokens + 3,
    )


def test_an_abort_leaves_its_blocks_to_the_copy_and_the_load_is_not_wasted():
    worker = evicted_from_a_wide_pool()
    worker.tell(Abort(worker.submit(1)))
    assert worker.core.load().blocks.held >= ROWS
    worker.settle()
    assert worker.core.load().blocks.held == 0
    assert worker.computed_for(1) == 1


def test_a_stream_grows_without_waiting_and_what_it_evicts_is_kept():
    worker = Worker(DecodeRole, num_blocks=2 * ROWS)
    worker.computed_for(1)
    worker.submit(2, length=2, max_tokens=(2 * ROWS - 4) * BLOCK_SIZE)
    while worker.core.open_rooms:
        assert worker.steps
        worker.end_step()
        if worker.copies:
            worker.end_copy()
    worker.settle()
    assert worker.core.load().host_cache.stored
    assert (worker.computed_for(1), worker.core.scheduler.preemptions) == (1, 0)


def test_a_grant_is_sent_only_once_its_blocks_have_been_stored():
    worker = Worker(DecodeRole)
    worker.computed_for(1)
    room = worker.submit(2, max_tokens=2, prefill=PREFILL)
    worker.core.on_mover(Linked(PREFILL.id), 0.0)
    worker.tell(Offer(room), PREFILL)
    worker.core.tick(1.0)  # Grants are repeated now.
    worker.flush()
    assert worker.copies and not any(isinstance(each, Grant) for each in worker.sent)
    worker.settle()
    assert sum(isinstance(each, Grant) for each in worker.sent) == 1


def test_a_copy_that_never_ends_restarts_the_worker():
    worker = evicted_from_a_wide_pool()
    worker.submit(1)
    assert worker.core.restart_reason(9.0) is None
    assert "host tier is stuck" in worker.core.restart_reason(11.0)
    worker.settle()
    assert worker.core.restart_reason(11.0) is None


def test_a_copy_has_ended_only_once_every_rank_has_ended_it():
    fanout, copy = Fanout([b"0", b"1"], heads=2, sends=True), Copy(0, ((1, 2),), ())
    assert list(fanout.split(copy)) == [(0, copy), (1, copy)]
    reports = [(0, 0), (0, 1), (1, 0), (1, 1)]
    joined = [fanout.join(rank, Copied(index)) for rank, index in reports]
    assert joined == [None, None, Copied(0), Copied(1)]


def test_a_frontend_remembers_what_fits_in_both_tiers():
    def remembered(host_blocks):
        guess = CacheMap(replace(info(PREFILL, num_blocks=ROWS), host_blocks=host_blocks))
        prefixes = [Prefix((token,) * LENGTH, "") for token in range(4)]
        for prefix in prefixes:
            guess.add(prefix)
        return sum(guess.cached_tokens(prefix) > 0 for prefix in prefixes)

    assert (remembered(0), remembered(2 * ROWS)) == (1, 3)
