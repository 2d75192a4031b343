"""A seed fixes the actions of a run, but not their timing. So repeat a seed that failed once."""

import pytest

from tests.system.run import run
from tests.system.timeline import timeline


async def test_promises_hold(seed, outbox_dsn, tmp_path):
    history, breaches = await run(seed, outbox_dsn)
    if breaches:
        (path := tmp_path / "timeline.txt").write_text(timeline(history))
        examples = {}
        for breach in breaches:
            examples.setdefault(breach.partition(":")[0], breach)
        summary = f"{len(breaches)} breaches in all. What happened is in {path}"
        pytest.fail("\n".join([*examples.values(), summary]), pytrace=False)
