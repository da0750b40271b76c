//! What a relay sees of an encrypted connection, and what comes of its damage.

use fabricci::Encryption;

use crate::assert_is;
use crate::common::*;
use crate::relay::{Damage, Relay, Side};
use crate::support::*;

const DAMAGES: [Damage; 5] = [Damage::FlipBit, Damage::Drop, Damage::Repeat, Damage::Shorten, Damage::Cut];

#[test]
fn a_relay_finds_no_plain_text_unless_encryption_is_off() {
    for encryption in [Encryption::WherePossible, Encryption::Required, Encryption::Off] {
        let (relay, builder) = (Relay::new(), keyed().encryption(encryption));
        let Pair { client, server, to_server, to_client } = &connect(builder.clone(), builder, |uri| relay.to(uri));
        for len in [30, 64 * KIB, 300 * KIB] {
            to_server.send_blocking(&marked(len)).unwrap();
            to_client.send_blocking(&server.received()).unwrap();
            assert!(client.received() == marked(len));
        }
        let theirs = Memory::new(server, Kind::Allocated, 300 * KIB, Access::ReadWrite);
        let ours = Memory::holding(client, Kind::Registered, &marked(300 * KIB), Access::Local);
        to_server.write(Rma::new(&ours, theirs.handle(), ours.len()), Completion::Blocking).unwrap();
        to_server.read(Rma::new(&ours, theirs.handle(), ours.len()), Completion::Blocking).unwrap();
        assert!(theirs.contents() == marked(300 * KIB) && ours.contents() == theirs.contents());

        let is_clear = encryption == Encryption::Off;
        assert_eq!([to_server.is_encrypted(), to_client.is_encrypted()], [!is_clear; 2]);
        assert_eq!([to_server.peer_identity(), to_client.peer_identity()], [None; 2]);
        let all = relay.state().recordings.concat();
        assert!(all.len() > MIB);
        assert_eq!(is_marked(&all), is_clear);
        assert_eq!(contains(&all, &theirs.handle().to_bytes()), is_clear);
        assert_eq!(contains(&all, client.uri().as_bytes()), is_clear);
    }
}

#[test]
fn a_damaged_record_ends_the_connection_and_no_wrong_message_is_delivered() {
    for (damage, len) in DAMAGES.into_iter().flat_map(|damage| [(damage, 5 * KIB), (damage, 100 * KIB)]) {
        let relay = Relay::new();
        let pair = connect(keyed(), keyed(), |uri| relay.to(uri));
        relay.state().damage = Some((Side::Client, 8, damage));
        let sent =
            (0..60).take_while(|&number| pair.to_server.send(&message(number, len), number).is_ok()).count() as u64;
        let mut received = 0;
        let reason = loop {
            match pair.server.event() {
                OwnedEvent::Recv { data, .. } => assert_eq!(number_of(&data), received, "{damage:?}"),
                OwnedEvent::Disconnected { reason, .. } => break reason,
                other => panic!("unexpected {other:?}"),
            }
            received += 1;
        };
        let (successes, their_reason) = pair.client.completions_then_end(sent);
        assert_eq!([reason, their_reason], [DisconnectReason::Lost; 2], "{damage:?}");
        assert!(successes <= received && received < sent, "{damage:?}: {successes}, {received} of {sent}");
    }
}

#[test]
fn a_damaged_record_fails_an_rma_and_none_of_its_bytes_is_written() {
    const GOOD_RECORDS: usize = 20;
    for (damage, side) in DAMAGES.into_iter().flat_map(|damage| [(damage, Side::Client), (damage, Side::Server)]) {
        let (relay, data) = (Relay::new(), pattern(1, MIB));
        let pair = connect(keyed(), keyed(), |uri| relay.to(uri));
        let (from, to) = if side == Side::Client { (&pair.client, &pair.server) } else { (&pair.server, &pair.client) };
        let source = Memory::holding(from, Kind::Allocated, &data, Access::ReadWrite);
        let target = Memory::new(to, Kind::Registered, MIB, Access::ReadWrite);
        relay.state().damage = Some((side, GOOD_RECORDS, damage));
        let outcome = match side {
            Side::Client => pair.to_server.write(Rma::new(&source, target.handle(), MIB), Completion::Blocking),
            Side::Server => pair.to_server.read(Rma::new(&target, source.handle(), MIB), Completion::Blocking),
        };
        assert_is!(outcome, Err(Error::Disconnected));
        assert_eq!([pair.client.disconnected(), pair.server.disconnected()], [DisconnectReason::Lost; 2]);

        let written = target.contents();
        let right = written.iter().zip(&data).take_while(|(written, sent)| written == sent).count();
        assert!(right <= (GOOD_RECORDS + 1) * 16 * KIB, "{damage:?}: {right} bytes");
        assert!(written[right..] == vec![0; MIB - right], "{damage:?}: a wrong byte follows the first {right}");
    }
}

