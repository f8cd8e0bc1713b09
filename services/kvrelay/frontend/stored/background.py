"""Background responses: the pure keeper and its runs, wired to the table, the cluster and time.

One loop makes every exchange with the table. Each lease has a task that submits its request and
releases it, and each reader has a Transcript of its own.
"""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from weakref import WeakKeyDictionary

from msgspec import structs

from kvrelay.frontend import limits
from kvrelay.frontend.dialects.responses.encoder import failed_state
from kvrelay.frontend.dispatch.cluster import Cluster
from kvrelay.frontend.errors import ApiError
from kvrelay.frontend.generation import Generation
from kvrelay.frontend.memory import Claim, MemoryBudget
from kvrelay.frontend.stored import log
from kvrelay.frontend.stored.keeper import RENEW_S, Copy, Keeper, Lease, Order
from kvrelay.frontend.stored.log import Ending, Head, Plan, Style
from kvrelay.frontend.stored.run import Run, no_room
from kvrelay.frontend.stored.shelf import not_found, storage_errors, unreachable
from kvrelay.frontend.stored.transcript import Transcript
from kvrelay.frontend.text.backlog import admitted_bytes
from kvrelay.frontend.text.vocabulary import Vocabulary
from kvrelay.state.responses import LEASE_S, ResponseTable
from kvrelay.state.store import StoreError

logger = logging.getLogger(__name__)

_BUSY_S = 0.02
"""The pause between exchanges while anyone reads here. Tokens gather meanwhile."""
_IDLE_S = 0.5
"""How often an idle frontend looks for leases that have lapsed."""
_READER_COPIES = 8
"""A reader holds a log as bytes, as values and as events."""
_CLAIMS_AT_ONCE = 64
_CANCEL_WAIT_S = 3 * LEASE_S
"""Enough for a dead holder's successor to end the response."""
_LOSSES = {"gone": not_found, "full": no_room, "unreachable": unreachable}


@dataclass(slots=True)
class _Held:
    task: asyncio.Task[None]
    run: Run | None = None
    """None while the log is being replayed."""


