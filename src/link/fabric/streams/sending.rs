//! Packs frames into packets, holds those of a burst, and bounds what each channel has under way.

use super::super::buffers::{Buffer, Receipt};
use super::super::packet::{self, Id, PREFIX, Prefix};
use super::super::raw::{Code, Outcome, Peer};
use super::{State, Streams, WIDE};
use crate::error::Result;
use crate::link::{Header, Lent, Sink};
use crate::memory::{Piece, Span};
use std::time::{Duration, Instant};
use zerocopy::IntoBytes;

/// A gap this long between sends ends a burst. It is also how long held packets may wait, for each of them.
const BURST: Duration = Duration::from_micros(20);
/// No packet is held for longer than this while the program goes on calling.
const LONGEST_HOLD: Duration = Duration::from_millis(2);
/// A packet with this many frames belongs to a stream, whose sends read the clock only once in as many.
const STREAM: u32 = 8;
/// Frames share a packet up to this size.
const SHARED_PACKET: usize = 64 << 10;
/// Less of a region than this is copied, so that it can share a packet.
const LEAST_LENT: usize = 32 << 10;
/// The packets that one channel may have with the provider.
const WINDOW: u32 = 8;
/// Past this many buffers in all, a channel may have only one, so that stalled peers cannot starve the rest.
const CROWD: usize = 64;