#[test]
fn the_log_says_that_bytes_were_damaged() {
    alone(|_| {
        let (log, relay) = (Log::start(), Relay::new());
        let pair = connect(keyed(), keyed(), |uri| relay.to(uri));
        relay.state().damage = Some((Side::Client, 0, Damage::FlipBit));
        pair.to_server.send_blocking(&marked(2 * KIB)).unwrap_err();
        log.await_text("encrypted bytes were changed");
    });
}

#[test]
fn a_relay_that_changes_the_greetings_cannot_turn_encryption_off() {
    let server = keyed().bind(LOOPBACK).unwrap();
    // The last two are bits that mean nothing, which only the proofs can notice.
    for (flips, cause) in [
        ([1, 1], "the server has none"),
        ([0, 1], "the server has none"),
        ([16, 0], "keys differ"),
        ([0, 16], "keys differ"),
    ] {
        let relay = Relay::new();
        relay.state().greeting_flips = flips;
        assert_refused(keyed(), &relay.to(server.uri()), cause);
        assert!(!is_marked(&relay.state().recordings.concat()));
    }
    server.assert_quiet();
}

#[test]
fn transfers_both_ways_outlast_key_updates() {
    let (relay, data) = (Relay::new(), pattern(2, 8 * MIB));
    relay.state().stops_recording = true;
    let pair = connect(keyed().flows(1), keyed(), |uri| relay.to(uri));
    let source = Memory::holding(&pair.client, Kind::Allocated, &data, Access::Local);
    relay.state().key_updates = [0; 2];
    for _ in 0..17 {
        let theirs = Memory::new(&pair.server, Kind::Allocated, data.len(), Access::ReadWrite);
        let copy = Memory::new(&pair.client, Kind::Allocated, data.len(), Access::Local);
        pair.to_server.write(Rma::new(&source, theirs.handle(), data.len()), Completion::Blocking).unwrap();
        pair.to_server.read(Rma::new(&copy, theirs.handle(), data.len()), Completion::Blocking).unwrap();
        assert!(copy.contents() == data);
    }
    let updates = relay.state().key_updates;
    assert!(updates.iter().all(|&count| count >= 2), "{updates:?}");
}

#[test]
fn a_record_that_takes_longer_than_the_peer_timeout_is_no_silence() {
    let (relay, builder) = (Relay::new(), keyed().peer_timeout(Some(ms(600))));
    let pair = connect(builder.clone(), builder, |uri| relay.to(uri));
    relay.state().bytes_per_ms = Some(10);
    pair.to_server.send_blocking(&marked(15 * KIB)).unwrap();
    assert!(pair.server.received() == marked(15 * KIB));
}

/// Writes over a relay that caps each socket, until `is_done`.
pub fn write_until(pair: &Pair, relay: &Relay, is_done: impl Fn() -> bool) {
    relay.state().bytes_per_ms = Some(17 * KIB);
    let (start, source) =
        (Instant::now(), Memory::holding(&pair.client, Kind::Allocated, &marked(4 * MIB), Access::Local));
    while !is_done() {
        assert!(start.elapsed() < PATIENCE, "the further flows never came");
        let target = Memory::new(&pair.server, Kind::Allocated, source.len(), Access::ReadWrite);
        pair.to_server.write(Rma::new(&source, target.handle(), source.len()), Completion::Blocking).unwrap();
        assert!(target.contents() == source.contents());
    }
}

/// Checks that a connection opens further flows, and that they carry no plain text.
pub fn assert_further_flows_are_encrypted(pair: &Pair, relay: &Relay) {
    let busy_sockets = || relay.state().recordings.iter().filter(|bytes| bytes.len() > 100 * KIB).count();
    write_until(pair, relay, || busy_sockets() == 4);
    assert!(!relay.state().recordings.iter().any(|bytes| is_marked(&bytes[..bytes.len().min(MIB)])));
}

#[test]
fn further_flows_are_encrypted_too() {
    let relay = Relay::new();
    assert_further_flows_are_encrypted(&connect(keyed(), keyed(), |uri| relay.to(uri)), &relay);
}

#[cfg(feature = "tokio")]
#[tokio::test]
async fn a_byte_stream_is_encrypted_too() {
    use fabricci::stream::{Listener, Stream};
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    let (relay, listener) = (Relay::new(), Listener::from(keyed().bind(LOOPBACK).unwrap()));
    let (uri, mut received) = (relay.to(listener.uri()), Vec::new());
    let write = async {
        let mut stream = Stream::connect_from(keyed().bind(LOOPBACK).unwrap(), &uri).await.unwrap();
        stream.write_all(&marked(MIB)).await.unwrap();
        stream.shutdown().await.unwrap();
        stream
    };
    let read = async {
        let mut stream = listener.accept().await.unwrap();
        stream.read_to_end(&mut received).await.unwrap();
        stream
    };
    tokio::time::timeout(PATIENCE, async { tokio::join!(write, read) }).await.unwrap();
    assert!(received == marked(MIB));
    assert!(!is_marked(&relay.state().recordings.concat()));
}
