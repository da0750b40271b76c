//! Endpoints, which post operations, and the listener that takes requests for connections.

use std::ffi::{c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::Arc;

use libfabric_sys as sys;

use super::object::Object;
use super::{AddressVector, Code, CompletionQueue, Domain, FiAddr, FiMr, FiResult, Info, OpContext, ProviderEvents};
use crate::link::fabric::quirks::Provider;
use crate::memory::Direction;

/// efa's own options of an endpoint, each a C `bool`.
const EFA_EMULATED_READ: c_int = -(0xefa << 16) + 1;
const EFA_EMULATED_WRITE: c_int = -(0xefa << 16) + 2;
/// `FI_OPT_CUDA_API_PERMITTED` of libfabric 1.18, also a C `bool`.
const CUDA_API_PERMITTED: c_int = 10;

/// Our side of an operation. The memory and the context must stay in place until its completion is read, or
/// its endpoint is closed and the queue never read again.
pub(crate) struct Local<'a> {
    pub(crate) start: *mut u8,
    pub(crate) len: usize,
    pub(crate) registration: Option<&'a FiMr>,
    pub(crate) context: &'a OpContext,
}

impl Local<'_> {
    fn descriptor(&self) -> *mut c_void {
        self.registration.map_or(null_mut(), FiMr::descriptor)
    }
}

/// The peer's side of a read or write.
#[derive(Clone, Copy)]
pub(crate) struct Remote {
    pub(crate) address: u64,
    pub(crate) key: u64,
    pub(crate) peer: FiAddr,
}

/// An endpoint or a shared receive queue. It closes with its last clone.
#[derive(Clone)]
pub(crate) struct FiEndpoint(Arc<Object<sys::fid_ep>>, Provider);

impl FiEndpoint {
    fn open(domain: &Domain, info: &Info, completions: &CompletionQueue) -> FiResult<Object<sys::fid_ep>> {
        let open = |out| {
            let _lock = domain.provider.lock_globals();
            // SAFETY: the domain is open, and the `fi_info` is of its provider.
            unsafe { sys::fi_endpoint(domain.object.raw(), info.raw(), out) }
        };
        let mut object = Object::open(domain.object.clone(), open)?;
        object.bind(completions.for_endpoint(), sys::FI_SEND | sys::FI_RECV)?;
        Ok(object)
    }

    /// A queue of receive buffers for many connections.
    pub(crate) fn shared_receiver(domain: &Domain, size: usize) -> FiResult<Self> {
        // SAFETY: libfabric allocates every attribute struct with the `fi_info`.
        let mut attr = sys::fi_rx_attr { size, ..unsafe { *domain.info.get().rx_attr } };
        // SAFETY: the domain is open.
        let open = |out| unsafe { sys::fi_srx_context(domain.object.raw(), &mut attr, out) };
        Ok(Self(Arc::new(Object::open(domain.object.clone(), open)?), domain.provider))
    }

    /// One end of a connection, ready to connect or accept.
    pub(crate) fn connected(
        domain: &Domain,
        info: &Info,
        completions: &CompletionQueue,
        events: &ProviderEvents,
        receiver: &Self,
    ) -> FiResult<Self> {
        let mut object = Self::open(domain, info, completions)?;
        object.bind(&events.object, 0)?;
        object.bind(&receiver.0, 0)?;
        object.enable()?;
        Ok(Self(Arc::new(object), domain.provider))
    }

    /// An endpoint that sends to any peer in `peers`.
    pub(crate) fn connectionless(
        domain: &Domain,
        completions: &CompletionQueue,
        peers: &AddressVector,
        errors: Option<&ProviderEvents>,
    ) -> FiResult<Self> {
        sys::tidily(|| {
            let mut object = Self::open(domain, &domain.info, completions)?;
            object.bind(&peers.0, 0)?;
            errors.map(|errors| object.bind(&errors.object, 0)).transpose()?;
            if domain.provider == Provider::Efa && domain.info.has_gpu_memory() {
                // Otherwise it sets SYNC_MEMOPS at a region's first RMA, and fails the RMA if the driver refuses, as that
                // does for virtual memory. If it has no CUDA, or cannot reach a GPU, it says so again at each registration.
                let (level, no) = (sys::FI_OPT_ENDPOINT as c_int, std::ptr::from_ref(&false).cast());
                // SAFETY: the endpoint is open, and the value is as long as we say.
                unsafe { sys::fi_setopt(object.raw(), level, CUDA_API_PERMITTED, no, 1) };
            }
            object.enable()?;
            Ok(Self(Arc::new(object), domain.provider))
        })
    }

