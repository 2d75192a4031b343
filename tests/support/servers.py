"""Brokers for tests and benchmarks, each on free loopback ports. Imports nothing from pytest."""

import contextlib
import importlib.util
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

HOST = "127.0.0.1"
_START_SECONDS = 90
_STOP_SECONDS = 30


class MissingServer(Exception):
    """A server is not installed. The message names the package."""


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return probe.getsockname()[1]


def find_program(name: str, package: str, *folders: str) -> str:
    found = shutil.which(name, path=os.pathsep.join([*folders, *os.get_exec_path(), "/usr/sbin"]))
    if found is None:
        raise MissingServer(f"{name} is not installed: install the system package {package}")
    return found


class Server:
    """Runs inside `with`. `start()` after `stop()` or `kill()` has the same port and data."""

    scheme: str
    # The server is ready once it answers this greeting with this reply.
    _greeting = b""
    _reply = b""

    def __init__(self) -> None:
        self.port = free_port()
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def url(self) -> str:
        return f"{self.scheme}://{HOST}:{self.port}"

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="aioutbox-")))
            self._cleanup = stack
            self._prepare()
            stack.callback(self._end, signal.SIGKILL)
            self.start()
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._cleanup.close()

    def start(self) -> None:
        """Returns once the server answers. Does nothing if it is running."""
        if self._process is not None:
            return
        self._process = self._spawn(self._command())
        deadline = time.monotonic() + _START_SECONDS
        while not self._answers():
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise self._failure()
            time.sleep(0.02)

    def stop(self) -> None:
        self._end(signal.SIGTERM)

    def kill(self) -> None:
        self._end(signal.SIGKILL)

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        """Connections stay open, and nothing is answered."""
        assert self._process is not None
        self._process.send_signal(signal.SIGSTOP)
        try:
            os.waitpid(self._process.pid, os.WUNTRACED)
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def _prepare(self) -> None:
        """Runs once, before the first start."""

    def _command(self) -> list[str]:
        raise NotImplementedError

    def _environment(self) -> dict[str, str]:
        return {}

    def _spawn(self, command: list[str], **streams: Any) -> subprocess.Popen[bytes]:
        with (self.folder / "log").open("ab") as log:
            return subprocess.Popen(
                command,
                cwd=self.folder,
                env=os.environ | self._environment(),
                **{"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, **streams},
            )

    def _failure(self) -> RuntimeError:
        log = (self.folder / "log").read_text(errors="replace")
        return RuntimeError(f"{type(self).__name__} does not answer:\n{log[-3000:]}")

    def _answers(self) -> bool:
        try:
            with socket.create_connection((HOST, self.port), timeout=5) as connection:
                connection.sendall(self._greeting)
                return connection.recv(4096).startswith(self._reply)
        except OSError:
            return False

    def _end(self, how: signal.Signals) -> None:
        process, self._process = self._process, None
        if process is not None:
            with process:
                process.send_signal(how)
                try:
                    process.wait(_STOP_SECONDS)
                finally:
                    process.kill()


class NatsServer(Server):
    """NATS with JetStream on files. `arguments` go to nats-server."""

    scheme = "nats"
    _reply = b"INFO"

    def __init__(self, *arguments: str) -> None:
        super().__init__()
        self._arguments = arguments

    def _command(self) -> list[str]:
        return [
            find_program("nats-server", "nats-server"),
            *("--addr", HOST, "--port", str(self.port), "--jetstream"),
            *("--store_dir", str(self.folder), *self._arguments),
        ]


class RedisServer(Server):
    """Redis with an append-only file. `arguments` go to redis-server."""

    scheme = "redis"
    _greeting = b"PING\r\n"
    _reply = b"+PONG"

    def __init__(self, *arguments: str) -> None:
        super().__init__()
        self._arguments = arguments

    def _command(self) -> list[str]:
        return [
            find_program("redis-server", "redis-server"),
            *("--bind", HOST, "--port", str(self.port), "--dir", str(self.folder)),
            *("--appendonly", "yes", "--save", "", *self._arguments),
        ]


class RedisSentinel(Server):
    """One Sentinel, which watches `primary` under the name in `service`."""

    scheme = "redis"
    service = "outbox"
    _greeting = RedisServer._greeting
    _reply = RedisServer._reply

    def __init__(self, primary: RedisServer) -> None:
        super().__init__()
        self._primary = primary

    def _prepare(self) -> None:
        watch = f"sentinel monitor {self.service} {HOST} {self._primary.port} 1\n"
        (self.folder / "sentinel.conf").write_text(watch)

    def _command(self) -> list[str]:
        return [
            *(find_program("redis-server", "redis-server"), "sentinel.conf", "--sentinel"),
            *("--bind", HOST, "--port", str(self.port)),
        ]


class RabbitMQServer(Server):
    """RabbitMQ with a port mapper of its own. `settings` are lines of rabbitmq.conf."""

    _greeting = b"AMQP\x00\x00\x09\x01"
    _reply = b"\x01"

    def __init__(self, *settings: str) -> None:
        super().__init__()
        self._settings = settings
        self._epmd_port = free_port()
        self._distribution_port = free_port()

    @property
    def url(self) -> str:
        return f"amqp://guest:guest@{HOST}:{self.port}/"

    def control(self, *arguments: str) -> None:
        """Runs rabbitmqctl against this server."""
        program = find_program("rabbitmqctl", "rabbitmq-server", "/usr/lib/rabbitmq/bin")
        if self._spawn([program, *arguments]).wait(_START_SECONDS):
            raise self._failure()

    def _prepare(self) -> None:
        settings = [f"listeners.tcp.1 = {HOST}:{self.port}", *self._settings, ""]
        (self.folder / "rabbitmq.conf").write_text("\n".join(settings))
        (self.folder / "plugins").write_text("[].")
        # Left to itself, Erlang starts a port mapper that outlives it, on every interface.
        epmd = self._cleanup.enter_context(self._spawn([find_program("epmd", "rabbitmq-server")]))
        self._cleanup.callback(epmd.kill)

    def _command(self) -> list[str]:
        # Debian's script on the PATH switches to the system's user and folders.
        return [find_program("rabbitmq-server", "rabbitmq-server", "/usr/lib/rabbitmq/bin")]

    def _environment(self) -> dict[str, str]:
        flags = [
            "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}",
            "+sbwt none +sbwtdcpu none +sbwtdio none",
        ]
        if sys.platform == "linux":
            # RabbitMQ tries its distribution port once, with no address. The bytes spell "lo".
            flags.append("-kernel inet_default_listen_options [{bind_to_device,<<108,111>>}]")
        return {
            "HOME": str(self.folder),
            "ERL_EPMD_ADDRESS": HOST,
            "ERL_EPMD_PORT": str(self._epmd_port),
            "ERL_FLAGS": " ".join(flags),
            # Makes the script exec Erlang, so that signals reach the server itself.
            "RUNNING_UNDER_SYSTEMD": "true",
            "RABBITMQ_NODENAME": f"aioutbox{self.port}@localhost",
            "RABBITMQ_DIST_PORT": str(self._distribution_port),
            "RABBITMQ_CONF_ENV_FILE": str(self.folder / "rabbitmq-env.conf"),
            "RABBITMQ_CONFIG_FILE": str(self.folder / "rabbitmq.conf"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(self.folder / "advanced.config"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.folder / "plugins"),
            "RABBITMQ_MNESIA_BASE": str(self.folder / "data"),
            "RABBITMQ_LOG_BASE": str(self.folder),
            "RABBITMQ_LOGS": "-",
        }


class _Mock(Server):
    """A mock keeps its data in memory, so its process lives on and only its sockets close."""

    _kind: str
    _packages: tuple[str, ...]

    def start(self) -> None:
        if self._process is None:
            for package in self._packages:
                if importlib.util.find_spec(package.replace("-", "_")) is None:
                    raise MissingServer(f"{package} is not installed: pip install {package}")
            script = str(Path(__file__).with_name("servers_mocks.py"))
            self._process = self._spawn(
                [sys.executable, "-P", script, self._kind, str(self.port)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
        self.port = int(self._ask("up"))

    def stop(self) -> None:
        self._ask("down")

    kill = stop

    def _ask(self, *words: object) -> bytes:
        assert self._process is not None
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        self._process.stdin.write(" ".join(map(str, words)).encode() + b"\n")
        self._process.stdin.flush()
        if answer := self._process.stdout.readline():
            return answer
        raise self._failure()


class KafkaMock(_Mock):
    """librdkafka's mock cluster of three brokers. It keeps the last 5 MB of each partition."""

    scheme = "kafka"
    _kind = "kafka"
    _packages = ("confluent-kafka",)

    @property
    def bootstrap_servers(self) -> str:
        return f"{HOST}:{self.port}"

    def create_topic(self, topic: str, partitions: int = 4) -> None:
        self._ask("create_topic", topic, partitions)

    def delete_topic(self, topic: str) -> None:
        self._ask("delete_topic", topic)

    def port_of(self, broker: int) -> int:
        return int(self._ask("port_of", broker))

    @contextlib.contextmanager
    def advertised(self, broker: int, port: int) -> Iterator[None]:
        """Clients dial the address that a broker announces, so a proxy must be announced."""
        self._ask("advertise", broker, port)
        try:
            yield
        finally:
            self._ask("advertise", broker, self.port_of(broker))

    def set_topic_error(self, topic: str, code: int) -> None:
        """Metadata for the topic carries this Kafka error code; 0 clears it."""
        self._ask("set_topic_error", topic, code)

    def refuse_next_produce(self, *codes: int, topic: str) -> None:
        """Queues each Kafka error code as the first partition's next answer; 0 lets one pass."""
        for code in codes:
            self._ask("refuse_next_produce", topic, code)

    def set_leader(self, topic: str, partition: int, broker: int) -> None:
        """Brokers are numbered from 1, and -1 is none."""
        self._ask("set_leader", topic, partition, broker)

    def stop_broker(self, broker: int) -> None:
        """Until the next `start()`."""
        self._ask("stop_broker", broker)

    def delay_broker(self, broker: int, seconds: float) -> None:
        """Delays each of its answers."""
        self._ask("delay_broker", broker, round(seconds * 1000))


class MotoServer(_Mock):
    """moto's SQS and SNS."""

    scheme = "http"
    _kind = "moto"
    _packages = ("moto", "flask", "flask-cors")

    @property
    def client_options(self) -> dict[str, str]:
        """With all of these given, an AWS client looks nowhere else for an address or keys."""
        return {
            "endpoint_url": self.url,
            "region_name": "us-east-1",
            "aws_access_key_id": "testing",
            "aws_secret_access_key": "testing",
        }

    def _environment(self) -> dict[str, str]:
        return {"AWS_EC2_METADATA_DISABLED": "true", "MOTO_EC2_LOAD_DEFAULT_AMIS": "false"}
