//! What several of these tests need.

use crate::support::*;

/// The settings of an endpoint that takes messages of up to `len` bytes.
pub fn taking(len: usize) -> Builder {
    Endpoint::builder().max_send_size(len)
}

/// Runs `test` in a process of its own, if `tcp` is among the links.
#[track_caller]
pub fn on_tcp(test: fn(&str)) {
    for link in links().iter().filter(|link| transport(link) == Transport::Tcp) {
        Process::spawn(link, test).outcome(6 * PATIENCE).unwrap();
    }
}

/// Sends silently, and waits for room if there is none.
#[track_caller]
pub fn send_when_room(endpoint: &Endpoint, connection: &Connection, message: &[u8]) {
    while let Err(error) = connection.send_silent(message, 0) {
        assert_eq!(error, Error::Full);
        crate::assert_is!(endpoint.event(), OwnedEvent::Writable { .. });
    }
}

/// Opens `count` connections between two endpoints, and returns the client's ends and the server's. The client's
/// have their indices as contexts.
pub fn join_many(client: &Endpoint, server: &Endpoint, count: usize) -> (Vec<Connection>, Vec<Connection>) {
    system::set_limit(rustix::process::Resource::Nofile, None);
    let join = |index| {
        client.connect(server.uri(), b"", Attribute::ReliableOrdered, index, None).unwrap();
        let theirs = server.admit();
        (client.connected().unwrap(), theirs)
    };
    (0..count as u64).map(join).unzip()
}
