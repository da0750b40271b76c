//! The key exchange: its bytes, and peers that replay it, skip it or leave it unfinished.

use std::time::Duration;

use super::{Seen, events, pair_with};
use crate::error::Error;
use crate::key::{Challenge, Key, Role};
use crate::link::Header;
use crate::protocol::{Attribute, Settings};
use crate::testing::sim::{Nature, Pair};

type Frame = (Header, Vec<u8>);

fn key() -> Key {
    Key::new(b"secret").unwrap()
}

/// Side 0 has just sent its first frame.
fn connecting() -> Pair {
    let mut pair = pair_with(|_, settings| settings.key = Some(key()));
    pair.connect(0, b"payload", Attribute::ReliableOrdered, 0).unwrap();
    pair
}

fn run(pair: &mut Pair, side: usize) {
    for _ in 0..100 {
        pair.tick(side);
    }
}

/// The frames of a whole handshake: the client's three, and the server's three.
fn recording() -> [Vec<Frame>; 2] {
    let (mut pair, mut sent) = (connecting(), [Vec::new(), Vec::new()]);
    for from in [0, 1, 0, 1, 0, 1] {
        sent[from].extend(pair.inbox(0, 1 - from, |inbox| inbox.clone()));
        run(&mut pair, 1 - from);
        if from == 0 {
            assert_eq!(events(&mut pair, 1).is_empty(), sent[0].len() < 3);
        }
    }
    assert_eq!(events(&mut pair, 0), [Seen::Connect(Ok(()))]);
    sent
}

#[test]
fn the_exchange_has_the_bytes_of_version_4() {
    let [client, server] = recording();
    let shapes = |frames: &[Frame]| frames.iter().map(|(head, _)| (head.kind(), head.flags())).collect::<Vec<_>>();
    assert_eq!((shapes(&client), shapes(&server)), (vec![(3, 1), (3, 2), (3, 0)], vec![(4, 1), (4, 2), (4, 0)]));
    assert!(client.iter().chain(&server).all(|(_, body)| body.starts_with(b"FBCI\x03\0\x03\0")));
    let nonce = |frames: &[Frame]| frames[0].1[8..].try_into().unwrap();
    let challenge = Challenge { client: nonce(&client), server: nonce(&server), binding: None };
    assert_eq!(client[1].1[8..], key().prove(Role::Client, &challenge));
    assert_eq!(server[1].1[8..], key().prove(Role::Server, &challenge));
    assert!(client[2].1.ends_with(b"payload"));
}

#[test]
fn a_server_raises_nothing_for_a_recorded_client_or_one_that_skips_a_step() {
    let [recorded, _] = recording();
    for steps in [&[0, 1, 2][..], &[0, 2], &[1, 2], &[2], &[0, 0, 1, 2]] {
        let mut pair = connecting();
        pair.inbox(0, 1, |inbox| *inbox = steps.iter().map(|&step| recorded[step].clone()).collect());
        run(&mut pair, 1);
        assert_eq!(events(&mut pair, 1), [], "{steps:?}");
        pair.wait(1, Duration::from_secs(3));
        run(&mut pair, 1);
        pair.sides[1].assert_empty();
    }
}

#[test]
fn a_client_keeps_its_payload_from_a_recorded_server_or_one_that_skips_a_step() {
    let [_, recorded] = recording();
    for steps in [&[0, 1, 2][..], &[0, 2], &[1, 2], &[2]] {
        let mut pair = connecting();
        for &step in steps {
            pair.inbox(0, 0, |inbox| inbox.push_back(recorded[step].clone()));
            run(&mut pair, 0);
            assert!(pair.inbox(0, 1, |inbox| inbox.iter().all(|(_, body)| !body.ends_with(b"payload"))));
        }
        let seen = events(&mut pair, 0);
        assert!(matches!(seen[..], [Seen::Connect(Err(Error::Authentication { .. }))]), "{steps:?}: {seen:?}");
    }
}

#[test]
fn a_client_that_falls_silent_is_dropped_after_five_seconds() {
    for says_its_nonce in [false, true] {
        let mut pair = connecting();
        pair.inbox(0, 1, |inbox| inbox.truncate(usize::from(says_its_nonce)));
        run(&mut pair, 1);
        pair.wait(1, Duration::from_millis(4900));
        assert_eq!((pair.sides[1].conns.table.iter().count(), pair.sides[1].conns.state.unanswered_requests), (1, 0));
        pair.wait(1, Duration::from_millis(200));
        pair.sides[1].assert_empty();
    }
}

#[test]
fn a_refused_client_that_stays_is_dropped_after_five_seconds_whatever_the_linger() {
    let [recorded, _] = recording();
    let of_version_4 = (recorded[0].0, [b"FBCI\x04\0\x04\0", &recorded[0].1[8..]].concat());
    for frames in [&recorded[..2], &recorded[2..], &[of_version_4]] {
        let settings = Settings { key: Some(key()), linger: Some(Duration::MAX), ..Settings::default() };
        // As on a network, where a close waits for the peer's.
        let mut pair = Pair::new(Nature { outlasts_close: false, ..Nature::default() }, [settings.clone(), settings]);
        pair.connect(0, b"", Attribute::ReliableOrdered, 0).unwrap();
        pair.inbox(0, 1, |inbox| *inbox = frames.iter().cloned().collect());
        run(&mut pair, 1);
        pair.wait(1, Duration::from_millis(5100));
        assert_eq!(pair.sides[1].conns.table.iter().count(), 0);
    }
}

#[test]
fn a_server_that_has_proved_nothing_cannot_give_the_program_a_reason() {
    let mut keyless = pair_with(|_, _| {});
    keyless.connect(0, b"", Attribute::ReliableOrdered, 0).unwrap();
    run(&mut keyless, 1);
    let request = keyless.request(1);
    keyless.sides[1].reject(request, b"moved to tcp://elsewhere:1");
    let rejection = keyless.inbox(0, 0, |inbox| inbox.clone());

    let mut pair = connecting();
    pair.inbox(0, 0, |inbox| *inbox = rejection);
    run(&mut pair, 0);
    let seen = events(&mut pair, 0);
    assert!(matches!(seen[..], [Seen::Connect(Err(Error::Authentication { .. }))]), "{seen:?}");
}

#[test]
fn a_proof_that_is_sent_back_to_its_maker_proves_nothing() {
    let ([_, recorded], mut pair) = (recording(), connecting());
    pair.inbox(0, 0, |inbox| inbox.push_back(recorded[0].clone()));
    run(&mut pair, 0);
    let (_, proof) = pair.inbox(0, 1, |inbox| inbox[1].clone());
    pair.inbox(0, 0, |inbox| inbox.push_back((recorded[1].0, proof)));
    run(&mut pair, 0);
    let seen = events(&mut pair, 0);
    assert!(matches!(seen[..], [Seen::Connect(Err(Error::Authentication { .. }))]), "{seen:?}");
}
