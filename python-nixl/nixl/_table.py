"""An agent's registrations at one moment, and the search for the one that holds a descriptor."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ._descriptors import Numbers, nixl_mem_t
from ._errors import nixlNotFoundError

# One registration, as metadata carries it. `serial` is the agent's version just after it was made.
RECORD = np.dtype([*((name, "<i8") for name in ("address", "length", "device", "kind", "serial")), ("handle", "V32")])
Records: TypeAlias = NDArray[Any]


class Table:
    """It never changes, so a prepared list can refer to its records by number."""

    def __init__(self, owner: str, records: Records) -> None:
        self.owner = owner
        self.records = records
        self._by_address = np.lexsort((records["serial"], records["address"]))

    def locate(self, kind: nixl_mem_t, addresses: Numbers, lengths: Numbers, devices: Numbers) -> Numbers:
        """Gives, for each descriptor, the number of a record that holds all of it."""
        found = np.full(len(addresses), -1)
        ordered = self.records[self._by_address]
        for device in np.unique(ordered["device"]):
            numbers = self._by_address[(ordered["kind"] == kind) & (ordered["device"] == device)]
            if len(numbers):
                found = np.where(devices == device, self._search(numbers, addresses, lengths), found)
        if found.min(initial=0) < 0:
            index = int(found.argmin())
            raise nixlNotFoundError(
                f"descriptor {index} ({lengths[index]} bytes at {addresses[index]:#x}, in {kind.name} on device"
                f" {devices[index]}) is not inside any one registration of the agent {self.owner!r}"
            )
        return found

    def _search(self, numbers: Numbers, addresses: Numbers, lengths: Numbers) -> Numbers:
        """Looks among some records, which are in the order of their addresses. Gives -1 where none fits."""
        starts = self.records["address"][numbers]
        ends = starts + self.records["length"][numbers]
        # Registrations may overlap. Of those that start early enough, take the one that ends last.
        is_furthest = ends == np.maximum.accumulate(ends)
        starts, ends, numbers = starts[is_furthest], ends[is_furthest], numbers[is_furthest]
        before = np.searchsorted(starts, addresses, side="right") - 1
        return np.where((before >= 0) & (addresses + lengths <= ends[before]), numbers[before], -1)
