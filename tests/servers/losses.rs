//! Nothing goes missing without the program being told.

use std::thread;

use crate::assert_is;
use crate::common::*;
use crate::support::*;

#[test]
fn a_slow_reader_is_not_told_closed_when_the_linger_cuts_its_messages_short() {
    each_link(|link| {
        let mut sender = Process::spawn(link, |link| {
            let endpoint = Endpoint::builder().linger(ms(500)).bind(link).unwrap();
            let connection = endpoint.reach(&Parent::hear());
            Parent::tell(&saturate(&connection, 16 * KIB).to_string());
            connection.disconnect();
            drop(endpoint);
        });
        let endpoint = Endpoint::bind(link).unwrap();
        sender.tell(endpoint.uri());
        endpoint.admit();
        let (sent, mut taken) = (sender.hear().parse::<u64>().unwrap(), 0);
        let reason = thread::scope(|scope| {
            let leaving = scope.spawn(|| sender.finish());
            loop {
                match endpoint.event() {
                    OwnedEvent::Recv { data, .. } => assert_eq!(number_of(&data), taken),
                    OwnedEvent::Disconnected { reason, .. } => return reason,
                    other => panic!("unexpected {other:?}"),
                }
                taken += 1;
                if !leaving.is_finished() {
                    thread::sleep(ms(5));
                }
            }
        });
        figure(link, format!("a slow reader took {taken} of {sent} messages, and saw {reason:?}"));
        assert!(taken < sent, "the reader was not slow enough");
        assert!(reason.to_string().contains("before all that it had sent could arrive"), "{reason:?}");
    });
}

#[test]
fn events_that_follow_the_drop_of_a_channels_receiver_can_all_be_taken() {
    each_link(|link| {
        for capacity in [0, 1, 16] {
            let pair = Pair::new(link);
            let channel = pair.server.event_channel(capacity).unwrap();
            deliver(&pair.to_server, 0..1);
            assert_is!(channel.recv_timeout(PATIENCE), Ok(OwnedEvent::Recv { .. }));
            assert!(channel.recv_timeout(QUIET).is_err());
            drop(channel);
            deliver(&pair.to_server, 1..6);
            expect_messages(&pair.server, 1..6);
            pair.assert_works();
        }
    });
}

#[test]
fn a_failed_silent_write_fails_the_next_fenced_one_whoever_took_its_event() {
    each_link(|link| {
        for (local, remote) in Kind::pairs() {
            let pair = Pair::new(link);
            let source = Memory::holding(&pair.client, local, &pattern(1, KIB), Access::Local);
            let [refusing, open] = [Access::Read, Access::Write].map(|it| Memory::new(&pair.server, remote, KIB, it));
            pair.to_server.write(Rma::new(&source, refusing.handle(), KIB), Completion::Silent(1)).unwrap();
            let taken = thread::scope(|scope| scope.spawn(|| pair.client.sent()).join().unwrap());
            assert_eq!(taken, (1, Err(Error::Rma(RmaFault::Access))));

            let fenced = Rma::new(&source, open.handle(), KIB).fence().message(b"all is there");
            assert_eq!(pair.to_server.write(fenced, Completion::Blocking), Err(Error::Rma(RmaFault::Fenced)));
            assert_eq!(open.contents(), [0; KIB]);
            pair.assert_works();

            assert_eq!(pair.to_server.write(fenced, Completion::Blocking), Ok(()), "the failure has been told");
            assert_eq!(pair.server.received(), b"all is there");
        }
    });
}

#[cfg(feature = "tokio")]
#[test]
fn a_write_that_fails_after_its_future_was_dropped_fails_the_next_fenced_one() {
    use std::task::{Context, Waker};
    each_link(|link| {
        let by_hand = Endpoint::builder().progress(Progress::Manual);
        let pair = Pair::with(link, Endpoint::builder(), by_hand, Attribute::ReliableOrdered);
        let source = Memory::holding(&pair.client, Kind::Registered, &pattern(1, KIB), Access::Local);
        let [refusing, open] =
            [Access::Read, Access::Write].map(|it| Memory::new(&pair.server, Kind::Registered, KIB, it));
        crate::accepting::run(async {
            let mut write = Box::pin(pair.to_server.write_async(Rma::new(&source, refusing.handle(), KIB)));
            assert!(write.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
        });
        pair.server.assert_quiet();
        pair.client.assert_quiet();

        let fenced = Rma::new(&source, open.handle(), KIB).fence().message(b"all is there");
        pair.to_server.write(fenced, 1).unwrap();
        pair.server.assert_quiet();
        assert_eq!(pair.client.sent(), (1, Err(Error::Rma(RmaFault::Fenced))));
    });
}
