//! Point 4: queues are bounded, and nothing reliable is dropped.

use crate::assert_is;
use crate::support::*;

/// Checks that exactly the messages that `fill` sent arrive and complete, with one `Writable`.
fn assert_drains(pair: &Pair, count: u64) {
    (0..count).for_each(|number| assert_eq!(number_of(&pair.server.received()), number));
    let (mut sent, mut writable) = (0, 0);
    while sent < count || writable == 0 {
        match pair.client.event() {
            OwnedEvent::Writable { connection, .. } if connection == pair.to_server => writable += 1,
            other => {
                assert_is!(other, OwnedEvent::Send { context, result: Ok(()), .. } if context == sent);
                sent += 1;
            }
        }
    }
    assert_eq!(writable, 1);
    pair.assert_works();
}

#[test]
fn send_events_not_yet_taken_count_towards_the_limit() {
    each_link(|link| {
        let pair = Pair::new(link);
        let count = fill(&pair.to_server, 12);
        assert_eq!(count, 32_768 / 2);
        assert_eq!(pair.to_server.send_silent(b"sends nothing", 0), Err(Error::Full));
        assert_eq!(pair.to_server.counters().unwrap().times_full, 2);
        assert_drains(&pair, count);
    });
}

#[test]
fn queued_bytes_are_bounded_and_nothing_is_dropped() {
    each_link(|link| {
        let pair = Pair::new(link);
        let count = fill(&pair.to_server, 16 * KIB);
        assert!((16 * MIB - 64 * KIB..32 * MIB).contains(&(count as usize * 16 * KIB)), "{count} messages");
        assert!(pair.client.counters().unwrap().queued_bytes <= 16 * MIB as u64);
        assert_drains(&pair, count);
    });
}

#[test]
fn the_limits_can_be_set_and_hold_for_rma_too() {
    each_link(|link| {
        let small = Endpoint::builder().max_operations(16).max_queued_bytes(MIB);
        let pair = Pair::with(link, small, Endpoint::builder(), Attribute::ReliableOrdered);
        let (ours, theirs) =
            (pair.client.allocate(8, Access::Local).unwrap(), pair.server.allocate(8, Access::Write).unwrap());
        for _ in 0..3 {
            assert_eq!(fill(&pair.to_server, 100), 8);
            assert_eq!(pair.to_server.write(Rma::new(&ours, theirs.handle(), 8), 0), Err(Error::Full));
            assert_drains(&pair, 8);
        }
    });
}

#[test]
fn stalled_peers_do_not_starve_a_healthy_one() {
    each_link(|link| {
        let (stalled, healthy) = (Echo::start(link), Echo::start(link));
        let endpoint = Endpoint::builder().linger(ms(1)).bind(link).unwrap();
        let stuck: Vec<_> = (0..40).map(|_| endpoint.reach(&stalled.uri)).collect();
        let connection = endpoint.reach(&healthy.uri);
        stalled.freeze();
        for (stuck, len) in stuck.iter().zip([12, 16 * KIB].into_iter().cycle()) {
            fill(stuck, len);
        }
        // Past the limits, each connection may still hold one operation.
        let counters = endpoint.counters().unwrap();
        assert!(counters.queued_operations <= 32_768 + 40 && counters.queued_bytes <= 33 * MIB as u64, "{counters:?}");
        for _ in 0..100 {
            connection.send_blocking(&message(0, 16 * KIB)).unwrap();
        }
    });
}
