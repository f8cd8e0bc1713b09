"""Background responses in a simulated cluster: the real keeper, runs and table, under faults.

Beside the scenario's own faults, frontends are killed, frozen and drained under their responses,
and the table loses commands and replies, takes commands late, goes away, and comes back empty.
"""

from itertools import chain

from msgspec import Raw

from kvrelay.frontend.errors import ApiError
from kvrelay.frontend.stored import log
from kvrelay.frontend.stored.keeper import Keeper
from kvrelay.frontend.stored.log import Computed, Drawn, Ending, Head
from kvrelay.frontend.stored.run import Run
from kvrelay.state.responses import MemoryTable
from tests.simulation.model import POISON, reference_answer
from tests.simulation.processes import TICK_S, Frontend
from tests.simulation.scenario import UNLIMITED
from tests.simulation.violation import Violation
from tests.simulation.world import World

KEEP_ALIVE_S = 0.2
"""So short that two holders of one response seldom write the same lines."""
_BUSY_S, _LATENCY_S, _TIMEOUT_S = 0.04, 0.01, 0.3
_FRONTEND_FAULTS = ("kill", "kill", "freeze", "freeze", "drain", "outage", "wipe")


def simulate_takeovers(seed):
    return TakeoverWorld(seed).run()


def _entries(data):
    try:
        return list(chain.from_iterable(log.read_entries(data[log.read_head(data)[1] :])))
    except ApiError as error:
        raise Violation(error.message) from error


class Response:
    """A client that follows its response from frontend to frontend, and checks what it reads."""

    def __init__(self, world, name):
        self._world, self.name = world, name
        rng, scenario = world.rng, world.scenario
        while True:
            self.prompt = prompt = scenario._prompt(rng)
            plain = not (prompt.sampling.score_prompt or prompt.sampling.grammar)
            long = prompt.sampling.max_tokens > 2
            if plain and long and prompt.n == 1 and POISON not in prompt.tokens:
                break
        self.stop_at = rng.randrange(POISON) if rng.random() < 0.2 else None
        self.seen = []
        self.frontend = self.ending = None
        self.known = False
        """Whether the client has been given the id."""
        self.cancelled = self.deleted = self.may_be_lost = False

    def attach(self):
        if self.ending is None and self.frontend is None:
            if frontends := self._world.live("frontend"):
                self.frontend = self._world.rng.choice(frontends)
                self.frontend.handle(self.frontend.follow, self)
            else:
                self._world.timeline.after(TICK_S, self.attach)

    def cut_off(self):
        self.frontend = None
        self._world.timeline.after(self._world.rng.random() * 0.2, self.attach)

    def read(self, copy):
        entries = _entries(copy.data) if copy.data else []
        if entries[: len(self.seen)] != self.seen[: len(entries)]:
            self._lose("has events that differ from those that were sent")
            return
        for entry in entries[len(self.seen) :]:
            if self.ending:
                raise Violation(f"response {self.name} goes on after its end")
            self.seen.append(entry)
            if isinstance(entry, Ending):
                self._check(entry.fields["code"])
        if copy.loss == "unreachable":
            self.cut_off()
        elif copy.loss and not self.ending:
            self._lose("was lost")

    def _lose(self, complaint):
        if not (self.may_be_lost or (self.deleted and complaint == "was lost")):
            raise Violation(f"response {self.name} {complaint}")
        self.ending = "deleted" if self.deleted else "lost with the table"

    def _check(self, code):
        due = reference_answer(self.prompt, 0, self._world.scenario.limits.long_rope_after)
        ids = [token.id for token, _ in due]
        due = due[: ids.index(self.stop_at) + 1] if self.stop_at in ids else due
        got = [(each.token, each.finish) for each in self.seen if isinstance(each, Drawn)]
        if got != (due[: len(got)] if code else due):
            raise Violation(f"response {self.name} has tokens that were not due")
        if sum(isinstance(each, Computed) for each in self.seen) != bool(got):
            raise Violation(f"response {self.name} has a prompt that was not computed once")
        excused = [None, "aborted" * self.cancelled]
        excused += ["missing_capability"] * self._world.scenario.mixed
        if code not in excused:
            raise Violation(f"response {self.name} failed with {code}")
        self.ending = code or "done"


class _Reader:
    """Stands in for the transcript."""

    def __init__(self, stop_at):
        self._stop_at = stop_at

    def add(self, entry):
        return isinstance(entry, Drawn) and bool(entry.finish or entry.token.id == self._stop_at)

    def ending(self, error):
        return Ending(fields={"code": error and error.code})


