//! Regions of both kinds behind one safe type.
#![allow(unsafe_code)]

use std::ops::Deref;

use super::{Access, Completion, Connection, Endpoint, Region, RemoteHandle, Rma, pattern};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Allocated,
    Registered,
}

impl Kind {
    pub const BOTH: [Self; 2] = [Self::Allocated, Self::Registered];

    /// Every choice of a local and a remote kind.
    pub fn pairs() -> impl Iterator<Item = (Self, Self)> {
        Self::BOTH.into_iter().flat_map(|local| Self::BOTH.map(|remote| (local, remote)))
    }
}

/// A zeroed region, and the memory behind it if it is a registered one.
pub struct Memory {
    /// Declared first, so that it is deregistered before the buffer is freed.
    region: Region,
    buffer: Vec<u8>,
}

impl Memory {
    #[track_caller]
    pub fn new(endpoint: &Endpoint, kind: Kind, len: usize, access: Access) -> Self {
        if kind == Kind::Allocated {
            return Self { region: endpoint.allocate(len, access).unwrap(), buffer: Vec::new() };
        }
        let mut buffer = vec![0; len];
        // SAFETY: the buffer outlives the region, and nothing refers to its bytes until then.
        let region = unsafe { endpoint.register(buffer.as_mut_ptr(), len, access) }.unwrap();
        Self { region, buffer }
    }

    #[track_caller]
    pub fn holding(endpoint: &Endpoint, kind: Kind, bytes: &[u8], access: Access) -> Self {
        let memory = Self::new(endpoint, kind, bytes.len(), access);
        memory.copy_in(0, bytes).unwrap();
        memory
    }

    pub fn range(&self, offset: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.copy_out(offset, &mut bytes).unwrap();
        bytes
    }

    pub fn contents(&self) -> Vec<u8> {
        self.range(0, self.len())
    }

    /// Returns the memory of a registered region, and nothing for an allocated one.
    pub fn deregister(self) -> Vec<u8> {
        self.region.deregister();
        self.buffer
    }
}

impl Deref for Memory {
    type Target = Region;

    fn deref(&self) -> &Region {
        &self.region
    }
}

/// Fills a peer's region from local memory of the given kind, and checks that a read returns the same.
#[track_caller]
pub fn write_and_read_back(endpoint: &Endpoint, connection: &Connection, local: Kind, handle: RemoteHandle, key: u64) {
    let data = pattern(key, handle.region_len() as usize);
    let source = Memory::holding(endpoint, local, &data, Access::Local);
    let target = Memory::new(endpoint, local, data.len(), Access::Local);
    connection.write(Rma::new(&source, handle, data.len()), Completion::Blocking).unwrap();
    connection.read(Rma::new(&target, handle, data.len()), Completion::Blocking).unwrap();
    assert!(target.contents() == data, "RMA with {local:?} memory damaged the data");
}
