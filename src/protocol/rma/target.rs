//! What we do for the peer: its RMA on our regions, and the other frames that we owe it.

use zerocopy::IntoBytes;
use zerocopy::little_endian::U64;

use super::handle::RawHandle;
use crate::error::RmaFault;
use crate::link::{Header, Moved, Transfer};
use crate::memory::{Direction, Span};
use crate::protocol::hub::Hub;
use crate::protocol::names::Id;
use crate::protocol::outlet::{Outlet, Step};
use crate::protocol::rx::{OwedReply, Reply, Rx};
use crate::protocol::wire::{self, BadFrame, Fetch, Granted, Range, Tally, cost, flag, kind};

#[derive(Default)]
pub(in crate::protocol) struct Target {
    /// The peer's latest `WRITE` was refused.
    pub(in crate::protocol) write_refused: bool,
    /// The positions before and after the latest run of `WRITE` frames that each had more to follow.
    mid_write: (u32, u32),
    offered_fetch: bool,
    pub(in crate::protocol) served: u64,
    pub(in crate::protocol) refused: u64,
    /// The peer's number for the last RMA that was counted as refused. Several of its frames may be.
    last_refused: Option<U64>,
    /// Since the last tick the link has taken more of the answer to a read, which it goes on doing only for a live peer.
    pub(in crate::protocol) peer_took_data: bool,
}

impl Target {
    /// Takes a `WRITE`, `READ`, `FETCH` or `RESOLVE` frame of the connection `id`.
    pub(in crate::protocol) fn take_request(
        &mut self,
        hub: &Hub,
        rx: &mut Rx,
        id: Id,
        header: Header,
        body: Span<'_>,
    ) -> Result<(), BadFrame> {
        let reply = match header.kind() {
            kind::WRITE => self.take_write(hub, rx.received, header.flags(), body)?,
            kind::READ => Some(Reply::Read(wire::parse(body)?.0)),
            kind::FETCH => Some(Reply::Fetch(wire::parse(body)?.0)),
            _ => Some(Reply::Grant(wire::parse(body)?.0, id)),
        };
        reply.into_iter().for_each(|reply| rx.owe(reply));
        Ok(())
    }

    pub(in crate::protocol) fn add(&mut self, tally: Tally) {
        self.served = self.served.wrapping_add(tally.served.get().into());
        self.refused = self.refused.wrapping_add(tally.refused.get().into());
    }

    fn refuse(&mut self, op: U64, fault: RmaFault) -> Reply {
        let is_new = self.last_refused.replace(op) != Some(op);
        self.refused = self.refused.wrapping_add(u64::from(is_new && fault != RmaFault::Transfer));
        Reply::Refuse { op, fault }
    }

    fn count_served(&mut self, is_finished: bool) {
        self.served = self.served.wrapping_add(is_finished.into());
    }

    /// An ack of those would complete nothing. If the write has been cut short, the next tick sends one.
    pub(in crate::protocol) fn only_unfinished_writes_are_unacked(&self, rx: &Rx) -> bool {
        let (start, end) = self.mid_write;
        end == rx.received && (1..=end.wrapping_sub(start)).contains(&end.wrapping_sub(rx.ack_sent))
    }

    fn take_write(&mut self, hub: &Hub, position: u32, flags: u8, body: Span<'_>) -> Result<Option<Reply>, BadFrame> {
        let (Range { handle, offset, left, op }, data) = wire::parse(body)?;
        if data.len() as u64 > left.get() {
            return Err(BadFrame("more RMA data than its range holds"));
        }
        if (data.len() as u64) < left.get() {
            let start = if self.mid_write.1 == position { self.mid_write.0 } else { position };
            self.mid_write = (start, position.wrapping_add(cost(0)));
        }
        self.write_refused &= flags & flag::FIRST == 0;
        if self.write_refused {
            return Ok(None);
        }
        // Each frame is checked for all that remains, so a bad range changes nothing.
        let stored = hub
            .regions
            .check(&handle, Direction::Write, offset.get(), left.get())
            .and_then(|memory| memory.store(offset.get() as usize, data).then_some(()).ok_or(RmaFault::Handle));
        self.write_refused = stored.is_err();
        self.count_served(stored.is_ok() && data.len() as u64 == left.get());
        Ok(stored.err().map(|fault| self.refuse(op, fault)))
    }

