//! What clients without the key can make a server hold, and what a connection costs.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use fabricci::Progress;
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
pub fn first_bytes() -> Vec<u8> {
    let (listener, client) = (TcpListener::bind("127.0.0.1:0").unwrap(), keyed().bind(LOOPBACK).unwrap());
    let uri = format!("tcp://{}", listener.local_addr().unwrap());
    client.connect(&uri, b"", Attribute::ReliableOrdered, 0, Some(ms(100))).unwrap();
    let mut bytes = Vec::new();
    listener.accept().unwrap().0.read_to_end(&mut bytes).unwrap();
    bytes
}

pub fn stranger(uri: &str, bytes: &[u8]) -> TcpStream {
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

/// A real client's first bytes, with the extension `early_data` added. A server then skips records that it cannot decrypt.
fn hello_with_early_data() -> Vec<u8> {
    let (mut hello, record) = (first_bytes(), GREETING_LEN);
    let number = |bytes: &[u8], at: usize| usize::from(u16::from_be_bytes([bytes[at], bytes[at + 1]]));
    hello.truncate(record + 5 + number(&hello, record + 3));
    let session_id = record + 43;
    let suites = session_id + 1 + usize::from(hello[session_id]);
    let compressions = suites + 2 + number(&hello, suites);
    let extensions = compressions + 1 + usize::from(hello[compressions]);
    for length in [record + 3, record + 7, extensions] {
        let longer = number(&hello, length) as u16 + 4;
        hello[length..length + 2].copy_from_slice(&longer.to_be_bytes());
    }
    [hello, vec![0, 42, 0, 0]].concat()
}

#[test]
fn a_stranger_that_floods_its_handshake_with_empty_records_is_dropped() {
    alone(|_| {
        let (log, pair) = (Log::start(), connect(keyed(), keyed(), str::to_owned));
        let _socket = stranger(pair.server.uri(), &[hello_with_early_data(), [0x17, 3, 3, 0, 0].repeat(1000)].concat());
        log.await_text("records that hold no data");
        pair.assert_works();
    });
}

/// With one step of a handshake in each poll, `count` of them would take several times their 5 s.
fn assert_burst_connects(client: Progress, server: Progress, count: usize, period: Duration) {
    set_limit(Resource::Nofile, None);
    let [client, server] = [client, server].map(|progress| keyed().progress(progress).bind(LOOPBACK).unwrap());
    for _ in 0..count {
        client.connect(server.uri(), b"", Attribute::ReliableOrdered, 0, Some(ms(60_000))).unwrap();
    }
    let mut ends = Vec::new();
    while ends.len() < 2 * count {
        std::thread::sleep(period);
        for event in [&server, &client].into_iter().flat_map(|endpoint| std::iter::from_fn(|| endpoint.get_event())) {
            match event {
                OwnedEvent::ConnectRequest(request) => request.accept(0),
                OwnedEvent::Accept { result, .. } | OwnedEvent::Connect { result, .. } => ends.push(result.unwrap()),
                other => panic!("{other:?}"),
            }
        }
    }
}

#[test]
fn a_burst_of_clients_all_connect_to_a_server_that_polls_seldom() {
    alone(|_| assert_burst_connects(Progress::default(), Progress::Manual, 1000, ms(20)));
}

#[test]
fn a_client_that_polls_seldom_opens_a_burst_of_connections() {
    alone(|_| assert_burst_connects(Progress::Manual, Progress::default(), 100, ms(250)));
}
