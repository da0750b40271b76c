//! What we do for the peer: its RMA on our regions, and the other frames that we owe it.

use zerocopy::IntoBytes;
use zerocopy::little_endian::U64;

use super::Attribute;
use super::conn::Conn;
use super::handle::RawHandle;
use super::hub::Hub;
use super::send::{SLICE, Step};
use super::wire::{self, BadFrame, Fetch, Granted, Range, cost, flag, kind};
use crate::error::RmaFault;
use crate::link::{Direction, Header, Link, Moved, Span, Transfer};

/// Something owed to the peer. Until it is done, our acks stop at `position`.
pub(super) struct Duty {
    pub(super) position: u32,
    task: Task,
}

pub(super) enum Task {
    Frame { kind: u8, flags: u8, body: Vec<u8> },
    Refuse { op: U64, fault: RmaFault },
    Read(Range),
    Fetch(Fetch),
    Grant(RawHandle),
}

impl Duty {
    pub(super) fn is_handshake(&self) -> bool {
        matches!(self.task, Task::Frame { kind: kind::HELLO | kind::WELCOME | kind::REJECT, .. })
    }
}

impl Conn {
    pub(super) fn add_duty(&mut self, hub: &mut Hub, task: Task) {
        self.duties.push_back(Duty { position: self.received, task });
        self.mark_dirty(hub);
    }

    pub(super) fn take_request(&mut self, hub: &mut Hub, header: Header, body: Span<'_>) -> Result<(), BadFrame> {
        if self.peer.attribute == Attribute::Unreliable {
            return Err(BadFrame("RMA on an unreliable connection"));
        }
        let task = match header.kind() {
            kind::WRITE => self.take_write(hub, header.flags(), body)?,
            kind::READ => Some(Task::Read(wire::parse(body)?.0)),
            kind::FETCH => Some(Task::Fetch(wire::parse(body)?.0)),
            _ => Some(Task::Grant(wire::parse(body)?.0)),
        };
        if let Some(task) = task {
            self.add_duty(hub, task);
        }
        self.advance(hub, cost(0)).map(drop)
    }

    /// An ack of that would only cost the writer time. If the write has been cut short, the next tick sends one.
    pub(super) fn owes_only_part_of_a_write(&self) -> bool {
        let (start, end) = self.mid_write;
        end == self.received && end.wrapping_sub(self.ack_sent) <= end.wrapping_sub(start)
    }

    fn take_write(&mut self, hub: &mut Hub, flags: u8, body: Span<'_>) -> Result<Option<Task>, BadFrame> {
        let (Range { handle, offset, left, op }, data) = wire::parse(body)?;
        if data.len() as u64 > left.get() {
            return Err(BadFrame("more RMA data than its range holds"));
        }
        if (data.len() as u64) < left.get() {
            let start = if self.mid_write.1 == self.received { self.mid_write.0 } else { self.received };
            self.mid_write = (start, self.received.wrapping_add(cost(0)));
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
        Ok(stored.err().map(|fault| Task::Refuse { op, fault }))
    }

    /// Does the next piece of the oldest duty.
    pub(super) fn advance_duty(&mut self, hub: &mut Hub, link: &mut impl Link) -> Step {
        // It is off the queue while its last frame goes, so that the frame acks it.
        let Some(Duty { position, mut task }) = self.duties.pop_front() else { return Step::Stalled };
        let finished = |sent: bool| Ok((if sent { Step::Moved(0) } else { Step::Stalled }, sent));
        let outcome = match &mut task {
            Task::Frame { kind, flags, body } => finished(self.emit_plain(link, *kind, *flags, body)),
            Task::Refuse { op, fault } => {
                let code = wire::encode(&wire::FAULTS, Some(*fault));
                finished(self.emit_plain(link, kind::ANSWER, code, op.as_bytes()))
            }
            Task::Grant(handle) => finished(self.send_grant(hub, link, handle)),
            Task::Read(range) => self.serve_read(hub, link, position, range).map_err(|fault| (range.op, fault)),
            Task::Fetch(fetch) => self.serve_fetch(hub, link, fetch).map_err(|fault| (fetch.range.op, fault)),
        };
        let (step, done) = outcome.unwrap_or_else(|(op, fault)| {
            task = Task::Refuse { op, fault };
            (Step::Moved(0), false)
        });
        if done {
            self.duties_done += 1;
        } else {
            self.duties.push_front(Duty { position, task });
        }
        step
    }

    fn serve_read(
        &mut self,
        hub: &Hub,
        link: &mut impl Link,
        position: u32,
        range: &mut Range,
    ) -> Result<(Step, bool), RmaFault> {
        let memory = hub.regions.check(&range.handle, Direction::Read, range.offset.get(), range.left.get())?;
        let len = self.traits.chunk.min(range.left.get() as usize);
        // The link gets a copy. A frozen reader, on whom no timeout of ours runs, could otherwise keep the region alive.
        let data = memory.span(range.offset.get() as usize, len).ok_or(RmaFault::Handle)?;
        let last = len as u64 == range.left.get();
        if !last {
            self.duties.push_front(Duty { position, task: Task::Read(*range) });
        }
        let sent = self.emit(link, kind::ANSWER, 0, [range.op.as_bytes().into(), data], 0);
        if !last {
            self.duties.pop_front();
        }
        if !sent {
            return Ok((Step::Stalled, false));
        }
        range.offset += len as u64;
        range.left -= len as u64;
        Ok((Step::Moved(len), last))
    }

    fn serve_fetch(&mut self, hub: &Hub, link: &mut impl Link, fetch: &mut Fetch) -> Result<(Step, bool), RmaFault> {
        let range = &mut fetch.range;
        let local = hub.regions.check(&range.handle, Direction::Write, range.offset.get(), range.left.get())?;
        let len = fetch.len.get().min(range.left.get()).min(SLICE as u64) as usize;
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
        let Moved::Done(moved) = link.transfer(self.channel, transfer) else { return Err(RmaFault::Transfer) };
        range.offset += moved as u64;
        range.left -= moved as u64;
        fetch.len -= moved as u64;
        fetch.source_offset.set(fetch.source_offset.get().wrapping_add(moved as u64));
        if fetch.len == 0 {
            self.signal = self.signal.max(Some(0));
        }
        Ok((Step::Moved(moved), fetch.len == 0))
    }

    fn send_grant(&mut self, hub: &mut Hub, link: &mut impl Link, handle: &RawHandle) -> bool {
        let mut granted = Granted { handle: *handle, words: [U64::ZERO; 4], access: 0 };
        let mut flags = 0;
        if let Some(memory) = hub.regions.get(handle) {
            flags = flag::KNOWN;
            granted.access = wire::encode(&wire::ACCESSES, memory.access());
            if let Some(grant) = link.grant(self.channel, memory) {
                granted.words = grant.words.map(U64::new);
                flags |= flag::DIRECT;
                flags |= if grant.read_only { flag::READ_ONLY } else { 0 };
                flags |= if grant.fetches { flag::FETCHES } else { 0 };
                self.offered_fetch |= grant.fetches;
            }
            hub.regions.add_grantee(handle, self.id);
        }
        self.emit_plain(link, kind::GRANT, flags, granted.as_bytes())
    }
}
