//! Keeps libfabric's `shm` endpoints in one process from using each other's memory after it is unmapped.
//!
//! Within a process that provider reaches a peer through the peer's own mapping, and never learns that it closed.

use parking_lot::Mutex;

use crate::link::fabric::raw::{FiEndpoint, trimmed_name};

struct ShmEndpoints {
    /// The names of the endpoints that have links.
    open: Vec<Vec<u8>>,
    /// Endpoints whose links are gone. They close when the last link does.
    parked: Vec<FiEndpoint>,
    /// The names of the endpoints whose links are gone.
    closed: Vec<Vec<u8>>,
}

static ENDPOINTS: Mutex<ShmEndpoints> =
    Mutex::new(ShmEndpoints { open: Vec::new(), parked: Vec::new(), closed: Vec::new() });

/// One link's entry in the list of this process's `shm` endpoints.
pub(crate) struct ShmEndpoint {
    endpoint: FiEndpoint,
    name: Vec<u8>,
}

impl ShmEndpoint {
    pub(crate) fn new(endpoint: FiEndpoint, name: &[u8]) -> Self {
        let name = trimmed_name(name).to_vec();
        ENDPOINTS.lock().open.push(name.clone());
        Self { endpoint, name }
    }

    /// How to spell `name` when dialling it, so that the provider maps the file of an endpoint of this process as it
    /// would that of any other.
    ///
    /// Since libfabric 2.5, an endpoint that dials one of its own process by its exact name never records where that one's
    /// memory is, and crashes on a reply of over 4 KiB. With a slash in front, it is another name for the same file.
    pub(crate) fn alias(&self, name: &[u8]) -> Option<Vec<u8>> {
        ENDPOINTS.lock().open.iter().any(|open| file(open) == file(name)).then(|| [b"fi_shm:///", file(name)].concat())
    }

    /// Whether the name was that of an endpoint of this process, now closed.
    pub(crate) fn is_closed(&self, name: &[u8]) -> bool {
        ENDPOINTS.lock().closed.iter().any(|closed| file(closed) == file(name))
    }
}

/// The provider ignores a name's scheme.
fn file(name: &[u8]) -> &[u8] {
    name.rsplit(|&byte| byte == b'/').next().unwrap_or(name)
}

impl Drop for ShmEndpoint {
    fn drop(&mut self) {
        let mut endpoints = ENDPOINTS.lock();
        endpoints.open.retain(|open| *open != self.name);
        endpoints.closed.push(self.name.clone());
        if endpoints.open.is_empty() {
            return endpoints.parked.clear();
        }
        endpoints.parked.push(self.endpoint.clone());
        // The process may exit before the endpoint closes, which is when the provider would remove its file.
        let _ = rustix::fs::unlink([b"/dev/shm/", file(&self.name)].concat());
    }
}
