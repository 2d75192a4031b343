"""Short seeded chaos runs on real servers. `python -m benchmarks.chaos` runs long ones."""

import pytest

from benchmarks.chaos.__main__ import report
from benchmarks.chaos.faults import FAULTS, schedule
from benchmarks.chaos.run import BROKERS, Plan, run_chaos


async def run_on(broker, plan):
    with BROKERS[broker]() as server:
        outcome = await run_chaos(plan, server)
    assert outcome.passed, f"{report(outcome)}\n{plan.log.read_text()[-5000:]}"
    assert outcome.verdict.committed > 100
    return outcome


@pytest.mark.timeout(240)
@pytest.mark.parametrize(("broker", "seed"), [("nats", 1), ("redis", 2), ("rabbitmq", 3)])
async def test_faults_lose_invent_and_reorder_nothing(broker, seed, tmp_path):
    outcome = await run_on(broker, Plan(seed, 6, tmp_path / "log", rate=500, gap=0.6))
    assert {"stop broker", "kill relay", "crash database", "freeze relay"} <= set(outcome.faults)


async def test_without_faults_nothing_repeats_while_relays_stop_and_start(tmp_path):
    outcome = await run_on("nats", Plan(4, 4, tmp_path / "log", faults=False, rate=1000))
    assert outcome.faults == []
    assert outcome.verdict.repeated == 0


def test_a_seed_fixes_the_schedule_and_every_kind_of_fault_comes_up():
    def steps(seed):
        return list(schedule(seed, FAULTS, seconds=30, gap=1, nodes=3))

    assert steps(7) == steps(7) != steps(8)
    assert {step.fault for step in steps(7)} == set(FAULTS)
