"""The rows that compare fabricci with itself: the shapes that programs have, a release, and a shared core.

Their programs are built as a user's crate would be, without LTO.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from .programs import TODAY, Build, Programs
from .table import Group, Quantity, Row, Series

#: How much slower than a release the baseline may be.
RELEASE_MARGIN = 0.05


@dataclass
class Shape:
    """How a run differs from its baseline, and the bound on their ratio."""

    target: float
    events: str = "lent"
    active: int = 1
    size: int | None = None

    def describe(self) -> str:
        if self.size:
            return f"grown to {self.size} B"
        if self.active == 1:
            return f"{self.events} events"
        return f"{self.active:,} active connections"


@dataclass
class Baseline:
    """One connection with lent events, and the shapes that are measured against it."""

    transport: str
    quantity: Quantity
    size: int
    #: The microseconds expected of an operation.
    guess: float
    shapes: list[Shape]


BASELINES = [
    Baseline(
        "sm",
        "latency",
        8,
        0.15,
        [
            Shape(1.25, events="owned"),
            *(Shape(1.5, active=count) for count in (4, 8)),
            *(Shape(3, active=count) for count in (64, 256, 1000)),
            Shape(8, events="tokio"),
        ],
    ),
    Baseline(
        "sm",
        "rate",
        8,
        0.03,
        [
            Shape(0.7, events="owned"),
            *(Shape(0.7, size=size) for size in (32, 48, 56)),
            Shape(0.5, active=256),
            Shape(0.4, events="tokio"),
        ],
    ),
    Baseline("tcp", "latency", 8, 6, [Shape(1.3, events="tokio")]),
    # This one is measured only against a release.
    Baseline("tcp", "rate", 64, 0.1, []),
]


def groups(programs: Programs, release: str | None) -> Iterator[Group]:
    for baseline in BASELINES:
        yield against_baseline(programs, baseline, release)
    for transport in ("sm", "tcp"):
        yield from on_a_shared_core(programs, transport)


def against_baseline(programs: Programs, baseline: Baseline, release: str | None) -> Group:
    transport, quantity = baseline.transport, baseline.quantity
    is_latency = quantity == "latency"

    def series(name: str, shape: Shape, library: str = TODAY) -> Series:
        build = Build(library, "command")
        flags: list[object] = ["--events", shape.events, "--active", shape.active] if library == TODAY else []
        test = "send-lat" if is_latency else "send-rate"
        run = programs.ours(test, transport, shape.size or baseline.size, *flags, build=build)
        guess = baseline.guess * (shape.target if is_latency else 1 / shape.target)
        # The warm-up, which is a tenth, must reach every connection, and a stream must fill its windows many times.
        least = shape.active * (20 if is_latency else 640)
        return Series(name, lambda iters: run(max(iters, least)), guess, build)

    title, plain = f"{transport} {baseline.size} B {quantity}", series("baseline", Shape(1))
    rows = []
    if release:
        target = 1 + RELEASE_MARGIN if is_latency else 1 - RELEASE_MARGIN
        rows.append(Row(f"{title}, no LTO", plain, series(f"release {release}", Shape(1), release), target))
    for shape in baseline.shapes:
        rows.append(Row(f"{title}, {shape.describe()}", series("fabricci", shape), plain, shape.target))
    return Group(quantity, transport, baseline.size, rows)


def on_a_shared_core(programs: Programs, transport: str) -> Iterator[Group]:
    build = Build(TODAY, "waiting")
    first, second = programs.client_cpu, programs.server_cpu

    def round_trip(name: str, wait: str, server_cpu: int, busy: bool) -> Series:
        busy_cpus = {first, server_cpu} if busy else set()
        return Series(name, programs.waiting(build, transport, "ping", wait, wait, server_cpu, busy_cpus), build=build)

    def share(name: str, how: str) -> Series:
        return Series(name, programs.waiting(build, transport, "work", how, "no-spin", second, {first}), build=build)

    title, rows = f"{transport} shared core", []
    for where, server_cpu in (("both sides and a busy process", first), ("a busy process beside each side", second)):
        usual = round_trip("fabricci", "with-event", server_cpu, busy=True)
        no_spin = round_trip("spin(0)", "no-spin", server_cpu, busy=True)
        rows.append(Row(f"{title}, with_event round trip, {where}", usual, no_spin, 3))
    for call in ("poll", "try_poll"):
        pollers = round_trip("fabricci", call.replace("_", "-"), first, busy=False)
        rows.append(Row(f"{title}, round trip of two {call} loops", pollers, None, 100))
    yield Group("latency", transport, 8, rows)
    title += ", processor share of 2 µs of work and a try_poll beside a busy process"
    yield Group("share", transport, 0, [Row(title, share("fabricci", "poll"), share("the work alone", "alone"), 0.8)])
