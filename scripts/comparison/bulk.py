"""The rows for bulk data: the program's own memory, scattered pages, windows and long messages."""

from collections.abc import Iterator

from .programs import Programs
from .table import KIB, MIB, Group, Row, Series, libcci_rows, size_name

#: The bytes in a microsecond that the first round expects.
SPEED = 5e3
#: How many pages, their size, and the least ratio to one contiguous transfer.
PAGE_SHAPES = ((2000, 32 * KIB, 0.8), (10_000, KIB, 0.4), (10_000, 4 * KIB, 0.4))
LEAST_THROUGH_WINDOW = 0.7


def groups(programs: Programs) -> Iterator[Group]:
    yield registered(programs, "tcp", MIB, 1.1)
    yield registered(programs, "sm", 64 * MIB, 1.2)
    for transport in ("sm", "tcp"):
        for size in (128 * KIB, MIB, 64 * MIB):
            yield messages(programs, transport, size)
        for memory in ("allocated", "registered"):
            yield from (pages(programs, transport, memory, *shape) for shape in PAGE_SHAPES)


def registered(programs: Programs, transport: str, size: int, target: float) -> Group:
    def ours(name: str, test: str) -> Series:
        return Series(name, programs.ours(test, transport, size, "--memory", "registered"), size / SPEED)

    title, write = f"{transport} {size_name(size)}", ours("our write", "write-bw")
    ucx = Series("UCX", programs.ucx_perftest("write-bw", transport, size), size / SPEED)
    main = Row(f"{title} write, registered memory", write, ucx, target)
    read = Row(f"{title} read, registered memory", ours("fabricci", "read-bw"), write, 0.85)
    return Group(
        "bandwidth", transport, size, [main, *libcci_rows(programs, main, "write-bw", transport, size, target), read]
    )


def messages(programs: Programs, transport: str, size: int) -> Group:
    ours = Series("fabricci", programs.ours("send-bw", transport, size), size / SPEED)
    ucx = Series("UCX tag_bw", programs.ucx_perftest("send-bw", transport, size), size / SPEED)
    row = Row(f"{transport} {size_name(size)} messages", ours, ucx, 1.0 if size >= MIB else 0.9)
    return Group("bandwidth", transport, size, [row])


def pages(programs: Programs, transport: str, memory: str, count: int, size: int, target: float) -> Group:
    def write(name: str, each: int, *flags: object) -> Series:
        return Series(
            name, programs.ours("write-bw", transport, each, "--memory", memory, *flags), count * size / SPEED
        )

    title = f"{transport} {count:,} pages of {size_name(size)}, {memory} memory"
    scattered = write("plain handle", size, "--pages", count)
    lent = write("fabricci", size, "--pages", count, "--through", "window")
    rows = [
        Row(title, scattered, write("one range", count * size), target),
        Row(f"{title}, through a window", lent, scattered, LEAST_THROUGH_WINDOW),
    ]
    return Group("bandwidth", transport, count * size, rows)
