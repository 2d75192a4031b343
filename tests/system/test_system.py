"""A seed fixes the actions of a run, but not their timing. So repeat a seed that failed once."""

from tests.system.run import run
from tests.system.timeline import report


async def test_promises_hold(seed, outbox_dsn, tmp_path):
    report(*await run(seed, outbox_dsn), tmp_path)
