//! What the reactor knows of the program's recent calls, and when a runtime will next call it.

use std::time::Duration;

use crate::protocol::WaiterId;
use crate::runtime::backoff::Spin;

/// When a runtime will next call us.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum NextCall {
    #[default]
    Never,
    WhenLinksSignal,
    AtOnce,
    AtAlarm,
}

#[derive(Default)]
pub(in crate::runtime) struct ReactorState {
    pub(super) next_call: NextCall,
    pub(super) timer_is_set: bool,
    /// The latest attempt found nothing, so its caller is probably about to make another.
    pub(super) polling: bool,
    /// The sends and the successful attempts since the links were armed, and that count when a runtime last called us.
    pub(super) calls: u32,
    pub(super) calls_seen: u32,
    pub(super) is_busy: bool,
    /// The one task that spins, and so polls the links for all.
    pub(super) spinner: Option<WaiterId>,
    /// Messages are sent while the tasks that read are already waiting, as under a protocol stack that polls its reader at
    /// every wake-up. A reader's spin would then only delay the work that leads to the next send.
    pub(super) sends_beside_readers: bool,
    pub(super) reply: ReplySpin,
    /// With no background thread, the runtimes go on making progress when no task waits.
    pub(super) permanent: bool,
}

impl ReactorState {
    #[inline]
    pub(in crate::runtime) fn note_attempt(&mut self, found: bool) {
        self.polling = !found;
        if found {
            self.calls = self.calls.wrapping_add(1);
            if self.next_call == NextCall::AtAlarm && !self.is_busy {
                self.next_call = NextCall::Never;
            }
        }
    }

    #[inline]
    pub(in crate::runtime) fn note_send(&mut self) {
        self.calls = self.calls.wrapping_add(1);
        self.sends_beside_readers = true;
        self.reply.is_wanted = true;
    }

    #[inline]
    pub(in crate::runtime) fn call_is_due(&self) -> bool {
        matches!(self.next_call, NextCall::AtOnce | NextCall::AtAlarm)
    }

    /// Whether a runtime will call us as soon as there is anything to do.
    pub(super) fn is_alert(&self) -> bool {
        matches!(self.next_call, NextCall::WhenLinksSignal | NextCall::AtOnce)
    }

    pub(in crate::runtime) fn awaits_links(&self) -> bool {
        self.next_call == NextCall::WhenLinksSignal
    }
}

/// See [`reply_spin`](super::reply_spin).
#[derive(Default)]
pub(super) struct ReplySpin {
    /// The endpoint's limit on a spin, once a runtime watches it.
    pub(super) limit: Duration,
    /// A message has been sent since the last news.
    pub(super) is_wanted: bool,
    pub(super) spin: Spin,
}
