//! The hot path: one connection at a time is in focus, checked once for a run of short sends and plain events.
//!
//! Its events come straight from its next frame, past the event queue. A frame makes a `Send` event for each
//! operation that it acks, and then its own. It stays with the link until the last of them, and its ack is recorded
//! only then. So a round of progress can take over after any event.

use super::Protocol;
use super::conn::{Conn, Outlet};
use super::hub::{Hub, Id, Report};
use super::payload::Payload;
use super::receive::{ACK_BATCH, Plain};
use super::wire::{cost, kind, reached};
use crate::link::{Header, Link, SHORT, Span};

/// What holds for a connection while it is in focus.
#[derive(Default)]
pub(super) struct Lane {
    /// This many more short messages are within every limit.
    quota: usize,
    /// The ack of the next frame once we have seen that, and until then the recorded one.
    ack: u32,
}

impl<L: Link> Protocol<L> {
    /// Brings a connection into focus, unless there is anything unusual about it.
    #[inline(never)]
    pub(super) fn focus(&mut self, id: Id) -> bool {
        let (hub, link) = (&self.core.hub, &mut self.link);
        self.core.conns.focus(id.key(), id.token() as usize, |conn| {
            let usual = conn.id == id && conn.clear && conn.visible && conn.touched && conn.ack_limit.is_none();
            usual && conn.peer.max_message >= SHORT && link.focus(conn.channel) && {
                let window = (conn.window_room() / cost(SHORT)) as usize;
                conn.lane = Lane { quota: conn.operation_room(hub).min(conn.ops.room()).min(window), ack: conn.acked };
                true
            }
        })
    }

    /// Sends a short message on the connection in focus. Returns false, having done nothing, if it cannot.
    #[inline(always)]
    pub(crate) fn send_short(&mut self, id: Id, data: &[u8], report: Report) -> bool {
        let (hub, len) = (&mut self.core.hub, data.len());
        let Some(conn) = self.core.conns.in_focus(id.key()).filter(|conn| len <= SHORT && conn.lane.quota != 0) else {
            return false;
        };
        // With no duties and no limit on acks, it can ack all that it has received.
        let header = Header::new(kind::MESSAGE, 0, len, conn.received);
        self.link.send_short(
            conn.channel,
            header,
            data,
            #[inline(always)]
            move || {
                conn.lane.quota -= 1;
                conn.emitted(header.ack(), cost(len));
                // This tells the compiler that the push below makes no call.
                assert!(conn.ops.room() != 0);
                conn.note_sent(hub, len, report);
            },
        )
    }

    /// The context of another `Send` event from the frame that [`take_direct`](Self::take_direct) last saw. The event
    /// queue must be empty.
    #[inline(always)]
    pub(crate) fn take_acked(&mut self, id: Id) -> Option<u64> {
        self.core.conns.in_focus(id.key())?.take_oldest(&mut self.core.hub, Outlet::Event)
    }

    /// Looks at a connection's next frame for a plain event. A message goes to `data`. The event queue must be empty.
    /// Returns the event, and whether the frame is used up.
    #[inline(always)]
    pub(crate) fn take_direct(&mut self, id: Id, data: &mut Payload) -> (Option<Plain>, bool) {
        let mut outcome = (None, false);
        if self.core.conns.in_focus(id.key()).is_none() {
            self.focus(id);
        }
        if let Some(conn) = self.core.conns.in_focus(id.key()) {
            self.link.offer(
                conn.channel,
                #[inline(always)]
                |header, body| {
                    outcome = conn.take_from(&mut self.core.hub, header, body, data);
                    outcome.1
                },
            );
        }
        outcome
    }
}

impl Conn {
    /// Completes the oldest operation if it is an acked message with this outlet, and returns its context.
    #[inline(always)]
    fn take_oldest(&mut self, hub: &mut Hub, outlet: Outlet) -> Option<u64> {
        let context = self.ops.front_mut().filter(|op| op.is_plain(outlet) && reached(self.lane.ack, op.end))?.value;
        self.pass_op();
        self.reported(None);
        hub.operations -= 1;
        Some(context)
    }

    #[inline(always)]
    fn take_from(
        &mut self,
        hub: &mut Hub,
        header: Header,
        body: Span<'_>,
        data: &mut Payload,
    ) -> (Option<Plain>, bool) {
        let (ack, is_message) = (header.ack(), header.is_plain(kind::MESSAGE));
        if !(is_message || header.is_plain(kind::ACK)) {
            return (None, false);
        }
        if ack != self.acked {
            if !self.was_sent(ack) {
                return (None, false);
            }
            self.lane.ack = ack;
            while !self.ops.is_empty() {
                if let Some(context) = self.take_oldest(hub, Outlet::Event) {
                    return (Some(Plain::Sent(context)), false);
                } else if self.take_oldest(hub, Outlet::Silent).is_some() {
                    continue;
                } else if self.ops[0].is_done(ack) {
                    return (None, false);
                }
                break;
            }
            self.record_ack(ack);
        }
        self.clock.heard = true;
        if !is_message {
            return (None, true);
        }
        // A due ack is for a round to send. Short of that, no message is past the window.
        if self.received.wrapping_sub(self.ack_sent) >= ACK_BATCH || body.len() > self.peer.max_message {
            return (None, false);
        }
        self.counters.messages_received += 1;
        self.received = self.received.wrapping_add(cost(body.len()));
        self.owe(hub);
        self.counters.bytes_received += body.len() as u64;
        hub.pool.refill(data, body);
        (Some(Plain::Recv), true)
    }
}
