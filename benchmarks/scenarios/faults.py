"""One relay is cut off from the broker."""

from collections.abc import AsyncIterator
from ctypes import c_int
from functools import partial

from aioutbox.events import Event, Hook, TopicDown
from benchmarks.bench import Bench
from benchmarks.contenders.ours import Aioutbox
from benchmarks.load import new_load
from benchmarks.process import SPAWN
from benchmarks.report import Row, p99_row
from benchmarks.witness import Script, hang, refuse, take
from benchmarks.workload import Workload


def _count_downs(downs: c_int) -> list[Hook]:
    def count(event: Event) -> None:
        if isinstance(event, TopicDown):
            downs.value += 1

    return [count]


async def bad_link(bench: Bench) -> AsyncIterator[list[Row]]:
    """One relay of three cannot reach the broker; 100 commits a second on 20 topics"""
    spread = Workload(topics=20)

    async def trial(title: str, link: Script) -> list[Row]:
        downs = SPAWN.RawValue(c_int)
        async with new_load(bench, Aioutbox(partial(_count_downs, downs), stop_timeout=0)) as load:
            # The bad one starts first, so that it is the one that new records wake.
            (cut_off,) = await load.start(load.witness(link))
            await load.start(*[load.witness(partial(take, 0.002))] * 2)
            first = await load.write(bench.seconds(5), 100, spread)
            later = await load.write(bench.seconds(7), 100, spread)
            rows = [
                p99_row(f"{title}: the first 5 s", await load.latencies(first)),
                p99_row(f"{title}: after that", await load.latencies(later)),
                Row(f'{title}: "down" events', downs.value),
            ]
            health = (await cut_off.stop()).health
            load.journal.catch_up()
        wasted = sum(not call.accepted for call in load.journal.calls)
        return [*rows, Row(f"{title}: calls on that link", wasted, "", f"its health: {health}")]

    yield await bench.medians(partial(trial, "dead", refuse), partial(trial, "hanging", hang))