class Background:
    def __init__(
        self,
        table: ResponseTable,
        cluster: Cluster,
        vocabulary: Vocabulary,
        digest: str,
        max_pending: int,
        memory: MemoryBudget,
    ) -> None:
        """`digest` is that of `vocabulary`."""
        self._table, self._cluster = table, cluster
        self._vocabulary, self._digest = vocabulary, digest
        self._max_pending, self._memory = max_pending, memory
        self._keeper = Keeper(secrets.token_hex(8), 2 * limits.KEEP_ALIVE_S)
        self._held: dict[Lease, _Held] = {}
        self._readers = 0
        self._grew: WeakKeyDictionary[Copy, asyncio.Event] = WeakKeyDictionary()
        self._hurry = asyncio.Event()
        self._loop: asyncio.Task[None] | None = None
        self._taking_over = False

    # From the service.

    def take_over(self, *, enabled: bool) -> None:
        """Say whether to claim the responses of frontends that have gone."""
        self._taking_over = enabled
        self._wake()

    async def hand_back(self) -> None:
        """Stop, and let other frontends take what is held here at once."""
        if self._loop:
            self._loop.cancel()
        exchange = self._keeper.hand_back(time.monotonic())
        self._flush()
        if exchange.writes:
            with contextlib.suppress(StoreError):  # Then the leases lapse.
                await self._table.exchange(exchange)

    # From the HTTP side.

    async def start(
        self,
        claim: Claim,
        name: str,
        head: Head,
        generation: Generation,
        style: Style,
        traceparent: str,
    ) -> None:
        """Return once the response is on workers and stored. After ApiError, it is neither."""
        generation = generation.fitted(self._cluster.max_tokens_that_fit)
        head = structs.replace(head, plan=Plan(self._digest, generation, style))
        lease = self._keeper.create(name, log.line(head))
        run = self._new_run(lease, head, b"")
        claim.hold("answer", admitted_bytes(generation))
        try:
            await self._cluster.submit(head.id, generation.prompts, run, traceparent)
        except BaseException:
            self._cluster.release(head.id)
            raise
        task = asyncio.create_task(_forever())
        task.add_done_callback(lambda _: self._cluster.release(head.id))
        kept = claim.hand_over()
        task.add_done_callback(lambda _: kept.release())
        self._held[lease] = _Held(task, run)
        self._keeper.hold(lease)
        with self._following(name) as copy:
            await self._grown(copy, 0)

    async def events(self, name: str, starting_after: int, claim: Claim) -> AsyncGenerator[bytes]:
        """A response's events as they come. ApiError can come only before the first bytes."""
        with self._following(name) as copy:
            await self._grown(copy, 0)
            claim.hold("answer", _READER_COPIES * len(copy.data))
            head, at = await asyncio.to_thread(log.read_head, bytes(copy.data))
            if head.plan is None:
                raise not_background("stream")
            self._check_vocabulary(head.plan)
            transcript = Transcript(head, self._vocabulary, starting_after)
            yield transcript.take_events()
            while not transcript.ended:
                try:
                    await self._grown(copy, at)
                    lines, at = copy.data[at:], len(copy.data)
                    for entries in log.read_entries(lines):
                        for entry in entries:
                            transcript.add(entry)
                        yield transcript.take_events()
                        await asyncio.sleep(0)
                except ApiError as error:
                    transcript.add(transcript.ending(error))
                    yield transcript.take_events()

    async def cancel(self, name: str) -> None:
        """Return once the response has ended, or after a while if no frontend can end it."""
        with storage_errors():
            await self._table.cancel(name)
        with self._following(name) as copy, contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_CANCEL_WAIT_S):
                while not log.read_ending(copy.data):
                    await self._grown(copy, len(copy.data))

    # Readers.

    @contextlib.contextmanager
    def _following(self, name: str) -> Iterator[Copy]:
        copy = self._keeper.follow(name)
        self._readers += 1
        self._wake()
        try:
            yield copy
        finally:
            self._readers -= 1
            self._keeper.unfollow(copy)

    async def _grown(self, copy: Copy, beyond: int) -> None:
        while len(copy.data) <= beyond:
            if copy.loss:
                raise _LOSSES[copy.loss]()
            await self._grew.setdefault(copy, asyncio.Event()).wait()

    # Holders.

    def _new_run(self, lease: Lease, head: Head, lines: bytes) -> Run:
        assert head.plan
        self._check_vocabulary(head.plan)
        transcript = Transcript(head, self._vocabulary, starting_after=None)
        earlier = chain.from_iterable(log.read_entries(lines))
        fingerprint = partial(self._cluster.fingerprint, head.id)
        return Run(lease, head.plan.generation.prompts[0], transcript, earlier, fingerprint)

    def _check_vocabulary(self, plan: Plan) -> None:
        if plan.vocabulary != self._digest:
            raise log.incompatible("it was made for a model with another vocabulary")

    async def _resume(self, lease: Lease) -> None:
        """Runs until the lease is dropped."""

        def replay(data: bytes) -> tuple[str, Generation, Run]:
            head, at = log.read_head(data)
            assert head.plan
            return head.id, head.plan.generation, self._new_run(lease, head, data[at:])

        try:
            request_id, generation, run = await asyncio.to_thread(replay, bytes(lease.copy.data))
        except log.LaterFormat:
            self._keeper.give_up(lease)  # For a frontend of that release.
            return
        except Exception as fault:  # Left alone, it would be claimed and fail again for ever.
            logger.exception("cannot take a response over")
            error = fault if isinstance(fault, ApiError) else log.incompatible("its replay failed")
            lease.append(Ending(fields=failed_state(error, cancellable=False)))
            return
        self._held[lease].run = run
        self._cluster.stats.takeovers += 1
        logger.info("took over %s", request_id)
        claim = Claim(self._memory, generation.prompts[0].tenant)
        try:
            await self._submit_again(request_id, run, claim, admitted_bytes(generation))
            await _forever()
        finally:
            claim.release()
            self._cluster.release(request_id)

    async def _submit_again(self, request_id: str, run: Run, claim: Claim, size_bytes: int) -> None:
        """The response was admitted once, so it waits out an overload."""
        if run.prompt is None:
            run.on_end(None)
        while run.prompt and not run.ended:
            try:
                claim.hold("answer", size_bytes)
                await self._cluster.submit(request_id, [run.prompt], run)
                return
            except ApiError as error:
                if error.status != 429:
                    run.on_end(error)
            await asyncio.sleep(_IDLE_S)

    # The loop.

    def _wake(self) -> None:
        self._hurry.set()
        if self._loop is None:
            self._loop = asyncio.create_task(self._exchange_until_idle())

    async def _exchange_until_idle(self) -> None:
        keeper = self._keeper
        while keeper.copies or self._taking_over:
            self._hurry.clear()
            able = self._taking_over and self._cluster.not_ready() is None
            claims = max(0, min(_CLAIMS_AT_ONCE, self._max_pending - len(self._held))) * able
            started_s = time.monotonic()
            try:
                reply = await self._table.exchange(keeper.next_exchange(started_s, claims))
            except StoreError:
                keeper.on_failure()
            else:
                keeper.on_reply(reply, time.monotonic())
            self._flush()
            # However many responses run, Redis has at least half of its time for others.
            await asyncio.sleep(max(_BUSY_S, min(time.monotonic() - started_s, RENEW_S)))
            if not self._readers:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(RENEW_S if self._held else _IDLE_S):
                        await self._hurry.wait()
        self._loop = None

    def _flush(self) -> None:
        for order in self._keeper.take_orders():
            self._carry_out(order)
        for copy in self._keeper.take_changed():
            if grew := self._grew.pop(copy, None):
                grew.set()

    def _carry_out(self, order: Order) -> None:
        lease = order.lease
        if order.kind == "resume":
            self._held[lease] = _Held(asyncio.create_task(self._resume(lease)))
        elif order.kind == "drop":
            if held := self._held.pop(lease, None):
                held.task.cancel()
        elif run := self._held[lease].run:
            run.stop(order.kind)


def not_background(param: str | None) -> ApiError:
    return ApiError(400, "That needs a response that was made with background.", param=param)


async def _forever() -> None:
    await asyncio.Event().wait()
