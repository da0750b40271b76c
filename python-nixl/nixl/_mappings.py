"""What this process may do with a range of its addresses. A peer must not be able to do more, or it would crash us."""

import contextlib
import ctypes
import errno
import mmap
import os
import struct
import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterator
from typing import TypeAlias

_PATH = "/proc/self/maps"
_PROCMAP_QUERY, _MADV_POPULATE_READ = ctypes.c_ulong(0xC0686611), 22
# The start of Linux's `procmap_query`: its size, flags and an address, and then the mapping's start, end, rights, page
# size, offset and inode.
_QUESTION, _ANSWER = struct.Struct("=Q8xQ48x"), struct.Struct("=24x3Q16xQ")
_Query = ctypes.c_char * _QUESTION.size
_READABLE, _WRITABLE = 1, 2

# Its calls keep the GIL, which would be slow to get back from a busy thread.
_libc = ctypes.PyDLL(None, use_errno=True)

# A start, an end, the rights, and an inode that is zero unless a file is mapped.
Mapping: TypeAlias = tuple[int, int, int, int]


class Unreadable(Exception):
    """Its text says why not every byte of a range can be read."""


class Mappings:
    """Linux 6.11 and later look one address up. Earlier kernels only list every mapping, which is far slower."""

    def __init__(self) -> None:
        self._can_query = False
        # If the file cannot be opened, registering host memory says why.
        with contextlib.suppress(OSError):
            self._descriptor = os.open(_PATH, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor).atexit = False
            some_bytes = _Query()
            self._can_query = self._query(ctypes.addressof(some_bytes)) is not None

    def finder(self) -> Callable[[int], Mapping | None]:
        """Gives a function from an address to its mapping. It is for one list of ranges, since it may remember."""
        return self._query if self._can_query else _Listing().find

    def _query(self, address: int) -> Mapping | None:
        query = _Query()
        _QUESTION.pack_into(query, 0, _QUESTION.size, address)
        return None if _libc.ioctl(self._descriptor, _PROCMAP_QUERY, query) else _ANSWER.unpack(query)


class _Listing:
    """The kernel's list of mappings, which is read only as far as the addresses that are asked for."""

    def __init__(self) -> None:
        self._unread = _read_lines()
        self._lines: list[bytes] = []

    def find(self, address: int) -> Mapping | None:
        while not self._lines or _end_of(self._lines[-1]) <= address:
            if not (lines := next(self._unread, None)):
                return None
            self._lines += lines
        line = self._lines[bisect_right(self._lines, address, key=_end_of)]
        addresses, letters, _, _, inode = line.split(maxsplit=5)[:5]
        start, end = (int(digits, 16) for digits in addresses.split(b"-"))
        rights = _READABLE * (b"r" in letters) | _WRITABLE * (b"w" in letters)
        return (start, end, rights, int(inode)) if start <= address else None


def _read_lines() -> Iterator[list[bytes]]:
    with open(_PATH, "rb") as file:
        while lines := file.readlines(mmap.PAGESIZE):
            yield lines


def _end_of(line: bytes) -> int:
    return int(line[line.index(b"-") + 1 : line.index(b" ")], 16)


def is_writable(find: Callable[[int], Mapping | None], address: int, length: int) -> bool:
    """Whether every byte can be written. It raises `Unreadable` unless every byte can be read."""
    stop, shared_rights = address + length, _WRITABLE
    while address < stop:
        if (mapping := find(address)) is None:
            raise Unreadable(f"they are not all mapped in this process: {address:#x} is not")
        _, end, rights, inode = mapping
        if not rights & _READABLE:
            raise Unreadable(f"the mapping at {address:#x} is not readable")
        if inode and _is_past_its_file(min(end, stop) - 1):
            raise Unreadable(f"the mapping at {address:#x} goes past the end of its file")
        address, shared_rights = end, shared_rights & rights
    return bool(shared_rights)


def _is_past_its_file(address: int) -> bool:
    """Before Linux 5.14 this cannot tell, and says no."""
    page = ctypes.c_void_p(address - address % mmap.PAGESIZE)
    return bool(_libc.madvise(page, ctypes.c_size_t(1), _MADV_POPULATE_READ)) and ctypes.get_errno() == errno.EFAULT
