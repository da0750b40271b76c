"""Runs each benchmark program once, as a pinned server and client, and reads its result."""

import contextlib
import json
import os
import select
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

PATIENCE = 30.0
TODAY = "today"
#: The scheme by which a probe is told to use a plain socket in place of fabricci.
PLAIN_SOCKET = "socket"
#: How long a program measures on a shared core: many of the scheduler's time slices.
SHARED_CORE_SECONDS = 0.3
UCX_TESTS = {
    "send-lat": "ucp_am_lat",
    "send-rate": "ucp_am_bw",
    "send-bw": "tag_bw",
    "write-bw": "ucp_put_bw",
    "read-bw": "ucp_get",
}

Environment = Mapping[str, str]
#: Takes a count of operations, and gives the microseconds of one. For send-lat that is half a round trip.
Timer = Callable[[int], float]


class Build(NamedTuple):
    """The arguments of scripts/build-against."""

    library: str
    program: str


class Failed(Exception):
    """A program is missing, or gave no result."""


def with_libraries(folder: Path) -> dict[str, str]:
    return {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))}


def local_uri(transport: str) -> str:
    return "sm://" if transport == "sm" else f"{transport}://127.0.0.1:0"


class Process:
    """A running program and what it writes."""

    def __init__(self, child: "subprocess.Popen[str]", name: str, errors: Callable[[], str]) -> None:
        self.child, self.name, self.errors = child, name, errors

    def failure(self, what: str) -> Failed:
        last = self.errors().strip().splitlines()[-1:]
        return Failed(": ".join([f"{self.name} {what}", *last]))

    def first_line(self) -> str:
        assert self.child.stdout
        ready, _, _ = select.select([self.child.stdout], [], [], PATIENCE)
        line: str = self.child.stdout.readline().strip() if ready else ""
        if not line:
            raise self.failure("did not start")
        return line

    def last_line(self) -> str:
        try:
            output, _ = self.child.communicate(timeout=PATIENCE)
        except subprocess.TimeoutExpired:
            raise self.failure(f"took over {PATIENCE:.0f} s") from None
        if self.child.returncode or not output.strip():
            raise self.failure(f"ended with status {self.child.returncode}")
        return output.strip().splitlines()[-1]

    def interrupt(self) -> None:
        """Sends SIGINT to it and its children, and waits for its end."""
        os.killpg(self.child.pid, signal.SIGINT)
        try:
            self.child.wait(timeout=PATIENCE)
        except subprocess.TimeoutExpired:
            raise self.failure("ignored an interrupt") from None

    def wait_until_listening(self, port: int) -> None:
        deadline = time.monotonic() + PATIENCE
        while self.child.poll() is None and time.monotonic() < deadline:
            tables = (path.read_text() for path in Path("/proc/self/net").glob("tcp*"))
            sockets = (line.split() for table in tables for line in table.splitlines()[1:])
            if any(fields[1].endswith(f":{port:04X}") and fields[3] == "0A" for fields in sockets):
                return
            time.sleep(0.005)
        raise self.failure("did not start")


@contextlib.contextmanager
def started(command: Sequence[object], environment: Environment, cpu: int | None = None) -> Iterator[Process]:
    """Starts a program, and leaves neither it nor a child of it running."""
    pin = [] if cpu is None else ["taskset", "--cpu-list", str(cpu)]
    with tempfile.TemporaryFile() as errors:

        def read_errors() -> str:
            return os.pread(errors.fileno(), 1 << 20, 0).decode(errors="replace")

        child = subprocess.Popen(
            [*pin, *map(str, command)],
            env={**os.environ, **environment},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            errors="replace",
            # A session of its own could make it a scheduling group of its own, which changes what a yield does.
            process_group=0,
        )
        with child:
            try:
                yield Process(child, Path(str(command[0])).name, read_errors)
            finally:
                if child.poll() is None:
                    os.killpg(child.pid, signal.SIGKILL)


