"""The rows of the comparison and their targets, and how interleaved rounds become a row."""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

from .programs import Build, Failed, Programs, Timer

KIB, MIB = 1 << 10, 1 << 20
IDLE = 1000
HEADER = "| Measure | Ours | Peer | Peer's figure | Ratio | Target | Result |\n|---|--:|---|--:|--:|---|---|"

Quantity = Literal["latency", "rate", "bandwidth", "memory", "share", "count"]


@dataclass(eq=False)
class Series:
    """One program's figure in each round: microseconds an operation, bytes of memory, a share of a core, or a count."""

    name: str
    run: Timer
    #: The microseconds expected of an operation, which set the length of the next round.
    guess: float = 1.0
    #: Its program, unless that is another project's or comes from the workspace's release build.
    build: Build | None = None
    #: Its server, if that is another of our programs.
    server_build: Build | None = None
    values: list[float] = field(default_factory=list)
    failure: str | None = None

    def take_round(self, seconds: float) -> None:
        if self.failure:
            return
        try:
            self.values.append(self.run(max(16, round(seconds * 1e6 / self.guess))))
        except (Failed, OSError, ValueError, LookupError, ZeroDivisionError) as error:
            self.failure = str(error)
            return
        self.guess = max(statistics.median(self.values), 0.002)


@dataclass
class Row:
    """`ours` against `peer`. The target bounds their ratio, or with no peer our own figure."""

    title: str
    ours: Series
    peer: Series | None
    target: float | None = None
    #: The target bounds our own figure, although there is a peer.
    absolute: bool = False


