//! The contract as a model: it makes both programs' calls, and checks every event and byte against them.

use std::time::Duration;

use crate::error::{DisconnectReason, Error, RmaFault};
use crate::memory::{Access, Direction, Memory};
use crate::protocol::timers::ACK_DELAY;
use crate::protocol::{
    Attribute, ConnId, ConnectionEvent, EndpointEvent, InboxItem, MAX_SHORT_MESSAGE, NextEvent, Protocol, RemoteHandle,
    Report, RmaRequest, WhenFull,
};
use crate::testing::sim::{Buffer, Pair, backwards};

const REGION: usize = 24 << 10;
/// Each side's regions: the access, and whether the memory is borrowed.
const REGIONS: [(Access, bool); 4] =
    [(Access::ReadWrite, true), (Access::ReadWrite, false), (Access::ReadWrite, true), (Access::Read, false)];

/// One thing that a program does, or that happens to it. A lane is a connection, numbered as its channel is.
#[derive(Clone, Debug)]
pub(super) enum Call {
    Send {
        lane: usize,
        len: usize,
        outcome: Outcome,
    },
    Rma {
        lane: usize,
        rma: Transfer,
        outcome: Outcome,
    },
    Pause {
        lane: usize,
        paused: bool,
    },
    Reader {
        lane: usize,
        present: bool,
    },
    Read {
        lane: usize,
        count: usize,
    },
    Limit {
        lane: usize,
        bytes: Option<usize>,
    },
    Deregister(usize),
    Connect {
        accept: bool,
    },
    Disconnect(usize),
    Take(usize),
    Progress,
    Tick,
    Settle,
    Cut(usize),
    /// The other side stands still for this long.
    Stall(Duration),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Outcome {
    Event,
    Silent,
    Ticket,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Transfer {
    pub(super) direction: Direction,
    pub(super) local: usize,
    pub(super) remote: usize,
    pub(super) len: usize,
    pub(super) piece_len: usize,
    pub(super) flaw: Option<Flaw>,
    pub(super) message: bool,
    pub(super) fence: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Flaw {
    Secret,
    Range,
}

struct Region {
    buffer: Buffer,
    /// Every RMA gets a range of its own, from here on.
    used: usize,
    registered: bool,
    /// What borrowed memory held at deregistration, when its owner took it for other things.
    last_content: Option<Vec<u8>>,
}

impl Region {
    fn get(&self, offset: usize, len: usize) -> Vec<u8> {
        self.last_content.as_ref().map_or_else(|| self.buffer.get(offset, len), |bytes| bytes[offset..][..len].into())
    }
}

/// An RMA's bytes, and the places in `Model::regions` between which they move.
struct Move {
    bytes: Vec<u8>,
    source: usize,
    target: usize,
    offset: usize,
    /// It must fail and change nothing.
    doomed: bool,
    /// If fenced: the earlier operations whose outcome the program did not know at the call.
    fence: Option<Vec<usize>>,
    /// An RMA behind a later fence had started while this one was not in place.
    overtaken: bool,
}

struct Op {
    outcome: Outcome,
    ticket: Option<(ConnId, crate::protocol::Ticket)>,
    message: Option<Vec<u8>>,
    rma: Option<Move>,
    /// The peer's operation whose message we had last received at the call.
    replies_to: Option<usize>,
    result: Option<Result<(), Error>>,
    delivered: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum State {
    #[default]
    Unopened,
    Open,
    Left,
    /// The reader has had the end, and other events are left.
    ReadOut,
    Ended,
}

#[derive(Default)]
struct End {
    id: Option<ConnId>,
    state: State,
    ops: Vec<Op>,
    last_completed: Option<usize>,
    last_received: Option<usize>,
    awaits_writable: bool,
    paused: bool,
    has_reader: bool,
}

#[derive(Default)]
struct Lane {
    ends: [End; 2],
    accept: bool,
    connecting: bool,
    /// The link broke, or a deadline may have passed.
    rough: bool,
}

pub(super) struct Model {
    pair: Pair,
    lanes: Vec<Lane>,
    regions: Vec<Region>,
    serial: u64,
}

impl Model {
    /// Opens two connections. The first one's positions begin at `start`.
    pub(super) fn new(mut pair: Pair, start: u32) -> Self {
        let open = |id| End { id: Some(id), state: State::Open, ..End::default() };
        let lanes = (0..2).map(|_| Lane { ends: pair.open(Attribute::ReliableOrdered).map(open), ..Lane::default() });
        let lanes = lanes.collect();
        for conn in pair.sides.each_mut().map(|side| &mut side.conns.table[0]) {
            conn.sender.start_at(start);
            conn.receiver.start_at(start);
        }
        let regions = (0..2 * REGIONS.len()).map(|at| {
            let (access, borrowed) = REGIONS[at / 2];
            let buffer = pair.buffer(at % 2, REGION, access, borrowed);
            Region { buffer, used: 0, registered: true, last_content: None }
        });
        Self { regions: regions.collect(), pair, lanes, serial: 0 }
    }

    pub(super) fn call(&mut self, side: usize, call: Call) {
        let lanes = self.lanes.len();
        self.serial += 1;
        match call {
            Call::Send { lane, len, outcome } => {
                let mut message = vec![self.serial as u8; len];
                message.iter_mut().zip((!self.serial).to_le_bytes()).for_each(|(byte, mark)| *byte = mark);
                let (front, back) = message.split_at(if len % 2 == 0 { len } else { len / 3 });
                let start = |protocol: &mut Protocol, id, report| match len {
                    ..=MAX_SHORT_MESSAGE => protocol.send(id, &[front, back], report, WhenFull::WritableEvent),
                    _ => protocol.send_long(
                        id,
                        &Memory::keeping(message.clone().into()),
                        report,
                        WhenFull::WritableEvent,
                    ),
                };
                self.start(side, lane % lanes, outcome, Some(message.clone()), None, start);
            }
            Call::Rma { lane, rma, outcome } => self.rma(side, lane % lanes, rma, outcome),
            Call::Pause { lane, paused } => self.if_open(side, lane, |protocol, id, end| {
                protocol.set_paused(id, paused);
                end.paused = paused;
            }),
            Call::Reader { lane, present } => self.if_open(side, lane, |protocol, id, end| {
                match present {
                    true => assert_eq!(protocol.add_inbox(id).is_err(), end.has_reader),
                    false => protocol.remove_inbox(id),
                }
                end.has_reader = present;
            }),
            Call::Read { lane, count } => _ = (0..count).all(|_| self.read(side, lane % lanes)),
            Call::Limit { lane, bytes } => {
                self.if_open(side, lane, |protocol, id, _| protocol.set_queue_limit(id, bytes).unwrap());
            }
            Call::Deregister(region) => self.deregister(2 * region + side),
            Call::Connect { accept } => {
                if self.pair.connect(side, &[lanes as u8], Attribute::ReliableOrdered, lanes as u64).is_ok() {
                    self.lanes.push(Lane { accept, connecting: true, ..Lane::default() });
                }
            }
            Call::Disconnect(lane) => {
                if let End { id: Some(id), state: state @ State::Open, .. } = &mut self.lanes[lane % lanes].ends[side] {
                    self.pair.sides[side].disconnect(*id);
                    *state = State::Left;
                }
            }
            Call::Take(count) => _ = (0..count).all(|_| self.take(side)),
            Call::Progress => _ = self.pair.sides[side].progress(crate::link::PollHint::Anything),
            Call::Tick => _ = self.pair.tick(side),
            Call::Settle => self.pair.settle(),
            Call::Cut(lane) => {
                self.pair.cut(lane % lanes);
                self.lanes[lane % lanes].rough = true;
            }
            Call::Stall(time) => {
                self.pair.wait(side, time);
                self.lanes.iter_mut().for_each(|lane| lane.rough = true);
            }
        }
        self.redeem();
        self.watch_fences();
    }

    fn if_open(&mut self, side: usize, lane: usize, call: impl FnOnce(&mut Protocol, ConnId, &mut End)) {
        let lane = lane % self.lanes.len();
        if let end @ &mut End { id: Some(id), state: State::Open, .. } = &mut self.lanes[lane].ends[side] {
            call(&mut self.pair.sides[side], id, end);
        }
    }

    /// Has a connection's reader take and check one thing, if there is a reader and a thing.
    fn read(&mut self, side: usize, lane: usize) -> bool {
        let (lane, protocol) = (&mut self.lanes[lane], &mut self.pair.sides[side]);
        let End { id: Some(id), state: State::Open, has_reader: true, .. } = lane.ends[side] else { return false };
        match protocol.read_inbox(id) {
            None => return false,
            Some(InboxItem::Message(message)) => lane.receive(side, message.bytes(), &self.regions),
            Some(InboxItem::End(reason)) => {
                lane.check_end(side, reason.expect("we did not disconnect"));
                lane.ends[side].state = if protocol.is_wanted(id) { State::ReadOut } else { State::Ended };
            }
        }
        true
    }

    fn start(
        &mut self,
        side: usize,
        lane: usize,
        outcome: Outcome,
        message: Option<Vec<u8>>,
        rma: Option<Move>,
        start: impl FnOnce(&mut Protocol, ConnId, Report) -> Result<(), Error>,
    ) {
        let Lane { ends, rough, .. } = &mut self.lanes[lane];
        let may_end = *rough || ends.iter().any(|end| end.state == State::Left);
        let (end, protocol) = (&mut ends[side], &mut self.pair.sides[side]);
        let (Some(id), context) = (end.id, end.ops.len() as u64) else { return };
        let started = match outcome {
            Outcome::Event => start(protocol, id, Report::event(context)).map(|()| None),
            Outcome::Silent => start(protocol, id, Report::silent(context)).map(|()| None),
            Outcome::Ticket => {
                let started = protocol
                    .with_ticket(crate::protocol::Holder::Caller, |protocol, report| start(protocol, id, report));
                started.map(|(key, ())| Some((id, key)))
            }
        };
        match started {
            Ok(ticket) => {
                assert_eq!(end.state, State::Open, "a closed connection took an operation");
                let replies_to = end.last_received;
                end.ops.push(Op { outcome, ticket, message, rma, replies_to, result: None, delivered: false });
            }
            Err(Error::Full) => end.awaits_writable = true,
            Err(error) => assert!(error == Error::Disconnected && may_end, "{error}"),
        }
        // The call may have made progress, and a ticket's outcome counts as known once it is there.
        self.redeem();
        if let Some((Op { rma: Some(Move { fence: Some(unknown), .. }), .. }, earlier)) =
            self.lanes[lane].ends[side].ops.split_last_mut().filter(|(_, earlier)| earlier.len() as u64 == context)
        {
            unknown.extend((0..earlier.len()).filter(|&at| earlier[at].result.is_none()));
        }
    }

    fn rma(&mut self, side: usize, lane: usize, rma: Transfer, outcome: Outcome) {
        let Transfer { direction, len, fence, .. } = rma;
        let destinations = [2 * rma.local + side, 2 * rma.remote + 1 - side];
        let [local, remote] = destinations.map(|at| &self.regions[at]);
        let offsets = [local.used, remote.used];
        if !local.registered || offsets.iter().any(|offset| offset + len > REGION) {
            return;
        }
        let (memory, mut handle) = (local.buffer.memory.clone(), remote.buffer.handle.to_bytes());
        let allowed = remote.buffer.memory.access().allows(direction);
        let doomed = rma.flaw.is_some() || !allowed || remote.last_content.is_some();
        handle[31] ^= u8::from(matches!(rma.flaw, Some(Flaw::Secret)));
        let remote_offset = if let Some(Flaw::Range) = rma.flaw { REGION + 1 - len } else { offsets[1] };

        let from = usize::from(direction == Direction::Read);
        let bytes: Vec<u8> = (0..len).map(|at| 1 + ((at + self.serial as usize) % 199) as u8).collect();
        if self.regions[destinations[from]].last_content.is_none() {
            self.regions[destinations[from]].buffer.set(offsets[from], &bytes);
        }
        destinations.iter().for_each(|&at| self.regions[at].used += len);
        let message = rma.message.then(|| format!("completion {}", self.serial).into_bytes());
        let piece_len = if let Some(Flaw::Range) = rma.flaw { len } else { rma.piece_len };
        let request = RmaRequest {
            direction,
            local: &memory,
            ours: backwards(offsets[0] as u64, len as u64, piece_len),
            remote: RemoteHandle::from_bytes(&handle).unwrap(),
            theirs: backwards(remote_offset as u64, len as u64, piece_len),
            message: message.as_deref(),
            fence,
        };
        let (source, target, offset) = (destinations[from], destinations[1 - from], offsets[1 - from]);
        let moved = Move { bytes, source, target, offset, doomed, fence: fence.then(Vec::new), overtaken: false };
        self.start(side, lane, outcome, message.clone(), Some(moved), |side, id, report| {
            side.rma(id, &request, report, WhenFull::WritableEvent)
        });
    }

    fn deregister(&mut self, at: usize) {
        let region = &mut self.regions[at];
        if std::mem::take(&mut region.registered) {
            self.pair.sides[at % 2].deregister(region.buffer.handle);
            if region.buffer.memory.is_program_memory() {
                region.last_content = Some(region.buffer.get(0, REGION));
                region.buffer.set(0, &[0xee; REGION]);
            }
        }
    }

    fn redeem(&mut self) {
        for (side, end) in self.lanes.iter_mut().flat_map(|lane| lane.ends.iter_mut().enumerate()) {
            for op in &mut end.ops {
                if let Some(result) = op.ticket.and_then(|(id, key)| self.pair.sides[side].redeem(id, key)) {
                    op.ticket = None;
                    op.complete(result.map(drop), &self.regions);
                }
            }
        }
    }

    fn watch_fences(&mut self) {
        for end in self.lanes.iter_mut().flat_map(|lane| &mut lane.ends) {
            let (mut started, mut fenced_off) = (false, false);
            for rma in end.ops.iter_mut().rev().filter_map(|op| op.rma.as_mut()) {
                rma.overtaken |= fenced_off && !rma.is_in_place(&self.regions);
                started |= self.regions[rma.target].get(rma.offset, 1) != [0];
                fenced_off |= started && rma.fence.is_some();
            }
        }
    }

    /// Takes and checks one event, if there is one.
    fn take(&mut self, side: usize) -> bool {
        let Some(event) = self.pair.take(side) else { return false };
        match event {
            NextEvent::Endpoint(EndpointEvent::Request(request)) => match usize::from(request.payload.bytes()[0]) {
                lane if self.lanes[lane].accept => self.pair.sides[side].accept(request.id, lane as u64),
                _ => self.pair.sides[side].reject(request.id, b"no"),
            },
            NextEvent::Connection(id, ConnectionEvent::Connected, lane) => {
                self.lanes[lane as usize].open(side, true, Ok(id))
            }
            NextEvent::Connection(id, ConnectionEvent::Accepted, lane) => {
                self.lanes[lane as usize].open(side, false, Ok(id))
            }
            NextEvent::Endpoint(EndpointEvent::ConnectFailed(lane, error)) => {
                self.lanes[lane as usize].open(side, true, Err(*error))
            }
            NextEvent::Endpoint(EndpointEvent::AcceptFailed(lane)) => {
                self.lanes[lane as usize].open(side, false, Err(Error::Disconnected));
            }
            NextEvent::Endpoint(_) => panic!("an event that nothing asked for"),
            NextEvent::Recv(id, _) | NextEvent::Connection(id, ..) => {
                let lane = self.lanes.iter_mut().find(|lane| lane.ends[side].id == Some(id));
                lane.expect("an event before Connect or Accept").take(side, event, &self.regions);
            }
        }
        true
    }

    /// Runs both programs, with the clock stopped, until there are no more events.
    fn drain(&mut self) {
        loop {
            self.pair.settle();
            self.pair.now += ACK_DELAY;
            self.pair.settle();
            self.redeem();
            let lanes = self.lanes.len();
            let mut take = |side| self.take(side) || (0..lanes).any(|lane| self.read(side, lane));
            if (0..2).map(|side| (0..).take_while(|_| take(side)).count()).sum::<usize>() == 0 {
                break;
            }
        }
    }

    /// Lets everything finish, and checks that it did and that nothing is left.
    pub(super) fn finish(mut self) {
        self.drain();
        for lane in 0..self.lanes.len() {
            (0..2).for_each(|side| self.call(side, Call::Pause { lane, paused: false }));
        }
        self.drain();
        for lane in &self.lanes {
            assert!(!lane.connecting, "a connect never completed");
            (0..2).for_each(|side| lane.check_finished(side, &self.regions));
        }
        for side in &self.pair.sides {
            let counters = side.counters();
            assert_eq!((counters.queued_operations, counters.queued_bytes), (0, 0));
        }
        (0..self.lanes.len()).for_each(|lane| self.call(lane % 2, Call::Disconnect(lane)));
        self.drain();
        self.pair.assert_empty();
        (0..self.regions.len()).for_each(|at| self.deregister(at));
        assert_eq!(self.pair.registered(), 0, "the link still holds a region");
        for Region { buffer, used, last_content, .. } in &self.regions {
            match last_content {
                Some(_) => assert!(buffer.get(0, REGION) == [0xee; REGION], "a write after deregistration"),
                None => assert!(buffer.get(*used, REGION - used) == vec![0; REGION - used], "a stray write"),
            }
        }
    }
}

impl Move {
    fn is_in_place(&self, regions: &[Region]) -> bool {
        regions[self.target].get(self.offset, self.bytes.len()) == self.bytes
    }
}

impl Op {
    fn complete(&mut self, result: Result<(), Error>, regions: &[Region]) {
        let in_place = self.rma.as_ref().is_none_or(|rma| rma.is_in_place(regions));
        assert!(in_place || result.is_err(), "an RMA succeeded before its bytes were in place");
        assert_eq!(self.result.replace(result), None, "a second completion");
    }

    fn failed_its_checks(&self) -> bool {
        matches!(self.result, Some(Err(Error::Rma(_))))
    }
}

impl Lane {
    fn open(&mut self, side: usize, by_connect: bool, outcome: Result<ConnId, Error>) {
        assert_eq!(self.ends[side].state, State::Unopened, "a second Connect or Accept");
        self.connecting &= !by_connect;
        match &outcome {
            Ok(_) => assert!(self.accept),
            Err(Error::Rejected { reason }) => assert!(!self.accept && reason == b"no"),
            Err(error) => assert!(self.rough, "{error}"),
        }
        let state = if outcome.is_ok() { State::Open } else { State::Ended };
        self.ends[side] = End { id: outcome.ok(), state, ..End::default() };
    }

    fn take(&mut self, side: usize, event: NextEvent, regions: &[Region]) {
        let ours = &mut self.ends[side];
        assert!(matches!(ours.state, State::Open | State::ReadOut), "an event after the end");
        match event {
            NextEvent::Connection(_, notice @ (ConnectionEvent::Sent | ConnectionEvent::SendFailed(_)), context) => {
                let fault = if let ConnectionEvent::SendFailed(fault) = notice { Some(fault) } else { None };
                let at = context as usize;
                assert!(ours.last_completed.replace(at) < Some(at), "Send events out of order");
                let op = &mut ours.ops[at];
                assert!(op.outcome == Outcome::Event || op.outcome == Outcome::Silent && fault.is_some());
                op.complete(fault.map_or(Ok(()), |fault| Err(fault.into())), regions);
            }
            NextEvent::Recv(_, payload) => {
                assert!(!ours.has_reader, "a message slipped past the reader");
                self.receive(side, payload.bytes(), regions);
            }
            NextEvent::Connection(_, ConnectionEvent::Writable, _) => {
                assert!(std::mem::take(&mut ours.awaits_writable), "Writable without a Full since the last");
            }
            NextEvent::Connection(_, ConnectionEvent::Disconnected(reason), _) => {
                assert!(!ours.has_reader, "the end slipped past the reader");
                ours.state = State::Ended;
                self.check_end(side, reason);
            }
            NextEvent::Connection(_, ConnectionEvent::Finished, _) => {
                assert_eq!(std::mem::replace(&mut ours.state, State::Ended), State::ReadOut);
            }
            NextEvent::Connection(_, ConnectionEvent::KeepaliveTimedOut, _) => assert!(self.rough),
            _ => panic!("an event that nothing asked for"),
        }
    }

    fn receive(&mut self, side: usize, message: &[u8], regions: &[Region]) {
        let [ours, theirs] = self.ends.get_disjoint_mut([side, 1 - side]).unwrap();
        assert!(!ours.paused, "a message of a paused connection");
        // Only a completion message may be missing.
        let mut next = theirs.ops.iter_mut().enumerate().skip(ours.last_received.map_or(0, |at| at + 1));
        let is_it = |op: &Op| op.message.as_deref() == Some(message);
        let (at, op) = next.find(|(_, op)| op.rma.is_none() || is_it(op)).expect("a message never sent");
        assert!(is_it(op), "a message is lost, damaged or out of order");
        assert!(op.rma.as_ref().is_none_or(|rma| rma.is_in_place(regions)), "a completion message came early");
        // A reader's messages are in no order with the events.
        if let Some(cause) = op.replies_to.filter(|_| !ours.has_reader).map(|at| &ours.ops[at]) {
            assert!(cause.result.is_some() || cause.outcome == Outcome::Silent, "a reply before the Send");
        }
        (op.delivered, ours.last_received) = (true, Some(at));
    }

    fn check_end(&self, side: usize, reason: DisconnectReason) {
        let theirs = &self.ends[1 - side];
        assert_ne!(reason, DisconnectReason::Protocol);
        assert!(self.rough || reason == DisconnectReason::Closed, "{reason}");
        if reason == DisconnectReason::Closed {
            assert_eq!(theirs.state, State::Left);
            assert!(theirs.ops.iter().all(|op| op.delivered || op.rma.is_some()), "Closed, with a message missing");
        }
    }

    fn check_finished(&self, side: usize, regions: &[Region]) {
        let (ours, theirs) = (&self.ends[side], &self.ends[1 - side]);
        assert!(ours.state != State::Open || theirs.state == State::Open, "the peer's end went unnoticed");
        assert!(ours.state != State::Open || !ours.awaits_writable, "Full without Writable");
        let (left, peer_left) = (ours.state == State::Left, theirs.state == State::Left);
        let calm = !self.rough && !peer_left;
        let mut earlier_flaw = false;
        for (at, op) in ours.ops.iter().enumerate() {
            let unreported = op.outcome == Outcome::Silent || left && op.outcome == Outcome::Event;
            assert!(op.result.is_some() || unreported, "operation {at} never completed");
            let succeeded = op.result.as_ref().map_or(!left, Result::is_ok);
            let mut may_fail = false;
            if let Some(rma) = &op.rma {
                let flawed = rma.doomed || !regions[rma.source].registered || !regions[rma.target].registered;
                let fenced_behind_flaw = rma.fence.is_some() && earlier_flaw;
                (may_fail, earlier_flaw) = (flawed || fenced_behind_flaw, earlier_flaw || flawed);
                let must_fail = rma.doomed || rma.fence.iter().flatten().any(|&at| ours.ops[at].failed_its_checks());
                let untouched = regions[rma.target].get(rma.offset, rma.bytes.len()).iter().all(|&byte| byte == 0);
                assert!(!must_fail || untouched && !succeeded, "RMA {at} should have failed and changed nothing");
                assert!(!(rma.overtaken && succeeded), "RMA {at} was overtaken across a fence");
                assert!(rma.is_in_place(regions) || !succeeded && (may_fail || !calm), "RMA {at} is lost");
                assert!(op.result != Some(Err(Error::Rma(RmaFault::Fenced))) || fenced_behind_flaw);
            }
            match &op.result {
                Some(Err(Error::Rma(fault))) => assert!(may_fail && !op.delivered, "RMA {at}: {fault}"),
                Some(Err(error)) => assert!(!calm && (self.rough || !op.delivered), "operation {at}: {error}"),
                _ => {}
            }
            let must_arrive = succeeded && !peer_left || calm && !may_fail;
            assert!(op.delivered || op.message.is_none() || !must_arrive, "message {at} is lost");
        }
    }
}
