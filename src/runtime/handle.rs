//! The counted handle that every event of a connection carries.
//!
//! Counting atomically would cost each event two read-modify-writes. So the engine keeps *spare* counts of each
//! connection, hands them out under its lock, and takes them back from the thread that has the lock's bias.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use super::shared::{Shared, Stage};
use crate::error::{DisconnectReason, Error, Result};
use crate::link::Token;
use crate::memory::{Memory, Slot, Span};
use crate::protocol::{ConnId, Counters, MAX_MESSAGE, PeerInfo, Report, WhenFull};

const MAX_SPARES: usize = 4096;
/// A message up to this long is copied with no call.
pub(super) const SHORT: usize = 64;

#[repr(C)]
struct Known {
    shared: Arc<Shared>,
    id: ConnId,
    /// The counts that [`Handles`] owns, which are none unless it lists this. Used only under the engine's lock.
    spares: AtomicUsize,
    peer: PeerInfo,
    /// Why the connection ended and its last counters, once its end has been taken through this.
    end: OnceLock<Box<(Option<DisconnectReason>, Counters)>>,
    /// It was the result of a connect or an accept, and no event has it.
    is_programs_own: bool,
}

/// A connection that the program can no longer reach would keep its peer waiting, and its messages, for ever.
impl Drop for Known {
    fn drop(&mut self) {
        if self.is_programs_own
            && let Some(mut engine) = self.shared.try_enter()
            && engine.protocol.is_reached_only_by_handle(self.id)
        {
            engine.disconnect(&self.shared.desk_sign, self.id);
        }
    }
}

impl Known {
    fn new(shared: Arc<Shared>, id: ConnId, peer: PeerInfo, spares: usize) -> ManuallyDrop<Arc<Self>> {
        let (end, is_programs_own) = (OnceLock::new(), spares == 0);
        ManuallyDrop::new(Arc::new(Self { shared, id, spares: spares.into(), peer, end, is_programs_own }))
    }
}

/// Owns one count.
pub(crate) struct Handle(ManuallyDrop<Arc<Known>>);

impl Handle {
    pub(crate) fn new(shared: Arc<Shared>, id: ConnId, peer: PeerInfo) -> Self {
        Self(Known::new(shared, id, peer, 0))
    }

    pub(super) fn keep_end(&self, reason: Option<DisconnectReason>, counters: Counters) {
        let _ = self.0.end.set(Box::new((reason, counters)));
    }

    /// Why the connection ended, if its end was taken through this handle.
    #[inline]
    pub(crate) fn kept_end_reason(&self) -> Option<DisconnectReason> {
        self.0.end.get()?.0
    }

    pub(crate) fn counters(&self) -> Result<Counters> {
        let live = self.shared().enter().and_then(|mut engine| engine.protocol.connection_counters(self.id()));
        live.or_else(|error| self.0.end.get().map(|end| end.1).ok_or(error))
    }

    #[inline(always)]
    pub(crate) fn shared(&self) -> &Arc<Shared> {
        &self.0.shared
    }

    #[inline(always)]
    pub(crate) fn id(&self) -> ConnId {
        self.0.id
    }

    #[inline(always)]
    pub(crate) fn peer(&self) -> &PeerInfo {
        &self.0.peer
    }

    #[inline(always)]
    pub(crate) fn send(&self, data: &[u8], report: Report) -> Result<()> {
        if self.send_short(data, report) { Ok(()) } else { self.send_parts(&[data.into()], report) }
    }

    #[inline(always)]
    pub(super) fn send_short(&self, data: &[u8], report: Report) -> bool {
        #[inline(never)]
        fn send(known: &Known, data: &[u8], report: Report) -> bool {
            data.len() <= SHORT && known.shared.send_at_once::<true>(known.id, &[data.into()], report)
        }
        send(&self.0, data, report)
    }

