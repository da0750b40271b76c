//! What clients without the key can make a server hold, and what a connection costs.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use rustix::process::Resource;

use crate::common::*;
use crate::support::system::{Usage, set_limit};
use crate::support::*;

fn start_server() -> Echo {
    Echo::from(Process::spawn("", |_| {
        set_limit(Resource::Nofile, None);
        serve(&keyed().bind(LOOPBACK).unwrap());
    }))
}

/// A real client's greeting and first TLS record.
fn first_bytes() -> Vec<u8> {
    let (listener, client) = (TcpListener::bind("127.0.0.1:0").unwrap(), keyed().bind(LOOPBACK).unwrap());
    let uri = format!("tcp://{}", listener.local_addr().unwrap());
    client.connect(&uri, b"", Attribute::ReliableOrdered, 0, Some(ms(100))).unwrap();
    let mut bytes = Vec::new();
    listener.accept().unwrap().0.read_to_end(&mut bytes).unwrap();
    bytes
}

fn stranger(uri: &str, bytes: &[u8]) -> TcpStream {
    let mut socket = TcpStream::connect(tcp_address(uri).unwrap()).unwrap();
    socket.write_all(bytes).unwrap();
    socket
}

#[test]
fn four_thousand_handshakes_are_bounded_and_keep_nobody_out() {
    alone(|_| {
        set_limit(Resource::Nofile, None);
        let (echo, member, hello) = (start_server(), keyed().bind(LOOPBACK).unwrap(), first_bytes());
        let connection = member.reach(&echo.uri);
        let before = Usage::of(echo.id());
        echo.freeze();
        let strangers: Vec<_> = (0..4000).map(|_| stranger(&echo.uri, &hello)).collect();
        echo.thaw();

        // The open connection is served between the handshakes, and does not wait for them all.
        let mut round_trips = 0;
        while !system::is_readable(&strangers[1000], Duration::ZERO) {
            round_trip(&member, &connection);
            round_trips += 1;
        }
        assert!(round_trips >= 5, "only {round_trips} round trips during 1,000 handshakes");

        member.connect(&echo.uri, b"", Attribute::ReliableOrdered, 0, None).unwrap();
        let late = loop {
            let held = Usage::of(echo.id());
            // A stranger that has lost its place is closed a moment after the next is taken.
            assert!(held.descriptors <= before.descriptors + 1024 + 64, "{held:?}");
            assert!(held.resident < before.resident + 32 * MIB, "{held:?}");
            if let Some(OwnedEvent::Connect { result, .. }) = member.wait_event_timeout(QUIET) {
                break result.unwrap();
            }
        };
        round_trip(&member, &late);
        round_trip(&member, &connection);
    });
}

#[test]
fn a_stranger_that_stops_in_the_handshake_is_dropped_after_five_seconds() {
    let (server, hello) = (keyed().bind(LOOPBACK).unwrap(), first_bytes());
    let start = Instant::now();
    for mut socket in [3, GREETING_LEN, hello.len() - 1, hello.len()].map(|len| stranger(server.uri(), &hello[..len])) {
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.read_to_end(&mut Vec::new()).unwrap();
        assert_on_time(start, ms(5000));
    }
    server.assert_quiet();
}

#[test]
fn a_hello_with_any_byte_wrong_harms_nobody() {
    let (pair, hello) = (connect(keyed(), keyed(), str::to_owned), first_bytes());
    for at in 0..hello.len() {
        let mut damaged = hello.clone();
        damaged[at] ^= 0x81;
        let mut socket = stranger(pair.server.uri(), &damaged);
        socket.shutdown(std::net::Shutdown::Write).ok();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let outcome = socket.read_to_end(&mut Vec::new());
        assert!(!outcome.is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock), "byte {at}");
    }
    pair.assert_works();
}

#[test]
fn a_burst_of_more_clients_than_the_bound_all_connect_and_then_idle_in_under_32_kib() {
    const COUNT: usize = 1500;
    alone(|_| {
        set_limit(Resource::Nofile, None);
        let (echo, client) = (start_server(), keyed().bind(LOOPBACK).unwrap());
        let echo_long_message = |connection: &Connection| {
            connection.send_blocking(&message(0, 60 * KIB)).unwrap();
            assert_eq!(client.received().len(), 60 * KIB);
        };
        echo_long_message(&client.reach(&echo.uri));
        let resident = || [Usage::ours().resident, Usage::of(echo.id()).resident];
        let before = resident();
        for _ in 0..COUNT {
            client.connect(&echo.uri, b"", Attribute::ReliableOrdered, 0, None).unwrap();
        }
        let connections: Vec<_> = (0..COUNT).map(|_| client.connected().unwrap()).collect();
        connections.iter().for_each(echo_long_message);
        for (after, before) in resident().into_iter().zip(before) {
            let each = after.saturating_sub(before) / COUNT;
            figure(LOOPBACK, format!("an idle encrypted connection takes {each} bytes"));
            assert!(each < 32 * KIB, "{each} bytes");
        }
    });
}
