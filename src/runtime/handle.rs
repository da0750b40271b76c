//! The counted reference to a connection that the program holds, and the message that it owns.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::sync::Arc;

use super::event_refs::{Counted, Ref, SpareRefs};
use super::shared::{ConnInfo, Shared};
use crate::error::{DisconnectReason, Result};
use crate::memory::Slot;
use crate::protocol::{ConnId, Counters, PeerInfo};

/// On drop, its reference becomes a [spare](super::event_refs) again if this thread has the lock's bias.
#[derive(Clone)]
#[repr(transparent)]
pub(crate) struct Handle(ManuallyDrop<Ref<ConnInfo>>);

impl Handle {
    /// The handle that a connect or an accept returns.
    pub(crate) fn new(shared: Arc<Shared>, id: ConnId, peer: PeerInfo) -> Self {
        Self::of(Counted::unlisted(ConnInfo::new(shared, id, peer, true)))
    }

    #[inline(always)]
    pub(super) fn of(info: Ref<ConnInfo>) -> Self {
        Self(ManuallyDrop::new(info))
    }

    #[inline(always)]
    pub(super) fn from_spares(refs: &mut SpareRefs<ConnInfo>) -> Self {
        let [info] = refs.take();
        Self::of(info)
    }

    #[inline(always)]
    pub(crate) fn from_ref(info: &Ref<ConnInfo>) -> &Self {
        // SAFETY: both wrappers are transparent.
        unsafe { &*std::ptr::from_ref(info).cast() }
    }

    #[inline(always)]
    pub(super) fn into_raw(self) -> *const () {
        Arc::as_ptr(&ManuallyDrop::new(self).0).cast()
    }

    /// # Safety
    /// The pointer must be from `into_raw`, and stand for a reference that nothing else will drop.
    #[inline(always)]
    pub(super) unsafe fn from_raw(raw: *const ()) -> Self {
        // SAFETY: passed on to our caller.
        Self::of(unsafe { Arc::from_raw(raw.cast()) })
    }

    #[inline]
    pub(crate) fn shared(&self) -> &Arc<Shared> {
        &self.0.shared
    }

    #[inline]
    pub(crate) fn id(&self) -> ConnId {
        self.0.id
    }

    #[inline]
    pub(crate) fn peer(&self) -> &PeerInfo {
        &self.0.peer
    }

    /// Remembers how the connection ended, which the protocol is about to forget.
    pub(super) fn keep_end(&self, reason: Option<DisconnectReason>, counters: Counters) {
        let _ = self.0.end.set(Box::new((reason, counters)));
    }

    #[inline]
    pub(crate) fn kept_end_reason(&self) -> Option<DisconnectReason> {
        self.0.end.get()?.0
    }

    pub(crate) fn counters(&self) -> Result<Counters> {
        let live = self.shared().enter().and_then(|mut engine| engine.protocol.connection_counters(self.id()));
        live.or_else(|error| self.0.end.get().map(|end| end.1).ok_or(error))
    }
}

impl Drop for Handle {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the reference is not used again.
        release(unsafe { ManuallyDrop::take(&mut self.0) }, None);
    }
}

/// A message that the program owns. Its handle is how its slot finds the way back to the endpoint's pool.
pub(crate) struct OwnedMessage(ManuallyDrop<(Handle, Slot)>);

impl OwnedMessage {
    #[inline(always)]
    pub(crate) fn new(handle: Handle, slot: Slot) -> Self {
        Self(ManuallyDrop::new((handle, slot)))
    }

    #[inline]
    pub(crate) fn bytes(&self) -> &[u8] {
        self.0.1.bytes()
    }
}

impl Drop for OwnedMessage {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: neither is used again.
        let (info, slot) = unsafe { (ManuallyDrop::take(&mut self.0.0.0), std::ptr::read(&self.0.1)) };
        release(info, Some(slot));
    }
}

#[inline(always)]
fn release(info: Ref<ConnInfo>, slot: Option<Slot>) {
    // SAFETY: `info` keeps the endpoint alive. Once it is a spare, nobody can drop it before the guard has gone.
    let shared = unsafe { &*Arc::as_ptr(&info.shared) };
    if let Some(mut guard) = shared.engine.lock_if_biased() {
        // SAFETY: only this endpoint can list it, and we hold the lock.
        match (unsafe { Counted::give_back(info) }, slot) {
            (Err(info), slot) => {
                drop(guard);
                return release_atomically(info, slot);
            }
            (Ok(()), Some(slot)) => return guard.get().protocol.pool().put(slot),
            (Ok(()), None) => return,
        }
    }
    release_atomically(info, slot);
}

#[cold]
#[inline(never)]
fn release_atomically(info: Ref<ConnInfo>, slot: Option<Slot>) {
    if let Some(slot) = slot {
        info.shared.returns.leave(slot);
    }
}
