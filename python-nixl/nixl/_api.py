"""The agent. Its methods and their arguments have NIXL's names. Every back end that a call names is the same one."""

import contextlib
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, Literal, NoReturn, TypeAlias

import numpy as np

from . import _bindings as nixlBind
from ._descriptors import (
    SUPPORTED_TYPES,
    DescriptorList,
    Numbers,
    descriptor_list,
    memory_type,
    nixl_mem_t,
    nixlRegDList,
    nixlXferDList,
    rows_of,
)
from ._encoding import Metadata, decode_descriptors, decode_metadata, encode_descriptors, encode_metadata
from ._errors import nixlInvalidParamError, nixlNotFoundError, nixlNotSupportedError
from ._handles import LocalSide, RemoteSide, checked, nixl_prepped_dlist_handle, nixl_xfer_handle, nixlXferTelemetry
from ._job import Job
from ._node import MAX_NAME_LEN, Node
from ._peers import Peer, Peers
from ._plan import Pieces, Plan, Prepared, check_are_apart, check_is_writable
from ._table import Records

__all__ = [
    "DEFAULT_COMM_PORT",
    "nixlBind",
    "nixl_agent",
    "nixl_agent_config",
    "nixl_backend_handle",
    "nixl_prepped_dlist_handle",
    "nixl_thread_sync_t",
    "nixl_xfer_handle",
]

DEFAULT_COMM_PORT = 8888

nixl_backend_handle: TypeAlias = int
# `add_remote_agent` gives a name as bytes, as NIXL's does, so every call takes both forms.
Text: TypeAlias = str | bytes


class nixl_thread_sync_t(Enum):
    """It has no effect: any thread may make any call."""

    NIXL_THREAD_SYNC_NONE = 0
    NIXL_THREAD_SYNC_STRICT = 1
    NIXL_THREAD_SYNC_RW = 2
    NIXL_THREAD_SYNC_DEFAULT = 0


@dataclass
class nixl_agent_config:
    """Only `backends` has an effect, and a listening thread is refused. `CCI_CONFIG` names the file of settings."""

    enable_prog_thread: bool = True
    enable_listen_thread: bool = False
    listen_port: int = DEFAULT_COMM_PORT
    capture_telemetry: bool = False
    num_threads: int = 0
    backends: Sequence[str] = ("UCX",)
    sync_mode: nixl_thread_sync_t | None = None