class _Run(Run):
    """The simulated frontend also shows its listeners their records."""

    def on_room_event(self, event):
        pass

    def on_record(self, record):
        pass


class KeepingFrontend(Frontend):
    """Drives the keeper as `stored.background` does."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.keeper = Keeper(self.id, KEEP_ALIVE_S)
        self._runs, self.readers = {}, {}
        self._exchanges, self._waiting = 0, False
        self.later(0, self._exchange, 0)

    def start(self, response):
        head = Head(id=response.name, fields=Raw(b"{}"), input=Raw(b"[]"))
        lease = self.keeper.create(response.name, log.line(head))
        self.keeper.hold(lease)
        self._run(lease, [])
        self.follow(response)

    def follow(self, response):
        if response not in self.readers:
            self.readers[response] = self.keeper.follow(response.name)
        if not self._waiting:
            self._exchange(self._exchanges)
        self._show(response, self.readers[response])

    def unfollow(self, response):
        self.keeper.unfollow(self.readers.pop(response))

    def leave(self, response):
        if response in self.readers and response.known and response.frontend is self:
            self.unfollow(response)
            response.cut_off()

    def drain(self):
        self.world.send_to_table(self.keeper.hand_back(self.now_s))
        self.world.stop(self, 0.1)

    def die(self):
        for response in self.world.responses.values():
            if response.frontend is self and response.ending is None:
                if response.known:
                    response.cut_off()
                else:
                    response.ending = "never begun"

    def flush(self):
        for order in self.keeper.take_orders():
            lease = order.lease
            if order.kind == "resume":
                self.world.tally["takeovers"] += 1
                self._run(lease, _entries(lease.copy.data))
            elif order.kind == "drop":
                self._runs.pop(lease, None)
                self.core.release(f"{lease.ticket} {lease.copy.name}")
            else:
                self._runs[lease].stop(order.kind)
        changed = self.keeper.take_changed()
        for response, copy in list(self.readers.items()):
            if copy in changed or response.frontend is not self or response.ending:
                self._show(response, copy)
        super().flush()

    def leftovers(self, live_ids):
        tables = {"copies": self.keeper.copies, "runs": self._runs}
        return super().leftovers(live_ids) + [name for name, table in tables.items() if table]

    def _show(self, response, copy):
        if response.frontend is self and not response.ending:
            response.known |= bool(copy.data)
            if response.known:
                response.read(copy)
            elif copy.loss:
                response.ending = "never begun"
        if response.ending or response.frontend is not self:
            self.unfollow(response)

    def _run(self, lease, earlier):
        response = self.world.responses[lease.copy.name]
        run = _Run(lease, response.prompt, _Reader(response.stop_at), earlier, lambda: "weights")
        self._runs[lease] = run
        if run.prompt and run.prompt.resume:
            self.world.tally["takeovers in mid-answer"] += 1
        try:
            if run.prompt:
                request_id = f"{lease.ticket} {lease.copy.name}"
                self.core.submit(request_id, [run.prompt], run, self.now_s)
            else:
                run.on_end(None)
        except ApiError as error:
            run.on_end(error)

    def _exchange(self, number):
        if number == self._exchanges:
            self._exchanges, self._waiting = number + 1, True
            exchange = self.keeper.next_exchange(self.now_s, claims=2)
            self.world.send_to_table(exchange, self)

    def on_reply(self, reply):
        if reply is None:
            self.keeper.on_failure()
        else:
            self.keeper.on_reply(reply, self.now_s)
            self.world.tally["writes of a former holder"] += sum(
                outcome == "lost" for outcome, _ in reply.written
            )
        self._waiting = False
        self.later(_BUSY_S if self.keeper.copies else TICK_S, self._exchange, self._exchanges)


class TakeoverWorld(World):
    frontend_type = KeepingFrontend

    def __init__(self, seed):
        super().__init__(seed)
        rng, scenario = self.rng, self.scenario
        self._only_wipes = rng.random() < 0.15
        """Then the holder always lives to write its log again, so nothing that runs may be lost."""
        scenario.weather, scenario.stormy = "storm", True
        scenario.max_attempts = scenario.max_waiting = UNLIMITED
        scenario.counts["frontend"] = rng.choice((1, 2, 2, 3))
        scenario.step_s = rng.choice((0.05, 0.4))  # So that an answer can outlast a lease.
        scenario.requests = scenario.requests[:1]
        scenario.faults = scenario.faults[: 0 if self._only_wipes else 1]
        self._mishap = 0 if self._only_wipes else rng.choice((0, 0.05, 0.25))
        self.table = MemoryTable("epoch 0", UNLIMITED, UNLIMITED)
        self._away_until_s = self._calm_s = 0.0
        self._wiped = False
        self.responses = {f"r{i}": Response(self, f"r{i}") for i in range(rng.randint(1, 3))}
        for response in self.responses.values():
            at_s = rng.uniform(0.1, 0.6)
            self.timeline.after(at_s, self._begin, response)
            kinds = ["wipe"] if self._only_wipes else rng.choices(_FRONTEND_FAULTS, k=2)
            kinds += rng.choices(("leave", "leave", "cancel", "delete"), k=rng.random() < 0.5)
            for kind in kinds:
                delay_s = at_s + rng.uniform(0, rng.choice((0.15, 0.5, 2.5)))
                self._calm_s = max(self._calm_s, delay_s)
                self.timeline.after(delay_s, self._disturb, kind, response)

    def send_to_table(self, exchange, frontend=None):
        """A command that its sender has given up on may still arrive, and after later ones."""
        rng, noisy = self.rng, self.timeline.now_s < self._calm_s
        mishap = rng.choice(("lost", "unanswered", "late"))
        if self.timeline.now_s < self._away_until_s:
            mishap = "lost"
        elif not (noisy and rng.random() < self._mishap):
            mishap = None
        if mishap != "lost":
            delay_s = rng.random() * (3 * _TIMEOUT_S if mishap == "late" else _LATENCY_S)
            self.timeline.after(delay_s, self._arrive, exchange, None if mishap else frontend)
        if mishap and frontend:
            self.tally[f"exchanges {mishap}"] += 1
            frontend.later(_TIMEOUT_S, frontend.on_reply, None)

    def stop(self, process, restart_after_s):
        super().stop(process, restart_after_s)
        if process.role == "frontend":
            process.die()

    def _arrive(self, exchange, frontend):
        reply = self.table.exchange(exchange, self.timeline.now_s)
        if frontend:
            frontend.later(self.rng.random() * _LATENCY_S, frontend.on_reply, reply)

    def _begin(self, response):
        if frontends := self.live("frontend"):
            response.frontend = self.rng.choice(frontends)
            response.frontend.handle(response.frontend.start, response)
        else:
            response.ending = "never begun"

    def _disturb(self, kind, response):
        rng, frontends = self.rng, self.live("frontend")
        copies = ((each, each.keeper.copies.get(response.name)) for each in frontends)
        holders = [each for each, copy in copies if copy and copy.lease]
        match kind:
            case "kill" if holders:
                self.stop(holders[0], rng.uniform(0, 3))
            case "freeze" if holders:
                holders[0].freeze(rng.uniform(1, 3.5))
                if response.frontend is holders[0] and response.known and rng.random() < 0.5:
                    response.cut_off()  # Its client gives up on a silent frontend.
            case "drain" if holders and not holders[0].frozen:
                holders[0].drain()
            case "outage":
                self._away_until_s = self.timeline.now_s + rng.uniform(0, 2.5)
            case "wipe":
                self._wipe()
            case "leave" if response.frontend and not self._only_wipes:
                response.frontend.handle(response.frontend.leave, response)
            case "cancel" if response.known:
                response.cancelled = True
                self.table.cancel(response.name)
            case "delete" if response.known:
                response.deleted = self.table.delete(response.name)
            case _:
                return
        self.tally[f"under a response: {kind}"] += 1

    def _wipe(self):
        self._wiped = True
        for response in self.responses.values():
            response.may_be_lost = not self._only_wipes
        self.table = MemoryTable(f"epoch {self.timeline.now_s}", UNLIMITED, UNLIMITED)

    def _unrest(self):
        if self.timeline.now_s <= self._calm_s:
            return "faults are still due"
        for response in self.responses.values():
            if response.ending is None:
                return f"response {response.name} has not ended"
            if response.deleted and response.name in self.table.logs and not self._wiped:
                raise Violation(f"response {response.name} came back after it was deleted")
        return "the table has a lease" if self.table.leases else super()._unrest()

    def _count(self):
        super()._count()
        for response in self.responses.values():
            self.tally[f"responses: {response.ending}"] += 1
