"""The control channel never blocks, and counts what it cannot send."""

import asyncio
import resource

import pytest

from kvrelay.protocol.messages import Abort, Peer
from kvrelay.transport import channel
from kvrelay.transport.channel import Channel


def connected(test):
    """Run `test(worker, frontend, heard)`, once each channel has heard from the other."""

    async def run():
        heard = {"worker": asyncio.Queue(), "frontend": asyncio.Queue()}
        worker, frontend = (
            Channel(name, None, lambda _, message, queue=queue: not queue.put_nowait(message))
            for name, queue in heard.items()
        )
        worker.listen("127.0.0.1", 0, "127.0.0.1")
        async with asyncio.timeout(60), asyncio.TaskGroup() as tasks:
            running = [tasks.create_task(each.run()) for each in (worker, frontend)]
            await asyncio.sleep(0)
            for sender, to in ((frontend, worker), (worker, frontend)):
                sender.send(to.peer, Abort(0))
                await heard[to.peer.id].get()
            await test(worker, frontend, heard)
            for task in running:
                task.cancel()

    asyncio.run(run())


@pytest.mark.parametrize("direction", [1, -1], ids=["to a frontend", "to a worker"])
def test_what_a_full_queue_cannot_take_is_counted_and_the_rest_arrives(monkeypatch, direction):
    monkeypatch.setattr(channel, "QUEUE_MESSAGES", 8)

    async def test(worker, frontend, heard):
        sender, to = (worker, frontend)[::direction]
        sent = 0
        while not sender.dropped:  # Nothing is read meanwhile, as this never awaits.
            sender.send(to.peer, Abort(sent))
            sent += 1

        assert sender.dropped == {"unsent": 1}
        assert [(await heard[to.peer.id].get()).room for _ in range(sent - 1)] == [*range(sent - 1)]

    connected(test)


def test_a_message_for_a_frontend_that_never_called_is_counted():
    async def test(worker, frontend, heard):
        worker.send(Peer("a stranger"), Abort(1))

        assert worker.dropped == {"unsent": 1}

    connected(test)


def test_running_out_of_file_descriptors_costs_only_the_message():
    async def test(worker, frontend, heard):
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        # The standard streams take all three. At 0 even `poll` fails, and ZeroMQ aborts for that.
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        try:
            worker.send(worker.peer, Abort(1))
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        worker.send(worker.peer, Abort(2))

        assert worker.dropped == {"unsent": 1}
        assert await heard["worker"].get() == Abort(2)

    connected(test)


def test_a_message_is_heard_even_if_a_send_has_used_up_its_signal():
    async def test(worker, frontend, heard):
        worker.send(frontend.peer, Abort(1))
        socket = frontend._dialled[worker.peer.address].socket._socket
        while not socket.poll(0):  # Like a send, this reads the signal before the loop can.
            pass
        frontend.send(worker.peer, Abort(2))

        assert await heard["frontend"].get() == Abort(1)

    connected(test)


def test_what_the_listener_raises_ends_the_channel():
    def refuse(sender, message):
        raise LookupError(message.room)

    async def run():
        worker = Channel("worker", None, refuse)
        worker.listen("127.0.0.1", 0, "127.0.0.1")
        running = asyncio.create_task(worker.run())
        await asyncio.sleep(0)
        worker.send(worker.peer, Abort(7))
        await asyncio.wait_for(running, 60)

    with pytest.raises(ExceptionGroup) as raised:
        asyncio.run(run())
    assert raised.group_contains(LookupError, match="7")
