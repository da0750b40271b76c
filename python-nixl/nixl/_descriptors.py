"""Descriptor lists, and the tensors, tuples and arrays that programs make them from."""

from __future__ import annotations

import functools
import itertools
import operator
import weakref
from enum import IntEnum
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from ._errors import nixlInvalidParamError, nixlNotSupportedError

Numbers: TypeAlias = NDArray[np.int64]

# No address, length or count reaches this, so the sum of two cannot overflow.
NUMBER_LIMIT = 1 << 62


class nixl_mem_t(IntEnum):
    DRAM_SEG = 0
    VRAM_SEG = 1
    BLK_SEG = 2
    OBJ_SEG = 3
    FILE_SEG = 4


# An address, a length, a device and a type of memory.
Piece: TypeAlias = tuple[int, int, int, nixl_mem_t]

MEMORY_TYPES = {
    "DRAM": nixl_mem_t.DRAM_SEG,
    "cpu": nixl_mem_t.DRAM_SEG,
    "VRAM": nixl_mem_t.VRAM_SEG,
    "cuda": nixl_mem_t.VRAM_SEG,
    "BLOCK": nixl_mem_t.BLK_SEG,
    "OBJ": nixl_mem_t.OBJ_SEG,
    "FILE": nixl_mem_t.FILE_SEG,
}
SUPPORTED_TYPES = (nixl_mem_t.DRAM_SEG, nixl_mem_t.VRAM_SEG)


def memory_type(name: str | None) -> nixl_mem_t:
    if name is None or name not in MEMORY_TYPES:
        raise nixlInvalidParamError(f"tuples and arrays need a mem_type of 'DRAM' or 'VRAM', not {name!r}")
    return _supported(MEMORY_TYPES[name])


def _supported(kind: nixl_mem_t) -> nixl_mem_t:
    if kind not in SUPPORTED_TYPES:
        raise nixlNotSupportedError(f"{kind.name} is not supported: fabricci-nixl moves only DRAM and VRAM")
    return kind


def first_outside(numbers: Numbers, limit: int) -> int | None:
    """The flat index of the first number that is negative or has reached the limit."""
    # As unsigned numbers, the negative ones are too large as well.
    unsigned = numbers.view(np.uint64)
    # For a few numbers, `argmax` takes a fraction of the time of `max` or of a comparison.
    if not len(unsigned) or unsigned.item(unsigned.argmax()) < limit:
        return None
    return int((unsigned >= limit).argmax())


def rows_of(descs: Any, width: int) -> Numbers:
    """Copies an array, or a list of tuples, that has `width` whole numbers in each row."""
    if isinstance(descs, np.ndarray):
        if descs.shape[1:] != (width,) or descs.dtype.kind not in "iu":
            raise nixlInvalidParamError(f"descriptors are an Nx{width} integer array, not {descs.shape} {descs.dtype}")
        rows = descs.astype(np.int64, order="C")
    else:
        try:
            if set(map(len, descs)) - {width}:
                raise nixlInvalidParamError("each descriptor is a tuple (address, length, device)")
            numbers = map(operator.index, itertools.chain.from_iterable(descs))
            rows = np.fromiter(numbers, np.int64).reshape(-1, width)
        except (TypeError, OverflowError) as error:
            raise nixlInvalidParamError(f"descriptors are tuples of 64-bit whole numbers: {error}") from None
    if (wrong := first_outside(rows, NUMBER_LIMIT)) is not None:
        raise _out_of_range(wrong // width, tuple(rows[wrong // width].tolist()))
    return rows


def _out_of_range(index: int, numbers: tuple[int, ...]) -> nixlInvalidParamError:
    return nixlInvalidParamError(f"descriptor {index} has a negative or huge number: {numbers}")


class DescriptorList:
    """Pieces of one type of memory, as rows of an address, a length and a device."""

    kind: nixl_mem_t
    rows: Numbers

    def getType(self) -> nixl_mem_t:
        return self.kind

    def descCount(self) -> int:
        return len(self.rows)

    def isEmpty(self) -> bool:
        return not len(self.rows)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, type(self)):
            return NotImplemented
        return self.kind == other.kind and np.array_equal(self.rows, other.rows)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self.rows)} in {self.kind.name}>"


