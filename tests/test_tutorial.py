"""Follows the tutorial as a reader does: it saves the files, and types the commands into a shell.

Only the ports differ. The commands that install packages are not run, since CI has them already.
"""

import os
import re
import signal
import subprocess
import sys
import time
import tomllib
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.support.servers import find_program, free_port
from tests.writing.pages import ROOT, all_blocks, code_block

PAGE = "docs/tutorial.md"
INSTALL = code_block(PAGE, "pip install", "sh")


class Terminal:
    def __init__(self, shell, screen):
        self._shell, self._screen = shell, screen
        self._read_from = 0

    def type(self, commands):
        """Returns when the commands have ended, or have gone into the background."""
        self._read_from = len(self._screen.read_text())
        # `wait` passes on the status of a process that was killed, which is no failure.
        lines = [f"{line} || true" if "wait" in line else line for line in commands.splitlines()]
        self._shell.stdin.write("\n".join([*lines, "echo '<prompt>'\n"]))
        self._shell.stdin.flush()
        self.expect("<prompt>")

    def expect(self, line):
        """Waits for the line to appear after the last commands. An ellipsis stands for any text."""
        pattern = ".*".join(map(re.escape, line.split("…")))
        deadline = time.monotonic() + 60
        while not re.search(pattern, shown := self._screen.read_text()[self._read_from :]):
            assert self._shell.poll() is None, f"A command failed:\n{shown}"
            assert time.monotonic() < deadline, f"{line!r} did not appear in:\n{shown}"
            time.sleep(0.02)


@pytest.fixture
def terminal(outbox_postgres, tmp_path):
    server = urlsplit(outbox_postgres.dsn)
    programs = [
        Path(sys.executable).parent,
        outbox_postgres.bin_dir,
        Path(find_program("nats-server", "nats-server")).parent,
        Path(find_program("curl", "curl")).parent,
        Path(find_program("psql", "postgresql-client")).parent,
    ]
    env = {
        "PATH": os.pathsep.join(map(str, programs)),
        "PYTHONPATH": str(ROOT),
        "PYTHONUTF8": "1",
        "PGHOST": server.hostname,
        "PGPORT": str(server.port),
        "PGUSER": server.username,
        "PGPASSWORD": server.password,
    }
    screen = tmp_path / "screen"
    with (
        screen.open("a") as output,
        subprocess.Popen(
            [find_program("bash", "bash"), "-e"],
            cwd=tmp_path,
            env=env,
            text=True,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,
        ) as shell,
    ):
        yield Terminal(shell, screen)
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)


def test_the_tutorial_runs_and_prints_what_it_says(terminal, tmp_path):
    ports = {"8000": str(free_port()), "4222": str(free_port())}
    for language, block in all_blocks(PAGE):
        text = re.sub("|".join(ports), lambda port: ports[port[0]], block)
        if language == "text":
            for line in text.splitlines():
                terminal.expect(line)
        elif language != "sh":
            name = text.split()[1]  # The first line is a comment with the file's name.
            (tmp_path / name).write_text(text)
        elif block != INSTALL:
            terminal.type(text)


def test_the_tutorial_installs_extras_that_exist():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    extras = re.search(r"\[(.*)\]", INSTALL)[1].split(",")
    assert set(extras) <= set(project["optional-dependencies"])
