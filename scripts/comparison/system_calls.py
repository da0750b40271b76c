"""Counts the system calls of all of a program's threads: with perf where the kernel allows, or else with strace."""

import functools
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from .programs import Failed

TRACEPOINT = "raw_syscalls:sys_enter"
PERF = ["perf", "stat", "--field-separator= ", f"--event={TRACEPOINT}"]
STRACE = ["strace", "--follow-forks", "--summary-only", "--summary-columns=calls,name"]


@functools.cache
def counter() -> list[str]:
    if shutil.which("perf") and subprocess.run([*PERF, "true"], capture_output=True, check=False).returncode == 0:
        return PERF
    if not shutil.which("strace"):
        raise Failed(f"perf cannot count {TRACEPOINT}, and strace is missing: run as root, or install strace")
    print("compare: counting with strace, which slows the programs and so changes how they wait", file=sys.stderr)
    return STRACE


def counted(command: Sequence[object], report: Path) -> list[object]:
    """A command that runs `command`, and writes `report` when that ends or is interrupted."""
    # A shell's background job inherits an ignored SIGINT.
    return [*counter(), "-o", report, "env", "--default-signal=INT", *command]


def total(report: str) -> int:
    for fields in map(str.split, report.splitlines()):
        if TRACEPOINT in fields or "total" in fields:
            return int(fields[0])
    raise Failed("the report holds no count of system calls")