@dataclass
class Group:
    """Rows whose programs take turns in each round."""

    quantity: Quantity
    transport: str
    size: int
    rows: list[Row]
    #: The plot that its series are points of.
    plot: str | None = None
    #: How many times longer than usual its rounds are.
    stretch: int = 1

    def series(self) -> list[Series]:
        return list(dict.fromkeys(series for row in self.rows for series in (row.ours, row.peer) if series))

    def measure(self, rounds: int, seconds: float) -> None:
        # A latency is half a round trip.
        seconds *= self.stretch / (2 if self.quantity == "latency" else 1)
        # Memory does not vary from one round to the next.
        for _ in range(1 if self.quantity == "memory" else rounds):
            for series in self.series():
                series.take_round(seconds)

    def figures(self, series: Series) -> list[float]:
        """In µs, millions a second, GB/s, bytes, a fraction or a count."""
        if self.quantity == "rate":
            return [1 / value for value in series.values]
        if self.quantity == "bandwidth":
            return [self.size / value / 1e3 for value in series.values]
        return series.values

    def median_round(self, row: Row) -> tuple[float | None, float | None]:
        """Our figure and the peer's, from the round whose ratio is the median. One that failed has none."""
        ours, theirs = (self.figures(each) if each and not each.failure else [] for each in (row.ours, row.peer))
        if ours and theirs:
            rounds = sorted(zip(ours, theirs, strict=True), key=lambda pair: pair[0] / pair[1])
            return rounds[len(rounds) // 2]
        return statistics.median(ours) if ours else None, statistics.median(theirs) if theirs else None

    def show(self, figure: float | None) -> str:
        if figure is None:
            return ""
        if self.quantity == "memory":
            return size_name(figure)
        if self.quantity == "share":
            return f"{figure:.1%}"
        if self.quantity == "count":
            return f"{figure:.1f}"
        unit = {"latency": "µs", "rate": "M/s", "bandwidth": "GB/s"}[self.quantity]
        return f"{figure:.0f} {unit}" if figure >= 100 else f"{figure:#.3g} {unit}"

    def judge(self, row: Row) -> tuple[str, str]:
        """The row's line of Markdown, and its result."""
        at_most = self.quantity in ("latency", "memory", "count")
        bounds_ratio = row.peer is not None and not row.absolute
        target = ratio = result = ""
        if row.target is not None:
            unit = "" if self.quantity == "count" else " µs"
            absolute = size_name(row.target) if self.quantity == "memory" else f"{row.target:g}{unit}"
            bound = f"{row.target:g} x" if bounds_ratio else absolute
            target = f"at most {bound}" if at_most else f"at least {bound}"
        ours, theirs = self.median_round(row)
        if ours is None or (row.peer and theirs is None):
            result = f"not measured: {row.ours.failure or (row.peer and row.peer.failure)}"
        else:
            figure = ours
            if theirs is not None:
                ratio = f"{ours / theirs:.2f}"
                figure = ours / theirs if bounds_ratio else ours
            if row.target is not None:
                result = "met" if (figure <= row.target if at_most else figure >= row.target) else "missed"
        peer = row.peer.name if row.peer else ""
        cells = [row.title, self.show(ours), peer, self.show(theirs), ratio, target, result]
        return "| " + " | ".join(map(as_text, cells)) + " |", result


def as_text(cell: str) -> str:
    return "".join(f"\\{c}" if c in "\\|`*<[" else c if c.isprintable() else " " for c in cell)


def size_name(size: float) -> str:
    unit, name = (MIB, "MiB") if size >= MIB else (KIB, "KiB") if size >= KIB else (1, "B")
    return f"{round(size / unit, 1):g} {name}"


def groups(programs: Programs) -> Iterator[Group]:
    """Every group, the main figures first."""
    for transport in ("sm", "tcp"):
        yield small_latency(programs, transport)
        yield headline(programs, "rate", "send-rate", transport, 8)
        yield headline(programs, "bandwidth", "write-bw", transport, MIB)
        yield headline(programs, "bandwidth", "read-bw", transport, MIB)
    for power in range(6, 15):
        yield against_ucx(programs, "latency", "send-lat", "sm", 1 << power, 1.0)
    yield from special_cases(programs)
    for size in (KIB, 16 * KIB):
        yield against_ucx(programs, "latency", "send-lat", "tcp", size, None)
    for transport in ("sm", "tcp"):
        for size in (4 * KIB, 64 * KIB):
            yield against_ucx(programs, "bandwidth", "write-bw", transport, size, None)


def against_ucx(
    programs: Programs, quantity: Quantity, test: str, transport: str, size: int, target: float | None
) -> Group:
    what = {"send-lat": "latency", "send-rate": "rate", "write-bw": "write", "read-bw": "read"}[test]
    if transport == "sm":
        guess = {"send-lat": 0.15 + size / 8e3, "send-rate": 0.04}.get(test, 0.05 + size / 15e3)
    else:
        guess = {"send-lat": 6 + size / 3e3, "send-rate": 5}.get(test, 6 + size / 3e3)
    # Starting at UCX's rate would make our first round on tcp too short to mean anything.
    ours = Series(
        "fabricci", programs.ours(test, transport, size), 0.1 if (transport, what) == ("tcp", "rate") else guess
    )
    ucx = Series("UCX", programs.ucx_perftest(test, transport, size), guess)
    row = Row(f"{transport} {size_name(size)} {what}", ours, ucx, target)
    return Group(quantity, transport, size, [row], {"send-lat": "latency", "write-bw": "bandwidth"}.get(test))


#: The least ratio to UCX, for the Rust API and through libcci.
LEAST = {
    ("sm", "send-rate"): (2.0, 1.2),
    ("sm", "write-bw"): (1.5, 0.8),
    ("sm", "read-bw"): (1.5, 0.8),
    ("tcp", "send-rate"): (10.0, 10.0),
    ("tcp", "write-bw"): (1.0, 1.0),
    ("tcp", "read-bw"): (3.0, 3.0),
}


def headline(programs: Programs, quantity: Quantity, test: str, transport: str, size: int) -> Group:
    target, libcci_target = LEAST[transport, test]
    group = against_ucx(programs, quantity, test, transport, size, target)
    main = group.rows[0]
    group.rows += libcci_rows(programs, main, test, transport, size, libcci_target)
    if transport == "sm":
        name, floor = ("bare ring", "ring") if test == "send-rate" else ("memcpy", "copy")
        group.rows.append(Row(main.title, main.ours, Series(name, programs.floor(floor, size), main.ours.guess)))
    return group


def libcci_rows(programs: Programs, main: Row, test: str, transport: str, size: int, target: float) -> list[Row]:
    libcci = Series("fabricci libcci", programs.cci(programs.libcci, test, transport, size), main.ours.guess)
    rows = [Row(f"{main.title}, libcci", libcci, main.peer, target)]
    if programs.other_libcci:
        other = Series("other libcci", programs.cci(programs.other_libcci, test, transport, size), 10 + size / 5e3)
        rows.append(Row(f"{main.title}, libcci", libcci, other))
    return rows


def small_latency(programs: Programs, transport: str) -> Group:
    group = against_ucx(programs, "latency", "send-lat", transport, 8, 0.95 if transport == "sm" else None)
    main = group.rows[0]
    title, ours = main.title, main.ours
    if transport == "tcp":
        main = Row(title, ours, Series("fi_pingpong", programs.pingpong("tcp", "msg", 8), ours.guess), 1.10)
        group.rows.insert(0, main)
    group.rows += libcci_rows(programs, main, "send-lat", transport, 8, 1.15)
    name, floor = ("bare cache line", "line") if transport == "sm" else ("bare socket", "tcp")
    group.rows.append(Row(title, ours, Series(name, programs.floor(floor, 8), ours.guess)))
    return group


def special_cases(programs: Programs) -> Iterator[Group]:
    def latency(title: str, ours: Timer, name: str, peer: Timer, guess: float, target: float) -> Group:
        row = Row(title, Series("fabricci", ours, guess), Series(name, peer, guess), target)
        return Group("latency", title.split()[0], 8, [row])

    def ping(transport: str, *flags: object, on_libfabric2: bool = False) -> Timer:
        return programs.ours("send-lat", transport, 8, *flags, on_libfabric2=on_libfabric2)

    def memory(title: str, measure: Callable[[], float], most: int) -> Group:
        return Group("memory", title.split()[0], 0, [Row(title, Series("fabricci", lambda _: measure()), None, most)])

    yield latency("default endpoint 8 B latency", ping("default"), "our sm", ping("sm"), 0.15, 1.2)
    for link in ("sm", "tcp"):
        ucx = programs.ucx_perftest("send-lat", link, 8, "-E", "sleep")
        yield latency(f"{link} 8 B latency, sleeping", ping(link, "--wait", "sleep"), "UCX -E sleep", ucx, 20, 1.0)
    for link, note, guess in (("sm", "", 0.15), ("tcp", "", 6), ("sock", ", libfabric 2.x", 6)):
        crowded, alone = (ping(link, "--connections", n, on_libfabric2=bool(note)) for n in (IDLE, 0))
        yield latency(
            f"{link} 8 B latency, {IDLE:,} idle connections{note}", crowded, "ours, none idle", alone, guess, 1.5
        )
    for link in ("sm", "tcp"):
        yield memory(f"{link} private memory, idle endpoint", partial(programs.endpoint_bytes, link), 16 * MIB)
        yield memory(
            f"{link} private memory, idle connection", partial(programs.connection_bytes, link, IDLE), 64 * KIB
        )
    rxm, udp = programs.pingpong("tcp;ofi_rxm", "rdm", 8), programs.pingpong("udp", "dgram", 8)
    # fi_pingpong has no warm-up, and this provider connects on the first message: short rounds would flatter us.
    yield replace(
        latency("ofi 8 B latency, tcp;ofi_rxm", ping("ofi://tcp;ofi_rxm"), "fi_pingpong", rxm, 7, 1.15), stretch=6
    )
    yield latency("sock 8 B latency, udp", ping("sock", "--unreliable"), "fi_pingpong", udp, 4, 1.15)
