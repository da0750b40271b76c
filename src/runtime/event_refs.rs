//! Giving each event a reference to its connection, with no atomic read-modify-write.
//!
//! | The event is | It gets | Without this, a stream of small messages is |
//! |---|---|---|
//! | Owned | One of the connection's *spare* references, which comes back under the lock's bias | about 20% slower |
//! | Lent to a closure | A reference and a message that the endpoint keeps. A plain store gives both back. | about 10% slower |
//!
//! Only one event at a time can be lent in this way. The others are made as owned ones.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use crate::link::Token;
use crate::memory::Slot;

/// The most spare references of one connection, so that a program which only clones and drops cannot overflow the count.
const MAX_SPARES: usize = 4096;

/// A connection's `T`, and how many references to it the endpoint owns. That is zero unless the endpoint lists it.
#[repr(C)]
pub(crate) struct Counted<T> {
    /// Only the holder of the endpoint's lock uses it. It is atomic so that the type can be shared.
    spares: AtomicUsize,
    value: T,
}

pub(crate) type Ref<T> = Arc<Counted<T>>;

impl<T> Counted<T> {
    pub(super) fn unlisted(value: T) -> Ref<T> {
        Arc::new(Self { spares: AtomicUsize::new(0), value })
    }

    /// Makes a reference a spare again. It returns one that the endpoint does not list, or has enough spares of.
    ///
    /// # Safety
    /// The caller must have exclusive access to the [`EventRefs`] that lists it, if any does.
    #[inline(always)]
    pub(super) unsafe fn give_back(reference: Ref<T>) -> Result<(), Ref<T>> {
        let spares @ 1..MAX_SPARES = reference.spares.load(Ordering::Relaxed) else { return Err(reference) };
        reference.spares.store(spares + 1, Ordering::Relaxed);
        std::mem::forget(reference);
        Ok(())
    }
}

impl<T> Deref for Counted<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.value
    }
}

/// Owns as many references to one connection as its `spares` say, which is at least one.
pub(super) struct SpareRefs<T>(ManuallyDrop<Ref<T>>);

impl<T> SpareRefs<T> {
    #[inline(always)]
    pub(super) fn take<const N: usize>(&mut self) -> [Ref<T>; N] {
        match self.0.spares.load(Ordering::Relaxed) {
            spares if spares > N => self.0.spares.store(spares - N, Ordering::Relaxed),
            _ => (0..N).for_each(|_| std::mem::forget(Arc::clone(&self.0))),
        }
        // SAFETY: each copy takes over one of the references that we have just given up or added.
        [(); N].map(|()| unsafe { std::ptr::read(&*self.0) })
    }
}

impl<T> Drop for SpareRefs<T> {
    fn drop(&mut self) {
        for _ in 0..self.0.spares.swap(0, Ordering::Relaxed) {
            // SAFETY: we owned this many references, so the last of them is the earliest that can free it.
            drop(unsafe { std::ptr::read(&*self.0) });
        }
    }
}

/// The references to the connections that have had events and may have more.
pub(super) struct EventRefs<T> {
    by_token: Vec<Option<SpareRefs<T>>>,
    loan: Arc<Loan<T>>,
    /// The listed connection that the loan refers to, or a number that is no token.
    loan_token: u64,
}

/// What the latest [`LentEvent`] borrows. While `is_in_use` is true it is only read, and otherwise it is the endpoint's.
/// It has cache lines of its own, since each event writes it.
#[repr(align(128))]
struct Loan<T> {
    is_in_use: AtomicBool,
    connection: UnsafeCell<Option<Ref<T>>>,
    message: UnsafeCell<Option<Slot>>,
}

// SAFETY: the flag hands the cells over, as a lock would.
unsafe impl<T: Send + Sync> Sync for Loan<T> {}

impl<T> Default for EventRefs<T> {
    fn default() -> Self {
        let (is_in_use, connection, message) = Default::default();
        Self { by_token: Vec::new(), loan: Arc::new(Loan { is_in_use, connection, message }), loan_token: u64::MAX }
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
        let counted = Arc::new(Counted { spares: AtomicUsize::new(1), value });
        self.by_token[token as usize] = Some(SpareRefs(ManuallyDrop::new(counted)));
    }

    /// A connection will have no more events.
    pub(super) fn remove(&mut self, token: Token) {
        self.by_token.get_mut(token as usize).and_then(Option::take);
        if self.loan_token == u64::from(token) {
            self.loan_token = u64::MAX;
        }
    }

    /// Drops everything, but for what a lent event is borrowing.
    pub(super) fn clear(&mut self) {
        self.by_token.clear();
        self.loan_token = u64::MAX;
        if self.loan_is_free() {
            // SAFETY: no event borrows the cells.
            unsafe { (*self.loan.connection.get(), *self.loan.message.get()) = (None, None) };
        }
    }

