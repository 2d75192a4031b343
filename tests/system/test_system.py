"""A seed fixes the actions of a run, but not their timing. So repeat a seed that failed once."""

import pytest

from tests.system.load.run import run_under_load
from tests.system.run import run
from tests.system.timeline import timeline


async def test_promises_hold(seed, outbox_dsn, tmp_path):
    report(*await run(seed, outbox_dsn), tmp_path)


async def test_promises_hold_under_load(load_seed, outbox_dsn, tmp_path):
    report(*await run_under_load(load_seed, outbox_dsn), tmp_path)


def report(history, breaches, folder):
    if breaches:
        (path := folder / "timeline.txt").write_text(timeline(history))
        examples = {}
        for breach in breaches:
            examples.setdefault(breach.partition(":")[0], breach)
        summary = f"{len(breaches)} breaches in all. What happened is in {path}"
        pytest.fail("\n".join([*examples.values(), summary, *history.mix]), pytrace=False)
