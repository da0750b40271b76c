//! Point 6: closing loses nothing.

use std::thread;

use crate::assert_is;
use crate::support::*;

/// More than the receiver takes unasked, so that some are still queued at the close.
const COUNT: u64 = 900;

fn send_all(connection: &Connection) {
    (0..COUNT).for_each(|number| connection.send(&message(number, 16 * KIB), number).unwrap());
}

fn receive_all(endpoint: &Endpoint) {
    (0..COUNT).for_each(|number| assert_eq!(number_of(&endpoint.received()), number));
    assert_eq!(endpoint.disconnected(), DisconnectReason::Closed);
}

fn patient(link: &str) -> Pair {
    Pair::with(link, Endpoint::builder().linger(PATIENCE), Endpoint::builder(), Attribute::ReliableOrdered)
}

#[test]
fn sends_before_a_disconnect_arrive_and_no_event_follows_it() {
    each_link(|link| {
        let pair = patient(link);
        pair.to_client.send_blocking(b"queued, and never seen").unwrap();
        send_all(&pair.to_server);
        pair.to_server.disconnect();
        pair.to_server.disconnect();
        assert_eq!(pair.to_server.send(b"late", 0), Err(Error::Disconnected));
        receive_all(&pair.server);
        pair.client.assert_quiet();
    });
}

#[test]
fn a_write_before_a_disconnect_lands() {
    each_link(|link| {
        for (local, remote) in Kind::pairs() {
            let (pair, data) = (patient(link), pattern(1, 4 * MIB));
            let ours = Memory::holding(&pair.client, local, &data, Access::Local);
            let theirs = Memory::new(&pair.server, remote, data.len(), Access::Write);
            pair.to_server.write(Rma::new(&ours, theirs.handle(), data.len()).message(b"done"), 0).unwrap();
            pair.to_server.disconnect();
            assert_eq!(pair.server.received(), b"done");
            assert!(theirs.contents() == data);
        }
    });
}

#[test]
fn sends_before_the_drop_of_an_endpoint_arrive() {
    each_link(|link| {
        let Pair { client, server, to_server, .. } = patient(link);
        send_all(&to_server);
        let dropping = thread::spawn(move || drop(client));
        receive_all(&server);
        dropping.join().unwrap();
    });
}

#[test]
fn sends_before_a_normal_exit_arrive() {
    each_link(|link| {
        let server = Endpoint::bind(link).unwrap();
        let mut sender = Process::spawn(link, |link| {
            let endpoint = Endpoint::builder().linger(PATIENCE).bind(link).unwrap();
            send_all(&endpoint.reach(&Parent::hear()));
            Parent::tell("exiting");
            std::process::exit(0);
        });
        sender.tell(server.uri());
        server.admit();
        sender.hear();
        receive_all(&server);
        sender.finish();
    });
}

#[test]
fn an_owed_ack_survives_a_disconnect_a_drop_and_an_exit() {
    each_link(|link| {
        let endpoint = Endpoint::bind(link).unwrap();
        let mut receiver = Process::spawn(link, |link| {
            loop {
                let endpoint = Endpoint::bind(link).unwrap();
                Parent::tell(endpoint.uri());
                endpoint.admit();
                endpoint.with_event(|event| match event {
                    Event::Recv { connection, data: b"disconnect", .. } => connection.disconnect(),
                    Event::Recv { data: b"exit", .. } => std::process::exit(0),
                    _ => {}
                });
            }
        });
        for how in ["disconnect", "drop", "exit"] {
            endpoint.reach(&receiver.hear()).send(how.as_bytes(), 1).unwrap();
            assert_eq!(endpoint.sent(), (1, Ok(())), "{how}");
            assert_eq!(endpoint.disconnected(), DisconnectReason::Closed, "{how}");
        }
        receiver.finish();
    });
}

#[test]
fn a_reject_just_before_the_drop_keeps_its_reason() {
    each_link(|link| {
        let (client, server) = (Endpoint::bind(link).unwrap(), Endpoint::bind(link).unwrap());
        client.ask(server.uri());
        server.request().reject_with(b"closing").unwrap();
        drop(server);
        assert_is!(client.connected(), Err(Error::Rejected { reason, .. }) if reason == b"closing");
    });
}

#[test]
fn disconnect_does_not_wait_and_a_drop_waits_only_for_the_linger() {
    each_link(|link| {
        let echo = Echo::start(link);
        let [long, short] =
            [2 * PATIENCE, ms(300)].map(|linger| Endpoint::builder().linger(linger).bind(link).unwrap());
        let connections = [long.reach(&echo.uri), short.reach(&echo.uri)];
        echo.freeze();
        connections.iter().for_each(send_all);
        let start = Instant::now();
        connections[0].disconnect();
        drop(short);
        assert_on_time(start, ms(300));
        echo.thaw();
    });
}

#[test]
fn handles_that_outlive_their_endpoint_return_errors() {
    each_link(|link| {
        let Pair { client, server, to_client, .. } = Pair::new(link);
        let [allocated, registered] = Kind::BOTH.map(|kind| Memory::new(&server, kind, 8, Access::ReadWrite));
        client.ask(server.uri());
        let request = server.request();
        drop(server);
        assert_eq!(to_client.send(b"", 0), Err(Error::Closed));
        assert_eq!(to_client.send_blocking(b""), Err(Error::Closed));
        assert_eq!(to_client.write(Rma::new(&allocated, registered.handle(), 8), 0), Err(Error::Closed));
        assert_eq!(to_client.set_keepalive(None), Err(Error::Closed));
        assert_eq!(registered.copy_in(0, b"x"), Err(Error::Closed));
        to_client.disconnect();
        request.accept(0);
        for _ in 0..2 {
            assert_is!(client.event(), OwnedEvent::Disconnected { .. } | OwnedEvent::Connect { result: Err(_), .. });
        }
    });
}
