//! The bytes of each version, which other builds rely on, and the choice of a version.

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
fn hello_welcome_and_message_have_the_bytes_of_version_1() {
    let mut pair =
        pair_with(|side, settings| (settings.max_message, settings.versions) = ([0x4000, 0x1234][side], (1, 1)));
    let id = pair.connect(0, b"hi", Attribute::ReliableUnordered, 0).unwrap();
    let hello = [
        &[0x03, 0xa0, 0x01, 0, 0, 0, 0, 0][..], // kind 3, 26 bytes, ack 0
        b"FBCI",
        &[1, 0, 1, 0],    // oldest and newest version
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
        &[0x04, 0xa0, 0, 0, 0, 0, 0, 0][..], // kind 4, 10 bytes, ack 0
        &[1, 0],                             // version
        &[0x34, 0x12, 0, 0],                 // largest message
        &[0, 0, 4, 0],                       // window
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

#[test]
fn version_2_puts_its_features_in_the_place_of_the_handshakes_acks() {
    let mut pair = pair();
    pair.connect(0, b"", Attribute::ReliableOrdered, 0).unwrap();
    assert_eq!(wire(&pair, 1)[4..16], *b"\x0f\0\0\0FBCI\x01\0\x02\0");
    pair.settle();
    events(&mut pair, 1);
    assert_eq!(wire(&pair, 0)[4..10], [15, 0, 0, 0, 2, 0]);
}

fn connect_with_versions(versions: [(u16, u16); 2]) -> Pair {
    let mut pair = pair_with(|side, settings| settings.versions = versions[side]);
    pair.connect(0, b"", Attribute::ReliableOrdered, 0).unwrap();
    pair.settle();
    pair
}

#[test]
fn overlapping_ranges_agree_on_the_newest_common_version() {
    for (versions, common) in
        [([(1, 3), (2, 5)], 3), ([(2, 5), (1, 3)], 3), ([(1, 9), (4, 4)], 4), ([(1, 2), (2, 3)], 2)]
    {
        let mut pair = connect_with_versions(versions);
        assert_eq!(events(&mut pair, 1), [Seen::Request, Seen::Accept(Ok(()))]);
        pair.settle();
        assert_eq!(events(&mut pair, 0), [Seen::Connect(Ok(()))]);
        assert_eq!(pair.sides.each_ref().map(|side| side.core.conns[0].life.version), [common; 2]);
    }
}

#[test]
fn a_refusal_names_both_ranges_and_never_reaches_the_listening_program() {
    for [ours, theirs] in [[(1, 2), (3, 4)], [(3, 4), (1, 2)]] {
        let mut pair = connect_with_versions([ours, theirs]);
        let error = Error::Incompatible { ours: ours.0..=ours.1, theirs: theirs.0..=theirs.1 };
        assert!(["1..=2", "3..=4"].iter().all(|range| error.to_string().contains(range)), "{error}");
        assert_eq!(events(&mut pair, 0), [Seen::Connect(Err(error))]);
        assert_eq!(events(&mut pair, 1), []);
        pair.assert_empty();
    }
}

#[test]
fn a_welcome_with_a_version_never_offered_fails_the_connect() {
    let mut pair = connect_with_versions([(1, 1), (1, 1)]);
    events(&mut pair, 1);
    pair.inbox(0, 0, |inbox| inbox[0].1[0] = 2);
    pair.settle();
    let [Seen::Connect(Err(error))] = &events(&mut pair, 0)[..] else { panic!("the connect did not fail") };
    assert!(error.to_string().contains("a version that we never offered"), "{error}");
}

#[test]
fn a_bad_frame_closes_only_its_own_connection() {
    // An ack of nothing, a second HELLO, a message over the limit, a short WRITE, a GRANT that nobody asked for.
    for (kind, len, ack) in [(2, 0, 1), (3, 30, 0), (1, 16_385, 0), (8, 55, 0), (13, 65, 0)] {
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
