//! Point 2: the order of events and of RMA.

use crate::support::*;

#[test]
fn connect_and_accept_come_before_a_message_sent_at_once() {
    each_link(|link| {
        let (client, server) = (Endpoint::bind(link).unwrap(), Endpoint::bind(link).unwrap());
        for _ in 0..10 {
            client.ask(server.uri());
            server.admit().send_blocking(b"first").unwrap();
            client.connected().unwrap();
            assert_eq!(client.received(), b"first");

            client.ask(server.uri());
            server.request().accept(0);
            client.connected().unwrap().send_blocking(b"first").unwrap();
            server.accepted().unwrap();
            assert_eq!(server.received(), b"first");
        }
    });
}

#[test]
fn messages_completion_messages_and_send_events_keep_the_order_of_the_calls() {
    each_link(|link| {
        let pair = Pair::new(link);
        let mut random = Random::new(0);
        let ours = Kind::BOTH.map(|kind| Memory::new(&pair.client, kind, MIB, Access::Local));
        let theirs = Kind::BOTH.map(|kind| Memory::new(&pair.server, kind, MIB, Access::ReadWrite));
        for number in 0..600 {
            let data = message(number, random.length(4 * KIB));
            let rma =
                Rma::new(&ours[random.below(2)], theirs[random.below(2)].handle(), random.length(MIB)).message(&data);
            match random.below(4) {
                0 => pair.to_server.write(rma, number).unwrap(),
                1 => pair.to_server.read(rma, number).unwrap(),
                _ => pair.to_server.send(&data, number).unwrap(),
            }
        }
        for number in 0..600 {
            assert_eq!(number_of(&pair.server.received()), number);
            assert_eq!(pair.client.sent(), (number, Ok(())));
        }
    });
}

#[test]
fn a_send_event_comes_before_the_reply_of_another_process() {
    each_link(|link| {
        let (echo, endpoint) = (Echo::start(link), Endpoint::bind(link).unwrap());
        let remote = Remote::open(&endpoint, &echo.uri, 100 * KIB);
        (0..500).for_each(|_| round_trip(&endpoint, &remote.connection));
        for (local, theirs) in Kind::pairs().collect::<Vec<_>>().repeat(20) {
            let ours = Memory::new(&endpoint, local, 100 * KIB, Access::Local);
            remote.connection.write(Rma::new(&ours, remote.handle(theirs), 100 * KIB).message(b"done"), 1).unwrap();
            assert_eq!(endpoint.sent(), (1, Ok(())));
            assert_eq!(endpoint.received(), b"done");
        }
    });
}

#[test]
fn messages_that_have_arrived_come_before_a_later_connect_request() {
    each_link(|link| {
        let pair = Pair::new(link);
        let other = Endpoint::bind(link).unwrap();
        for _ in 0..10 {
            (0..99).for_each(|_| pair.to_server.send_silent(b"earlier", 0).unwrap());
            pair.to_server.send_blocking(b"earlier").unwrap();
            other.ask(pair.server.uri());
            (0..100).for_each(|_| assert_eq!(pair.server.received(), b"earlier"));
            pair.server.request().reject();
        }
    });
}

#[test]
fn a_fenced_rma_starts_after_all_earlier_rma_has_completed() {
    each_link(|link| {
        const LEN: usize = 4 * MIB;
        for attribute in [Attribute::ReliableOrdered, Attribute::ReliableUnordered] {
            let pair = Pair::with(link, Endpoint::builder(), Endpoint::builder(), attribute);
            for (local, remote) in Kind::pairs() {
                let data = pattern(5, LEN);
                let source = Memory::holding(&pair.server, remote, &data, Access::Read);
                let relay = Memory::new(&pair.client, local, LEN, Access::Local);
                let target = Memory::new(&pair.server, Kind::Allocated, LEN, Access::Write);
                // Each write sends what the read has yet to bring, and the last byte goes first.
                pair.to_server.read(Rma::new(&relay, source.handle(), LEN), 0).unwrap();
                let last = Rma::new(&relay, target.handle(), 1).local_offset(LEN - 1).remote_offset(LEN as u64 - 1);
                pair.to_server.write(last.fence(), 1).unwrap();
                pair.to_server.write(Rma::new(&relay, target.handle(), LEN - 1), 2).unwrap();
                (0..3).for_each(|_| pair.client.sent().1.unwrap());
                assert!(target.contents() == data, "{attribute:?}, {local:?}, {remote:?}");
            }
        }
    });
}

#[test]
fn a_completion_message_comes_once_the_data_is_in_place() {
    each_link(|link| {
        let pair = Pair::new(link);
        for (key, (local, remote)) in (0..).zip(Kind::pairs()) {
            let data = pattern(key, 4 * MIB);
            let ours = Memory::holding(&pair.client, local, &data, Access::Local);
            let theirs = Memory::new(&pair.server, remote, data.len(), Access::Write);
            pair.to_server.write(Rma::new(&ours, theirs.handle(), data.len()).message(b"done"), 0).unwrap();
            assert_eq!(pair.server.received(), b"done");
            assert_eq!(theirs.range(data.len() - 64, 64), data[data.len() - 64..]);
            assert!(theirs.contents() == data);
            pair.client.sent().1.unwrap();
        }
    });
}
