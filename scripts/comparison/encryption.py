"""The rows that compare tcp with a key, which encrypts it, to tcp without one."""

import os
from collections.abc import Iterator
from dataclasses import replace

from .programs import Programs
from .table import IDLE, KIB, MIB, Group, Quantity, Row, Series, size_name

#: What is measured, by which test, at which size, the microseconds that the first round expects, and the target.
SHAPES: tuple[tuple[Quantity, str, str, int, float, float | None], ...] = (
    ("latency", "latency", "send-lat", 8, 10, 1.2),
    ("latency", "latency", "send-lat", 16 * KIB, 25, None),
    ("rate", "rate", "send-rate", 64, 0.15, 0.7),
    ("bandwidth", "writes", "write-bw", MIB, 500, 0.5),
    ("bandwidth", "reads", "read-bw", MIB, 500, 0.5),
    ("bandwidth", "messages", "send-bw", MIB, 500, 0.5),
)
MOST_MICROSECONDS_TO_CONNECT = 1000


def groups(programs: Programs) -> Iterator[Group]:
    for quantity, what, test, size, guess, target in SHAPES:
        keyed, plain = with_and_without_key(programs, test, size, guess)
        row = Row(f"tcp encrypted, {size_name(size)} {what}", keyed, plain, target)
        yield Group(quantity, "tcp", size, [row])

    one_core = replace(programs, server_cpu=programs.client_cpu)
    keyed, plain = with_and_without_key(one_core, "connect-rate", 8, 400, "--wait", "sleep")
    row = Row("tcp encrypted, a connect, both ends on one core", keyed, plain, MOST_MICROSECONDS_TO_CONNECT, True)
    yield Group("latency", "tcp", 8, [row])

    idle = Series("with a key", lambda _: programs.connection_bytes("tcp", IDLE, *key_flags(programs)))
    yield Group("memory", "tcp", 0, [Row("tcp encrypted, memory of an idle connection", idle, None, 32 * KIB)])


def key_flags(programs: Programs) -> list[object]:
    path = programs.work / "key"
    path.write_bytes(os.urandom(32))
    return ["--key-file", path]


def with_and_without_key(
    programs: Programs, test: str, size: int, guess: float, *flags: object
) -> tuple[Series, Series]:
    def keyed(iters: int) -> float:
        return programs.ours(test, "tcp", size, *flags, *key_flags(programs))(iters)

    return Series("with a key", keyed, guess), Series("no key", programs.ours(test, "tcp", size, *flags), guess)
