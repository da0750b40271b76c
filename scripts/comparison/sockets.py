"""The rows that compare fabricci with plain sockets: many connections, byte streams, and sends before computing.

The row for replacing connections is here too. Our programs are built as a user's crate would be, without LTO.
"""

from collections.abc import Iterator

from . import system_calls
from .programs import PLAIN_SOCKET, TODAY, Build, Programs, Timer, local_uri, started
from .table import KIB, Group, Row, Series, size_name

#: The most messages in flight on one connection, and on all together.
WINDOW, TOTAL_WINDOW = 64, 16_384
#: A stream lasts for at least this many times its messages in flight, so that its start and end hardly count.
LEAST_WINDOWS = 20
#: The size of a message, the active connections, and the least ratio to bare sockets.
STREAMS = (
    (64, 4, None),
    *((64, active, 0.7) for active in (16, 20, 64, 300, 1000)),
    (64, 10_000, None),
    *((KIB, active, None) for active in (16, 300, 1000)),
)
TONIC = Build(TODAY, "tonic")
#: By the calls in flight: the most time of a call on each transport, to that on a plain socket.
TONIC_TARGETS = {1: {"tcp": 1.15, "sm": 0.9}, 64: {"tcp": 1.05, "sm": 1.0}}
STREAM_WRITE = 64 * KIB
#: The system calls of a run with few tonic calls are subtracted from those of a run with many.
FEW_CALLS, MANY_CALLS = 200, 2200
#: The sends in a burst, and the most microseconds until the last one arrives.
BURST_SHAPES = ((1, 100), (4, 100), (5, 1000), (100, 1000), (10_000, 1000))
BURSTS = 21
#: A closed connection keeps its port for a while, and Linux's connect slows down once about 14,000 ports are taken.
REPLACEMENTS = 1000


def groups(programs: Programs) -> Iterator[Group]:
    yield from (streams(programs, *shape) for shape in STREAMS)
    for runtime in ("current-thread", "multi-thread"):
        yield from (tonic_latency(programs, runtime, in_flight) for in_flight in TONIC_TARGETS)
        yield stream_copy(programs, runtime)
        yield tonic_system_calls(programs, runtime)
    yield from (bursts(programs, *shape) for shape in BURST_SHAPES)
    yield churn(programs)


def streams(programs: Programs, size: int, active: int, target: float | None) -> Group:
    build, window = Build(TODAY, "command"), min(WINDOW, TOTAL_WINDOW // active)

    def steady(run: Timer) -> Timer:
        return lambda iters: run(max(iters, LEAST_WINDOWS * active * window))

    ours = programs.ours("send-rate", "tcp", size, "--active", active, "--window", window, build=build)
    bare = programs.floor("streams", size, active, window)
    guess = 15 / window + size / 2e3
    title = f"tcp {size_name(size)} rate, {active:,} active connections, {window} in flight on each"
    # The peer names our build too, since a series with none asks for a release build of the whole workspace.
    peer = Series("bare sockets", steady(bare), guess, build)
    row = Row(title, Series("fabricci", steady(ours), guess, build), peer, target)
    return Group("rate", "tcp", size, [row], stretch=3)


def on_stream(programs: Programs, roles: tuple[str, str], runtime: str, transport: str, argument: int) -> Timer:
    """Runs a server and a client of the tonic probe."""

    def run(count: int) -> float:
        program = programs.builds[TONIC]
        with started([program, roles[0], runtime, local_uri(transport)], {}, programs.server_cpu) as server:
            command = [program, roles[1], runtime, server.first_line(), count, argument]
            with started(command, {}, programs.client_cpu) as client:
                return float(client.last_line())

    return run


def tonic_latency(programs: Programs, runtime: str, in_flight: int) -> Group:
    def series(name: str, transport: str) -> Series:
        run = on_stream(programs, ("serve", "call"), runtime, transport, in_flight)
        return Series(name, run, 25 + 125 / in_flight, TONIC)

    plain, title = series("plain socket", PLAIN_SOCKET), f"tonic call, {in_flight} in flight, {runtime} runtime"
    rows = [
        Row(f"{transport} {title}", series("fabricci", transport), plain, target)
        for transport, target in TONIC_TARGETS[in_flight].items()
    ]
    return Group("latency", "tcp", 0, rows, stretch=6)


def stream_copy(programs: Programs, runtime: str) -> Group:
    def series(name: str, transport: str) -> Series:
        return Series(name, on_stream(programs, ("swallow", "copy"), runtime, transport, STREAM_WRITE), 15, TONIC)

    plain = series("plain socket", PLAIN_SOCKET)
    title = f"byte stream, writes of {size_name(STREAM_WRITE)}, {runtime} runtime"
    rows = [
        Row(f"{transport} {title}", series("fabricci", transport), plain, target)
        for transport, target in (("tcp", 0.9), ("sm", 1.5))
    ]
    return Group("bandwidth", "tcp", STREAM_WRITE, rows, stretch=3)


def tonic_system_calls(programs: Programs, runtime: str) -> Group:
    def count(transport: str, calls: int) -> int:
        program, reports = programs.builds[TONIC], (programs.work / "server-calls", programs.work / "client-calls")
        serve = system_calls.counted([program, "serve", runtime, local_uri(transport)], reports[0])
        with started(serve, {}, programs.server_cpu) as server:
            call = system_calls.counted([program, "call", runtime, server.first_line(), calls, 1], reports[1])
            with started(call, {}, programs.client_cpu) as client:
                client.last_line()
            server.interrupt()
        return sum(system_calls.total(report.read_text()) for report in reports)

    def series(name: str, transport: str) -> Series:
        def run(_: int) -> float:
            return (count(transport, MANY_CALLS) - count(transport, FEW_CALLS)) / (MANY_CALLS - FEW_CALLS)

        return Series(name, run, build=TONIC)

    title = f"tcp system calls of a tonic call, {runtime} runtime"
    row = Row(title, series("fabricci", "tcp"), series("plain socket", PLAIN_SOCKET), 20, absolute=True)
    return Group("count", "tcp", 0, [row])


def bursts(programs: Programs, sends: int, target: float) -> Group:
    build = Build(TODAY, "bursts")

    def series(name: str, transport: str) -> Series:
        def run(_: int) -> float:
            program = programs.builds[build]
            with started([program, "receive", local_uri(transport)], {}, programs.server_cpu) as receiver:
                send = [program, "send", receiver.first_line(), sends, BURSTS]
                with started(send, {}, programs.client_cpu) as sender:
                    sender.last_line()
                return float(receiver.last_line())

        return Series(name, run, build=build)

    title = f"tcp delay of a burst of {sends:,}, followed by computing"
    row = Row(title, series("fabricci", "tcp"), series("plain socket", PLAIN_SOCKET), target, absolute=True)
    return Group("latency", "tcp", 8, [row])


def churn(programs: Programs) -> Group:
    build, server_build = Build(TODAY, "churn"), Build(TODAY, "waiting")

    def series(name: str, connections: int) -> Series:
        def run(_: int) -> float:
            echo = [programs.builds[server_build], "echo", "with-event", local_uri("tcp")]
            with started(echo, {}, programs.server_cpu) as server:
                replace = [programs.builds[build], server.first_line(), connections, REPLACEMENTS]
                with started(replace, {}, programs.client_cpu) as client:
                    return float(client.last_line())

        return Series(name, run, build=build, server_build=server_build)

    row = Row("tcp replacing a connection among 10,000", series("fabricci", 10_000), series("among 1,000", 1000), 1.3)
    return Group("latency", "tcp", 0, [row])
