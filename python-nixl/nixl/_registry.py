"""An agent's own registered memory. Each descriptor is a region of its own, since it can be deregistered alone."""

import ctypes
import threading
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

import fabricci

from ._descriptors import Piece, nixl_mem_t, nixlRegDList
from ._errors import nixlBackendError, nixlInvalidParamError, nixlNotFoundError
from ._mappings import Mapping, Mappings, Unreadable, is_writable
from ._table import PACKED_RECORD, RECORD, Records, Table

_PYBUF_READ, _PYBUF_WRITE = 0x100, 0x200
_ARGUMENTS = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_view_of_memory = ctypes.PYFUNCTYPE(ctypes.py_object, *_ARGUMENTS)(("PyMemoryView_FromMemory", ctypes.pythonapi))


@dataclass(slots=True)
class Registration:
    region: fabricci.Region
    record: bytes
    # Memory that was registered twice stays until it has been deregistered twice.
    count: int = 0
    # That of a tensor. If it were freed, a transfer would crash the process, or reach another tensor.
    storage: object = None


class Snapshot(NamedTuple):
    version: int
    table: Table
    # In the order of the table's records.
    regions: list[fabricci.Region]


class Registry:
    def __init__(self, owner: str, endpoint: fabricci.Endpoint) -> None:
        self._owner = owner
        self._endpoint = endpoint
        self._mappings = Mappings()
        # Only changes take it. It is reentrant because Ray deregisters in finalizers, which can run anywhere.
        self._lock = threading.RLock()
        self._registrations: dict[Piece, Registration] = {}
        self._version = 0
        self._snapshot = Snapshot(0, Table(owner, _records([])), [])

    def register(self, descs: nixlRegDList) -> None:
        """Registers all of them, or none."""
        pieces, find_mapping = descs.pieces, self._mappings.finder()
        with self._lock:
            added_count = 0
            try:
                for piece in pieces:
                    storage = descs.storages[added_count]() if descs.storages else None
                    self._add(piece, storage, find_mapping)
                    added_count += 1
            except BaseException:
                self._remove(pieces[:added_count])
                raise

    def deregister(self, descs: nixlRegDList) -> None:
        """Deregisters all of them, or none. Once this returns, no transfer of any agent touches the memory."""
        pieces = descs.pieces
        with self._lock:
            times: dict[Piece, int] = {}
            for piece in pieces:
                times[piece] = times.get(piece, 0) + 1
                if times[piece] > self._find(piece).count:
                    raise nixlNotFoundError(f"{_describe(piece)} are listed more often than they were registered")
            self._remove(pieces)

    def records_of(self, descs: nixlRegDList) -> Records:
        return _records([self._find(piece) for piece in descs.pieces])

    def snapshot(self) -> Snapshot:
        # The version is read first, so a change in another thread can only make the snapshot newer than it says.
        version, snapshot = self._version, self._snapshot
        if snapshot.version != version:
            current = list(self._registrations.copy().values())
            table = Table(self._owner, _records(current))
            snapshot = self._snapshot = Snapshot(version, table, [each.region for each in current])
        return snapshot

    def _find(self, piece: Piece) -> Registration:
        if (found := self._registrations.get(piece)) is None:
            raise nixlNotFoundError(f"{_describe(piece)} are not a registration of the agent {self._owner!r}")
        return found

    def _add(self, piece: Piece, storage: object, find_mapping: Callable[[int], Mapping | None]) -> None:
        if (registration := self._registrations.get(piece)) is None:
            address, length, _, kind = piece
            try:
                can_write = kind == nixl_mem_t.VRAM_SEG or is_writable(find_mapping, address, length)
                region = self._endpoint.register(_array_at(piece, can_write))
            except Unreadable as error:
                raise nixlInvalidParamError(f"cannot register {_describe(piece)}: {error}") from None
            except (fabricci.Error, OSError) as error:
                raise nixlBackendError(f"cannot register {_describe(piece)}: {error}") from error
            record = PACKED_RECORD.pack(*piece, self._version + 1, can_write, region.handle)
            registration = self._registrations[piece] = Registration(region, record)
            self._version += 1
        if storage is not None:
            registration.storage = storage
        registration.count += 1

    def _remove(self, pieces: list[Piece]) -> None:
        """Once it has begun, it finishes though a signal handler raises."""
        left, ended = pieces.copy(), list[Registration]()
        try:
            self._carry_on_removing(left, ended)
        except BaseException:
            self._carry_on_removing(left, ended)
            raise

    def _carry_on_removing(self, left: list[Piece], ended: list[Registration]) -> None:
        # A signal handler runs only at a call or between turns, so each turn is made whole or not at all.
        while left:
            piece = left[-1]
            registration = self._registrations[piece]
            registration.count -= 1
            del left[-1]
            if not registration.count:
                del self._registrations[piece]
                self._version += 1
                ended += [registration]
        for registration in ended:
            registration.region.close()


def _records(registrations: list[Registration]) -> Records:
    return np.frombuffer(b"".join([each.record for each in registrations]), RECORD)


def _describe(piece: Piece) -> str:
    address, length, device, kind = piece
    return f"the {length} bytes at {address:#x} in {kind.name} on device {device}"


def _array_at(piece: Piece, can_write: bool) -> Any:
    """A buffer or an array over memory that the program owns, and must keep until it deregisters it."""
    address, length, _, kind = piece
    if not length:
        return bytearray()
    if kind == nixl_mem_t.VRAM_SEG:
        interface = {"version": 3, "shape": (length,), "typestr": "|u1", "data": (address, False)}
        return SimpleNamespace(__cuda_array_interface__=interface)
    return _view_of_memory(address, length, _PYBUF_WRITE if can_write else _PYBUF_READ)
