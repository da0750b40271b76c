//! The address vector of an `ofi` link, with the names of the peers in it.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use crate::link::fabric::raw::{AddressVector, Code, FiAddr, FiResult, trimmed_name};

/// How long a peer with no channels stays in the vector. Shorter risks its last packets, and longer holds its entry.
const REMEMBERED: Duration = Duration::from_secs(60);

/// The address vector, with each name entered once.
pub(super) struct Directory {
    vector: AddressVector,
    /// With when a sweep first found each unused, unless it has been asked for since.
    peers: HashMap<Vec<u8>, (FiAddr, Option<Instant>)>,
    /// The size at which to look for peers to forget.
    sweep_at: usize,
}

impl Directory {
    pub(super) fn new(vector: AddressVector, forgets: bool) -> Self {
        Self { vector, peers: HashMap::new(), sweep_at: if forgets { 64 } else { usize::MAX } }
    }

    /// Finds or adds a peer. If the name is new, the provider is told `alias` in its place, if there is one.
    pub(super) fn enter(&mut self, name: &[u8], alias: Option<&[u8]>) -> FiResult<FiAddr> {
        let name = trimmed_name(name);
        if let Some((peer, unused)) = self.peers.get_mut(name) {
            *unused = None;
            return Ok(*peer);
        }
        if name.is_empty() {
            return Err(Code(libc::EINVAL));
        }
        let peer = self.vector.insert(alias.map_or(name, trimmed_name))?;
        self.peers.insert(name.into(), (peer, None));
        Ok(peer)
    }

    /// Forgets the peers that have long had no channel, if there are many, and returns them.
    pub(super) fn sweep(&mut self, in_use: impl Iterator<Item = FiAddr>, now: Instant) -> Vec<FiAddr> {
        let mut gone = Vec::new();
        if self.peers.len() < self.sweep_at {
            return gone;
        }
        let in_use: HashSet<_> = in_use.collect();
        self.peers.retain(|_, (peer, unused)| {
            let forgotten = !in_use.contains(peer) && now > *unused.get_or_insert(now) + REMEMBERED;
            if forgotten {
                self.vector.remove(*peer);
                gone.push(*peer);
            }
            !forgotten
        });
        self.sweep_at = self.peers.len() + self.peers.len() / 4 + 64;
        gone
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::link::fabric::raw::{self, Domain, EndpointKind, socket_to_name};

    #[test]
    fn a_peer_is_forgotten_only_long_after_its_last_use() {
        let name = |port| socket_to_name(([127, 0, 0, 1], port).into());
        let offers =
            raw::find("tcp;ofi_rxm", EndpointKind::ReliableDatagram, Some(([127, 0, 0, 1], 0).into())).unwrap();
        let domain = Domain::open(offers.into_iter().next().unwrap()).unwrap();
        let mut directory = Directory::new(AddressVector::open(&domain).unwrap(), true);
        let (busy, _) = (directory.enter(&name(1), None).unwrap(), directory.enter(&name(2), None).unwrap());
        for (lapses, left) in [(2, 2), (4, 1)] {
            directory.sweep_at = 0;
            directory.sweep([busy].into_iter(), Instant::now() + REMEMBERED * lapses);
            assert_eq!(directory.peers.len(), left);
        }
        assert_eq!(directory.enter(&name(1), None), Ok(busy));
    }
}