    #[inline(always)]
    fn loan_is_free(&self) -> bool {
        // Acquire: pairs with the release in `LentEvent::drop`.
        !self.loan.is_in_use.load(Ordering::Acquire)
    }

    /// Makes the loan refer to a connection, unless an event is lent.
    #[inline]
    pub(super) fn prepare_loan(&mut self, token: Token) {
        if self.loan_token != u64::from(token)
            && self.loan_is_free()
            && let Some([reference]) = self.get(token).map(SpareRefs::take)
        {
            self.loan_token = token.into();
            // SAFETY: no event borrows the cell, and what it held came from this list.
            _ = unsafe {
                self.loan.connection.get().replace(Some(reference)).map(|previous| Counted::give_back(previous))
            };
        }
    }

    /// The right to lend one event of the connection that the loan has been prepared for, unless another event is lent.
    #[inline(always)]
    pub(super) fn lender(&mut self, token: Token) -> Option<Lender<'_, T>> {
        (self.loan_token == u64::from(token) && self.loan_is_free()).then_some(Lender(&mut self.loan))
    }
}

impl<T> Drop for EventRefs<T> {
    fn drop(&mut self) {
        if !self.loan_is_free() {
            std::mem::forget(Arc::clone(&self.loan));
        }
    }
}

/// It proves that the loan is free, and has its connection.
pub(super) struct Lender<'a, T>(&'a mut Arc<Loan<T>>);

impl<T> Lender<'_, T> {
    /// Lends an event that has no message of its own.
    #[inline(always)]
    pub(super) fn lend(self) -> LentEvent<T> {
        self.0.is_in_use.store(true, Ordering::Relaxed);
        LentEvent(Arc::as_ptr(self.0))
    }

    /// Lends a message. Also returns the message that was lent before it, for reuse.
    #[inline(always)]
    pub(super) fn lend_message(self, message: Slot) -> (LentEvent<T>, Option<Slot>) {
        // SAFETY: no event borrows the cell.
        let previous = unsafe { self.0.message.get().replace(Some(message)) };
        (self.lend(), previous)
    }
}

/// A connection and a message that the endpoint still owns. Both stay valid until this is dropped.
pub(crate) struct LentEvent<T>(*const Loan<T>);

// SAFETY: it only gives shared access to the `T`, and to bytes that nothing changes.
unsafe impl<T: Send + Sync> Send for LentEvent<T> {}

impl<T> LentEvent<T> {
    #[inline(always)]
    pub(crate) fn connection(&self) -> &Ref<T> {
        // SAFETY: the loan is neither freed nor changed while it is in use, and is lent only once it has a connection.
        unsafe { (*(*self.0).connection.get()).as_ref().unwrap_unchecked() }
    }

    #[inline(always)]
    pub(crate) fn message(&self) -> &[u8] {
        // SAFETY: the loan is neither freed nor changed while it is in use.
        unsafe { &*(*self.0).message.get() }.as_ref().map_or(&[], Slot::bytes)
    }

    #[inline(always)]
    pub(super) fn into_raw(self) -> *const () {
        ManuallyDrop::new(self).0.cast()
    }

    /// # Safety
    /// The pointer must be from `into_raw`, and be used once.
    #[inline(always)]
    pub(super) unsafe fn from_raw(raw: *const ()) -> Self {
        Self(raw.cast())
    }
}

impl<T> Drop for LentEvent<T> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the loan is freed only once this flag has been seen to be false.
        unsafe { &(*self.0).is_in_use }.store(false, Ordering::Release);
    }
}

/// These are written to run under Miri too.
#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::Pool;

    fn lend(refs: &mut EventRefs<String>, bytes: &[u8]) -> LentEvent<String> {
        refs.insert(3, "connection".into());
        refs.prepare_loan(3);
        refs.lender(3).unwrap().lend_message(Pool::default().fill(&[bytes.into()])).0
    }

    #[test]
    fn a_lent_event_outlives_its_connection_and_is_the_only_one() {
        let mut refs = EventRefs::default();
        let event = lend(&mut refs, b"first");
        let weak = Arc::downgrade(event.connection());
        refs.insert(3, "a later one with its token".into());
        refs.prepare_loan(3);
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
    fn spares_keep_a_connection_alive_exactly_as_long_as_it_is_listed_or_referred_to() {
        let mut refs = EventRefs::default();
        refs.insert(0, 7);
        let [first, second] = refs.get(0).unwrap().take();
        // SAFETY: this thread has the only list.
        unsafe { assert!(Counted::give_back(first).is_ok() && Counted::give_back(Counted::unlisted(8)).is_err()) };
        refs.remove(0);
        // SAFETY: as above.
        let second = unsafe { Counted::give_back(second) }.unwrap_err();
        assert_eq!((**second, Arc::strong_count(&second)), (7, 1));
    }
}