    /// Ties a registration to this endpoint.
    pub(crate) fn bind(&self, registration: &mut FiMr) -> FiResult {
        registration.object.bind(&self.0, 0)?;
        registration.object.enable()
    }

    /// Whether efa would do reads or writes in software, which checks a key only as they begin.
    pub(crate) fn emulates_rma(&self) -> bool {
        let is_emulated = |option| {
            let (mut value, mut len) = (1u8, 1);
            let level = sys::FI_OPT_ENDPOINT as c_int;
            // SAFETY: the endpoint is open, and the value is as long as we say.
            unsafe { sys::fi_getopt(self.0.raw(), level, option, (&raw mut value).cast(), &mut len) != 0 || value != 0 }
        };
        self.1 == Provider::Efa && (is_emulated(EFA_EMULATED_READ) || is_emulated(EFA_EMULATED_WRITE))
    }

    /// The number by which events name it.
    pub(crate) fn id(&self) -> usize {
        self.0.raw() as usize
    }

    pub(crate) fn name(&self) -> FiResult<Vec<u8>> {
        // SAFETY: it is open, both kinds of endpoint begin alike, and the buffer has that length.
        read_name(|name, len| unsafe { sys::fi_getname(self.0.raw().cast(), name, len) })
    }

    /// The name of the other end, which `tcp` no longer knows once its socket has been reset.
    pub(crate) fn peer_name(&self) -> FiResult<Vec<u8>> {
        // SAFETY: it is open, and the buffer has that length.
        read_name(|name, len| unsafe { sys::fi_getpeer(self.0.raw(), name, len) })
    }

    /// Connects to the destination in `info`.
    pub(crate) fn connect(&self, info: &Info, data: &[u8]) -> FiResult {
        // SAFETY: the endpoint is open, and the provider copies both arguments.
        let status = unsafe { sys::fi_connect(self.0.raw(), info.get().dest_addr, data.as_ptr().cast(), data.len()) };
        Code::check(status as isize)
    }

    pub(crate) fn accept(&self, data: &[u8]) -> FiResult {
        // SAFETY: the endpoint is open, and the provider copies the data.
        Code::check(unsafe { sys::fi_accept(self.0.raw(), data.as_ptr().cast(), data.len()) } as isize)
    }

    /// Ends the connection even if a forked child has a copy of its descriptor.
    pub(crate) fn shut_down(&self) {
        // SAFETY: the endpoint is open. It fails only if there is no connection to end.
        unsafe { sys::fi_shutdown(self.0.raw()) };
    }

    /// Sends a copy, with no completion.
    #[inline]
    pub(crate) fn inject(&self, bytes: &[u8], peer: FiAddr) -> FiResult {
        // SAFETY: the endpoint is open, and the provider copies the bytes.
        Code::check(unsafe { sys::fi_inject(self.0.raw(), bytes.as_ptr().cast(), bytes.len(), peer) })
    }

    /// Sends `local` and then `tail` as one packet. A tail needs a provider that registers no buffers.
    ///
    /// # Safety
    /// See [`Local`]. The same goes for `tail`.
    #[inline]
    pub(crate) unsafe fn send(&self, local: Local<'_>, tail: Option<(*mut u8, usize)>, peer: FiAddr) -> FiResult {
        let (start, descriptor, context) = (local.start.cast(), local.descriptor(), local.context.raw());
        let Some(tail) = tail else {
            // SAFETY: the caller's promise.
            return Code::check(unsafe { sys::fi_send(self.0.raw(), start, local.len, descriptor, peer, context) });
        };
        let parts = [(local.start, local.len), tail].map(|(at, iov_len)| sys::iovec { iov_base: at.cast(), iov_len });
        let (parts, descriptors) = (parts.as_ptr(), null_mut());
        // SAFETY: the caller's promise. The provider copies the list.
        Code::check(unsafe { sys::fi_sendv(self.0.raw(), parts, descriptors, 2, peer, context) })
    }

