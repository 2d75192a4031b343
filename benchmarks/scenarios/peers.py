"""Drains beside the peers."""

from collections.abc import AsyncIterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from benchmarks.bench import Bench
from benchmarks.contenders import Contender, Peer
from benchmarks.contenders.bare_sql import BareSql
from benchmarks.contenders.ours import Aioutbox
from benchmarks.contenders.with_faststream import FaststreamOutbox
from benchmarks.contenders.with_pgqueuer import Pgqueuer
from benchmarks.contenders.with_txoutbox import Txoutbox
from benchmarks.drain import Drain, median_rate, rate_row
from benchmarks.report import Row
from benchmarks.sinks import FlakySink, HeaderSink, Sink, SlowSink, journal_of
from benchmarks.workload import Workload

FULL = 200_000


async def _race(
    bench: Bench,
    title: str,
    workload: Workload,
    rivals: Mapping[Any, int],
    *,
    at_least: float,
    sink: type[Sink] = Sink,
) -> list[Row]:
    """aioutbox on the workload, against rivals that each get a backlog of the given size."""
    ours = Aioutbox()
    runs = await bench.interleave(
        {
            contender: Drain(
                bench,
                contender,
                replace(workload, count=bench.records(count)),
                partial(journal_of, sink),
            )
            for contender, count in {ours: workload.count, **rivals}.items()
        }
    )
    await bench.drop_templates()

    def ratio(rival: Contender, target: float | None) -> Row:
        value = median_rate(runs[ours]) / median_rate(runs[rival])
        if target is None:
            return Row(f"{title}: against the {rival.name}", value, "x")
        return Row(f"{title}: against the best peer", value, "x", target, note=rival.name)

    peers = [rival for rival in rivals if isinstance(rival, Peer)]
    return [
        *(rate_row(f"{title}: {contender.name}", runs[contender]) for contender in runs),
        ratio(max(peers, key=lambda peer: median_rate(runs[peer])), at_least),
        *(ratio(rival, None) for rival in rivals if rival not in peers),
    ]


async def drain(bench: Bench) -> AsyncIterator[list[Row]]:
    """A backlog with no keys, to a broker that does nothing"""
    rivals = {
        BareSql(): FULL,
        Txoutbox(batch_size=4000): FULL,
        Pgqueuer(): 40_000,
        FaststreamOutbox(): 25_000,
        Txoutbox(tuned=False): 20_000,
        Pgqueuer(tuned=False): 5_000,
        FaststreamOutbox(tuned=False): 2_500,
    }
    yield await _race(bench, "no keys", Workload(FULL), rivals, at_least=4)


async def keys(bench: Bench) -> AsyncIterator[list[Row]]:
    """A backlog with keys, against the one peer that keeps their order"""
    # The fewer the keys, the smaller the batch that suits txoutbox.
    for title, count, rivals, target in (
        ("1 key", 1, {Txoutbox(batch_size=30): 20_000}, 3),
        ("1,000 keys", 1000, {Txoutbox(batch_size=250): 100_000, BareSql(): FULL}, 4),
        ("all keys distinct", FULL, {Txoutbox(batch_size=4000): FULL}, 3),
    ):
        yield await _race(bench, title, Workload(FULL, keys=count), rivals, at_least=target)


async def slow_broker(bench: Bench) -> AsyncIterator[list[Row]]:
    """A broker that takes 2 ms a publish"""
    rivals = {Txoutbox(batch_size=4000): FULL}
    yield await _race(bench, "2 ms broker", Workload(FULL), rivals, at_least=2, sink=SlowSink)


async def shapes(bench: Bench) -> AsyncIterator[list[Row]]:
    """Other payloads, headers, skewed keys, many topics and failures"""
    usual = {Txoutbox(batch_size=4000): 80_000}
    for title, workload, rivals, sink in (
        ("20 B", Workload(FULL, payload_bytes=20), usual, Sink),
        ("4 KiB", Workload(40_000, payload_bytes=4096), {Txoutbox(): 40_000}, Sink),
        (
            "256 KiB",
            Workload(2_000, payload_bytes=256 * 1024),
            {Txoutbox(batch_size=50): 2_000},
            Sink,
        ),
        ("4 headers", Workload(FULL, headers=True), usual, HeaderSink),
        ("Zipf keys", Workload(FULL, keys=10_000, zipf=True), {Txoutbox(): 20_000}, Sink),
        ("10,000 topics", Workload(FULL, topics=10_000), usual, Sink),
        ("5% failing", Workload(FULL), {Txoutbox(batch_size=4000): 100_000}, FlakySink),
    ):
        yield await _race(bench, title, workload, rivals, at_least=2, sink=sink)
