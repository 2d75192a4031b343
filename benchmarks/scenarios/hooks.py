"""What watching the relay costs."""

from collections.abc import AsyncIterator
from dataclasses import replace

from benchmarks.bench import Bench
from benchmarks.contenders.hooks import idle_hook, prometheus_hook
from benchmarks.contenders.ours import Aioutbox
from benchmarks.report import Row
from benchmarks.scenarios.conditions import against_first, usual_drain


async def hooks(bench: Bench) -> AsyncIterator[list[Row]]:
    """The cost of events and of Prometheus metrics"""
    usual = usual_drain(bench)
    trials = {
        "no hooks": usual,
        "a hook that does nothing": replace(usual, contender=Aioutbox(idle_hook)),
        "Prometheus": replace(usual, contender=Aioutbox(prometheus_hook)),
    }
    # A difference of 2% needs more runs to show.
    runs = await bench.interleave(trials, rounds_per_run=2)
    yield against_first(runs, {"a hook that does nothing": 0.98, "Prometheus": 0.8})
