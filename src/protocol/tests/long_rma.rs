//! An RMA that takes longer than the send timeout is not a stalled peer, and does not hold up the other direction.

use std::time::Duration;

use zerocopy::IntoBytes;

use super::{Seen, events};
use crate::error::{DisconnectReason, Error, RmaFault};
use crate::link::{Header, Sink};
use crate::memory::{Access, Direction};
use crate::protocol::wire::{Granted, RangeList, WireRange, flag, kind};
use crate::protocol::{Attribute, ConnId, Report, RmaMethod, RmaRequest};
use crate::testing::sim::{Buffer, DirectAccess, Nature, Pair};
use crate::uri::Transport;

const LEN: usize = 64 << 20;

fn start(pair: &mut Pair, side: usize, id: ConnId, direction: Direction, ends: [&Buffer; 2], len: usize, context: u64) {
    let (local, remote) = (&ends[side].memory, ends[1 - side].handle);
    let range = || crate::memory::Extents::one(0, len as u64);
    let request = RmaRequest { direction, local, ours: range(), remote, theirs: range(), message: None, fence: false };
    pair.rma(side, id, &request, Report::event(context)).unwrap();
}

fn open(reach: DirectAccess, len: usize) -> (Pair, [ConnId; 2], [Buffer; 2]) {
    let mut pair = Pair::new(Nature { reach, ..Nature::default() }, Default::default());
    let ids = pair.open(Attribute::ReliableOrdered);
    let buffers = [0, 1].map(|side| pair.buffer(side, len, Access::ReadWrite, false));
    (pair, ids, buffers)
}

/// Ticks both sides, a tenth of the send timeout apart, until `side` has events. Returns them and the rounds taken.
fn run_slowly(pair: &mut Pair, side: usize) -> (Vec<Seen>, usize) {
    for round in 0.. {
        pair.now += Duration::from_secs(3);
        let _ = (pair.tick(0), pair.tick(1));
        let seen = events(pair, side);
        if !seen.is_empty() {
            return (seen, round);
        }
    }
    unreachable!()
}

#[test]
fn a_direct_transfer_that_keeps_moving_never_times_out() {
    let (mut pair, ids, [ours, theirs]) = open(DirectAccess::InCall, 2 * LEN);
    start(&mut pair, 0, ids[0], Direction::Write, [&ours, &theirs], 2 * LEN, 1);
    let (seen, rounds) = run_slowly(&mut pair, 0);
    assert_eq!(seen, [Seen::Send(1, Ok(()))]);
    assert!(rounds > 10, "it must outlast the timeout to show anything");
}

#[test]
fn a_message_behind_the_peers_long_read_does_not_time_out() {
    let (mut pair, ids, [ours, theirs]) = open(DirectAccess::Frames, 16 << 20);
    start(&mut pair, 0, ids[0], Direction::Read, [&ours, &theirs], 16 << 20, 1);
    while pair.sides[1].conns.find(ids[1]).unwrap().0.receiver.response_numbers().is_empty() {
        let _ = (pair.tick(0), pair.tick(1));
    }
    pair.send(1, ids[1], b"waits its turn", Report::event(2)).unwrap();
    let (seen, rounds) = run_slowly(&mut pair, 1);
    assert_eq!(seen, [Seen::Send(2, Ok(()))]);
    assert!(rounds > 10, "it must outlast the timeout to show anything");
}

#[test]
fn a_short_read_is_served_during_a_long_write() {
    let (mut pair, ids, [ours, theirs]) = open(DirectAccess::Frames, LEN);
    start(&mut pair, 0, ids[0], Direction::Write, [&ours, &theirs], LEN, 1);
    start(&mut pair, 1, ids[1], Direction::Read, [&ours, &theirs], 1, 2);
    assert_eq!(run_slowly(&mut pair, 1).0, [Seen::Send(2, Ok(()))]);
    assert_eq!(events(&mut pair, 0), [], "the write is still under way");
}

#[test]
fn a_grant_for_another_handle_closes_the_connection() {
    let (mut pair, ids, [ours, theirs]) = open(DirectAccess::InCall, 8);
    start(&mut pair, 0, ids[0], Direction::Write, [&ours, &theirs], 8, 1);
    let granted = Granted { handle: ours.handle.0, words: Default::default(), access: 0 };
    let route = pair.sides[1].conns.find(ids[1]).unwrap().0.route;
    let header = Header::new(kind::GRANT, flag::KNOWN, size_of::<Granted>(), 0);
    assert!(pair.sides[1].links.send_now(route, header, &[granted.as_bytes().into()]));
    pair.wait(0, Duration::ZERO);
    pair.wait(0, Duration::ZERO);
    let expected = [Seen::Send(1, Err(Error::Disconnected)), Seen::Disconnected(DisconnectReason::Protocol)];
    assert_eq!(events(&mut pair, 0), expected);
}

