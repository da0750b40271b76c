//! Receiving messages that are too long for a frame, within the [intake's](super::intake) budget.
//!
//! A message that finds no memory is passed over, with those behind it, and its sender is invited to send them again in
//! its turn. So the connection's other frames never wait, and memory can be taken back from a sender that stalls.

use zerocopy::IntoBytes;
use zerocopy::little_endian::U32;

use super::conn::Conn;
use super::hub::Hub;
use super::intake::{Arrivals, HEADWAY, PROMISE, STALL, Stage};
use super::settings::MAX_MESSAGE;
use super::state::{Core, find};
use super::wire::{Announcement, BadFrame, cost, flag, kind};
use crate::memory::{Caching, Place, Span};

impl Core {
    /// Takes memory back from senders that have stalled, and invites those whose turn it is.
    #[inline]
    pub(super) fn share_memory(&mut self) {
        if !self.hub.intake.line.is_empty() {
            self.reclaim_memory();
            self.serve_line();
        }
        self.hub.intake.has_news = false;
    }

    fn reclaim_memory(&mut self) {
        let mut holders = std::mem::take(&mut self.hub.intake.holders);
        holders.retain(|&id| find(&mut self.conns, id).is_some_and(|conn| conn.may_go_on_holding(&mut self.hub)));
        self.hub.intake.holders = holders;
    }

    fn serve_line(&mut self) {
        let (hub, mut at) = (&mut self.hub, 0);
        while let Some(&id) = hub.intake.line.get(at) {
            match find(&mut self.conns, id) {
                Some(&mut Conn { long: Arrivals { stage: Stage::InLine(len), .. }, .. }) if !hub.intake.fits(len) => {
                    if at == 0 && hub.intake.saves_up(hub.now) || !hub.intake.fits(MAX_MESSAGE) {
                        return;
                    }
                    at += 1;
                }
                conn => {
                    hub.intake.line.remove(at);
                    if at == 0 {
                        hub.intake.stop_saving();
                        hub.intake.moved_at = Some(hub.now);
                    }
                    conn.into_iter().for_each(|conn| conn.invite(hub));
                }
            }
        }
    }
}

impl Conn {
    pub(super) fn take_announcement(&mut self, hub: &mut Hub, announcement: Announcement) -> Result<(), BadFrame> {
        let (len, flags) = (announcement.len.get() as usize, announcement.flags);
        if len <= MAX_MESSAGE || len > self.peer.max_message {
            return Err(BadFrame("a long message that is short, or over the agreed limit"));
        }
        let has_room = self.is_ready_for(hub, len) && hub.intake.fits(len);
        let may_come = match (&self.long.stage, flags) {
            (Stage::Unannounced, flag::ASKS) => {
                self.long.stage = Stage::Held(len);
                return Ok(());
            }
            (Stage::Unannounced, 0) => has_room && hub.intake.line.is_empty(),
            (&Stage::Promised(promised, _), flag::INVITED) if promised == len => {
                self.long.abandon(&mut hub.intake, &mut hub.pool);
                true
            }
            (Stage::Late, flag::INVITED) => {
                self.long.lateness = (self.long.lateness + 1).min(6);
                has_room
            }
            // It was sent before the peer had heard of the deferral.
            (Stage::Held(_) | Stage::InLine(_) | Stage::Promised(..) | Stage::Late, 0 | flag::ASKS) => return Ok(()),
            _ => return Err(BadFrame("a long message out of turn")),
        };
        if !may_come {
            self.defer(hub, len);
            return Ok(());
        }
        let slot = hub.pool.obtain_long(len, hub.intake.budget - hub.intake.held - len, hub.intake.budget);
        let slot = slot.ok_or(BadFrame("a message for which this process can get no memory"))?;
        self.hold(hub, len, Stage::Arriving { slot, filled: 0, mark: None });
        Ok(())
    }

    fn is_ready_for(&self, hub: &Hub, len: usize) -> bool {
        !self.aside.paused && self.long.is_within_share(&hub.intake, len)
    }

    fn hold(&mut self, hub: &mut Hub, len: usize, stage: Stage) {
        hub.intake.held += len;
        self.long.stage = stage;
        if !std::mem::replace(&mut self.long.is_listed, true) {
            // While nobody waits, nothing else clears out the connections that are gone.
            hub.intake.holders.retain(|other| other.token() != self.id.token());
            hub.intake.holders.push(self.id);
        }
    }

