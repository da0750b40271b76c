//! Senders that flood a receiver which never polls.

use std::collections::HashMap;

use crate::support::system::Usage;
use crate::support::*;

/// Sends until the connection has stayed full for a while, says how many, and checks that each succeeds.
fn sender(link: &str) {
    let endpoint = Endpoint::builder().send_timeout(None).bind(link).unwrap();
    Parent::tell("ready");
    let connection = endpoint.reach(&Parent::hear());
    let (mut sent, mut completed) = (0, 0);
    let mut take = |event| match event {
        OwnedEvent::Send { context, result: Ok(()), .. } if context == completed => completed += 1,
        OwnedEvent::Writable { .. } => {}
        other => panic!("unexpected {other:?}"),
    };
    let len = Parent::hear().parse().unwrap();
    loop {
        match connection.send(&message(sent, len), sent) {
            Ok(()) => sent += 1,
            Err(Error::Full) => match endpoint.wait_event_timeout(ms(300)) {
                Some(event) => take(event),
                None => break,
            },
            Err(error) => panic!("{error}"),
        }
    }
    Parent::tell(&sent.to_string());
    Parent::hear();
    while endpoint.counters().unwrap().queued_operations > 0 {
        take(endpoint.event());
    }
    assert_eq!(completed, sent);
    Parent::tell(&Usage::ours().peak_resident.to_string());
}

fn flood(link: &str, count: usize, len: usize) {
    let endpoint = Endpoint::bind(link).unwrap();
    let mut senders: Vec<_> = (0..count).map(|_| Process::spawn(link, sender)).collect();
    let mut connections = Vec::new();
    for sender in &mut senders {
        sender.hear();
        sender.tell(endpoint.uri());
        connections.push(endpoint.admit());
    }
    senders.iter().for_each(|sender| sender.tell(&len.to_string()));
    let sent: Vec<u64> = senders.iter_mut().map(|sender| sender.hear().parse().unwrap()).collect();
    let stalled = Usage::ours().peak_resident;

    let (total, mut received) = (sent.iter().sum(), HashMap::<_, u64>::new());
    for _ in 0..total {
        let OwnedEvent::Recv { connection, data, .. } = endpoint.event() else { panic!("expected a message") };
        let next = received.entry(connection).or_default();
        assert_eq!(number_of(&data), *next);
        *next += 1;
    }
    assert_eq!(connections.iter().map(|connection| received[connection]).collect::<Vec<_>>(), sent);
    senders.iter().for_each(|sender| sender.tell("report"));
    let theirs: usize = senders.iter_mut().map(|sender| sender.hear().parse().unwrap()).max().unwrap();
    let ours = Usage::ours().peak_resident;
    let [stalled, ours, theirs] = [stalled, ours, theirs].map(|bytes| bytes as f64 / MIB as f64);
    figure(
        link,
        format!(
            "flood by {count} of {len} bytes: {total} messages; peak MiB: receiver {stalled:.1} stalled, {ours:.1} in all, sender {theirs:.1}"
        ),
    );
    assert!(ours < 64.0 && theirs < 64.0, "peak MiB: receiver {ours:.1}, sender {theirs:.1}");
}

#[test]
fn one_sender_of_small_messages_is_held_back_and_loses_nothing() {
    each_link_alone(|link| flood(link, 1, 12));
}

#[test]
fn one_sender_of_large_messages_is_held_back_and_loses_nothing() {
    each_link_alone(|link| flood(link, 1, 16 * KIB));
}

#[test]
fn many_senders_of_small_messages_are_held_back_and_lose_nothing() {
    each_link_alone(|link| flood(link, size(4, 100), 100));
}

#[test]
fn many_senders_of_large_messages_are_held_back_and_lose_nothing() {
    each_link_alone(|link| flood(link, size(4, 100), 16 * KIB));
}
