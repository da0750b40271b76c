"""From descriptors to RMAs, in whole-array steps: one RMA for each pair of registrations that a transfer uses."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple, TypeAlias

import numpy as np

import fabricci

from ._descriptors import NUMBER_LIMIT, Numbers, first_outside, nixl_mem_t
from ._errors import nixlInvalidParamError, nixlNotFoundError
from ._table import Table

# More ranges in one RMA save calls. Fewer take less of the send queue, and let the first bytes leave sooner.
MAX_RANGES = 1 << 16

# Our region, the peer's handle, our ranges and theirs.
Rma: TypeAlias = tuple[fabricci.Region, bytes, Numbers, Numbers]


class Pieces(NamedTuple):
    """For each descriptor, the number of its record in the table, its start and stop there, and its length."""

    table: Table
    records: Numbers
    ranges: Numbers
    lengths: Numbers


class Prepared:
    """Descriptors whose registrations have been found, so that a transfer can pick from them by index.

    A row of five numbers adds a stride and a count, and stands for that many descriptors. It is never expanded.
    """

    def __init__(self, table: Table, kind: nixl_mem_t, rows: Numbers) -> None:
        addresses, lengths, devices = rows[:, 0], rows[:, 1], rows[:, 2]
        spans, self._strides, self._count = lengths, None, len(rows)
        if rows.shape[1] == 5:
            self._strides, counts = rows.T[3:]
            spans = _spans(lengths, self._strides, counts)
            self._first_indices, self._count = counts.cumsum() - counts, int(counts.sum())
        records = table.locate(kind, addresses, spans, devices)
        ranges = np.empty((len(rows), 2), np.int64)
        ranges[:, 0] = addresses - table.records["address"][records]
        ranges[:, 1] = ranges[:, 0] + lengths
        self.rows = Pieces(table, records, ranges, lengths.copy())

    def pick(self, side: str, indices: Any) -> Pieces:
        picked = np.asarray(indices)
        if picked.ndim != 1 or not len(picked) or picked.dtype.kind not in "iu":
            raise nixlInvalidParamError(f"the {side} indices must be a list of one or more whole numbers")
        picked = picked.astype(np.int64, copy=False)
        if (wrong := first_outside(picked, self._count)) is not None:
            raise nixlInvalidParamError(f"the {side} index {picked[wrong]} is outside a list of {self._count}")
        table, records, ranges, lengths = self.rows
        if self._strides is None:
            return Pieces(table, records[picked], ranges.take(picked, 0), lengths[picked])
        rows = np.searchsorted(self._first_indices, picked, side="right") - 1
        shifts = (picked - self._first_indices[rows]) * self._strides[rows]
        return Pieces(table, records[rows], ranges.take(rows, 0) + shifts[:, None], lengths[rows])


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


class Plan:
    """The RMAs of one transfer. `regions` are those of our table's records."""

    def __init__(self, regions: list[fabricci.Region], ours: Pieces, theirs: Pieces) -> None:
        _check_lengths(ours.lengths, theirs.lengths)
        handles, our_ranges, their_ranges = theirs.table.handles, ours.ranges, theirs.ranges
        pairs = ours.records * len(handles) + theirs.records
        starts = list(range(0, len(pairs), MAX_RANGES))
        if pairs.item(pairs.argmin()) < (largest := pairs.item(pairs.argmax())):
            if np.count_nonzero(pairs[1:] < pairs[:-1]):
                # NumPy sorts 16-bit numbers in linear time.
                order = pairs.astype(np.min_scalar_type(largest)).argsort(kind="stable")
                pairs, our_ranges, their_ranges = pairs[order], our_ranges.take(order, 0), their_ranges.take(order, 0)
            (changes,) = (pairs[1:] != pairs[:-1]).nonzero()
            starts = sorted({*starts, *(changes + 1).tolist()})
        self.rmas: list[Rma] = []
        for start, stop in itertools.pairwise([*starts, len(pairs)]):
            region, handle = divmod(pairs.item(start), len(handles))
            self.rmas.append((regions[region], handles[handle], our_ranges[start:stop], their_ranges[start:stop]))

    def totals(self) -> tuple[int, int]:
        """Its bytes, and its descriptors if those that are adjacent on both sides count as one."""
        ours, theirs = (np.concatenate([rma[side] for rma in self.rmas]) for side in (2, 3))
        follows = (ours[1:, 0] == ours[:-1, 1]) & (theirs[1:, 0] == theirs[:-1, 1])
        follows[np.cumsum([len(rma[2]) for rma in self.rmas])[:-1] - 1] = False
        return int((ours[:, 1] - ours[:, 0]).sum()), len(ours) - int(follows.sum())


def _check_lengths(ours: Numbers, theirs: Numbers) -> None:
    if len(ours) != len(theirs) or not len(ours):
        raise nixlInvalidParamError(
            f"a transfer needs the same number of descriptors on each side, and at least one:"
            f" it has {len(ours)} local and {len(theirs)} remote"
        )
    if ours.tobytes() != theirs.tobytes():
        index = int((ours != theirs).argmax())
        raise nixlInvalidParamError(
            f"descriptor {index} of the transfer has {ours[index]} local bytes but {theirs[index]} remote"
        )


def check_is_writable(targets: Pieces) -> None:
    table, records, _, _ = targets
    if not table.has_read_only:
        return
    is_refused = table.records["is_writable"][records] == 0
    if np.count_nonzero(is_refused):
        index = int(is_refused.argmax())
        record = table.records[records[index]]
        raise nixlInvalidParamError(
            f"descriptor {index} of the transfer cannot be written: the agent {table.owner!r} registered the"
            f" {record['length']} bytes at {record['address']:#x}, and some or all of them are read-only"
        )


def check_are_apart(sources: Pieces, targets: Pieces) -> None:
    """For a transfer within one process. Its pieces move in no fixed order, so none may land on bytes that one reads.

    A descriptor that is copied onto itself changes nothing.
    """
    read, written = (each.ranges + each.table.records["address"][each.records, None] for each in (sources, targets))
    is_filled = sources.lengths > 0
    written = written[is_filled & (written[:, 0] != read[:, 0])]
    # A target overlaps a source if it starts before the source's stop, and does not stop by the source's start.
    started = np.sort(written[:, 0]).searchsorted(read[:, 1], side="left")
    stopped = np.sort(written[:, 1]).searchsorted(read[:, 0], side="right")
    if np.count_nonzero(overlaps := is_filled & (started > stopped)):
        index = int(overlaps.argmax())
        start, stop = read[index].tolist()
        raise nixlInvalidParamError(
            f"the source of descriptor {index} ({stop - start} bytes at {start:#x}) overlaps a target of the same"
            f" transfer: move the bytes through other memory, in two transfers"
        )
