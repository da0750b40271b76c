//! Giving each event a reference to its connection, with no atomic read-modify-write.
//!
//! | The event is | It gets | Without this, a stream of small messages is |
//! |---|---|---|
//! | Owned | One of the connection's *spare* references, which comes back under the lock's bias | about 20% slower |
//! | Lent to a closure | The endpoint's own reference and message. A plain store gives both back. | about 10% slower |
//!
//! Only one event at a time can be lent in this way. The others are made as owned ones.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::link::Token;
use crate::memory::Slot;

/// The most spare references of one connection. A program that holds more of its events than this at once pays atomics for
/// the rest, and each spare takes 8 bytes.
const MAX_SPARES: usize = 512;

/// The references to one connection's `T`.
pub(super) struct SpareRefs<T> {
    original: Arc<T>,
    spares: Vec<Arc<T>>,
}

impl<T> SpareRefs<T> {
    #[inline(always)]
    pub(super) fn take(&mut self) -> Arc<T> {
        self.spares.pop().unwrap_or_else(|| Arc::clone(&self.original))
    }
}

/// The references to the connections that have had events and may have more.
pub(super) struct EventRefs<T> {
    by_token: Vec<Option<SpareRefs<T>>>,
    loan: Loan<T>,
}

/// What the latest [`LentEvent`] borrows. None of it is dropped while `is_in_use` is true.
struct Loan<T> {
    is_in_use: Arc<AtomicBool>,
    message: Option<Slot>,
    /// The address of its connection's `T`, and a reference to that if the connection has been removed since.
    address: usize,
    removed: Option<Arc<T>>,
}

impl<T> Loan<T> {
    #[inline(always)]
    fn is_free(&self) -> bool {
        // Acquire: pairs with the release in `LentEvent::drop`.
        !self.is_in_use.load(Ordering::Acquire)
    }
}

impl<T> Default for EventRefs<T> {
    fn default() -> Self {
        Self {
            by_token: Vec::new(),
            loan: Loan { is_in_use: Arc::default(), message: None, address: 0, removed: None },
        }
    }
}

impl<T> EventRefs<T> {
    #[inline(always)]
    pub(super) fn get(&mut self, token: Token) -> Option<&mut SpareRefs<T>> {
        self.by_token.get_mut(token as usize)?.as_mut()
    }

    pub(super) fn insert(&mut self, token: Token, value: T) {
        self.remove(token);
        self.by_token.resize_with(self.by_token.len().max(token as usize + 1), || None);
        self.by_token[token as usize] = Some(SpareRefs { original: Arc::new(value), spares: Vec::new() });
    }

    /// Keeps a reference as a spare if it is one of this connection's, and otherwise returns it.
    #[inline(always)]
    pub(super) fn give_back(&mut self, token: Token, reference: Arc<T>) -> Result<(), Arc<T>> {
        match self.get(token) {
            Some(refs) if Arc::ptr_eq(&refs.original, &reference) && refs.spares.len() < MAX_SPARES => {
                refs.spares.push(reference);
                Ok(())
            }
            _ => Err(reference),
        }
    }

    /// A connection will have no more events.
    pub(super) fn remove(&mut self, token: Token) {
        let Some(refs) = self.by_token.get_mut(token as usize).and_then(Option::take) else { return };
        if self.loan.is_free() {
            self.loan.removed = None;
        } else if Arc::as_ptr(&refs.original).addr() == self.loan.address {
            self.loan.removed = Some(refs.original);
        }
    }

    /// Drops everything, but for what a lent event is borrowing.
    pub(super) fn clear(&mut self) {
        (0..self.by_token.len()).for_each(|token| self.remove(token as Token));
        if self.loan.is_free() {
            self.loan.message = None;
            self.loan.removed = None;
        }
    }

    /// The right to lend one event of a connection, unless another event is lent.
    #[inline(always)]
    pub(super) fn lender(&mut self, token: Token) -> Option<Lender<'_, T>> {
        let original = &self.by_token.get(token as usize)?.as_ref()?.original;
        self.loan.is_free().then_some(Lender { original, loan: &mut self.loan })
    }
}

impl<T> Drop for EventRefs<T> {
    fn drop(&mut self) {
        self.clear();
        if !self.loan.is_free() {
            std::mem::forget((Arc::clone(&self.loan.is_in_use), self.loan.message.take(), self.loan.removed.take()));
        }
    }
}

