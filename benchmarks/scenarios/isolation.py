"""Healthy records beside a large backlog that cannot be delivered."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial

from benchmarks.bench import Bench, Prepare, connect, seed
from benchmarks.contenders.ours import Aioutbox
from benchmarks.drain import DEADLINE_SECONDS
from benchmarks.load import percentile_ms
from benchmarks.process import RelayProcess
from benchmarks.relay_job import relay_job
from benchmarks.report import Row
from benchmarks.scenarios.conditions import against_first, usual_drain
from benchmarks.scenarios.latency import paced_latencies
from benchmarks.sinks import HANGING_TOPIC, REJECTED_TOPIC, ObstructedSink, journal_of
from benchmarks.workload import Workload

_SCHEDULE = """
    UPDATE aioutbox.queue
    SET state = 'due', due = now() + interval '1 day', ready_at = now() + interval '1 day'
"""
_ANY_UNSEEN = "SELECT EXISTS (SELECT FROM aioutbox.queue WHERE state = 'fresh')"


async def _meet_obstacle(obstacle: Workload, dsn: str) -> None:
    """Let a real relay meet the records, and leave them wherever it puts them."""
    await seed(dsn, Aioutbox(), obstacle)
    async with journal_of(ObstructedSink) as destination, connect(dsn) as observer:
        job = partial(relay_job, Aioutbox(stop_timeout=0.1), dsn, destination.open_broker, obstacle)
        async with RelayProcess(job) as relay, asyncio.timeout(DEADLINE_SECONDS):
            await relay.start()
            while await observer.fetchval(_ANY_UNSEEN):
                await asyncio.sleep(0.2)
            await relay.stop()


async def _schedule(obstacle: Workload, dsn: str) -> None:
    await seed(dsn, Aioutbox(), obstacle)
    async with connect(dsn) as connection:
        await connection.execute(_SCHEDULE)


async def isolation(bench: Bench) -> AsyncIterator[list[Row]]:
    """Healthy records, while 100,000 others wait"""
    waiting = Workload(bench.records(100_000))
    obstacles: dict[str, Prepare] = {
        "on a hanging topic": partial(_meet_obstacle, replace(waiting, topic=HANGING_TOPIC)),
        "behind a failed key": partial(
            _meet_obstacle, replace(waiting, topic=REJECTED_TOPIC, keys=1)
        ),
        "scheduled for tomorrow": partial(_schedule, waiting),
    }
    first = waiting.numbers.stop
    alone = replace(usual_drain(bench), destination=partial(journal_of, ObstructedSink))
    healthy = replace(alone.workload, first=first)
    drains = await bench.interleave(
        {"none waiting": alone}
        | {
            label: replace(alone, workload=healthy, prepare=prepare)
            for label, prepare in obstacles.items()
        }
    )
    yield against_first(drains, dict.fromkeys(obstacles, 0.8))
    latencies = await bench.interleave(
        {
            label: partial(paced_latencies, bench, 100, 2, prepare, first)
            for label, prepare in obstacles.items()
        }
    )
    yield [
        Row(f"{label}: p99 at 100 commits a second", percentile_ms(trial, 99), "ms", at_most=50)
        for label, trial in latencies.items()
    ]