class nixlXferDList(DescriptorList):
    """What a transfer reads or writes."""

    def __init__(self, type: nixl_mem_t, descs: Any = ()) -> None:
        self.kind = _supported(type)
        self.rows = rows_of(descs, 3)

    def __getitem__(self, index: int) -> tuple[int, int, int]:
        address, length, device = self.rows[operator.index(index)].tolist()
        return address, length, device


class nixlRegDList(DescriptorList):
    """What is registered. Each tuple has a fourth item, which only NIXL's storage uses, so it is dropped.

    It keeps plain numbers, because Ray makes a list for each tensor, and an array would cost more than registering.
    """

    def __init__(self, type: nixl_mem_t, descs: Any = ()) -> None:
        self.kind = _supported(type)
        if isinstance(descs, np.ndarray):
            descs = [(*row, "") for row in rows_of(descs, 3).tolist()]
        self.pieces: list[Piece] = []
        # The storage of each piece, if they came from tensors. A registration keeps it alive, but a list does not.
        self.storages: list[weakref.ref[Any]] = []
        whole = operator.index
        try:
            for address, length, device, _ in descs:
                address, length, device = whole(address), whole(length), whole(device)
                if not 0 <= address | length | device < NUMBER_LIMIT:
                    raise _out_of_range(len(self.pieces), (address, length, device))
                self.pieces.append((address, length, device, type))
        except (TypeError, ValueError) as error:
            raise nixlInvalidParamError(f"each descriptor is a tuple (address, length, device, ''): {error}") from None

    @functools.cached_property
    def rows(self) -> Numbers:  # type: ignore[override]
        return rows_of([piece[:3] for piece in self.pieces], 3)

    def __getitem__(self, index: int) -> tuple[int, int, int, bytes]:
        return (*self.pieces[operator.index(index)][:3], b"")

    def __reduce__(self) -> tuple[type[nixlRegDList], tuple[nixl_mem_t, Numbers]]:
        return nixlRegDList, (self.kind, self.rows)

    def trim(self) -> nixlXferDList:
        return nixlXferDList(self.kind, self.rows)


L = TypeVar("L", nixlRegDList, nixlXferDList)


def descriptor_list(wanted: type[L], descs: Any, mem_type: str | None) -> L:
    if isinstance(descs, wanted):
        return descs
    if isinstance(descs, (list, tuple, np.ndarray)):
        if len(descs) and _is_tensor(descs[0]):
            return _of_tensors(wanted, descs)
        return wanted(memory_type(mem_type), descs)
    if _is_tensor(descs):
        return _of_tensors(wanted, [descs])
    raise nixlInvalidParamError(
        f"expected tensors, tuples, an array or a {wanted.__name__}, not a {type(descs).__name__}"
    )


def _is_tensor(value: object) -> bool:
    return hasattr(value, "data_ptr")


def _of_tensors(wanted: type[L], tensors: Any) -> L:
    kind = tensors[0].device.type
    if kind not in MEMORY_TYPES:
        raise nixlNotSupportedError(f"tensors on {kind!r} are not supported: only those on 'cpu' and 'cuda' are")
    for index, tensor in enumerate(tensors):
        if not _is_tensor(tensor) or tensor.device.type != kind:
            raise nixlInvalidParamError(f"item {index} is not a tensor on {kind!r}, as the first one is")
        if not tensor.is_contiguous():
            raise nixlInvalidParamError(f"tensor {index} is not contiguous")
        if hasattr(tensor, "is_conj") and tensor.is_conj():
            raise nixlInvalidParamError(f"the memory of tensor {index} does not hold its values: use resolve_conj()")
        if hasattr(tensor, "is_neg") and tensor.is_neg():
            raise nixlInvalidParamError(f"the memory of tensor {index} does not hold its values: use resolve_neg()")
    rows = [(each.data_ptr(), each.numel() * each.element_size(), max(each.get_device(), 0)) for each in tensors]
    descs = wanted(MEMORY_TYPES[kind], np.array(rows))
    if isinstance(descs, nixlRegDList) and all(hasattr(each, "untyped_storage") for each in tensors):
        # Not the tensor: it may be a passing view, or have a finalizer that deregisters it.
        descs.storages = [weakref.ref(each.untyped_storage()) for each in tensors]
    return descs
