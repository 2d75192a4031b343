"""What a user meets first: an install with no extra."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]

# Hides every installed package but the core's dependencies and theirs.
WITHOUT_EXTRAS = """
import sys, sysconfig
from importlib.machinery import PathFinder

CORE = {"aioutbox", "anyio", "asyncpg", "tenacity", "idna", "sniffio", "typing_extensions"}
SITE = [sysconfig.get_path("purelib"), sysconfig.get_path("platlib")]
asked_by_aioutbox = []

class Hide:
    def find_spec(name, path=None, target=None):
        if path is None and name not in CORE and PathFinder.find_spec(name, SITE):
            frame = sys._getframe(1)
            while frame.f_globals["__name__"].startswith(("importlib", "_frozen_importlib")):
                frame = frame.f_back
            if frame.f_globals["__name__"].startswith("aioutbox"):
                asked_by_aioutbox.append(name)
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)

sys.meta_path.insert(0, Hide)
"""


def run_without_extras(code):
    command = [sys.executable, "-c", WITHOUT_EXTRAS + code]
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT)


def test_importing_the_package_asks_for_no_optional_one():
    result = run_without_extras(
        "import aioutbox, aioutbox.admin, aioutbox.brokers, aioutbox.events, aioutbox.testing\n"
        "print(asked_by_aioutbox, bool(aioutbox.migration_sql()))"
    )
    assert (result.stdout, result.stderr) == ("[] True\n", "")


def test_the_command_names_its_extra():
    module, function = PROJECT["scripts"]["aioutbox"].split(":")
    result = run_without_extras(f"from {module} import {function}; sys.exit({function}())")
    assert result.returncode == 1
    assert re.fullmatch(
        r"The aioutbox command needs .*: install aioutbox\[cli\]\.\n", result.stderr
    )


@pytest.mark.parametrize(
    ("module", "extra"),
    [
        ("dashboard", "dashboard"),
        ("telemetry.opentelemetry", "opentelemetry"),
        ("telemetry.prometheus", "prometheus"),
        ("testing.fixtures", "testing"),
    ],
)
def test_an_optional_module_names_its_extra(module, extra):
    assert extra in PROJECT["optional-dependencies"]
    error = run_without_extras(f"import aioutbox.{module}").stderr
    assert error.endswith(f"install aioutbox[{extra}].\n")