    /// Does the next piece of the oldest reply.
    pub(in crate::protocol) fn advance_reply(&mut self, hub: &mut Hub, out: &mut Outlet<'_>) -> Step {
        // It is off the queue while its last frame goes, so that the frame acks it.
        let Some(OwedReply { position, mut reply }) = out.rx.replies.pop_front() else { return Step::Stalled };
        let finished = |sent: bool| Ok((if sent { Step::Advanced } else { Step::Stalled }, sent));
        let outcome = match &mut reply {
            Reply::Handshake(header, body) => finished(out.link.send(out.channel, *header, &[body[..].into()])),
            Reply::Frame { kind, flags, body } => finished(out.emit_unsequenced(*kind, *flags, body)),
            Reply::Refuse { op, fault } => {
                finished(out.emit_unsequenced(kind::ANSWER, wire::encode(&wire::FAULTS, Some(*fault)), op.as_bytes()))
            }
            Reply::Grant(handle, id) => finished(self.send_grant(hub, out, handle, *id)),
            Reply::Read(_) | Reply::Fetch(_) if *out.allowance == 0 => finished(false),
            Reply::Read(range) => self.serve_read(hub, out, position, range).map_err(|fault| (range.op, fault)),
            Reply::Fetch(fetch) => self.serve_fetch(hub, out, fetch).map_err(|fault| (fetch.range.op, fault)),
        };
        let (step, done) = outcome.unwrap_or_else(|(op, fault)| {
            reply = self.refuse(op, fault);
            (Step::Advanced, false)
        });
        if done {
            out.rx.replies_sent += 1;
        } else {
            out.rx.replies.push_front(OwedReply { position, reply });
        }
        step
    }

    fn serve_fetch(&mut self, hub: &Hub, out: &mut Outlet<'_>, fetch: &mut Fetch) -> Result<(Step, bool), RmaFault> {
        let range = &mut fetch.range;
        let local = hub.regions.check(&range.handle, Direction::Write, range.offset.get(), range.left.get())?;
        let len = fetch.len.get().min(range.left.get()) as usize;
        // Only a link that finishes a transfer within the call offers to fetch.
        if len == 0 || !self.offered_fetch {
            return Err(RmaFault::Transfer);
        }
        let transfer = Transfer {
            direction: Direction::Read,
            local,
            local_offset: range.offset.get() as usize,
            words: fetch.source.map(U64::get),
            remote_offset: fetch.source_offset.get(),
            len,
            tag: 0,
        };
        let Moved::Done(moved) = out.link.transfer(out.channel, transfer) else { return Err(RmaFault::Transfer) };
        range.offset += moved as u64;
        range.left -= moved as u64;
        fetch.len -= moved as u64;
        fetch.source_offset.set(fetch.source_offset.get().wrapping_add(moved as u64));
        self.count_served(range.left == 0);
        if fetch.len == 0 {
            out.rx.owe_signal(0);
        }
        out.spend(moved);
        Ok((Step::Advanced, fetch.len == 0))
    }

    fn send_grant(&mut self, hub: &mut Hub, out: &mut Outlet<'_>, handle: &RawHandle, id: Id) -> bool {
        let mut granted = Granted { handle: *handle, words: [U64::ZERO; 4], access: 0 };
        let mut flags = 0;
        if let Some(memory) = hub.regions.get(handle) {
            flags = flag::KNOWN;
            granted.access = wire::encode(&wire::ACCESSES, memory.access());
            if let Some(grant) = out.link.grant(out.channel, memory) {
                granted.words = grant.words.map(U64::new);
                flags |= flag::DIRECT;
                flags |= if grant.read_only { flag::READ_ONLY } else { 0 };
                flags |= if grant.fetches { flag::FETCHES } else { 0 };
                self.offered_fetch |= grant.fetches;
            }
            hub.regions.add_grantee(handle, id);
        }
        out.emit_unsequenced(kind::GRANT, flags, granted.as_bytes())
    }

    /// Sends the next piece of a read that came at `position`. Returns also whether that was the last.
    fn serve_read(
        &mut self,
        hub: &Hub,
        out: &mut Outlet<'_>,
        position: u32,
        range: &mut Range,
    ) -> Result<(Step, bool), RmaFault> {
        let memory = hub.regions.check(&range.handle, Direction::Read, range.offset.get(), range.left.get())?;
        let len = out.traits.chunk.min(range.left.get() as usize);
        // The link gets a copy. A frozen reader, on whom no timeout of ours runs, could otherwise keep the region alive.
        let data = memory.span(range.offset.get() as usize, len).ok_or(RmaFault::Handle)?;
        let last = len as u64 == range.left.get();
        if !last {
            out.rx.replies.push_front(OwedReply { position, reply: Reply::Read(*range) });
        }
        let sent = out.emit(kind::ANSWER, 0, &[range.op.as_bytes().into(), data], 0);
        if !last {
            out.rx.replies.pop_front();
        }
        if !sent {
            return Ok((Step::Stalled, false));
        }
        range.offset += len as u64;
        range.left -= len as u64;
        out.spend(len);
        self.peer_took_data = true;
        self.count_served(last);
        Ok((Step::Advanced, last))
    }
}