impl Streams {
    /// See [`Link::send`](crate::link::Link::send).
    #[inline]
    pub(in crate::link::fabric) fn send(&mut self, index: usize, header: Header, body: &[Span<'_>]) -> bool {
        let size = packet::frame_size(Span::total(body));
        let full = self.table[index].open.as_ref().is_some_and(|(_, len)| len + size > SHARED_PACKET);
        if full && !self.flush(index) {
            self.table[index].blocked = true;
            return false;
        }
        let Some((buffer, at)) = self.packet_for(index) else { return false };
        let stream = &mut self.table[index];
        packet::write_frame(&mut self.buffers.bytes(&buffer)[at..at + size], header, body);
        stream.open = Some((buffer, at + size));
        self.sent_since_poll = true;
        stream.frames = if at == PREFIX { 1 } else { stream.frames + 1 };
        self.untimed += 1;
        let is_full = at + size >= SHARED_PACKET;
        if stream.frames <= STREAM || self.untimed >= STREAM || is_full {
            self.flush_or_hold(index, is_full);
        }
        true
    }

    /// Follows the addition of a frame to a channel's packet.
    fn flush_or_hold(&mut self, index: usize, is_full: bool) {
        let mut now = Instant::now();
        if !self.burst_goes_on(now) {
            self.end_burst();
            self.spell += u64::from(now >= self.last_send + LONGEST_HOLD);
        }
        let stream = &mut self.table[index];
        let is_first = std::mem::replace(&mut stream.burst, self.burst) != self.burst;
        self.width += u32::from(is_first);
        if (is_first && stream.rotating_in != self.spell || is_full) && self.flush(index) {
            now = Instant::now();
        } else if !std::mem::replace(&mut self.table[index].listed, true) {
            if self.held.is_empty() {
                self.held_since = now;
            }
            self.held.push(index as u32);
        }
        (self.last_send, self.untimed) = (now, 0);
        self.flush_overdue(now);
    }

    /// The wider a burst, the longer its program takes over the events between two runs of sends.
    pub(super) fn burst_goes_on(&self, now: Instant) -> bool {
        now < self.last_send + BURST * (1 + self.width / (2 * WIDE)).min(16)
    }

    pub(super) fn end_burst(&mut self) {
        (self.burst, self.width) = (self.burst + 1, 0);
    }

    /// Sends the held packets if they have waited long enough, or if they pin too much memory.
    #[inline(always)]
    pub(super) fn flush_overdue(&mut self, now: Instant) {
        let count = self.held.len();
        let overdue = count != 0 && now >= self.held_since + LONGEST_HOLD.min(BURST * count as u32);
        if overdue || count >= CROWD && self.buffers.domain().registers_buffers() {
            self.flush_all();
        }
    }

    /// See [`Link::send_lent`](crate::link::Link::send_lent). The provider must need no registered buffers.
    pub(in crate::link::fabric) fn send_lent(
        &mut self,
        index: usize,
        header: Header,
        front: &[u8],
        lent: Lent<'_>,
    ) -> bool {
        let len = Span::total(lent.parts);
        // The provider cannot be made to let go of bytes, and it adds no padding.
        let piece = lent.parts.first().filter(|_| lent.until_arrival && lent.parts.len() == 1 && len.is_multiple_of(8));
        match piece.and_then(|&part| lent.memory.piece(part)) {
            _ if len < LEAST_LENT => self.send(index, header, &lent.after(front)),
            _ if self.has_pipe(index) => self.lend_to_pipe(index, header, front, lent),
            Some(piece) if self.lend_to_provider(index, header, front, piece) => true,
            _ => self.send(index, header, &lent.after(front)),
        }
    }

    /// Sends a frame together with those that the channel holds.
    fn lend_to_pipe(&mut self, index: usize, header: Header, front: &[u8], lent: Lent<'_>) -> bool {
        let Some((buffer, at)) = self.packet_for(index) else { return false };
        let bytes = &mut self.buffers.bytes(&buffer)[..at + packet::frame_size(front.len())];
        packet::write_frame(&mut bytes[at..], header, &[front.into()]);
        self.pipes.iter_mut().for_each(|pipes| pipes.send(index, &bytes[PREFIX..], Some((lent.memory, lent.parts))));
        self.buffers.release(buffer);
        (self.sent_since_poll, self.last_send) = (true, Instant::now());
        true
    }

    /// Sends a frame as a packet of its own, whose last part the provider reads from the region.
    fn lend_to_provider(&mut self, index: usize, header: Header, front: &[u8], piece: Piece<'_>) -> bool {
        let Some((buffer, at)) = self.flush(index).then(|| self.packet_for(index)).flatten() else { return false };
        let len = at + packet::frame_size(front.len());
        packet::write_frame(&mut self.buffers.bytes(&buffer)[at..len], header, &[front.into()]);
        self.sent_since_poll = true;
        self.submit(index, buffer, len, Some(piece)).map_err(|buffer| self.buffers.release(buffer)).is_ok()
    }

    /// Takes a channel's open packet or starts one, and gives its length so far.
    #[inline(always)]
    fn packet_for(&mut self, index: usize) -> Option<(Buffer, usize)> {
        let stream = &mut self.table[index];
        let window = if self.under_way < CROWD { WINDOW } else { 1 };
        let is_full = match self.pipes.as_ref().and_then(|pipes| pipes.get(index)) {
            Some(pipe) => pipe.is_full(),
            None => stream.under_way >= window,
        };
        if stream.state != State::Up || (stream.open.is_none() && is_full) {
            stream.blocked = true;
            return None;
        }
        match stream.open.take() {
            Some(packet) => Some(packet),
            None if self.ledger.is_full() => self.starve(index, None),
            None => self.buffers.take().map_or_else(|code| self.starve(index, Some(code)), |new| Some((new, PREFIX))),
        }
    }

    /// Has a channel wait for what others hold. It fails if it lacks memory and they hold none.
    #[cold]
    fn starve<T>(&mut self, index: usize, lack: Option<Code>) -> Option<T> {
        match lack.filter(|_| !self.is_sending()) {
            Some(code) => self.fail_with(self.table[index].id, code),
            None if std::mem::replace(&mut self.table[index].blocked, true) => {}
            None => self.starved.push_back(index as u32),
        }
        None
    }

    /// Sends a packet that is in no channel's sequence. If it is `watched` by a channel, its failure ends that.
    pub(in crate::link::fabric) fn send_aside(
        &mut self,
        parts: [&[u8]; 2],
        peer: Peer,
        watched: Option<Id>,
    ) -> Outcome {
        let (endpoint, buffer) = (self.buffers.receiver().clone(), self.buffers.take()?);
        let bytes = &mut self.buffers.bytes(&buffer)[..parts[0].len() + parts[1].len()];
        let (len, (front, rest)) = (bytes.len(), bytes.split_at_mut(parts[0].len()));
        front.copy_from_slice(parts[0]);
        rest.copy_from_slice(parts[1]);
        // A channel with a packet under way will hear from that one.
        let watcher = watched.and_then(|id| self.table.get_mut(id.index() as usize)).filter(|it| it.under_way == 0);
        if len <= self.inject && watcher.is_none() {
            let outcome = endpoint.inject(bytes, peer);
            self.buffers.release(buffer);
            return outcome;
        }
        let receipt = Receipt(watcher.as_ref().map_or(Id::default(), |stream| stream.id), 0);
        if let Err((buffer, code)) = self.buffers.send(buffer, len, None, (&endpoint, peer), receipt) {
            self.buffers.release(buffer);
            return Err(code);
        }
        if let Some(stream) = watcher {
            stream.under_way += 1;
            self.under_way += 1;
            self.ledger.add_reported();
        }
        Ok(())
    }

    /// Hands a channel's open packet to the provider. Returns false if it must be offered again.
    #[inline]
    pub(in crate::link::fabric) fn flush(&mut self, index: usize) -> bool {
        let Some((buffer, len)) = self.table[index].open.take() else { return true };
        let Err(buffer) = self.submit(index, buffer, len, None) else { return true };
        let stream = &mut self.table[index];
        (stream.open, stream.refused) = (Some((buffer, len)), true);
        false
    }

    /// Gives the buffer back if the provider has no room.
    #[inline(always)]
    fn submit(&mut self, index: usize, buffer: Buffer, len: usize, tail: Option<Piece<'_>>) -> Result<(), Buffer> {
        let stream = &mut self.table[index];
        let (State::Up, Some((endpoint, peer))) = (&stream.state, &stream.route) else {
            if let Some(pipes) = self.pipes.as_mut().filter(|pipes| pipes.get(index).is_some()) {
                pipes.send(index, &self.buffers.bytes(&buffer)[PREFIX..len], None);
            }
            self.buffers.release(buffer);
            return Ok(());
        };
        if self.gate.as_mut().is_some_and(|gate| !gate.admits(*peer, len)) {
            return Err(buffer);
        }
        let bytes = &mut self.buffers.bytes(&buffer)[..len];
        bytes[..PREFIX]
            .copy_from_slice(Prefix { id: stream.peer_id.0.into(), sequence: stream.sent.into() }.as_bytes());
        let outcome = if tail.is_none() && len <= self.inject && self.ledger.allows_inject(stream.injected) {
            match endpoint.inject(bytes, *peer) {
                Ok(()) => {
                    (stream.injected, stream.unconfirmed) = (stream.injected + 1, stream.unconfirmed + 1);
                    self.ledger.add_injected();
                    self.buffers.release(buffer);
                    Ok(())
                }
                Err(code) => Err((buffer, code)),
            }
        } else {
            self.buffers.send(buffer, len, tail, (endpoint, *peer), Receipt(stream.id, stream.injected)).map(|()| {
                self.ledger.add_reported();
                stream.injected = 0;
                stream.under_way += 1;
                self.under_way += 1;
            })
        };
        match outcome {
            Ok(()) => {
                (stream.sent, self.had_traffic) = (stream.sent + 1, true);
                if std::mem::take(&mut stream.refused) {
                    self.unblocked.push(index as u32);
                }
            }
            Err((buffer, Code::AGAIN)) => return Err(buffer),
            Err((buffer, code)) => {
                let id = stream.id;
                self.buffers.release(buffer);
                self.fail_with(id, code);
            }
        }
        Ok(())
    }

    pub(in crate::link::fabric) fn flush_all(&mut self) {
        if self.held.is_empty() {
            return;
        }
        let mut held = std::mem::take(&mut self.held);
        let rotates = held.len() > 1;
        held.retain(|&index| {
            let index = index as usize;
            self.table.get(index).is_some_and(|stream| stream.listed) && {
                let refused = !self.flush(index);
                let stream = &mut self.table[index];
                stream.listed = refused;
                stream.rotating_in = if rotates && stream.frames > 1 { self.spell } else { 0 };
                refused
            }
        });
        self.held = held;
        // The time that this took is no gap in the burst.
        self.last_send = Instant::now();
        self.held_since = self.last_send;
    }

    pub(super) fn sent(&mut self, Receipt(id, injected): Receipt, outcome: Outcome, sink: &mut dyn Sink) {
        self.unblocked.extend(self.starved.pop_front());
        let Some(stream) = self.find(id) else { return };
        stream.under_way -= 1;
        stream.unconfirmed -= injected;
        match outcome {
            Ok(()) => _ = stream.unblock(sink),
            Err(code) => self.fail_with(id, code),
        }
        self.under_way -= 1;
        self.ledger.refund(1);
        self.ledger.confirm_injected(injected);
    }
}
