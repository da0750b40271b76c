//! Counts of connections, rejects and peers' RMA.

use std::io::{Read, Seek};

use crate::assert_is;
use crate::common::*;
use crate::support::*;

#[test]
fn connections_and_rejects_are_counted() {
    each_link(|link| {
        let (client, server) = (Endpoint::bind(link).unwrap(), Endpoint::builder().max_requests(1).bind(link).unwrap());
        let [(first, _), (_, second), _] = [(); 3].map(|()| client.pair_with(&server));
        client.ask(server.uri());
        let unanswered = server.request();
        client.ask(server.uri());
        assert_is!(client.connected(), Err(Error::Unreachable { .. }));
        unanswered.reject();
        assert_is!(client.connected(), Err(Error::Rejected { .. }));
        first.disconnect();
        second.disconnect();
        assert_eq!([client.disconnected(), server.disconnected()], [DisconnectReason::Closed; 2]);
        let counts = [&client, &server]
            .map(|endpoint| endpoint.counters().unwrap())
            .map(|it| [it.connections_opened, it.connections_closed, it.connections_cut_short, it.requests_rejected]);
        assert_eq!(counts, [[3, 2, 0, 0], [3, 2, 0, 2]]);
    });
}

#[test]
fn the_owner_of_a_region_counts_the_rma_that_it_served_and_refused() {
    each_link(|link| {
        for ((local, remote), len) in Kind::pairs().flat_map(|kinds| [(kinds, 64), (kinds, 20 * MIB)]) {
            let pair = Pair::new(link);
            let ours = Memory::new(&pair.client, local, len, Access::Local);
            let [open, shut] = [Access::ReadWrite, Access::Local].map(|it| Memory::new(&pair.server, remote, len, it));
            let both_ways =
                |rma| [Connection::write, Connection::read].map(|go| go(&pair.to_server, rma, Completion::Blocking));
            assert_eq!(both_ways(Rma::new(&ours, open.handle(), len)), [Ok(()), Ok(())]);
            let refused = [Rma::new(&ours, shut.handle(), len), Rma::new(&ours, open.handle(), len).remote_offset(1)];
            assert!(refused.into_iter().flat_map(both_ways).all(|outcome| outcome.is_err()));
            let counts = |counters: fabricci::Counters| (counters.rma_served, counters.rma_refused);
            eventually("the owner has heard", || {
                let (served, refused) = counts(pair.to_client.counters().unwrap());
                served + refused >= 6
            });

            // What has not been told by the disconnect is told then.
            assert_eq!(both_ways(Rma::new(&ours, open.handle(), len)), [Ok(()), Ok(())]);
            pair.to_server.disconnect();
            pair.server.disconnected();
            assert_eq!(counts(pair.server.counters().unwrap()), (4, 4), "{len} bytes, {local:?} to {remote:?}");
        }
    });
}

#[test]
fn a_connections_counters_can_be_read_in_its_disconnected_event() {
    each_link(|link| {
        for is_lent in [false, true] {
            let pair = Pair::new(link);
            deliver(&pair.to_server, 0..3);
            pair.to_server.disconnect();
            expect_messages(&pair.server, 0..3);
            let read = |event: Event<'_>| match event {
                Event::Disconnected { connection, .. } => connection.counters().unwrap(),
                other => panic!("unexpected {other:?}"),
            };
            let counters = if is_lent { pair.server.with_event(read) } else { pair.server.event().lend(read) };
            assert_eq!((counters.messages_received, counters.bytes_received, counters.connections_closed), (3, 60, 1));
        }
    });
}

#[test]
fn a_close_that_the_linger_cuts_short_is_counted_logged_and_told_to_the_reader() {
    each_link_alone(|link| {
        let mut log = std::fs::File::from(rustix::fs::memfd_create("log", rustix::fs::MemfdFlags::CLOEXEC).unwrap());
        let subscriber = tracing_subscriber::fmt().with_max_level(tracing::Level::WARN);
        subscriber.with_writer(std::sync::Mutex::new(log.try_clone().unwrap())).init();
        let pair = Pair::with(link, Endpoint::builder().linger(QUIET), Endpoint::builder(), Attribute::ReliableOrdered);
        let mut inbox = pair.to_client.inbox().unwrap();
        let sent = saturate(&pair.to_server, 16 * KIB);
        pair.to_server.disconnect();
        eventually("the cut is counted", || pair.client.counters().unwrap().connections_cut_short == 1);

        let taken = std::iter::from_fn(|| inbox.recv().ok().flatten()).count() as u64;
        assert!(0 < taken && taken < sent, "{taken} of {sent}");
        assert_eq!(inbox.reason(), Some(DisconnectReason::CutShort));
        let mut text = String::new();
        log.rewind().and_then(|()| log.read_to_string(&mut text)).unwrap();
        assert_eq!(text.matches("closed before the peer had taken").count(), 1, "{text}");
    });
}
