"""When requests are sent: by clients that wait for their answers, or by the clock."""

import asyncio
import itertools
import math
import random
import time
from collections.abc import Iterable, Sequence

from kvrelay.bench.client import Client, Stream
from kvrelay.bench.prompts import ChatRequest, Request


def poisson_pattern(count: int, long_share: float, pattern: int) -> list[tuple[float, bool]]:
    """Each request's time in seconds at one request per second, and whether its prompt is long.

    A few dozen free draws would miss the rate by 15%, and the number of long prompts by half. So
    the gaps are the exponential distribution's quantiles in a random order, and each of equal
    stretches of requests has one long prompt in a random place.
    """
    draw = random.Random(pattern)
    gaps = [-math.log((index + 0.5) / (count - 1)) for index in range(count - 1)]
    draw.shuffle(gaps)
    scale = len(gaps) / (sum(gaps) or 1)
    longs = round(count * long_share)
    places = {draw.randrange(count * k // longs, count * (k + 1) // longs) for k in range(longs)}
    times = itertools.accumulate(gaps, initial=0.0)
    return [(at * scale, index in places) for index, at in enumerate(times)]


async def closed_loop(
    client: Client, queues: Iterable[Iterable[Request | ChatRequest]]
) -> list[Stream]:
    """One client for each queue sends its requests one after another."""

    async def work_through(queue: Iterable[Request | ChatRequest]) -> list[Stream]:
        return [await client.send(request) for request in queue]

    return list(itertools.chain(*await asyncio.gather(*map(work_through, queues))))


async def open_loop(
    client: Client, arrivals: Iterable[tuple[float, Request]], *, skip_idle: bool = False
) -> Sequence[Stream]:
    """Sends each request at its time, in seconds from now, however the server is doing.

    With `skip_idle`, the clock jumps to the next arrival whenever no request is open. Every request
    then meets the same company as it would have, and a low rate takes far less time.
    """
    start_s = time.perf_counter()
    tasks: list[asyncio.Task[Stream]] = []
    unfinished: set[asyncio.Task[Stream]] = set()
    async with asyncio.TaskGroup() as group:
        for at_s, request in arrivals:
            wait_s = max(0.0, start_s + at_s - time.perf_counter())
            if not skip_idle:
                await asyncio.sleep(wait_s)
            else:
                if unfinished:
                    _, unfinished = await asyncio.wait(unfinished, timeout=wait_s)
                if not unfinished:
                    start_s = time.perf_counter() - at_s
            tasks.append(group.create_task(client.send(request)))
            unfinished.add(tasks[-1])
    return [task.result() for task in tasks]
