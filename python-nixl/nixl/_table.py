"""An agent's registrations at one moment, and the search for the one that holds a descriptor."""

import struct
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ._descriptors import Numbers, first_outside, nixl_mem_t
from ._errors import nixlNotFoundError

# One registration, as metadata carries it. `serial` is the agent's version just after it was made.
_NUMBERS = ("address", "length", "device", "kind", "serial", "is_writable")
RECORD = np.dtype([*((name, "<i8") for name in _NUMBERS), ("handle", "V32")])
PACKED_RECORD = struct.Struct("<6q32s")
Records: TypeAlias = NDArray[Any]

_NONE = np.array([-1])


class Search:
    """Finds descriptors among the registrations of one type of memory on one device, with the same rights."""

    def __init__(self, records: Records, numbers: Numbers) -> None:
        numbers = numbers[np.lexsort((records["serial"][numbers], records["address"][numbers]))]
        starts = records["address"][numbers]
        ends = starts + records["length"][numbers]
        # Registrations may overlap. One that lies inside an earlier one is never needed.
        is_needed = ends == np.maximum.accumulate(ends)
        self._starts = starts[is_needed]
        # These two have one more item, in front, for the addresses below every start.
        self._ends, self._numbers = (np.concatenate((_NONE, column[is_needed])) for column in (ends, numbers))

    def find(self, addresses: Numbers, lengths: Numbers) -> Numbers:
        """Gives the number of a record for each descriptor, or -1 if none holds it."""
        at = self._starts.searchsorted(addresses, side="right")
        return np.where(addresses + lengths <= self._ends[at], self._numbers[at], -1)


class Table:
    """It never changes, so a prepared list can refer to its records by number."""

    def __init__(self, owner: str, records: Records) -> None:
        self.owner = owner
        self.records = records
        self.handles: list[bytes] = records["handle"].tolist()
        self.has_read_only = bool(np.count_nonzero(records["is_writable"]) < len(records))
        self._searches: dict[nixl_mem_t, list[tuple[int, Search]]] = {}

    def locate(self, kind: nixl_mem_t, addresses: Numbers, lengths: Numbers, devices: Numbers) -> Numbers:
        """Gives, for each descriptor, the number of a record that holds all of it: a writable one if there is one."""
        found = np.full(len(addresses), -1)
        for device, search in self._searches_of(kind):
            numbers = search.find(addresses, lengths)
            np.copyto(found, numbers, where=(devices == device) & (numbers >= 0))
        if (index := first_outside(found, len(self.records))) is not None:
            raise nixlNotFoundError(
                f"descriptor {index} ({lengths[index]} bytes at {addresses[index]:#x}, in {kind.name} on device"
                f" {devices[index]}) is not inside any one registration of the agent {self.owner!r}"
            )
        return found

    def _searches_of(self, kind: nixl_mem_t) -> list[tuple[int, Search]]:
        """Each with its device. Those of writable memory come last."""
        if kind not in self._searches:
            (numbers,) = (self.records["kind"] == kind.value).nonzero()
            rights, devices = self.records["is_writable"][numbers], self.records["device"][numbers]
            self._searches[kind] = [
                (device, Search(self.records, numbers[(rights == right) & (devices == device)]))
                for right, device in sorted(set(zip(rights.tolist(), devices.tolist(), strict=True)))
            ]
        return self._searches[kind]
