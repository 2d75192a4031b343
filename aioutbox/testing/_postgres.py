"""A PostgreSQL server that lasts as long as a `with` block."""

import os
import secrets
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Literal, Self

from aioutbox._errors import ConfigurationError
from aioutbox.testing._binaries import PostgresLaunchError, find_binaries, server_process_options

_HOST = "127.0.0.1"
_SUPERUSER = "postgres"
_STOP_SIGNALS = {"fast": "SIGINT", "immediate": "SIGQUIT"}
_DEADLINE = 120.0
# Below the ports of outgoing connections, one of which could take ours while we are stopped.
_PORTS = range(15000, 32000)
_PORT_TRIES = 20

# Runs beside the owner, which sends it the id of each process that it starts. Its input ends when
# the owner does, even by SIGKILL, so cleaning up needs no signal handler in the owner.
_JANITOR = """
trap '' INT TERM HUP
while read -r line && [ "$line" != end ]; do pid=$line; done
if [ -n "$pid" ] && kill -s QUIT "$pid"; then
    for _ in $(seq 100); do
        sleep 0.1
        kill -0 "$pid" && [ -e "$1/server/data/postmaster.pid" ] || break
    done
fi
rm -rf "$1" || { sleep 1; rm -rf "$1"; }
"""


class ThrowawayPostgres:
    """A private PostgreSQL on loopback, which runs for the length of a `with` block.

    The server and its data are removed when the block or the process ends. It uses an installed
    PostgreSQL, or else the one from the extra `testing`. To choose, set `AIOUTBOX_POSTGRES_BIN` to
    the folder that holds `initdb`.

    Args:
        settings: Server parameters, such as `{"fsync": "off"}`.
    """

    port: int
    """The port on 127.0.0.1."""
    bin_dir: Path
    data_dir: Path

    def __init__(self, settings: Mapping[str, str] | None = None) -> None:
        self._settings = dict(settings or {})
        self._password = secrets.token_hex(16)
        self._process: subprocess.Popen[bytes] | None = None
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        if os.name != "posix":
            raise PostgresLaunchError("A throwaway PostgreSQL needs Linux or macOS. Use WSL.")
        with ExitStack() as cleanup:
            folder = _make_folder()
            self._janitor = cleanup.enter_context(
                subprocess.Popen(
                    ["/bin/sh", "-c", _JANITOR, "janitor", folder],
                    bufsize=0,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    start_new_session=True,
                    env={"PATH": os.defpath},
                )
            )
            # A forked child may hold the pipe open, so its end alone cannot be waited for.
            cleanup.callback(self._tell_janitor, "end")
            cleanup.callback(self.stop, "immediate")
            self.bin_dir = find_binaries(folder)
            self._create_cluster(folder)
            self._start_on_free_port()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._cleanup.close()

    @property
    def dsn(self) -> str:
        """The superuser's URL for the database `postgres`."""
        return self._dsn_of("postgres")

    def create_database(self) -> str:
        """Create an empty database and return its URL."""
        name = f"test_{secrets.token_hex(6)}"
        self._run_client("createdb", "--template=template0", name)
        return self._dsn_of(name)

    def drop_database(self, dsn: str) -> None:
        """Remove a database that `create_database` made, and end its connections."""
        self._run_client("dropdb", "--force", dsn.rpartition("/")[2])

    def start(self) -> None:
        """Start again after `stop`, with the same port and data. Returns once it is ready."""
        if self._process and self._process.poll() is None:
            return
        address = {"listen_addresses": _HOST, "port": self.port, "unix_socket_directories": ""}
        settings = [f"--{name}={value}" for name, value in (self._settings | address).items()]
        process = self._spawn("postgres", "-D", self.data_dir, *settings)
        deadline = time.monotonic() + _DEADLINE
        while not self._is_ready(process.pid):
            if process.poll() is not None or time.monotonic() > deadline:
                self.stop("immediate")
                raise self._failure("PostgreSQL did not start")
            time.sleep(0.01)

    def stop(self, mode: Literal["fast", "immediate"] = "fast") -> None:
        """Stop the server and keep its data. The `mode` "immediate" stops it as a crash would."""
        if mode not in _STOP_SIGNALS:
            raise ConfigurationError(f"mode={mode!r} is unknown. Pass 'fast' or 'immediate'.")
        if self._process:
            self._process.send_signal(signal.Signals[_STOP_SIGNALS[mode]])
            self._process.wait(_DEADLINE)
            self._process = None
            self._tell_janitor("")

    def _dsn_of(self, database: str) -> str:
        return f"postgresql://{_SUPERUSER}:{self._password}@{_HOST}:{self.port}/{database}"

    def _run_client(self, program: str, *arguments: str) -> None:
        options = server_process_options()
        options["env"]["PGPASSWORD"] = self._password
        address = ["-h", _HOST, "-p", str(self.port), "-U", _SUPERUSER]
        command: list[str | Path] = [self.bin_dir / program, "-w", *address, *arguments]
        result = subprocess.run(command, capture_output=True, text=True, **options)
        if result.returncode:
            raise PostgresLaunchError(f"{program} failed: {result.stderr.strip()}")

    def _create_cluster(self, folder: Path) -> None:
        home = folder / "server"
        self.data_dir, self._log = home / "data", folder / "log"
        self._log.touch(0o600)
        home.mkdir(0o700)
        password_file = home / "password"
        password_file.write_text(self._password)
        options = server_process_options()
        for path in (password_file, home):
            os.chown(path, options.get("user", -1), options.get("group", -1))
        initdb = self._spawn(
            "initdb",
            f"--pgdata={self.data_dir}",
            f"--username={_SUPERUSER}",
            f"--pwfile={password_file}",
            "--auth=scram-sha-256",
            "--encoding=UTF8",
            "--locale=C",
            "--no-sync",
        )
        if initdb.wait():
            raise self._failure("initdb failed")
        password_file.unlink()

    def _start_on_free_port(self) -> None:
        for tries_left in reversed(range(_PORT_TRIES)):
            self.port = secrets.choice(_PORTS)
            try:
                self.start()
                return
            except PostgresLaunchError as error:
                if not tries_left or "could not bind" not in str(error):
                    raise

    def _spawn(self, program: str, *arguments: str | Path) -> subprocess.Popen[bytes]:
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [self.bin_dir / program, *arguments],
                stdout=log,
                stderr=log,
                **server_process_options(),
            )
        self._tell_janitor(str(self._process.pid))
        return self._process

    def _is_ready(self, pid: int) -> bool:
        with suppress(FileNotFoundError):
            words = (self.data_dir / "postmaster.pid").read_bytes().split()
            return words[:1] == [b"%d" % pid] and words[-1] in (b"ready", b"standby")
        return False

    def _failure(self, what: str) -> PostgresLaunchError:
        return PostgresLaunchError(f"{what}:\n{self._log.read_text(errors='replace')[-2000:]}")

    def _tell_janitor(self, line: str) -> None:
        assert self._janitor.stdin
        with suppress(BrokenPipeError):
            self._janitor.stdin.write(f"{line}\n".encode())


def _make_folder() -> Path:
    is_root = os.geteuid() == 0
    parent = Path(tempfile.gettempdir()).resolve()
    if is_root and not all(path.stat().st_mode & 0o001 for path in (parent, *parent.parents)):
        parent = Path("/tmp")
    folder = Path(tempfile.mkdtemp(prefix="aioutbox-postgres-", dir=parent))
    if is_root:
        # The server's account passes through to its own folder.
        folder.chmod(0o711)
    return folder
