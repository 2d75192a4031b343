from tests.system.load.run import run_under_load
from tests.system.timeline import report


async def test_promises_hold_under_load(load_seed, outbox_dsn, tmp_path):
    report(*await run_under_load(load_seed, outbox_dsn), tmp_path)
