"""The agents whose metadata has been added."""

import operator
import threading

import numpy as np

from ._encoding import Metadata
from ._errors import nixlNotAllowedError, nixlNotFoundError
from ._link import Link
from ._node import Node, is_in_this_process
from ._table import RECORD, Table

# Ray removes a peer and adds it again whenever the peer has deregistered something, so the connections of the latest
# removed peers stay open. More of them save more dialling, and each costs a descriptor at both ends.
MAX_SPARE_LINKS = 16

_RANK = operator.attrgetter("rank")


class Peer:
    """One instance of an agent, from when its metadata is added until it is removed or replaced."""

    def __init__(self, name: str, instance: bytes, started_at: int, link: Link) -> None:
        self.name = name
        self.instance = instance
        # Of two instances of one name, the one that is greater in this stays.
        self.rank = started_at, instance
        self.is_in_this_process = is_in_this_process(instance)
        self.link = link
        self.table = Table(name, np.empty(0, RECORD))
        self.is_removed = False
        self._lock = threading.RLock()
        # The newest version that any metadata has had, and the serials of the agent's registrations at that version.
        self._version = -1
        self._serials = np.empty(0, np.int64)

    def learn(self, metadata: Metadata) -> None:
        """Metadata may come in any order. The newest says which of the registrations up to its version have ended.

        An ended one must go, or it would be chosen for the descriptors of a later one at the same address.
        """
        with self._lock:
            known = self.table.records
            if metadata.version > self._version:
                self._serials = np.concatenate([metadata.records["serial"], metadata.other_serials])
            elif np.array_equal(known["serial"], self._serials):
                return
            version = max(self._version, metadata.version)
            records = metadata.records
            if self._version >= 0:
                records = np.concatenate([known[~np.isin(known["serial"], records["serial"])], records])
                records = records[(records["serial"] > version) | np.isin(records["serial"], self._serials)]
            self.table, self._version = Table(self.name, records), version

    def check_is_current(self) -> None:
        if self.is_removed:
            raise nixlNotFoundError(f"the agent {self.name!r} was removed or has restarted since this was prepared")


class Peers:
    """It has no lock, for the reason that a link has none."""

    def __init__(self, node: Node, itself: Peer) -> None:
        self._node = node
        # A name has several instances only while threads are adding them.
        self._by_name = {itself.name: {itself.instance: itself}}
        self._spare_links: dict[bytes, Link] = {}

    def find(self, name: str) -> Peer:
        if not (peers := self._by_name.get(name, {}).copy()):
            raise nixlNotFoundError(f"the agent {name!r} is unknown: give its metadata to add_remote_agent")
        return max(peers.values(), key=_RANK)

    def add(self, metadata: Metadata) -> None:
        """Late metadata raises. If it were ignored, the descriptors that came with it would go to the successor."""
        name, instance = metadata.name, metadata.instance
        peers = self._by_name.setdefault(name, {})
        if (peer := peers.get(instance)) is None:
            link = self._spare_links.pop(instance, None) or self._node.link_to(metadata.uri, instance)
            new = Peer(name, instance, metadata.started_at, link)
            new.learn(metadata)
            # A successor may be on a host whose clock is behind.
            for other in peers.copy().values():
                if other.link.has_lost_peer and other.instance != instance:
                    self._forget(other)
            # Threads that add one instance at once get the same peer.
            peer = peers.setdefault(instance, new)
            if peer is not new:
                link.retire()
                peer.learn(metadata)
        else:
            peer.learn(metadata)
        *earlier, latest = sorted({peer, *peers.copy().values()}, key=_RANK)
        for other in earlier:
            self._forget(other)
        if peer is not latest:
            # If that one is dead, this shows it, so that a later call succeeds.
            latest.link.connect()
            raise nixlNotAllowedError(
                f"the metadata is of an agent {name!r} that started before the one that has been added:"
                f" to use it all the same, call remove_remote_agent first"
            )

    def remove(self, name: str) -> None:
        """Its transfers that have been posted run to their end."""
        for peer in self._by_name.pop(name, {}).copy().values():
            self._forget(peer)

    def _forget(self, peer: Peer) -> None:
        # Another thread may have removed it and added the same instance again.
        if (peers := self._by_name.get(peer.name, {})).get(peer.instance) is peer:
            peers.pop(peer.instance, None)
        if peer.is_removed:
            return
        peer.is_removed = True
        self._spare_links[peer.instance] = peer.link
        for instance, link in list(self._spare_links.copy().items())[:-MAX_SPARE_LINKS]:
            link.advance()
            if link.is_idle() and self._spare_links.pop(instance, None) is link:
                link.retire()
