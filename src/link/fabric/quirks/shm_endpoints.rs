//! Keeps libfabric's `shm` endpoints in one process from using each other's memory after it is unmapped.
//!
//! Within a process that provider reaches a peer through the peer's own mapping, and never learns that it closed.

use parking_lot::Mutex;

use crate::link::fabric::raw::FiEndpoint;
use crate::link::fabric::rdm::names;

struct ShmEndpoints {
    /// The names of the endpoints that have links.
    open: Vec<Vec<u8>>,
    /// Endpoints whose links are gone. They close when the last link does.
    parked: Vec<FiEndpoint>,
    departed: Vec<Vec<u8>>,
}

static NEIGHBOURS: Mutex<ShmEndpoints> =
    Mutex::new(ShmEndpoints { open: Vec::new(), parked: Vec::new(), departed: Vec::new() });

/// One link's place among the neighbours.
pub(crate) struct ShmEndpoint {
    endpoint: FiEndpoint,
    name: Vec<u8>,
}

impl ShmEndpoint {
    pub(crate) fn new(endpoint: FiEndpoint, name: &[u8]) -> Self {
        let name = names::trimmed(name).to_vec();
        NEIGHBOURS.lock().open.push(name.clone());
        Self { endpoint, name }
    }

    /// How to spell `name` when dialling it, so that the provider maps a neighbour's file as it would a stranger's.
    ///
    /// Since libfabric 2.5, an endpoint that dials a neighbour by its exact name never records where that one's memory
    /// is, and crashes on a reply of over 4 KiB. With a slash in front, it is another name for the same file.
    pub(crate) fn alias(&self, name: &[u8]) -> Option<Vec<u8>> {
        NEIGHBOURS.lock().open.iter().any(|open| file(open) == file(name)).then(|| [b"fi_shm:///", file(name)].concat())
    }

    /// Whether the name was that of an endpoint of this process, now closed.
    pub(crate) fn has_departed(&self, name: &[u8]) -> bool {
        NEIGHBOURS.lock().departed.iter().any(|departed| file(departed) == file(name))
    }
}

/// The provider ignores a name's scheme.
fn file(name: &[u8]) -> &[u8] {
    name.rsplit(|&byte| byte == b'/').next().unwrap_or(name)
}

impl Drop for ShmEndpoint {
    fn drop(&mut self) {
        let mut neighbours = NEIGHBOURS.lock();
        neighbours.open.retain(|open| *open != self.name);
        neighbours.departed.push(self.name.clone());
        if neighbours.open.is_empty() {
            return neighbours.parked.clear();
        }
        neighbours.parked.push(self.endpoint.clone());
        // The process may exit before the endpoint closes, which is when the provider would remove its file.
        let _ = rustix::fs::unlink([b"/dev/shm/", file(&self.name)].concat());
    }
}
