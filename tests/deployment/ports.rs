//! A client's ports, when its server is the one that ends each connection.
//!
//! The end of a TCP connection that closes first keeps its port for a minute. That must be the server's end.

use std::fs;

use crate::assert_is;
use crate::hosts::*;
use crate::support::*;

const PORTS: u64 = 64;
const CONNECTS: u64 = 10 * PORTS;
const SERVER: &str = "tcp://127.0.0.1:5555";
const WILDCARD_CLIENT: &str = "tcp://0.0.0.0:5556";
const NAMED_CLIENT: &str = "tcp://127.0.0.2:5556";

/// Leaves this host few ports to dial from, none of which is used again until its minute is over.
fn ration_ports() {
    fs::write("/proc/sys/net/ipv4/ip_local_port_range", format!("40000 {}", 40_000 + PORTS - 1)).unwrap();
    fs::write("/proc/sys/net/ipv4/tcp_tw_reuse", "0").unwrap();
}

fn connect(client: &Endpoint) -> Result<Connection, Error> {
    client.connect_blocking(SERVER, b"", Attribute::ReliableOrdered, 0, Some(PATIENCE))
}

fn ask_a_server_that_closes(client: &str) {
    ration_ports();
    let mut server = Process::spawn(SERVER, |uri| {
        let endpoint = Endpoint::bind(uri).unwrap();
        Parent::tell("listening");
        loop {
            match endpoint.wait_event() {
                OwnedEvent::ConnectRequest(request) => request.accept(0),
                OwnedEvent::Accept { result: Ok(_), .. } => {}
                OwnedEvent::Recv { connection, data, .. } => {
                    connection.send_silent(&data, 0).unwrap();
                    connection.disconnect();
                }
                other => panic!("unexpected {other:?}"),
            }
        }
    });
    server.hear();
    let client = Endpoint::bind(client).unwrap();
    for number in 0..CONNECTS {
        let connection = connect(&client).unwrap_or_else(|error| panic!("after {number} connections: {error}"));
        round_trip(&client, &connection);
        assert_eq!(client.disconnected(), DisconnectReason::Closed);
    }
}

fn ask_a_server_that_rejects(client: &str) {
    ration_ports();
    let mut server = Process::spawn(SERVER, |uri| {
        let endpoint = Endpoint::bind(uri).unwrap();
        Parent::tell("listening");
        loop {
            endpoint.request().reject();
        }
    });
    server.hear();
    let client = Endpoint::bind(client).unwrap();
    (0..CONNECTS).for_each(|_| assert_is!(connect(&client), Err(Error::Rejected { .. })));
}

#[test]
fn a_client_keeps_its_ports_when_the_server_closes_each_connection() {
    isolated(|| ask_a_server_that_closes(WILDCARD_CLIENT));
}

#[test]
fn a_client_on_a_named_address_keeps_its_ports_when_the_server_closes_each_connection() {
    isolated(|| ask_a_server_that_closes(NAMED_CLIENT));
}

#[test]
fn a_client_keeps_its_ports_when_the_server_rejects_each_request() {
    isolated(|| ask_a_server_that_rejects(WILDCARD_CLIENT));
}

#[test]
fn a_client_on_a_named_address_keeps_its_ports_when_the_server_rejects_each_request() {
    isolated(|| ask_a_server_that_rejects(NAMED_CLIENT));
}
