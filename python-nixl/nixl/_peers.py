"""The agents whose metadata has been added."""

import threading

import numpy as np

from ._encoding import Metadata
from ._errors import nixlNotFoundError
from ._link import Link
from ._node import Node
from ._table import RECORD, Table

# Ray removes a peer and adds it again whenever the peer has deregistered something, so the connections of the latest
# removed peers stay open. More of them save more dialling, and each costs a descriptor at both ends.
MAX_SPARE_LINKS = 16


class Peer:
    """One instance of an agent, from when its metadata is added until it is removed or replaced."""

    def __init__(self, name: str, instance: bytes, link: Link) -> None:
        self.name = name
        self.instance = instance
        self.link = link
        self.table = Table(name, np.empty(0, RECORD))
        self.is_removed = False
        self._lock = threading.RLock()
        # The version of the newest whole metadata.
        self._whole_version = -1

    def learn(self, metadata: Metadata) -> None:
        """Metadata may come in any order. Whole metadata has the last word on every registration up to its version."""
        with self._lock:
            if metadata.version <= self._whole_version:
                return
            known = self.table.records
            if metadata.is_whole:
                self._whole_version = metadata.version
                known = known[known["serial"] > metadata.version]
            known = known[~np.isin(known["serial"], metadata.records["serial"])]
            self.table = Table(self.name, np.concatenate([known, metadata.records]))

    def check_is_current(self) -> None:
        if self.is_removed:
            raise nixlNotFoundError(f"the agent {self.name!r} was removed or has restarted since this was prepared")


class Peers:
    def __init__(self, node: Node, itself: Peer) -> None:
        self._node = node
        self._by_name = {itself.name: itself}
        self._spare_links: dict[bytes, Link] = {}

    def find(self, name: str) -> Peer:
        if (peer := self._by_name.get(name)) is None:
            raise nixlNotFoundError(f"the agent {name!r} is unknown: give its metadata to add_remote_agent")
        return peer

    def add(self, metadata: Metadata) -> None:
        name, instance = metadata.name, metadata.instance
        peer = self._by_name.get(name)
        if peer is None or peer.instance != instance:
            if peer is not None:
                self.remove(name)
            link = self._spare_links.pop(instance, None) or self._node.link_to(metadata.uri, instance)
            peer = self._by_name.setdefault(name, Peer(name, instance, link))
        peer.learn(metadata)

    def remove(self, name: str) -> None:
        """Its transfers that have been posted run to their end."""
        if (peer := self._by_name.pop(name, None)) is None:
            return
        peer.is_removed = True
        self._spare_links[peer.instance] = peer.link
        for instance, link in list(self._spare_links.copy().items())[:-MAX_SPARE_LINKS]:
            link.advance()
            if link.is_idle() and self._spare_links.pop(instance, None) is link:
                link.retire()

    def close(self) -> None:
        self._node.close([*(peer.link for peer in self._by_name.copy().values()), *self._spare_links.copy().values()])
