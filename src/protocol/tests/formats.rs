//! The bytes of the protocol, which other builds rely on, and the refusal of other versions.

use std::time::Duration;

use super::{Seen, events, pair, pair_with};
use crate::error::{DisconnectReason, Error};
use crate::link::Header;
use crate::memory::Access;
use crate::protocol::{Attribute, RemoteHandle, Report};
use crate::testing::sim::Pair;

/// The frames on their way to a side, as a link would write them.
fn wire(pair: &Pair, side: usize) -> Vec<u8> {
    pair.inbox(0, side, |inbox| {
        inbox.iter().flat_map(|(head, body)| [&head.0.to_le_bytes(), &body[..]].concat()).collect()
    })
}

#[test]
fn a_handle_has_the_bytes_of_version_1() {
    let mut pair = pair();
    let _first = pair.buffer(0, 1, Access::Read, true);
    let handle = pair.buffer(0, 0x1_0203, Access::Read, false).handle;
    let golden = [
        &[1, 1, 0, 0][..],                                 // version, allocated, reserved
        &[1, 0, 0, 0],                                     // slot
        &[0xfd, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff], // secret
        &[3, 2, 1, 0, 0, 0, 0, 0],                         // length
        &[2, 0, 0, 0, 0, 0, 0, 0],                         // key
    ]
    .concat();
    assert_eq!(handle.to_bytes()[..], golden);
    assert_eq!(RemoteHandle::from_bytes(&golden), Ok(handle));
    assert_eq!(handle.region_len(), 0x1_0203);
}

#[test]
fn hello_welcome_and_message_have_the_bytes_of_version_3() {
    let mut pair = pair_with(|side, settings| settings.max_send_size = [0x4000, 0x1234][side]);
    let id = pair.connect(0, b"hi", Attribute::ReliableUnordered, 0).unwrap();
    let hello = [
        &[0x03, 0xe0, 0x01, 0, 0, 0, 0, 0][..], // kind 3, 30 bytes, ack 0
        b"FBCI",
        &[3, 0, 3, 0],    // oldest and newest version
        &[0, 0, 0, 0],    // features
        &[0, 0x40, 0, 0], // largest message
        &[0, 0, 4, 0],    // window
        &[1, 6],          // attribute, length of the URI
        b"sm://0hi",
    ];
    assert_eq!(wire(&pair, 1), hello.concat());

    pair.settle();
    let theirs = pair.request(1);
    pair.sides[1].accept(theirs, 0);
    let welcome = [
        &[0x04, 0x40, 0x01, 0, 0, 0, 0, 0][..], // kind 4, 20 bytes, ack 0
        b"FBCI",
        &[3, 0, 3, 0],       // oldest and newest version
        &[0, 0, 0, 0],       // features
        &[0x34, 0x12, 0, 0], // largest message
        &[0, 0, 4, 0],       // window
    ];
    assert_eq!(wire(&pair, 0), welcome.concat());

    pair.settle();
    pair.send(0, id, b"ping", Report::event(0)).unwrap();
    assert_eq!(wire(&pair, 1), b"\x01\x40\0\0\0\0\0\0ping");
    pair.settle();
    // The ack is the 4 bytes of "ping" and the 128 that every message costs.
    pair.send(1, theirs, b"pong!", Report::event(0)).unwrap();
    assert_eq!(wire(&pair, 0), b"\x01\x50\0\0\x84\0\0\0pong!");
}

/// Side 0 has sent its `HELLO`, in which `change` has been made.
fn connect_with(change: impl FnOnce(&mut [u8])) -> Pair {
    let mut pair = pair();
    pair.connect(0, b"", Attribute::ReliableOrdered, 0).unwrap();
    pair.inbox(0, 1, |inbox| change(&mut inbox[0].1));
    pair
}

#[test]
fn a_peer_that_also_speaks_later_versions_or_has_unknown_features_connects() {
    let mut pair = connect_with(|hello| (hello[6], hello[8]) = (9, 0xff));
    pair.settle();
    assert_eq!(events(&mut pair, 1), [Seen::Request, Seen::Accept(Ok(()))]);
    pair.settle();
    assert_eq!(events(&mut pair, 0), [Seen::Connect(Ok(()))]);
}

#[test]
fn a_client_of_other_versions_is_told_ours_and_never_reaches_the_listening_program() {
    for (oldest, newest) in [(1, 2), (4, 5)] {
        let mut pair = connect_with(|hello| (hello[4], hello[6]) = (oldest, newest));
        pair.wait(1, Duration::ZERO);
        assert_eq!(wire(&pair, 0), b"\x15\x80\0\0\0\0\0\0FBCI\x03\0\x03\0");
        assert_eq!(events(&mut pair, 1), []);
    }
}

#[test]
fn any_answer_of_other_versions_fails_the_connect_and_names_both_ranges() {
    for (kind, theirs) in [(0x15, 1..=2), (0x35, 1..=2), (0x15, 4..=5), (4, 4..=4)] {
        let mut pair = connect_with(|_| ());
        let versions = [*b"FB", *b"CI", u16::to_le_bytes(*theirs.start()), theirs.end().to_le_bytes()].concat();
        pair.inbox(0, 0, |inbox| inbox.push_back((Header::new(kind, 0, 8, 0), versions)));
        pair.wait(0, Duration::ZERO);
        assert_eq!(events(&mut pair, 0), [Seen::Connect(Err(Error::Incompatible { ours: 3..=3, theirs }))]);
    }
}

#[test]
fn a_bad_frame_closes_only_its_own_connection() {
    // An ack of nothing, a second HELLO, a message over the limit, a short WRITE, a GRANT that nobody asked for.
    for (kind, len, ack) in [(2, 0, 1), (3, 30, 0), (1, 16_385, 0), (8, 47, 0), (13, 65, 0)] {
        let mut pair = pair();
        pair.open(Attribute::ReliableOrdered);
        let [other, _] = pair.open(Attribute::ReliableOrdered);
        pair.inbox(0, 1, |inbox| inbox.push_back((Header::new(kind, 0, len, ack), vec![0; len])));
        pair.settle();
        pair.send(0, other, b"still here", Report::event(0)).unwrap();
        pair.settle();
        let expected = [Seen::Disconnected(DisconnectReason::Protocol), Seen::Recv(b"still here".into())];
        assert_eq!(events(&mut pair, 1), expected, "kind {kind}");
    }
}