pub(super) struct Lender<'a, T> {
    original: &'a Arc<T>,
    loan: &'a mut Loan<T>,
}

impl<T> Lender<'_, T> {
    /// Lends an event that has no message.
    #[inline(always)]
    pub(super) fn lend(self) -> LentEvent<T> {
        self.loan.address = Arc::as_ptr(self.original).addr();
        self.loan.is_in_use.store(true, Ordering::Relaxed);
        // SAFETY: the copy is never dropped, and `remove` keeps the original for as long as the loan is in use.
        let connection = ManuallyDrop::new(unsafe { ptr::read(self.original) });
        LentEvent { connection, message: NonNull::from(&[][..]), is_in_use: NonNull::from(&*self.loan.is_in_use) }
    }

    /// Lends a message. Also returns the message that was lent before it, for reuse.
    #[inline(always)]
    pub(super) fn lend_message(self, message: Slot) -> (LentEvent<T>, Option<Slot>) {
        let bytes = NonNull::from(message.bytes());
        let previous = self.loan.message.replace(message);
        let mut event = self.lend();
        event.message = bytes;
        (event, previous)
    }
}

/// A connection and a message that the endpoint still owns. Both stay valid until this is dropped.
pub(crate) struct LentEvent<T> {
    connection: ManuallyDrop<Arc<T>>,
    message: NonNull<[u8]>,
    is_in_use: NonNull<AtomicBool>,
}

// SAFETY: it only gives shared access to the `T`, and to bytes that nothing changes.
unsafe impl<T: Send + Sync> Send for LentEvent<T> {}

impl<T> LentEvent<T> {
    #[inline(always)]
    pub(crate) fn connection(&self) -> &Arc<T> {
        &self.connection
    }

    #[inline(always)]
    pub(crate) fn message(&self) -> &[u8] {
        // SAFETY: the loan keeps the slot, whose bytes do not move with it, for as long as it is in use.
        unsafe { self.message.as_ref() }
    }
}

impl<T> Drop for LentEvent<T> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the flag is freed only once it has been seen to be false.
        unsafe { self.is_in_use.as_ref() }.store(false, Ordering::Release);
    }
}

/// These are written to run under Miri too.
#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::Pool;

    fn lend(refs: &mut EventRefs<String>, bytes: &[u8]) -> LentEvent<String> {
        refs.insert(3, "connection".into());
        refs.lender(3).unwrap().lend_message(Pool::default().fill(&[bytes.into()])).0
    }

    #[test]
    fn a_lent_event_outlives_its_connection_and_is_the_only_one() {
        let mut refs = EventRefs::default();
        let event = lend(&mut refs, b"first");
        let weak = Arc::downgrade(event.connection());
        refs.insert(3, "a later one with its token".into());
        assert!(refs.lender(3).is_none());
        refs.clear();
        assert_eq!((event.connection().as_str(), event.message()), ("connection", &b"first"[..]));
        drop(event);
        refs.clear();
        assert!(weak.upgrade().is_none());
    }

    #[test]
    fn an_event_may_be_given_back_on_another_thread_while_the_next_is_awaited() {
        let mut refs = EventRefs::default();
        let event = lend(&mut refs, b"first");
        let reader = std::thread::spawn(move || event.message().to_vec());
        while refs.lender(3).is_none() {
            std::thread::yield_now();
        }
        assert_eq!(lend(&mut refs, b"second").message(), b"second");
        assert_eq!(reader.join().unwrap(), b"first");
    }

    #[test]
    fn a_lent_event_outlives_its_endpoint() {
        let event = lend(&mut EventRefs::default(), b"last");
        assert_eq!((event.connection().as_str(), event.message()), ("connection", &b"last"[..]));
    }

    #[test]
    fn only_a_connection_s_own_references_become_its_spares() {
        let mut refs = EventRefs::default();
        refs.insert(0, 7);
        let own = refs.get(0).unwrap().take();
        assert_eq!((refs.give_back(0, own), refs.give_back(0, Arc::new(8))), (Ok(()), Err(Arc::new(8))));
        assert_eq!(Arc::strong_count(&refs.get(0).unwrap().take()), 2);
    }
}