    #[inline(never)]
    pub(crate) fn send_parts(&self, parts: &[Span<'_>], report: Report) -> Result<()> {
        let (shared, id) = (self.shared(), self.id());
        if shared.send_at_once::<false>(id, parts, report) {
            return Ok(());
        }
        if Span::total(parts) > MAX_MESSAGE {
            return self.send_long(&self.copy_for_send(parts)?, report);
        }
        #[cfg(feature = "tokio")]
        if shared.send_beside_tasks(id, parts, report) {
            return Ok(());
        }
        shared.check_process()?;
        let mut engine = shared.enter_in_own_process();
        if engine.stage == Stage::Closed {
            return Err(Error::Closed);
        }
        engine.note_start();
        engine.protocol.send(id, parts, report, WhenFull::WritableEvent)
    }

    pub(crate) fn send_long(&self, message: &Arc<Memory>, report: Report) -> Result<()> {
        self.shared().enter_to_start()?.protocol.send_long(self.id(), message, report, WhenFull::WritableEvent)
    }

    /// Copies a long message, unless its send would be refused.
    pub(crate) fn copy_for_send(&self, parts: &[Span<'_>]) -> Result<Arc<Memory>> {
        self.shared().enter()?.protocol.check_send(self.id(), Span::total(parts))?;
        self.copy(parts)
    }

    /// Copies a long message, which is too slow to do under the lock.
    pub(crate) fn copy(&self, parts: &[Span<'_>]) -> Result<Arc<Memory>> {
        let len = Span::total(parts);
        Error::check_size("message", len, self.peer().max_message)?;
        let failed = || Error::os(format!("copy a message of {len} bytes"), rustix::io::Errno::NOMEM);
        Ok(Memory::keeping(Span::concat(parts).ok_or_else(failed)?.into()))
    }

    #[inline(always)]
    pub(super) fn into_raw(self) -> *const () {
        // SAFETY: the count is not dropped here.
        Arc::into_raw(unsafe { ManuallyDrop::take(&mut ManuallyDrop::new(self).0) }).cast()
    }

    /// # Safety
    /// The pointer must be from `into_raw`, and stand for a count that nothing else will drop.
    #[inline(always)]
    pub(super) unsafe fn from_raw(raw: *const ()) -> Self {
        // SAFETY: passed on to our caller.
        Self(ManuallyDrop::new(unsafe { Arc::from_raw(raw.cast()) }))
    }

    /// Drops it, and gives the slot of a message back to its endpoint.
    #[inline(always)]
    pub(crate) fn release_with(self, slot: Slot) {
        // SAFETY: the count is not dropped again.
        release(unsafe { ManuallyDrop::take(&mut ManuallyDrop::new(self).0) }, Some(slot));
    }
}

#[inline(always)]
fn release(known: Arc<Known>, slot: Option<Slot>) {
    let known = ManuallyDrop::new(known);
    if let Some(mut engine) = known.shared.engine.lock_if_biased()
        && let spares @ 1..MAX_SPARES = known.spares.load(Ordering::Relaxed)
    {
        known.spares.store(spares + 1, Ordering::Relaxed);
        if let Some(slot) = slot {
            engine.get().protocol.pool().put(slot);
        }
        return;
    }
    release_atomically(ManuallyDrop::into_inner(known), slot);
}

#[cold]
#[inline(never)]
fn release_atomically(known: Arc<Known>, slot: Option<Slot>) {
    if let Some(slot) = slot {
        known.shared.returns.leave(slot);
    }
}

impl Clone for Handle {
    #[inline]
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl Drop for Handle {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the count is not used again.
        release(unsafe { ManuallyDrop::take(&mut self.0) }, None);
    }
}

/// A message that the program owns. Its drop gives the slot back.
pub(crate) struct OwnedMessage(ManuallyDrop<(Handle, Slot)>);

impl OwnedMessage {
    #[inline(always)]
    pub(crate) fn new(handle: Handle, slot: Slot) -> Self {
        Self(ManuallyDrop::new((handle, slot)))
    }

    #[inline(always)]
    pub(crate) fn bytes(&self) -> &[u8] {
        self.0.1.bytes()
    }
}

impl Drop for OwnedMessage {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: neither is used again.
        let (handle, slot) = unsafe { ManuallyDrop::take(&mut self.0) };
        handle.release_with(slot);
    }
}

/// Owns as many counts as its `spares` say, which is at least one.
pub(super) struct SpareRefs(ManuallyDrop<Arc<Known>>);

impl SpareRefs {
    #[inline(always)]
    pub(super) fn identity(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    /// # Safety
    /// The handle owns no count, so it must not be dropped, nor used once the stock is.
    #[inline(always)]
    pub(super) unsafe fn borrow(&self) -> ManuallyDrop<Handle> {
        // SAFETY: passed on to our caller.
        ManuallyDrop::new(Handle(unsafe { std::ptr::read(&self.0) }))
    }

    #[inline(always)]
    pub(super) fn hand_out(&mut self) -> Handle {
        self.hand_out_one_or_two(false).0
    }

    #[inline(always)]
    pub(super) fn hand_out_one_or_two(&mut self, two: bool) -> (Handle, Option<Handle>) {
        let (known, count) = (&self.0, 1 + usize::from(two));
        match known.spares.load(Ordering::Relaxed) {
            spares if spares > count => known.spares.store(spares - count, Ordering::Relaxed),
            _ => (0..count).for_each(|_| std::mem::forget(Arc::clone(known))),
        }
        // SAFETY: each copy takes over one of the counts that we have just given up or added.
        unsafe { (Handle(std::ptr::read(known)), if two { Some(Handle(std::ptr::read(known))) } else { None }) }
    }
}

impl Drop for SpareRefs {
    fn drop(&mut self) {
        for _ in 0..self.0.spares.swap(0, Ordering::Relaxed) {
            // SAFETY: we owned this many counts, so the last of them is the earliest that can free it.
            drop(unsafe { std::ptr::read(&*self.0) });
        }
    }
}

/// The spare counts of the connections that have had events and may have more, by token.
#[derive(Default)]
pub(super) struct Handles(Vec<Option<SpareRefs>>);

impl Handles {
    #[inline(always)]
    pub(super) fn get(&mut self, token: Token) -> Option<&mut SpareRefs> {
        self.0.get_mut(token as usize)?.as_mut()
    }

    pub(super) fn insert(&mut self, shared: Arc<Shared>, id: ConnId, peer: PeerInfo) {
        let token = id.token() as usize;
        self.0.resize_with(self.0.len().max(token + 1), || None);
        self.0[token] = Some(SpareRefs(Known::new(shared, id, peer, 1)));
    }

    pub(super) fn remove(&mut self, token: Token) -> Option<SpareRefs> {
        self.0.get_mut(token as usize)?.take()
    }

    pub(super) fn drain(&mut self) -> impl Iterator<Item = SpareRefs> + use<> {
        std::mem::take(&mut self.0).into_iter().flatten()
    }
}