    /// # Safety
    /// See [`Local`].
    #[inline]
    pub(crate) unsafe fn receive(&self, local: Local<'_>) -> FiResult {
        let (descriptor, context, anyone) = (local.descriptor(), local.context.raw(), sys::FI_ADDR_UNSPEC);
        // SAFETY: the caller's promise.
        Code::check(unsafe { sys::fi_recv(self.0.raw(), local.start.cast(), local.len, descriptor, anyone, context) })
    }

    /// Starts a read or write, which completes once its bytes are in place.
    ///
    /// # Safety
    /// See [`Local`].
    pub(crate) unsafe fn transfer(&self, direction: Direction, local: Local<'_>, remote: Remote) -> FiResult {
        let message = sys::fi_msg_rma {
            msg_iov: &sys::iovec { iov_base: local.start.cast(), iov_len: local.len },
            desc: &mut local.descriptor(),
            iov_count: 1,
            addr: remote.peer,
            rma_iov: &sys::fi_rma_iov { addr: remote.address, len: local.len, key: remote.key },
            rma_iov_count: 1,
            context: local.context.raw(),
            data: 0,
        };
        // verbs can tell only that the peer's adapter has them, but on a connection no later message overtakes them.
        let taken = if remote.peer == super::NO_PEER { sys::FI_TRANSMIT_COMPLETE } else { sys::FI_DELIVERY_COMPLETE };
        let (reported, taken) = (u64::from(sys::FI_COMPLETION), u64::from(taken));
        // SAFETY: the caller's promise.
        Code::check(unsafe {
            match direction {
                Direction::Read => sys::fi_readmsg(self.0.raw(), &message, reported),
                Direction::Write => sys::fi_writemsg(self.0.raw(), &message, reported | taken),
            }
        })
    }
}

/// What listens for connections.
pub(crate) struct PassiveEndpoint(Object<sys::fid_pep>);

impl PassiveEndpoint {
    pub(crate) fn open(domain: &Domain, events: &ProviderEvents) -> FiResult<Self> {
        // SAFETY: the fabric is open, and the domain keeps it and the `fi_info` alive.
        let open = |out| unsafe { sys::fi_passive_ep(domain.fabric.raw(), domain.info.raw(), out) };
        let mut object = Object::open(domain.object.clone(), open)?;
        object.bind(&events.object, 0)?;
        // SAFETY: it is open and has its queue.
        Code::check(unsafe { sys::fi_listen(object.raw()) } as isize)?;
        Ok(Self(object))
    }

    pub(crate) fn name(&self) -> FiResult<Vec<u8>> {
        // SAFETY: it is open, and the buffer has that length.
        read_name(|name, len| unsafe { sys::fi_getname(self.0.raw(), name, len) })
    }

    /// Refuses a request that no endpoint was opened for.
    pub(crate) fn reject(&self, request: Info) {
        // SAFETY: the handle is of a request that is still undecided. If this fails, the peer is already gone.
        unsafe { sys::fi_reject(self.0.raw(), request.get().handle, null(), 0) };
    }
}

/// Calls `get` with a buffer and its length, which `get` replaces by that of the name.
fn read_name(get: impl FnOnce(*mut c_void, &mut usize) -> c_int) -> FiResult<Vec<u8>> {
    let (mut name, mut len) = ([0; AddressVector::MAX_NAME], AddressVector::MAX_NAME);
    Code::check(get(name.as_mut_ptr().cast(), &mut len) as isize)?;
    Ok(name[..len.min(name.len())].to_vec())
}
