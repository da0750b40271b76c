"""The rows that compare fabricci with a plain socket on a long or capped line, which a relay stands in for."""

from collections.abc import Iterator, Sequence

from .programs import PLAIN_SOCKET, TODAY, Build, Programs, local_uri, started
from .table import KIB, MIB, Group, Row, Series, size_name

LINE = Build(TODAY, "line")
TARGET = 0.9
#: For bulk data on a line that caps each flow, with the default of four flows.
CAPPED_TARGET = 3.0
#: A round lasts this many times longer than usual, so that it has about a hundred of the longer round trips.
STRETCH = 20


def groups(programs: Programs) -> Iterator[Group]:
    for round_trip_ms in (2, 20):
        for size in (2 * KIB, 16 * KIB, 64 * KIB, MIB, 8 * MIB):
            yield stream(programs, "send", [size], round_trip_ms, 5000)
        yield stream(programs, "write", [MIB], round_trip_ms, 5000)
    yield stream(programs, "send", [16, 100 * KIB], 20, 1000)
    for how in ("write", "read", "send"):
        yield stream(programs, how, [MIB], 0, 1000, CAPPED_TARGET)


def stream(
    programs: Programs, how: str, sizes: Sequence[int], round_trip_ms: int, megabits: int, target: float = TARGET
) -> Group:
    size = sum(sizes) // len(sizes)

    def series(name: str, transport: str) -> Series:
        def run(count: int) -> float:
            program = programs.builds[LINE]
            # There are three programs, so none is pinned.
            with (
                started([program, "receive", local_uri(transport)], {}) as receiver,
                started([program, "relay", receiver.first_line(), round_trip_ms, megabits], {}) as relay,
                started([program, how, relay.first_line(), count, *sizes], {}) as sender,
            ):
                return float(sender.last_line())

        return Series(name, run, size * 8 / megabits, LINE)

    what = f"{' and '.join(map(size_name, sizes))} {'messages' if how == 'send' else how + 's'}"
    rate = f"{megabits // 1000} Gbit/s"
    line = f"long line, {rate}, {round_trip_ms} ms" if round_trip_ms else f"capped line, {rate} for each flow"
    title = f"tcp {line}, {what}"
    row = Row(title, series("fabricci", "tcp"), series("plain socket", PLAIN_SOCKET), target)
    return Group("bandwidth", "tcp", size, [row], stretch=STRETCH)