    fn defer(&mut self, hub: &mut Hub, len: usize) {
        self.long.abandon(&mut hub.intake, &mut hub.pool);
        self.long.stage = Stage::Held(len);
        self.rx.owe_frame(kind::DEFER, 0, U32::new(self.rx.received).as_bytes().into());
        self.mark_dirty(hub);
    }

    /// Puts a message in line once only the budget holds it back. A peer that does not take its replies gets no more.
    #[inline]
    pub(super) fn queue_for_memory(&mut self, hub: &mut Hub) {
        if let Stage::Held(len) = self.long.stage
            && self.is_ready_for(hub, len)
            && !self.rx.owes_invitation()
        {
            self.long.stage = Stage::InLine(len);
            hub.intake.line.push_back(self.id);
            hub.intake.has_news = true;
        }
    }

    fn invite(&mut self, hub: &mut Hub) {
        let Stage::InLine(len) = self.long.stage else { return };
        self.rx.owe_frame(kind::INVITE, 0, vec![self.long.has_plenty(&hub.intake, len).into()]);
        self.hold(hub, len, Stage::Promised(len, None));
        self.mark_dirty(hub);
    }

    /// Others wait for memory. Takes this connection's back if its peer has stalled, and returns whether it has any left.
    fn may_go_on_holding(&mut self, hub: &mut Hub) -> bool {
        let now = hub.now;
        match &mut self.long.stage {
            Stage::Promised(_, since) => {
                if now < *since.get_or_insert(now) + STALL.min(PROMISE * (1 << self.long.lateness)) {
                    return true;
                }
                self.long.abandon(&mut hub.intake, &mut hub.pool);
                self.long.stage = Stage::Late;
            }
            Stage::Arriving { slot, filled, mark } => {
                *mark = mark.filter(|&(_, before)| *filled < before + HEADWAY);
                if now < mark.get_or_insert((now, *filled)).0 + STALL {
                    hub.intake.moved_at = Some(now);
                    return true;
                }
                let len = slot.len();
                tracing::debug!(peer = self.peer.uri, len, "a long message has stalled, and makes way for others");
                self.defer(hub, len);
            }
            _ => {}
        }
        self.long.is_listed = false;
        false
    }

    /// This many more bytes have come. They are in their place, unless they are given.
    pub(super) fn take_long_data(&mut self, hub: &mut Hub, len: usize, data: Option<Span<'_>>) -> Result<(), BadFrame> {
        let Stage::Arriving { slot, filled, .. } = &mut self.long.stage else { return Ok(()) };
        let caching = Caching::of_transfer(slot.len() as u64);
        let place = slot.bytes_mut().get_mut(*filled..*filled + len).ok_or(BadFrame("more than it had announced"))?;
        data.into_iter().for_each(|data| _ = Place::fill([Place::from(&mut *place)], data, caching));
        *filled += len;
        if *filled != slot.len() {
            return Ok(());
        }
        self.rx.advance(hub, self.id.token(), cost(0))?;
        if let Stage::Arriving { slot, .. } = std::mem::take(&mut self.long.stage) {
            self.counters.messages_received += 1;
            self.counters.bytes_received += slot.len() as u64;
            self.long.unread += slot.len();
            self.rx.long_unread += 1;
            // The sender can send nothing else until it has the ack.
            self.rx.owe_signal(0);
            self.deliver_stored(hub, slot);
        }
        Ok(())
    }

    pub(super) fn note_long_message_taken(&mut self, hub: &mut Hub, len: usize) {
        self.long.unread -= len;
        self.rx.long_unread -= 1;
        hub.intake.free(len);
        if self.long.waits() || hub.intake.has_news {
            self.mark_dirty(hub);
        }
    }

    /// Whether the peer's long message waits for a pause to end, or in a line that is moving. Its sender then must not
    /// time out.
    pub(super) fn long_message_may_wait_on(&mut self, hub: &Hub) -> bool {
        let asked_before = self.long.asked_at.replace(hub.now);
        self.long.waits() && self.aside.paused
            || matches!(self.long.stage, Stage::InLine(_)) && hub.intake.moved_at > asked_before
    }
}
