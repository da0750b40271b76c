"""From descriptors to RMAs, in whole-array steps: one RMA for each pair of registrations that a transfer uses."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import numpy as np

import fabricci

from ._descriptors import NUMBER_LIMIT, Numbers, nixl_mem_t
from ._errors import nixlInvalidParamError, nixlNotFoundError
from ._table import Table

# More ranges in one RMA save calls. Fewer take less of the send queue, and let the first bytes leave sooner.
MAX_RANGES = 1 << 16


class Pieces(NamedTuple):
    """For each descriptor, the number of its record in the table, and its start and stop in that registration."""

    table: Table
    records: Numbers
    ranges: Numbers


class Prepared:
    """Descriptors whose registrations have been found, so that a transfer can pick from them by index.

    A row of five numbers adds a stride and a count, and stands for that many descriptors. It is never expanded.
    """

    def __init__(self, table: Table, kind: nixl_mem_t, rows: Numbers) -> None:
        addresses, lengths, devices = rows.T[:3]
        spans, self._strides, self._count = lengths, None, len(rows)
        if rows.shape[1] == 5:
            self._strides, counts = rows.T[3:]
            spans = _spans(lengths, self._strides, counts)
            self._first_indices, self._count = counts.cumsum() - counts, int(counts.sum())
        records = table.locate(kind, addresses, spans, devices)
        starts = addresses - table.records["address"][records]
        self.rows = Pieces(table, records, np.stack([starts, starts + lengths], axis=1))

    def pick(self, side: str, indices: Any) -> Pieces:
        picked = np.asarray(indices)
        if picked.ndim != 1 or not len(picked) or picked.dtype.kind not in "iu":
            raise nixlInvalidParamError(f"the {side} indices must be a list of one or more whole numbers")
        if picked.min() < 0 or picked.max() >= self._count:
            wrong = picked.min() if picked.min() < 0 else picked.max()
            raise nixlInvalidParamError(f"the {side} index {wrong} is outside a list of {self._count} descriptors")
        picked = picked.astype(np.int64, copy=False)
        table, records, ranges = self.rows
        if self._strides is None:
            return Pieces(table, records.take(picked), ranges.take(picked, axis=0))
        rows = np.searchsorted(self._first_indices, picked, side="right") - 1
        shifts = (picked - self._first_indices[rows]) * self._strides[rows]
        return Pieces(table, records.take(rows), ranges.take(rows, axis=0) + shifts[:, None])


def _spans(lengths: Numbers, strides: Numbers, counts: Numbers) -> Numbers:
    """The bytes from the start of each row's first descriptor to the end of its last."""
    is_wrong = (counts < 1) | ((counts > 1) & (strides < lengths))
    is_wrong |= strides.astype(np.float64) * counts + lengths >= NUMBER_LIMIT
    if is_wrong.any():
        row = int(is_wrong.argmax())
        raise nixlNotFoundError(
            f"row {row} cannot be {counts[row]} descriptors of {lengths[row]} bytes with a stride of {strides[row]}"
        )
    return (counts - 1) * strides + lengths


class Rma(NamedTuple):
    region: fabricci.Region
    handle: bytes
    ours: Numbers
    theirs: Numbers


class Plan:
    """The RMAs of one transfer. `regions` are those of our table's records."""

    def __init__(self, regions: list[fabricci.Region], ours: Pieces, theirs: Pieces) -> None:
        self.total_bytes = _total_bytes(ours.ranges, theirs.ranges)
        handles = theirs.table.records["handle"]
        pairs = ours.records * len(handles) + theirs.records
        self._ours, self._theirs = ours.ranges, theirs.ranges
        if (pairs[1:] < pairs[:-1]).any():
            # NumPy sorts 16-bit numbers in linear time.
            order = pairs.astype(np.min_scalar_type(pairs.max())).argsort(kind="stable")
            pairs, self._ours, self._theirs = pairs[order], self._ours.take(order, 0), self._theirs.take(order, 0)
        self._is_first = np.ones(len(pairs), bool)
        self._is_first[1:] = pairs[1:] != pairs[:-1]
        self._is_first[::MAX_RANGES] = True
        (firsts,) = self._is_first.nonzero()
        our_records, their_records = np.divmod(pairs[firsts], len(handles))
        bounds = itertools.pairwise([*firsts.tolist(), len(pairs)])
        self.rmas = [
            Rma(regions[record], handle, self._ours[start:stop], self._theirs[start:stop])
            for record, handle, (start, stop) in zip(
                our_records.tolist(), handles[their_records].tolist(), bounds, strict=True
            )
        ]

    def merged_count(self) -> int:
        """How many descriptors are left once those that are adjacent on both sides count as one."""
        follows = (self._ours[1:, 0] == self._ours[:-1, 1]) & (self._theirs[1:, 0] == self._theirs[:-1, 1])
        return len(self._ours) - int((follows & ~self._is_first[1:]).sum())


def _total_bytes(ours: Numbers, theirs: Numbers) -> int:
    """Checks that the two sides match, descriptor by descriptor."""
    if len(ours) != len(theirs) or not len(ours):
        raise nixlInvalidParamError(
            f"a transfer needs the same number of descriptors on each side, and at least one:"
            f" it has {len(ours)} local and {len(theirs)} remote"
        )
    our_lengths, their_lengths = ours[:, 1] - ours[:, 0], theirs[:, 1] - theirs[:, 0]
    if (differs := our_lengths != their_lengths).any():
        index = int(differs.argmax())
        raise nixlInvalidParamError(
            f"descriptor {index} of the transfer has {our_lengths[index]} local bytes but {their_lengths[index]} remote"
        )
    return int(our_lengths.sum())
