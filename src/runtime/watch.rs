//! Who is watching an endpoint's descriptors, as far as an unlock needs to know.

use std::time::Instant;

use super::signals::Signals;

/// The state of the descriptor that the program may watch.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum DescriptorState {
    /// The program has not asked for it.
    #[default]
    Unused,
    /// It turns readable when the links do, so every unlock must leave them armed.
    Quiet,
    /// We keep it readable, so no call has to arm the links for it.
    Readable,
    /// It could not be joined to the links, so it is readable for good: the program spins, but misses nothing.
    Stuck,
}

#[derive(Default)]
pub(super) struct Watch {
    /// Somebody may be asleep, or a long message may be ready to drop, so each unlock has work to do.
    pub(super) is_watched: bool,
    pub(super) descriptor: DescriptorState,
    /// The program watches the descriptor for events, and not only to make progress for its tasks.
    pub(super) shows_events: bool,
    /// The links were armed as the last thing before this unlock.
    pub(super) is_armed: bool,
    /// The next unlock's work has been done already.
    pub(super) is_ready_to_unlock: bool,
    /// What the deadline timer is set to.
    pub(super) deadline: Option<Instant>,
    /// The sends and inbox reads since the descriptor last went quiet.
    pub(super) calls: u32,
    /// Somebody sleeps on the links themselves, so even a send must arm them again.
    #[cfg(feature = "tokio")]
    pub(super) needs_armed_links: bool,
    #[cfg(feature = "tokio")]
    pub(super) reactor: super::tasks::ReactorState,
}

impl Watch {
    #[inline]
    pub(super) fn note_call(&mut self) {
        self.calls += u32::from(self.descriptor == DescriptorState::Quiet);
    }

    /// Notes whether an attempt by a caller that is awake found what it wanted.
    #[inline]
    pub(super) fn note_attempt(&mut self, _found: bool) {
        #[cfg(feature = "tokio")]
        self.reactor.note_attempt(_found);
    }

    /// Makes the descriptor readable.
    pub(super) fn set_readiness(&mut self, signals: &Signals) {
        if self.descriptor == DescriptorState::Quiet {
            self.descriptor = DescriptorState::Readable;
            signals.readiness.notify();
        }
    }
}
