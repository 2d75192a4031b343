"""Run benchmark scenarios, and print a table of figures and targets for each."""

import argparse
import asyncio
import gc
import importlib
import os
import platform
import sys
import time
import traceback
from pathlib import Path

from aioutbox.testing import ThrowawayPostgres
from benchmarks.bench import Bench, connect
from benchmarks.report import RESULTS, Row, markdown_table, save_results

# By module, which is imported only when one of its scenarios runs.
_MODULES = {
    "peers": ("drain", "keys", "slow_broker", "shapes"),
    "latency": ("latency", "idle", "crowd"),
    "writes": ("writes", "writers"),
    "isolation": ("isolation",),
    "conditions": ("backlog", "snapshot", "relays", "event_loop", "network"),
    "hooks": ("hooks",),
    "brokers": ("nats", "redis", "rabbitmq", "kafka", "webhook", "aws"),
    "steady": ("steady",),
    "admin": ("admin",),
}
SCENARIOS = {name: module for module, names in _MODULES.items() for name in names}
ON_REQUEST = ("steady", "admin")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "scenarios",
        nargs="*",
        metavar="scenario",
        type=lambda name: name.lower().replace("-", "_"),
        default=[name for name in SCENARIOS if name not in ON_REQUEST],
        help=f"{', '.join(SCENARIOS)} (default: all but {' and '.join(ON_REQUEST)})",
    )
    parser.add_argument("--runs", type=int, default=3, help="runs behind each median (default: 3)")
    parser.add_argument("--scale", type=float, default=1, help="multiplies sizes and durations")
    parser.add_argument("--json", type=Path, default=RESULTS, help="where results are saved")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.scenarios if name not in SCENARIOS]:
        parser.error(f"unknown scenario {unknown[0]!r}; choose from {', '.join(SCENARIOS)}")
    if not (arguments.runs > 0 and arguments.scale > 0):
        parser.error("--runs and --scale must be more than zero")
    return arguments


async def run_scenario(bench: Bench, name: str) -> tuple[list[Row], bool]:
    """Print the scenario's table. Returns its rows so far, and whether it ran to the end."""
    rows: list[Row] = []
    title, finished, started = name, False, time.monotonic()
    try:
        scenario = getattr(importlib.import_module(f"benchmarks.scenarios.{SCENARIOS[name]}"), name)
        title = f"{scenario.__doc__} (`{name}`)"
        gc.freeze()  # What the harness imported must not slow the collector for bare clients.
        async for more in scenario(bench):
            rows += more
        finished = True
    except Exception:
        traceback.print_exc()
    await bench.drop_templates()
    print(f"### {title}\n\n{markdown_table(rows)}\n", flush=True)
    if not finished:
        print("**This scenario failed before its end.**\n", flush=True)
    print(f"[{name} took {time.monotonic() - started:.0f} s]", file=sys.stderr)
    return rows, finished


async def main(postgres: ThrowawayPostgres, arguments: argparse.Namespace) -> bool:
    bench = Bench(postgres, runs=arguments.runs, scale=arguments.scale)
    async with connect(postgres.dsn) as connection:
        setup = (
            f"{os.cpu_count()} cores ({platform.machine()}), Python {platform.python_version()}, "
            f"PostgreSQL {connection.get_settings().server_version}; "
            f"runs: {arguments.runs}, scale: {arguments.scale:g}"
        )
    print(setup + "\n", flush=True)
    missed, failed = [], []
    for name in arguments.scenarios:
        rows, finished = await run_scenario(bench, name)
        save_results(arguments.json, name, rows, setup=setup, finished=finished)
        missed += [f"{name}: {row.label}" for row in rows if row.missed]
        failed += [] if finished else [name]
    print(f"Targets missed: {len(missed)}", *missed, sep="\n- ")
    if failed:
        print(f"\nScenarios that failed: {', '.join(failed)}")
    return not failed


if __name__ == "__main__":
    options = parse_arguments()
    # 16 relays need more connections than the default. Every other setting is PostgreSQL's own.
    with ThrowawayPostgres({"max_connections": "200"}) as server:
        sys.exit(0 if asyncio.run(main(server, options)) else 1)
