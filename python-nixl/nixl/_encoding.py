"""Metadata and descriptor lists as bytes. Each is a label, a checksum and plain numbers, and is checked when read."""

import struct
import zlib
from typing import NamedTuple

import numpy as np

from ._descriptors import NUMBER_LIMIT, DescriptorList, Numbers, first_outside, nixl_mem_t, nixlRegDList, nixlXferDList
from ._errors import nixlInvalidParamError, nixlMismatchError
from ._table import RECORD, Records

INSTANCE_LEN = 16

_METADATA, _DESCRIPTORS = "metadata", "descriptor list"
# The instance, its start, the version, and the lengths of the name, the URI and the other serials. Records come last.
_METADATA_HEAD = struct.Struct(f"<{INSTANCE_LEN}sqqHHI")
# Whether it is for registration, and the type of memory.
_LIST_HEAD = struct.Struct("<?B")


class Metadata(NamedTuple):
    name: str
    uri: str
    # Random bytes, which tell a restarted agent from the earlier one of that name.
    instance: bytes
    # When the instance began, in nanoseconds on its host's wall clock.
    started_at: int
    # Counts the changes to the agent's registrations.
    version: int
    records: Records
    # Those of the registrations that the agent had at this version, and that the records leave out.
    other_serials: Numbers


def encode_metadata(metadata: Metadata) -> bytes:
    name, uri = metadata.name.encode(), metadata.uri.encode()
    others = metadata.other_serials.astype("<i8").tobytes()
    lengths = len(name), len(uri), len(others)
    head = _METADATA_HEAD.pack(metadata.instance, metadata.started_at, metadata.version, *lengths)
    return _wrap(_METADATA, head + name + uri + others + metadata.records.tobytes())


def decode_metadata(data: bytes) -> Metadata:
    body = _unwrap(_METADATA, data)
    try:
        instance, started_at, version, name_len, uri_len, others_len = _METADATA_HEAD.unpack_from(body)
        parts = struct.Struct(f"<{_METADATA_HEAD.size}x{name_len}s{uri_len}s{others_len}s")
        name, uri, others = parts.unpack_from(body)
        records, serials = np.frombuffer(body[parts.size :], RECORD), np.frombuffer(others, "<i8")
        metadata = Metadata(name.decode(), uri.decode(), instance, started_at, version, records, serials)
    except (struct.error, ValueError) as error:
        raise nixlMismatchError(f"the metadata is malformed: {error}") from None
    if any(first_outside(records[field], NUMBER_LIMIT) is not None for field in ("address", "length")):
        raise nixlMismatchError("the metadata has a negative or huge address or length")
    return metadata


def encode_descriptors(descs: DescriptorList) -> bytes:
    if not isinstance(descs, DescriptorList):
        raise nixlInvalidParamError(f"only a descriptor list can be serialized, not a {type(descs).__name__}")
    head = _LIST_HEAD.pack(isinstance(descs, nixlRegDList), descs.kind)
    return _wrap(_DESCRIPTORS, head + descs.rows.astype("<i8").tobytes())


def decode_descriptors(data: bytes) -> nixlRegDList | nixlXferDList:
    body = _unwrap(_DESCRIPTORS, data)
    try:
        is_for_registration, kind = _LIST_HEAD.unpack_from(body)
        rows = np.frombuffer(body[_LIST_HEAD.size :], "<i8").reshape(-1, 3)
        return (nixlRegDList if is_for_registration else nixlXferDList)(nixl_mem_t(kind), rows)
    except (struct.error, ValueError) as error:
        raise nixlMismatchError(f"the descriptor list is malformed: {error}") from None


def _label(what: str) -> bytes:
    return f"fabricci-nixl {what} 2\n".encode()


def _checksum(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(4, "little")


def _wrap(what: str, body: bytes) -> bytes:
    return _label(what) + body + _checksum(body)


def _unwrap(what: str, data: bytes) -> bytes:
    data, label = bytes(memoryview(data)), _label(what)
    if not data.startswith(label):
        raise nixlMismatchError(
            f"the {what} is not from this version of fabricci-nixl, which both ends must use: it starts {data[:32]!r}"
        )
    body = data[len(label) : -4]
    if _checksum(body) != data[-4:]:
        raise nixlMismatchError(f"the {what} is damaged or cut short: its checksum is wrong")
    return body