@dataclass
class Programs:
    """Where the programs are, and the two CPUs. A program that is None is missing."""

    client_cpu: int
    server_cpu: int
    work: Path
    fabricci: Path
    ucx: str | None
    fi_pingpong: str | None
    libfabric2: Path | None
    libcci: Path
    other_libcci: Path | None
    builds: dict[Build, Path] = field(default_factory=dict)
    #: Below the kernel's own range. A new one for each server, since a closed one stays busy for a while.
    port: int = 10_000

    def free_port(self) -> int:
        self.port = 10_000 + (self.port + 1) % 20_000
        return self.port

    def perf(
        self, test: str, transport: str, flags: Sequence[object], environment: Environment, build: Build | None = None
    ) -> dict[str, Any]:
        cpus = f"{self.client_cpu},{self.server_cpu}"
        program = self.builds[build] if build else self.fabricci
        command = [program, "perf", test, "--local", "--transport", transport, "--cpus", cpus, "--json", *flags]
        with started(command, environment) as client:
            row: dict[str, Any] = json.loads(client.last_line())
        expected = "sm" if transport == "default" else transport.split(":")[0]
        if row["transport"] != expected:
            raise Failed(f"the link was {row['transport']}, not {expected}")
        return row

    def ours(
        self,
        test: str,
        transport: str,
        size: int,
        *flags: object,
        on_libfabric2: bool = False,
        build: Build | None = None,
    ) -> Timer:
        def run(iters: int) -> float:
            environment = self.libfabric2_environment() if on_libfabric2 else {}
            row = self.perf(test, transport, ["--size", size, "--iters", iters, *flags], environment, build)
            return 1e6 / float(row["messages_per_s"])

        return run

    def libfabric2_environment(self) -> Environment:
        environment = with_libraries(self.libfabric2) if self.libfabric2 else {}
        if not self.libfabric_version(environment).startswith("2."):
            raise Failed("libfabric 2.x is not in use: give its folder to --libfabric2")
        return environment

    def libfabric_version(self, environment: Environment) -> str:
        with started([self.fabricci, "info", "--json"], environment) as info:
            return str((json.loads(info.last_line())["libfabric"] or {}).get("version", "absent"))

    def endpoint_bytes(self, transport: str) -> float:
        """All the private memory of a process that holds one idle endpoint."""
        with started([self.fabricci, "perf", "--listen", local_uri(transport)], {}) as server:
            server.first_line()
            time.sleep(0.05)
            status = Path(f"/proc/{server.child.pid}/status").read_text()
        return float(status.split("RssAnon:")[1].split()[0]) * 1024

    def connection_bytes(self, transport: str, count: int, *flags: object) -> float:
        """The private memory that each of `count` idle connections adds, at the end that needs more."""
        flags = (*flags, "--iters", 10)
        none, many = (self.perf("send-lat", transport, [*flags, "--connections", n], {}) for n in (0, count))
        return max(float(many[key] - none[key]) for key in ("private_bytes", "peer_private_bytes")) / count

    def waiting(
        self, build: Build, transport: str, test: str, how: str, server_wait: str, server_cpu: int, busy_cpus: set[int]
    ) -> Timer:
        """A test of cli/probes/waiting.rs, with a busy process on each of `busy_cpus`. It runs for a fixed time."""

        def run(_: int) -> float:
            program = self.builds[build]
            with contextlib.ExitStack() as running:
                echo = [program, "echo", server_wait, local_uri(transport)]
                uri = running.enter_context(started(echo, {}, server_cpu)).first_line()
                for cpu in busy_cpus:
                    running.enter_context(started(["sh", "-c", "echo busy; while :; do :; done"], {}, cpu)).first_line()
                with started([program, test, how, uri, SHARED_CORE_SECONDS], {}, self.client_cpu) as client:
                    return float(client.last_line())

        return run

    def pair(self, server: Sequence[object], client: Sequence[object], port: int, environment: Environment) -> str:
        with started(server, environment, self.server_cpu) as serving:
            serving.wait_until_listening(port)
            with started(client, environment, self.client_cpu) as measuring:
                return measuring.last_line()

    def ucx_perftest(self, test: str, transport: str, size: int, *flags: object) -> Timer:
        def run(iters: int) -> float:
            if not self.ucx:
                raise Failed("ucx_perftest is not on the path: install conda-forge's ucx, or give --ucx")
            port = self.free_port()
            copies = ["-y"] if test in ("send-lat", "send-rate") and size >= 64 else []
            options = ["-t", UCX_TESTS[test], "-s", size, "-n", iters, "-w", iters // 10 + 1, *copies, *flags]
            line = self.pair(
                [self.ucx, "-p", port, "-c", self.server_cpu],
                [self.ucx, "127.0.0.1", "-p", port, "-c", self.client_cpu, "-f", "-v", *options],
                port,
                {"UCX_TLS": "sm,self" if transport == "sm" else "tcp", "UCX_NET_DEVICES": "lo"},
            )
            # The overall rate has more digits than the overall latency, and is its inverse.
            return 1e6 / float(line.split(",")[-1])

        return run

    def pingpong(self, provider: str, endpoint: str, size: int) -> Timer:
        def run(iters: int) -> float:
            if not self.fi_pingpong:
                raise Failed("fi_pingpong is not on the path: install libfabric-bin")
            port = self.free_port()
            command = [self.fi_pingpong, "-p", provider, "-e", endpoint, "-S", size, "-I", iters]
            line = self.pair([*command, "-B", port], [*command, "-P", port, "127.0.0.1"], port, {})
            return float(line.split()[-2])

        return run

    def cci(self, folder: Path, test: str, transport: str, size: int) -> Timer:
        def run(iters: int) -> float:
            if not (folder / "libcci.so.2").exists():
                raise Failed(f"there is no libcci.so.2 in {folder}")
            program, environment = self.work / "cci-perf", with_libraries(folder)
            with started([program, "server", transport], environment, self.server_cpu) as server:
                command = [program, "client", transport, server.first_line(), test, size, iters]
                with started(command, environment, self.client_cpu) as client:
                    latency = float(json.loads(client.last_line())["latency_us"])
                # Some libcci leave files behind unless they end by themselves.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    server.child.wait(timeout=2)
            return latency

        return run

    def floor(self, test: str, size: int, *arguments: object) -> Timer:
        def run(iters: int) -> float:
            command = [self.work / "floor", test, size, iters, self.client_cpu, self.server_cpu, *arguments]
            with started(command, {}) as floor:
                return float(floor.last_line())

        return run
