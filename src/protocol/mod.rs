//! CCI's rules, written once for every link: handshake, credit, acks, order, fences and deadlines.
//!
//! There is no I/O here but through [`Link`], and no clock: the time is passed in.

mod close;
mod conn;
mod counters;
mod handle;
mod handshake;
mod hub;
mod initiator;
mod lane;
mod payload;
mod queue;
mod receive;
mod regions;
mod send;
mod settings;
#[cfg(any(test, fuzzing))]
pub(crate) mod sim;
mod target;
#[cfg(test)]
mod tests;
mod timers;
mod wire;

use std::task::Waker;
use std::time::{Duration, Instant};

use slab::Slab;

use conn::{Conn, Phase};
pub use counters::Counters;
pub use handle::RemoteHandle;
use hub::{Hub, Ticket};
pub(crate) use hub::{Id, Item, Notice, Peer, Rare, Report, Request};
pub(crate) use initiator::Order;
pub(crate) use payload::Payload;
pub(crate) use receive::Plain;
use settings::Limits;
pub(crate) use settings::Settings;
pub use settings::{Attribute, DEFAULT_MAX_MESSAGE, MAX_MESSAGE, MAX_PAYLOAD};

use crate::error::{Error, Result};
use crate::focus::Table;
use crate::link::{Link, Rest};

/// One endpoint's side of the protocol.
pub(crate) struct Protocol<L> {
    link: L,
    core: Core,
}

/// All but the link, so that the link can report into it.
struct Core {
    /// A slot is freed only by `pump_dirty`, never while the link is reporting.
    conns: Table<Conn>,
    hub: Hub,
    generation: u32,
}

impl Core {
    fn next_id(&mut self) -> Id {
        self.generation = self.generation.wrapping_add(1);
        Id::new(self.conns.vacant_key() as u32, self.generation)
    }
}

#[inline(always)]
fn find(conns: &mut Slab<Conn>, id: Id) -> Option<&mut Conn> {
    conns.get_mut(id.token() as usize).filter(|conn| conn.id == id)
}

impl<L: Link> Protocol<L> {
    pub(crate) fn new(link: L, uri: String, mut settings: Settings, now: Instant) -> Self {
        settings.limits = settings.limits.normal();
        Self { link, core: Core { conns: Table::new(), hub: Hub::new(uri, settings, now), generation: 0 } }
    }

    pub(crate) fn link(&mut self) -> &mut L {
        &mut self.link
    }

    /// One round of the hot path. Returns whether anything happened.
    ///
    /// Small acks are held back, since a reply would carry them for free. [`flush`](Self::flush) sends them.
    #[inline(always)]
    pub(crate) fn progress(&mut self) -> bool {
        if !self.core.hub.owing.is_empty() {
            self.send_acks(|_| false);
        }
        let arrived = self.link.poll(&mut self.core);
        self.finish_round() | arrived
    }

    #[inline(always)]
    fn finish_round(&mut self) -> bool {
        let dirty = !self.core.hub.dirty.is_empty();
        if dirty {
            self.pump_dirty();
        }
        if !(self.core.hub.wanting.is_empty() && self.core.hub.room_wakers.is_empty()) {
            self.offer_room();
        }
        dirty
    }

    #[inline(always)]
    pub(crate) fn may_owe_acks(&self) -> bool {
        !self.core.hub.owing.is_empty()
    }

    /// Sends every owed ack.
    #[inline(always)]
    pub(crate) fn flush(&mut self) {
        if !self.core.hub.owing.is_empty() {
            self.send_acks(|_| true);
        }
    }

    /// Sends the owed acks that could complete an operation.
    #[inline(always)]
    pub(crate) fn flush_awaited(&mut self) {
        if !self.core.hub.owing.is_empty() {
            self.send_acks(|conn| !conn.owes_only_part_of_a_write());
        }
    }

    /// One round of everything: the hot path, new and dead peers, and deadlines. Unless `signalled`, none of the
    /// link's descriptors was readable just now. Returns whether anything happened.
    pub(crate) fn tick(&mut self, now: Instant, signalled: bool) -> bool {
        self.core.hub.now = now;
        self.flush();
        // What has arrived is read before any deadline is judged.
        let mut happened = self.link.tend(&mut self.core, now, signalled);
        happened |= self.progress();
        self.run_timers();
        self.finish_round() | happened
    }

    /// Prepares for a sleep on the link's descriptors. `None` means that there is work to do first. Otherwise
    /// this gives the time by which to tick, if there is one.
    pub(crate) fn arm(&mut self, now: Instant) -> Option<Option<Instant>> {
        self.core.hub.now = now;
        self.finish_round();
        self.flush();
        self.stamp_touched();
        if !self.core.hub.dirty.is_empty() {
            return None;
        }
        let hub = &mut self.core.hub;
        let deadline = hub.timers.first().map(|&(due, _)| due).into_iter().chain(hub.pool.trim(now)).min();
        match self.link.arm() {
            Rest::Busy => None,
            Rest::For(time) => Some(deadline.into_iter().chain(now.checked_add(time)).min()),
            Rest::UntilSignalled => Some(deadline),
        }
    }

