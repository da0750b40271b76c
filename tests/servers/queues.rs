//! A publisher can bound each subscriber's queue, and see which one is slow.

use crate::assert_is;
use crate::common::*;
use crate::support::*;

const LIMIT: usize = 64 * KIB;

#[test]
fn only_the_slow_subscriber_reaches_its_queue_limit() {
    each_link(|link| {
        let [publisher, quick, slow] = [(); 3].map(|()| Endpoint::bind(link).unwrap());
        let ((_, to_quick), (subscription, to_slow)) = (quick.pair_with(&publisher), slow.pair_with(&publisher));
        subscription.pause();
        assert_eq!(to_slow.queue_limit(), Ok(None));
        [&to_quick, &to_slow].iter().for_each(|connection| connection.set_queue_limit(Some(LIMIT)).unwrap());
        assert_eq!(to_slow.queue_limit(), Ok(Some(LIMIT)));

        let sent = saturate(&to_slow, KIB);
        for number in 0..2 * sent {
            to_quick.send_blocking(&message(number, KIB)).unwrap();
            assert_eq!(to_slow.send_silent(&message(sent, KIB), 0), Err(Error::Full));
        }
        let queued = || [&to_quick, &to_slow].map(|connection| connection.counters().unwrap().queued_bytes);
        assert_eq!(queued(), [0, LIMIT as u64]);
        assert_eq!(publisher.counters().unwrap().queued_bytes, LIMIT as u64);

        subscription.resume();
        expect_messages(&slow, 0..sent);
        expect_messages(&quick, 0..2 * sent);
        assert_is!(publisher.event(), OwnedEvent::Writable { connection, .. } if connection == to_slow);
        assert_eq!(queued(), [0, 0]);
    });
}

#[test]
fn one_message_may_wait_under_any_limit_and_lifting_it_makes_room() {
    each_link(|link| {
        let pair = Pair::new(link);
        pair.to_client.pause();
        pair.to_server.set_queue_limit(Some(0)).unwrap();
        let sent = saturate(&pair.to_server, 16 * KIB);
        assert_eq!(pair.to_server.counters().unwrap().queued_bytes, 16 * KIB as u64);
        while pair.client.wait_event_timeout(QUIET).is_some() {}
        assert_eq!(pair.to_server.send_silent(&message(sent, 20), 0), Err(Error::Full));

        pair.to_server.set_queue_limit(None).unwrap();
        assert_is!(pair.client.event(), OwnedEvent::Writable { .. });
        pair.to_server.send_silent(&message(sent, 20), 0).unwrap();
        pair.to_client.resume();
        expect_messages(&pair.server, 0..sent + 1);
    });
}
