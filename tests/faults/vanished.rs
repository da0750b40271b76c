//! Hosts that vanish without a word, as a program that only receives sees them.

use crate::network::{Network, far_endpoint};
use crate::support::system::run;
use crate::support::*;

/// The shortest time that the kernel's keepalive can be set to.
const TIMEOUT: Duration = ms(2000);

/// Accepts one connection and dials another. For each line that it hears, it sends a message on both.
fn publish(link: &str) {
    let endpoint = far_endpoint(link);
    Parent::tell(endpoint.uri());
    let accepted = endpoint.admit();
    let connections = [accepted, endpoint.reach(&Parent::hear())];
    loop {
        Parent::hear();
        connections.iter().for_each(|connection| connection.send(b"news", 0).unwrap());
    }
}

/// How many of this host's TCP connections hold bytes that the peer's kernel has not acknowledged.
fn sockets_with_bytes_in_flight() -> usize {
    let sockets = run("ss --no-header --numeric --tcp state established");
    sockets.lines().filter(|line| line.split_whitespace().nth(1) != Some("0")).count()
}

/// A network whose near end has dialled one connection to a publisher, and accepted another.
fn subscribe(link: &str, builder: Builder) -> Option<Network> {
    let network = Network::with(link, builder, publish)?;
    network.endpoint.reach(&network.echo.uri);
    network.echo.tell(network.endpoint.uri());
    network.endpoint.admit();
    receive_news(&network);
    network.endpoint.assert_quiet();
    eventually("both connections are idle", || sockets_with_bytes_in_flight() == 0);
    Some(network)
}

fn receive_news(network: &Network) {
    network.echo.tell("publish");
    (0..2).for_each(|_| assert_eq!(network.endpoint.received(), b"news"));
}

#[track_caller]
fn assert_both_time_out(network: &Network, start: Instant) {
    for _ in 0..2 {
        assert_eq!(network.endpoint.disconnected(), DisconnectReason::TimedOut);
        assert_on_time(start, TIMEOUT);
    }
}

fn vanish_while_idle(link: &str, builder: Builder) {
    let Some(network) = subscribe(link, builder) else { return };
    let start = Instant::now();
    receive_news(&network);
    network.endpoint.assert_quiet();
    eventually("the acks have arrived", || sockets_with_bytes_in_flight() == 0);
    network.lose(100);
    assert_both_time_out(&network, start);
}

/// The kernel sends no keepalive probes while it has bytes to retransmit.
fn vanish_with_an_ack_in_flight(link: &str, builder: Builder) {
    let Some(network) = subscribe(link, builder) else { return };
    network.filter_far_end("add rule ip faults input drop");
    let start = Instant::now();
    receive_news(&network);
    eventually("both acks have left", || sockets_with_bytes_in_flight() == 2);
    network.lose(100);
    assert_both_time_out(&network, start);
}

#[test]
fn an_idle_receiver_notices_a_vanished_host_after_the_send_timeout() {
    each_link_alone(|link| vanish_while_idle(link, Endpoint::builder().send_timeout(Some(TIMEOUT))));
}

#[test]
fn a_receiver_whose_ack_is_in_flight_notices_a_vanished_host_after_the_send_timeout() {
    each_link_alone(|link| vanish_with_an_ack_in_flight(link, Endpoint::builder().send_timeout(Some(TIMEOUT))));
}

#[test]
fn an_idle_receiver_notices_a_vanished_host_after_the_peer_timeout() {
    each_link_alone(|link| vanish_while_idle(link, Endpoint::builder().peer_timeout(Some(TIMEOUT))));
}

#[test]
fn a_receiver_whose_ack_is_in_flight_notices_a_vanished_host_after_the_peer_timeout() {
    each_link_alone(|link| vanish_with_an_ack_in_flight(link, Endpoint::builder().peer_timeout(Some(TIMEOUT))));
}