    #[inline(always)]
    pub(crate) fn has_events(&self) -> bool {
        !self.core.hub.events.is_empty()
    }

    #[inline(always)]
    pub(crate) fn recycle(&mut self, payload: Payload) {
        self.core.hub.pool.put(payload);
    }

    pub(crate) fn wake(&mut self, context: u64) -> Result<()> {
        let hub = &mut self.core.hub;
        if hub.wakes >= hub.settings.max_operations {
            let reason = "too many Wake events wait: take them, or raise max_operations".into();
            return Err(Error::Exhausted { action: "queue a Wake event".into(), reason });
        }
        hub.wakes += 1;
        hub.events.push_back(Item { id: Id::NONE, notice: Notice::Wake(context) });
        Ok(())
    }

    /// Starts an operation whose outcome goes to a ticket and not to an event. A `patient` caller waits for
    /// room by itself, and wants no `Writable` event.
    pub(crate) fn with_ticket<T>(
        &mut self,
        patient: bool,
        start: impl FnOnce(&mut Self, Report) -> Result<T>,
    ) -> Result<(usize, T)> {
        let key = self.core.hub.tickets.insert(Ticket { patient, ..Ticket::default() });
        let started = start(self, Report::Ticket(key));
        if started.is_err() {
            self.core.hub.tickets.remove(key);
        }
        Ok((key, started?))
    }

    /// Takes a ticket's outcome, which frees the ticket. A connect's outcome is its peer.
    pub(crate) fn redeem(&mut self, key: usize) -> Option<Result<Option<Box<Peer>>>> {
        let outcome = self.core.hub.tickets[key].outcome.take()?;
        self.core.hub.tickets.remove(key);
        Some(outcome)
    }

    /// Wakes `waker` once the ticket has its outcome, which may be at once.
    pub(crate) fn wake_on_outcome(&mut self, key: usize, waker: Option<Waker>) {
        let ticket = &mut self.core.hub.tickets[key];
        match (waker, &ticket.outcome) {
            (Some(waker), Some(_)) => waker.wake(),
            (waker, _) => ticket.waker = waker,
        }
    }

    /// Whether a blocked thread has yet to pick up the outcome of its operation.
    pub(crate) fn has_unredeemed(&self) -> bool {
        self.core.hub.tickets.iter().any(|(_, ticket)| ticket.outcome.is_some() && !ticket.patient)
    }

    /// Gives a ticket up. Its operation goes on.
    #[cfg(feature = "tokio")]
    pub(crate) fn abandon(&mut self, key: usize) {
        if self.redeem(key).is_none() {
            self.core.hub.tickets[key].abandoned = true;
        }
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.core.hub.settings
    }

    pub(crate) fn linger(&self) -> Duration {
        self.settings().linger
    }

    pub(crate) fn configure(&mut self, change: impl FnOnce(&mut Settings)) -> Result<()> {
        let mut settings = self.settings().clone();
        change(&mut settings);
        settings.check()?;
        settings.limits = settings.limits.normal();
        self.core.hub.settings = settings;
        // The quota of the connection in focus came from the old ones.
        self.core.conns.blur();
        Ok(())
    }

    pub(crate) fn set_every_keepalive(&mut self, keepalive: Option<Duration>) -> Result<()> {
        self.configure(|settings| settings.limits.keepalive = keepalive)?;
        let hub = &mut self.core.hub;
        for (_, conn) in self.core.conns.iter_mut().filter(|(_, conn)| conn.phase == Phase::Open) {
            conn.limits.keepalive = hub.settings.limits.keepalive;
            conn.restart_clock(hub);
        }
        Ok(())
    }

    fn visible(conns: &mut Slab<Conn>, id: Id) -> Result<&mut Conn> {
        find(conns, id).filter(|conn| conn.visible).ok_or(Error::Disconnected)
    }

    /// What is fixed about a connection whose events the program still wants.
    pub(crate) fn peer(&mut self, id: Id) -> Option<&Peer> {
        Self::visible(&mut self.core.conns, id).ok().map(|conn| &conn.peer)
    }

    pub(crate) fn limits(&mut self, id: Id) -> Result<Limits> {
        Ok(Self::visible(&mut self.core.conns, id)?.limits)
    }

    pub(crate) fn set_limits(&mut self, id: Id, change: impl FnOnce(&mut Limits)) -> Result<()> {
        let conn = Self::visible(&mut self.core.conns, id)?;
        change(&mut conn.limits);
        conn.limits = conn.limits.normal();
        conn.restart_clock(&mut self.core.hub);
        Ok(())
    }

    pub(crate) fn connection_counters(&mut self, id: Id) -> Result<Counters> {
        Ok(Self::visible(&mut self.core.conns, id)?.counters)
    }

    pub(crate) fn counters(&self) -> Counters {
        let hub = &self.core.hub;
        let mut total = hub.past;
        self.core.conns.iter().for_each(|(_, conn)| total.add(&conn.counters));
        Counters { queued_operations: hub.operations as u64, queued_bytes: hub.queued_bytes as u64, ..total }
    }
}