class nixl_agent:
    """Registered memory, peers and transfers. It has an endpoint on the default device, which closes with it."""

    def __init__(
        self, agent_name: str, nixl_conf: nixl_agent_config | None = None, instantiate_all: bool = False
    ) -> None:
        config = nixl_conf or nixl_agent_config()
        if not isinstance(config, nixl_agent_config):
            raise nixlInvalidParamError(f"expected a nixl_agent_config, not a {type(config).__name__}")
        if not 0 < len(_bytes(agent_name)) <= MAX_NAME_LEN:
            raise ValueError(f"an agent's name has 1 to {MAX_NAME_LEN} bytes, not {len(_bytes(agent_name))}")
        if config.enable_listen_thread:
            _refuse_metadata_service()
        self.name = _str(agent_name)
        self.notifs: dict[str, list[bytes]] = {}
        self.plugin_list = ["LIBFABRIC", "UCX"]
        self.backends: dict[str, nixl_backend_handle] = {}
        for backend in config.backends:
            self.create_backend(backend)
        node = self._node = Node(self.name)
        self._registry = node.registry
        itself = Peer(self.name, node.instance, node.started_at, node.link_to(node.endpoint.uri, node.instance))
        self._peers = Peers(node, itself)
        weakref.finalize(self, node.close)

    # Back ends

    def create_backend(self, backend: str, initParams: dict[str, str] | None = None) -> None:
        """Takes any name, and ignores the parameters."""
        self.backends.setdefault(backend, len(self.backends) + 1)
        # SGLang looks for its back end in this list after it has created it.
        if backend not in self.plugin_list:
            self.plugin_list.append(backend)

    def get_plugin_list(self) -> list[str]:
        return self.plugin_list

    def get_plugin_mem_types(self, backend: str) -> list[str]:
        return [kind.name for kind in SUPPORTED_TYPES]

    def get_plugin_params(self, backend: str) -> dict[str, str]:
        return {}

    get_backend_mem_types = get_plugin_mem_types
    get_backend_params = get_plugin_params

    def query_xfer_backend(self, handle: nixl_xfer_handle) -> str:
        checked(handle, nixl_xfer_handle, self)
        return next(iter(self.backends), "UCX")

    # Descriptors and memory

    def get_reg_descs(self, descs: Any, mem_type: str | None = None) -> nixlRegDList:
        """From a tensor, a list of tensors, `(address, length, device, "")` tuples or an Nx3 array."""
        return descriptor_list(nixlRegDList, descs, mem_type)

    def get_xfer_descs(self, descs: Any, mem_type: str | None = None) -> nixlXferDList:
        """From a tensor, a list of tensors, `(address, length, device)` tuples or an Nx3 array."""
        return descriptor_list(nixlXferDList, descs, mem_type)

    def get_serialized_descs(self, descs: DescriptorList) -> bytes:
        return encode_descriptors(descs)

    def deserialize_descs(self, serialized_descs: bytes) -> nixlRegDList | nixlXferDList:
        return decode_descriptors(serialized_descs)

    def register_memory(self, reg_list: Any, mem_type: str | None = None, backends: Sequence[str] = ()) -> nixlRegDList:
        """Lets peers read the memory, and write it if all of it is writable.

        Until you deregister it, keep it allocated and its protection unchanged. A PyTorch tensor's is kept for you.
        """
        self._node.check_is_usable()
        descs = self.get_reg_descs(reg_list, mem_type)
        self._registry.register(descs)
        return descs

    def deregister_memory(self, dereg_list: nixlRegDList, backends: Sequence[str] = ()) -> None:
        """Once this returns, no transfer touches the memory. Those that would have, ours or a peer's, fail."""
        # A child may run the finalizers of its parent's objects.
        if not self._node.is_inherited:
            self._registry.deregister(self.get_reg_descs(dereg_list))

    # Peers

    def get_agent_metadata(self) -> bytes:
        """Our address and the handles of our registered memory. Whoever has it can read and write that memory."""
        version, table, _ = self._registry.snapshot()
        return self._metadata(version, table.records, np.empty(0, np.int64))

    def get_partial_agent_metadata(
        self, descs: nixlRegDList, inc_conn_info: bool = False, backends: Sequence[str] = ()
    ) -> bytes:
        """The same for some registrations only. It always has our address."""
        records = self._registry.records_of(self.get_reg_descs(descs))
        version, table, _ = self._registry.snapshot()
        return self._metadata(version, records, np.setdiff1d(table.records["serial"], records["serial"]))

    def add_remote_agent(self, metadata: bytes) -> bytes:
        """Adds a peer or brings it up to date, and gives its name. Of two agents of one name, the later one stays."""
        decoded = decode_metadata(metadata)
        if decoded.name == self.name:
            raise nixlInvalidParamError(f"the metadata has this agent's own name, {self.name!r}")
        self._peers.add(decoded)
        return decoded.name.encode()

    def remove_remote_agent(self, agent: Text) -> None:
        """Makes the peer's prepared lists and handles unusable. Transfers that have been posted run to their end."""
        if _str(agent) != self.name:
            self._peers.remove(_str(agent))

    def check_remote_metadata(self, agent: Text, descs: nixlXferDList | None = None) -> bool:
        try:
            self._remote_side(agent, *self._rows([] if descs is None else descs, "DRAM"))
        except nixlNotFoundError:
            return False
        return True

    def make_connection(self, remote_agent: Text, backends: Sequence[str] = ()) -> None:
        """Starts to dial now, so that the first transfer need not."""
        self._node.check_is_usable()
        self._peers.find(_str(remote_agent)).link.connect()

    # Transfers

    def prep_xfer_dlist(
        self, agent_name: Text, xfer_list: Any, mem_type: str | None = None, backends: Sequence[str] = ()
    ) -> nixl_prepped_dlist_handle:
        """Prepares one side of later transfers: the local one if the name is "NIXL_INIT_AGENT" or empty.

        It also takes an Nx5 array, whose rows are an address, a length, a device, a stride and a count.
        """
        kind, rows = self._rows(xfer_list, mem_type)
        if _str(agent_name) in ("NIXL_INIT_AGENT", ""):
            return nixl_prepped_dlist_handle(self, self._local_side(kind, rows))
        return nixl_prepped_dlist_handle(self, self._remote_side(agent_name, kind, rows))

    def make_prepped_xfer(
        self,
        operation: str,
        local_xfer_side: nixl_prepped_dlist_handle,
        local_indices: Any,
        remote_xfer_side: nixl_prepped_dlist_handle,
        remote_indices: Any,
        notif_msg: Text = b"",
        backends: Sequence[str] = (),
        skip_desc_merge: bool = False,
    ) -> nixl_xfer_handle:
        """Makes a "READ" or a "WRITE" of the descriptors at these indices. `transfer` starts it."""
        local = checked(local_xfer_side, nixl_prepped_dlist_handle, self).side
        remote = checked(remote_xfer_side, nixl_prepped_dlist_handle, self).side
        if local is None or remote is None:
            raise nixlInvalidParamError("a prepared list has been released")
        if not isinstance(local, LocalSide) or not isinstance(remote, RemoteSide):
            raise nixlInvalidParamError("prepare the local list for 'NIXL_INIT_AGENT', and the remote one for a name")
        remote.peer.check_is_current()
        ours, theirs = local.descriptors.pick("local", local_indices), remote.descriptors.pick("remote", remote_indices)
        return self._handle(operation, local, ours, remote, theirs, notif_msg)

    def initialize_xfer(
        self,
        operation: str,
        local_descs: nixlXferDList,
        remote_descs: nixlXferDList,
        remote_agent: Text,
        notif_msg: Text = b"",
        backends: Sequence[str] = (),
    ) -> nixl_xfer_handle:
        """Makes a "READ" or a "WRITE" of two whole lists. `transfer` starts it."""
        remote = self._remote_side(remote_agent, *self._rows(remote_descs, None))
        local = self._local_side(*self._rows(local_descs, None))
        return self._handle(operation, local, local.descriptors.rows, remote, remote.descriptors.rows, notif_msg)

    def transfer(self, handle: nixl_xfer_handle, notif_msg: Text = b"") -> Literal["DONE", "PROC"]:
        """Starts it, and never waits. The peer gets the notification only once every byte is in place."""
        self._node.check_is_usable()
        return checked(handle, nixl_xfer_handle, self).post(_bytes(notif_msg))

    def check_xfer_state(self, handle: nixl_xfer_handle) -> Literal["DONE", "PROC"]:
        """A failed transfer raises its cause, as in NIXL."""
        self._node.check_is_usable()
        return checked(handle, nixl_xfer_handle, self).state()

    def get_xfer_telemetry(self, handle: nixl_xfer_handle) -> nixlXferTelemetry:
        return checked(handle, nixl_xfer_handle, self).telemetry()

    def release_xfer_handle(self, handle: nixl_xfer_handle) -> None:
        checked(handle, nixl_xfer_handle, self).release()

    def release_dlist_handle(self, handle: nixl_prepped_dlist_handle) -> None:
        checked(handle, nixl_prepped_dlist_handle, self).release()

    # Notifications

    def send_notif(self, remote_agent_name: Text, notif_msg: Text, backend: str | None = None) -> None:
        """It never waits. If the peer cannot be reached, the logger `nixl` gets a warning."""
        self._node.check_is_usable()
        peer = self._peers.find(_str(remote_agent_name))
        peer.link.submit(Job(peer.name, True, (), _bytes(notif_msg)))

    def get_new_notifs(self, backends: Sequence[str] = ()) -> dict[str, list[bytes]]:
        """Takes the notifications that have arrived, by the name of their sender."""
        return self._node.take_notifications({})

    def update_notifs(self, backends: Sequence[str] = ()) -> dict[str, list[bytes]]:
        """Adds the new notifications to `notifs`, and gives that."""
        return self._node.take_notifications(self.notifs)

    def check_remote_xfer_done(
        self, remote_agent_name: Text, lookup_tag: Text, backends: Sequence[str] = (), tag_is_prefix: bool = True
    ) -> bool:
        """Takes the first notification from that agent that starts with the tag, or else that contains it."""
        arrived = self.update_notifs().get(_str(remote_agent_name), [])
        tag = _bytes(lookup_tag)
        matches = bytes.startswith if tag_is_prefix else bytes.__contains__
        for message in arrived.copy():
            if matches(message, tag):
                # Another thread may have taken it.
                with contextlib.suppress(ValueError):
                    arrived.remove(message)
                    return True
        return False

    # What is not supported

    def query_memory(self, *arguments: object, **keywords: object) -> NoReturn:
        raise nixlNotSupportedError("queries of files and objects are not supported by fabricci-nixl")

    def estimate_xfer_cost(self, *arguments: object, **keywords: object) -> NoReturn:
        raise nixlNotSupportedError("estimates of cost are not supported by fabricci-nixl")

    def prep_mem_view(self, *arguments: object, **keywords: object) -> NoReturn:
        raise nixlNotSupportedError("transfers that a GPU's kernel starts are not supported by fabricci-nixl")

    def send_local_metadata(self, *arguments: object, **keywords: object) -> NoReturn:
        _refuse_metadata_service()

    get_remote_descs = release_mem_view = prep_mem_view
    send_partial_agent_metadata = fetch_remote_metadata = invalidate_local_metadata = send_local_metadata

    def _metadata(self, version: int, records: Records, other_serials: Numbers) -> bytes:
        node = self._node
        identity = self.name, node.endpoint.uri, node.instance, node.started_at
        return encode_metadata(Metadata(*identity, version, records, other_serials))

    def _rows(self, descs: Any, mem_type: str | None) -> tuple[nixl_mem_t, Numbers]:
        if isinstance(descs, np.ndarray) and descs.shape[1:] == (5,):
            return memory_type(mem_type), rows_of(descs, 5)
        listed = self.get_xfer_descs(descs, mem_type)
        return listed.kind, listed.rows

    def _local_side(self, kind: nixl_mem_t, rows: Numbers) -> LocalSide:
        _, table, regions = self._registry.snapshot()
        return LocalSide(Prepared(table, kind, rows), regions)

    def _remote_side(self, name: Text, kind: nixl_mem_t, rows: Numbers) -> RemoteSide:
        peer = self._peers.find(_str(name))
        table = self._registry.snapshot().table if peer.name == self.name else peer.table
        return RemoteSide(Prepared(table, kind, rows), peer)

    def _handle(
        self, operation: str, local: LocalSide, ours: Pieces, remote: RemoteSide, theirs: Pieces, notification: Text
    ) -> nixl_xfer_handle:
        if operation not in ("READ", "WRITE"):
            raise nixlInvalidParamError(f"the operation is 'READ' or 'WRITE', not {operation!r}")
        plan = Plan(local.regions, ours, theirs)
        sources, targets = (ours, theirs) if operation == "WRITE" else (theirs, ours)
        check_is_writable(targets)
        if remote.peer.is_in_this_process:
            check_are_apart(sources, targets)
        return nixl_xfer_handle(self, remote.peer, operation == "WRITE", plan, _bytes(notification))


def _str(text: Text) -> str:
    return text.decode() if isinstance(text, bytes) else text


def _bytes(text: Text) -> bytes:
    return text.encode() if isinstance(text, str) else bytes(memoryview(text))


def _refuse_metadata_service() -> NoReturn:
    raise nixlNotSupportedError(
        "metadata by a listening thread or etcd is not supported by fabricci-nixl:"
        " pass the bytes of get_agent_metadata to the peer's add_remote_agent"
    )
