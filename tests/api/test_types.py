"""mypy and pyright accept the right calls in `samples`, and report each wrong one."""

import json
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

import aioutbox

SAMPLES = Path(__file__).with_name("samples")
SITE = Path(sysconfig.get_path("purelib"))
CORE = ["anyio", "asyncpg", "asyncpg-stubs", "tenacity", "typing_extensions.py"]


def environment_with(folder, packages):
    """An application's environment, in which aioutbox is an installed package."""
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/*/site-packages")
    shutil.copytree(Path(aioutbox.__file__).parent, site / "aioutbox")
    for name in packages:
        (site / name).symlink_to(SITE / name)
    return folder / "bin/python"


def output_of(project, *command):
    # Without PYTHONPATH or MYPYPATH, which would show the checker other packages.
    done = subprocess.run(
        [sys.executable, "-m", *command], cwd=project, env={}, capture_output=True, text=True
    )
    assert done.returncode in (0, 1), done.stdout + done.stderr
    return done.stdout


def mypy(project, python):
    report = output_of(project, "mypy", "--strict", "--python-executable", python, ".")
    errors = re.findall(r"(?m)^(\S+):(\d+): error", report)
    return {(name, int(line)) for name, line in errors}, report


def pyright(project, python):
    (project / "pyrightconfig.json").write_text('{"typeCheckingMode": "standard"}')
    report = output_of(project, "basedpyright", "--outputjson", "--pythonpath", python)
    errors = [
        each for each in json.loads(report)["generalDiagnostics"] if each["severity"] == "error"
    ]
    return {(Path(e["file"]).name, e["range"]["start"]["line"] + 1) for e in errors}, report


def check(checker, tmp_path, packages, samples):
    """The lines that were reported, those that are marked as wrong, and the checker's words."""
    project = tmp_path / "project"
    project.mkdir()
    wrong = set()
    for name in samples:
        lines = Path(shutil.copy(SAMPLES / name, project)).read_text().splitlines()
        wrong |= {(name, n) for n, line in enumerate(lines, 1) if line.endswith("# wrong")}
    reported, words = checker(project, environment_with(tmp_path / "venv", packages))
    return reported, wrong, words


@pytest.mark.parametrize("checker", [mypy, pyright])
@pytest.mark.parametrize(
    ("drivers", "samples"),
    [([], ["core.py"]), (["django", "psycopg", "sqlalchemy"], ["core.py", "drivers.py"])],
    ids=["asyncpg alone", "every driver"],
)
def test_exactly_the_wrong_calls_are_reported(tmp_path, checker, drivers, samples):
    reported, wrong, words = check(checker, tmp_path, CORE + drivers, samples)
    assert wrong
    assert reported == wrong, words


def test_pyright_needs_no_stubs_to_accept_the_right_calls(tmp_path):
    packages = [name for name in CORE if name != "asyncpg-stubs"]
    reported, wrong, words = check(pyright, tmp_path, packages, ["core.py"])
    assert reported, words
    assert reported <= wrong, words
