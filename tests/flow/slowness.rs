//! A slow line or a busy program is not a failure.

use std::thread;

use crate::common::*;
use crate::support::*;

#[test]
fn a_sender_waits_for_a_live_reader_that_is_busy() {
    each_link(|link| {
        let pair = Pair::with(link, taking(MIB), taking(MIB).max_receive_bytes(MIB), Attribute::ReliableOrdered);
        assert_eq!(pair.to_server.send_timeout(), Ok(None));
        (0..10).for_each(|number| pair.to_server.send_silent(&message(number, MIB), number).unwrap());
        thread::sleep(ms(size(500, 32_000)));
        (0..10).for_each(|number| assert_eq!(number_of(&pair.server.received()), number));
        pair.assert_works();
    });
}

#[test]
fn two_peers_that_each_send_24_mib_and_then_read_finish_the_swap() {
    each_link(|link| {
        for len in [8 * MIB, 100 * KIB, 16 * KIB] {
            let pair = Pair::with(link, taking(len), taking(len), Attribute::ReliableOrdered);
            let count = (24 * MIB / len) as u64;
            let swap = |endpoint: &Endpoint, connection: &Connection| {
                connection.set_send_timeout(Some(PATIENCE)).unwrap();
                (0..count).for_each(|number| connection.send_blocking(&message(number, len)).unwrap());
                (0..count).for_each(|number| assert_eq!(number_of(&endpoint.received()), number));
            };
            thread::scope(|scope| {
                scope.spawn(|| swap(&pair.server, &pair.to_client));
                swap(&pair.client, &pair.to_server);
            });
        }
    });
}

#[test]
fn the_send_timeout_does_not_run_while_short_messages_are_taken_ahead_of_long_ones() {
    each_link(|link| {
        for budget in [5 * MIB, 256 * MIB] {
            let client = taking(5 * MIB).send_timeout(Some(ms(1000)));
            let pair = Pair::with(link, client, taking(5 * MIB).max_receive_bytes(budget), Attribute::ReliableOrdered);
            let lens = [16; 200].into_iter().chain([5 * MIB; 3]).zip(0..);
            lens.clone().for_each(|(len, number)| pair.to_server.send_silent(&message(number, len), number).unwrap());
            for (_, number) in lens {
                thread::sleep(ms(10));
                assert_eq!(number_of(&pair.server.received()), number);
            }
            pair.assert_works();
        }
    });
}

/// Connects over a slow line, and checks that `transfer` succeeds with no alarm at either end.
fn cross_a_slow_line(link: &str, megabits: f64, limits: fn(Builder) -> Builder, transfer: fn(&Pair)) {
    let [client, server] = [(); 2].map(|()| limits(taking(8 * MIB)).bind(link).unwrap());
    client.ask(&Line::to(server.uri(), megabits, ms(2)).uri);
    let (to_client, to_server) = (server.admit(), client.connected().unwrap());
    let pair = Pair { client, server, to_server, to_client };
    transfer(&pair);
    pair.assert_works();
}

fn send(pair: &Pair, len: usize) {
    pair.to_server.send_blocking(&message(1, len)).unwrap();
    assert_eq!(number_of(&pair.server.received()), 1);
}

fn write(pair: &Pair, len: usize) {
    let source = Memory::holding(&pair.client, Kind::Allocated, &pattern(1, len), Access::Local);
    let target = Memory::new(&pair.server, Kind::Allocated, len, Access::Write);
    pair.to_server.write(Rma::new(&source, target.handle(), len), Completion::Blocking).unwrap();
    assert!(target.contents() == pattern(1, len));
}

fn send_both_ways(pair: &Pair, len: usize) {
    pair.to_client.send_silent(&message(2, len), 0).unwrap();
    send(pair, len);
    assert_eq!(number_of(&pair.client.received()), 2);
}

#[test]
fn no_timeout_or_alarm_comes_while_bytes_cross_a_slow_line() {
    on_tcp(|link| {
        let timeout: fn(Builder) -> Builder = |builder| builder.send_timeout(Some(ms(1000)));
        let keepalive: fn(Builder) -> Builder = |builder| builder.keepalive(Some(ms(1000)));
        let transfers: [fn(&Pair); 3] = [
            |pair| send(pair, size(MIB, 2 * MIB)),
            |pair| write(pair, size(MIB, 2 * MIB)),
            |pair| send_both_ways(pair, size(MIB, 2 * MIB)),
        ];
        thread::scope(|scope| {
            for limits in [timeout, keepalive] {
                for transfer in transfers {
                    scope.spawn(move || cross_a_slow_line(link, 2.0, limits, transfer));
                }
                // Here one frame takes longer than the limit.
                scope.spawn(move || cross_a_slow_line(link, 0.2, limits, |pair| send(pair, 64 * KIB)));
                scope.spawn(move || cross_a_slow_line(link, 16.0, limits, |pair| write(pair, 6 * MIB)));
            }
        });
    });
}

#[test]
fn closing_waits_for_a_slow_line() {
    on_tcp(|link| {
        let [client, server] = [(); 2].map(|()| taking(MIB).bind(link).unwrap());
        client.ask(&Line::to(server.uri(), 2.0, ms(2)).uri);
        server.admit();
        client.connected().unwrap().send_silent(&message(1, MIB), 0).unwrap();
        drop(client);
        assert_eq!((number_of(&server.received()), server.disconnected()), (1, DisconnectReason::Closed));
    });
}

#[test]
fn a_keepalive_ends_a_connection_that_is_read_by_inbox() {
    each_link(|link| {
        let (echo, endpoint) = (Echo::start(link), Endpoint::bind(link).unwrap());
        let mut inbox = endpoint.reach(&echo.uri).inbox().unwrap();
        inbox.connection().set_keepalive(Some(ms(300))).unwrap();
        echo.freeze();
        assert_eq!(inbox.recv_timeout(PATIENCE).map(|_| ()), Err(Error::Disconnected));
        assert_eq!(inbox.reason(), Some(DisconnectReason::TimedOut));
    });
}