#[test]
fn a_refused_write_completes_only_once_the_link_is_done_with_its_bytes() {
    let (mut pair, ids, [ours, theirs]) = open(DirectAccess::Frames, 20_000);
    pair.sides[1].deregister(theirs.handle);
    start(&mut pair, 0, ids[0], Direction::Write, [&ours, &theirs], 20_000, 1);
    let late = pair.inbox(0, 1, |inbox| inbox.split_off(1));
    pair.settle();
    assert_eq!((late.len(), events(&mut pair, 0)), (4, vec![]));
    pair.inbox(0, 1, |inbox| inbox.extend(late));
    pair.settle();
    assert_eq!(events(&mut pair, 0), [Seen::Send(1, Err(Error::Rma(RmaFault::Handle)))]);
}

#[test]
fn lists_whose_bytes_never_come_pile_up_no_refusals() {
    let (mut pair, ids, [unknown, _]) = open(DirectAccess::Frames, 8);
    let list = RangeList { handle: unknown.handle.0, op: 0.into(), least_len: 8.into() };
    let body = [list.as_bytes(), WireRange { offset: 0.into(), len: 8.into() }.as_bytes()].concat();
    let target = &mut pair.sides[1].conns;
    let ack = target.find(ids[1]).unwrap().0.sender.acked();
    for _ in 0..1000 {
        target.frame(ids[1].token(), Header::new(kind::WRITE, flag::FIRST, body.len(), ack), body[..].into());
    }
    assert_eq!(target.find(ids[1]).unwrap().0.receiver.response_numbers().count(), 0);
    assert_eq!(events(&mut pair, 1), [Seen::Disconnected(DisconnectReason::Protocol)]);
}

/// A socket asks where the next bytes belong before it reads, and the read may then bring nothing.
#[test]
fn asking_for_the_destinations_of_a_revoked_write_changes_nothing() {
    let (mut pair, ids, [ours, theirs]) = open(DirectAccess::Frames, LEN);
    start(&mut pair, 0, ids[0], Direction::Write, [&ours, &theirs], LEN, 1);
    pair.tick(1);
    let data = Header::new(kind::WRITE_DATA, 0, 1, 0);
    assert_eq!(pair.sides[1].conns.destinations(ids[1].token(), data, 1).len(), 1);
    pair.sides[1].deregister(theirs.handle);
    assert_eq!(pair.sides[1].conns.destinations(ids[1].token(), data, 1).len(), 0);
    pair.send(1, ids[1], b"meanwhile", Report::event(2)).unwrap();
    pair.settle();
    let refused = Seen::Send(1, Err(Error::Rma(RmaFault::Handle)));
    assert_eq!(events(&mut pair, 0), [Seen::Recv(b"meanwhile".into()), refused]);
}

#[test]
fn rmas_on_many_new_regions_share_the_round_trips_for_their_grants() {
    let mut pair =
        Pair::new(Nature { reach: DirectAccess::InCall, room: 1000, ..Nature::default() }, Default::default());
    let (ids, ours) = (pair.open(Attribute::ReliableOrdered), pair.buffer(0, 64, Access::Local, true));
    let regions: Vec<_> = (0..200).map(|_| pair.buffer(1, 64, Access::ReadWrite, true)).collect();
    let is_stale = |at: usize| at % 50 == 7;
    for (at, theirs) in regions.iter().enumerate() {
        if is_stale(at) {
            pair.sides[1].deregister(theirs.handle);
        }
        start(&mut pair, 0, ids[0], Direction::Read, [&ours, theirs], 64, at as u64);
    }
    let mut seen = Vec::new();
    for _round_trip in 0..20 {
        pair.wait(1, Duration::ZERO);
        pair.wait(0, Duration::ZERO);
        seen.extend(events(&mut pair, 0));
    }
    let result = |at| if is_stale(at) { Err(Error::Rma(RmaFault::Handle)) } else { Ok(()) };
    assert_eq!(seen, (0..200).map(|at| Seen::Send(at as u64, result(at))).collect::<Vec<_>>());
    assert_eq!(
        pair.sides[0].conns.find(ids[0]).unwrap().0.rma.initiator.latest_method(Transport::Verbs),
        Some(RmaMethod::Native)
    );
}
