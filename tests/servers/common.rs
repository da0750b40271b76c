//! Peers and loops that several of these tests need.

use std::thread;

use crate::support::*;

/// Runs `test` in a process of its own, if shared memory is among the links.
#[track_caller]
pub fn on_shared_memory(test: fn(&str)) {
    for link in links().iter().filter(|link| transport(link) == Transport::Sm) {
        Process::spawn(link, test).outcome(size(9, 90) * PATIENCE * slowdown()).unwrap();
    }
}

/// Opens `count` connections to a peer that accepts by itself. Each one's context is its index.
pub fn reach_many(endpoint: &Endpoint, uri: &str, count: usize) -> Vec<Connection> {
    system::set_limit(rustix::process::Resource::Nofile, None);
    let connect = |index| endpoint.connect_blocking(uri, b"", Attribute::ReliableOrdered, index, None).unwrap();
    (0..count as u64).map(connect).collect()
}

/// Tells the parent the endpoint's URI, accepts everybody and drops what they send.
pub fn swallow(endpoint: &Endpoint) {
    system::set_limit(rustix::process::Resource::Nofile, None);
    Parent::tell(endpoint.uri());
    loop {
        if let OwnedEvent::ConnectRequest(request) = endpoint.wait_event() {
            request.accept(0);
        }
    }
}

/// Sends numbered messages silently from 0, until the connection has stayed full for a while. Returns how many.
pub fn saturate(connection: &Connection, len: usize) -> u64 {
    let (mut sent, mut last_success) = (0, Instant::now());
    while last_success.elapsed() < 2 * QUIET {
        match connection.send_silent(&message(sent, len), sent) {
            Ok(()) => (sent, last_success) = (sent + 1, Instant::now()),
            Err(Error::Full) => thread::sleep(ms(1)),
            Err(error) => panic!("{error}"),
        }
    }
    sent
}

/// Checks that the next events are the messages with these numbers.
#[track_caller]
pub fn expect_messages(endpoint: &Endpoint, numbers: std::ops::Range<u64>) {
    for number in numbers {
        assert_eq!(number_of(&endpoint.received()), number);
    }
}

/// Sends small messages with these numbers, and waits until they have arrived.
#[track_caller]
pub fn deliver(connection: &Connection, numbers: std::ops::Range<u64>) {
    for number in numbers {
        connection.send_blocking(&message(number, 20)).unwrap();
    }
}

/// The values at these percentiles.
pub fn percentiles<T: Ord + Copy, const N: usize>(mut values: Vec<T>, percents: [usize; N]) -> [T; N] {
    values.sort();
    percents.map(|percent| values[(values.len() - 1) * percent / 100])
}
