"""Run benchmark scenarios, and print a table of figures for each."""

import argparse
import asyncio
import gc
import importlib
import os
import platform
import resource
import sys
import time
import traceback
from pathlib import Path

from aioutbox.testing import ThrowawayPostgres
from benchmarks.bench import Bench, connect
from benchmarks.report import RESULTS, Row, markdown_table, save_results

# By module, which is imported only when one of its scenarios runs.
_MODULES = {
    "peers": ("drain", "keys", "tenants", "peers", "slow_broker", "payloads", "shapes"),
    "latency": ("cost", "latency", "idle", "crowd"),
    "writes": ("writes", "write_many", "writers"),
    "application": ("write_cost", "business", "aggregate", "inbox", "cancel", "patterns"),
    "pruning": ("pruning",),
    "isolation": ("fairness", "dead_topics", "hanging", "isolation", "expiry"),
    "pace": ("slow_tail", "slow_always", "throttled", "rate_limit"),
    "faults": ("bad_link",),
    "conditions": ("backlog", "memory", "snapshot", "relays", "event_loop", "network", "hooks"),
    "handlers": ("handlers",),
    "subscriptions": ("dead_subscription", "fan_out", "customers"),
    "brokers": ("nats", "redis", "rabbitmq", "kafka", "webhook", "aws"),
    "life": ("life", "life_to_brokers"),
    "steady": ("steady", "soak"),
    "admin": ("admin",),
    "upgrade": ("upgrade",),
}
SCENARIOS = {name: module for module, names in _MODULES.items() for name in names}
ON_REQUEST = ("soak",)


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


async def run_scenario(bench: Bench, name: str) -> tuple[list[Row], bool, float]:
    """Print its table. Returns its rows so far, whether it ran to the end, and its seconds."""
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
    print(f"### {title}\n\n{markdown_table(rows)}\n", flush=True)
    if not finished:
        print("**This scenario failed before its end.**\n", flush=True)
    seconds = time.monotonic() - started
    print(f"`{name}` took {seconds:.0f} s.\n", flush=True)
    return rows, finished, seconds


async def main(postgres: ThrowawayPostgres, arguments: argparse.Namespace) -> bool:
    bench = Bench(postgres, runs=arguments.runs, scale=arguments.scale)
    async with connect(postgres.dsn) as connection:
        setup = (
            f"{os.cpu_count()} cores ({platform.machine()}), Python {platform.python_version()}, "
            f"PostgreSQL {connection.get_settings().server_version}; "
            f"runs: {arguments.runs}, scale: {arguments.scale:g}"
        )
    print(setup + "\n", flush=True)
    failed = []
    for name in arguments.scenarios:
        rows, finished, seconds = await run_scenario(bench, name)
        save_results(arguments.json, name, rows, setup=setup, finished=finished, seconds=seconds)
        failed += [] if finished else [name]
    if failed:
        print(f"Scenarios that failed: {', '.join(failed)}")
    return not failed


if __name__ == "__main__":
    options = parse_arguments()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # For 1,000 endpoints.
    # 16 relays need more connections than the default. Every other setting is PostgreSQL's own.
    with ThrowawayPostgres({"max_connections": "200"}) as server:
        sys.exit(0 if asyncio.run(main(server, options)) else 1)
