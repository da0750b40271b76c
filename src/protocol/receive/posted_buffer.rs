//! Posting a reader's buffer, letting a long message [land](super::landing) in it, and taking it back.

use std::ops::Range;

use super::landing::{Landing, LandingStage};
use crate::memory::{Caching, Destination, PostedBuffer, Span};
use crate::protocol::conn::Conn;
use crate::protocol::endpoint::Protocol;
use crate::protocol::ids::ConnId;

/// What one step of a withdrawal copies back. More holds the endpoint's lock for longer, and less takes it more often.
const RESTORE_STEP: usize = 1 << 20;

impl Protocol {
    /// One step of taking a buffer back. Returns whether the endpoint is done with it.
    pub(crate) fn withdraw_buffer(&mut self, id: ConnId, buffer: PostedBuffer) -> bool {
        let Some((conn, _)) = self.conns.find(id).filter(|(conn, _)| conn.has_posted(buffer)) else { return true };
        conn.restore(RESTORE_STEP);
        conn.receiver.landing.take_if(|landing| landing.stage == LandingStage::Waiting).is_some()
    }
}

impl Conn {
    fn has_posted(&self, buffer: PostedBuffer) -> bool {
        self.receiver.landing.as_ref().is_some_and(|landing| landing.buffer == buffer)
    }

    /// Lets the next message land in `buffer`, unless another reader has posted one.
    pub(crate) fn post_buffer(&mut self, buffer: PostedBuffer) {
        self.receiver.landing.get_or_insert(Landing { buffer, stage: LandingStage::Waiting, hole: 0..0 });
    }

    /// The reader with this buffer is about to take the first of the inbox's messages. Gives the bytes of it that are in
    /// the buffer, which is then no longer posted.
    pub(crate) fn claim_landed(&mut self, buffer: PostedBuffer) -> Range<usize> {
        if self.receiver.landing.as_ref().is_some_and(|landing| !landing.has_arrived()) {
            self.make_messages_whole();
        }
        self.receiver.landing.take_if(|landing| landing.buffer == buffer).map_or(0..0, |landing| landing.hole)
    }

    /// Fills the hole, if a message has one. The buffer stays posted for a later message.
    #[inline]
    pub(crate) fn make_messages_whole(&mut self) {
        if self.receiver.landing.is_some() {
            self.restore(usize::MAX);
        }
    }

    /// The inbox's messages are being thrown away.
    pub(crate) fn forget_posted_buffer(&mut self) {
        self.receiver.landing = None;
    }

    /// Copies up to `limit` bytes of the hole back to their slot.
    #[cold]
    fn restore(&mut self, limit: usize) {
        let Some(Landing { buffer, stage, hole }) = &mut self.receiver.landing else { return };
        let message = match stage {
            LandingStage::Waiting => return,
            LandingStage::Arrived => self.events.first_held_message(),
            _ => self.receiver.long_message.as_mut().and_then(|message| message.bytes_mut()),
        };
        let part = hole.end - hole.len().min(limit)..hole.end;
        buffer.span(part.clone()).copy_to(&mut message.expect("a hole is in a message")[part.clone()]);
        hole.end = part.start;
        if hole.start == hole.end {
            (*stage, *hole) = (LandingStage::Waiting, 0..0);
        } else if *stage == LandingStage::Filling {
            *stage = LandingStage::Stopped;
        }
    }

    /// Whether the arriving message is the next that the inbox will give.
    fn arriving_message_is_next(&self) -> bool {
        self.events.has_inbox() && self.events.message_count() == 0 && !self.rma.responder.holds_received_messages()
    }

    /// Where up to `len` of the next bytes of the arriving message belong.
    pub(super) fn long_message_destination(&mut self, len: usize) -> Option<Destination<'_>> {
        let is_next = self.receiver.landing.is_some() && self.arriving_message_is_next();
        let message = self.receiver.long_message.as_mut()?;
        let range = message.filled()..message.filled() + len.min(message.missing());
        let Some(landing) = &mut self.receiver.landing else { return Some((&mut message.bytes_mut()?[range]).into()) };
        if landing.stage == LandingStage::Waiting && is_next && message.len() <= landing.buffer.len() {
            (landing.stage, landing.hole) = (LandingStage::Filling, range.start..range.start);
        }
        match landing.stage {
            LandingStage::Filling => Some(landing.buffer.destination(range)),
            _ => Some((&mut message.bytes_mut()?[range]).into()),
        }
    }

    /// Takes `len` more bytes of the arriving message. If `data` is `None`, the link has put them in their
    /// [destination](Self::long_message_destination).
    pub(super) fn fill_long_message(&mut self, len: usize, data: Option<Span<'_>>) {
        if let (Some(data), Some(message)) = (data, &self.receiver.long_message) {
            let caching = Caching::of_transfer(message.len() as u64);
            Destination::fill(self.long_message_destination(len), data, caching);
        }
        let Some(message) = &mut self.receiver.long_message else { return };
        message.advance(len);
        let is_whole = message.missing() == 0;
        let is_next = is_whole && self.arriving_message_is_next();
        let Some(Landing { stage: stage @ (LandingStage::Filling | LandingStage::Stopped), hole, .. }) =
            &mut self.receiver.landing
        else {
            return;
        };
        hole.end += if *stage == LandingStage::Filling { len } else { 0 };
        if is_next {
            *stage = LandingStage::Arrived;
        } else if is_whole {
            self.make_messages_whole();
        }
    }
}
