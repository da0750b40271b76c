//! Restarts, crossed and abandoned connects, and strangers at the listener.

use std::thread;

use rustix::net::SendFlags;

use crate::assert_is;
use crate::support::system::Usage;
use crate::support::*;

#[test]
fn after_a_restart_on_the_same_address_old_connections_and_handles_fail_and_new_ones_work() {
    each_link_alone(|link| {
        if !system::private_ports(link) {
            return;
        }
        let (mut echo, endpoint) =
            (Echo::start(link), Endpoint::builder().send_timeout(Some(ms(5000))).bind(link).unwrap());
        let mut old = Remote::open(&endpoint, &echo.uri, 100 * KIB);
        let ours = endpoint.allocate(100 * KIB, Access::Local).unwrap();
        for _ in 0..size(2, 20) {
            old.exercise(&endpoint);
            echo.kill();
            echo = Echo::start(&echo.uri);
            assert_eq!(echo.uri, old.connection.peer_uri());
            old.connection.send_blocking(b"to the old one").unwrap_err();
            endpoint.disconnected();
            let new = Remote::open(&endpoint, &echo.uri, 100 * KIB);
            for kind in Kind::BOTH {
                let result = new.connection.write(Rma::new(&ours, old.handle(kind), ours.len()), Completion::Blocking);
                assert_eq!(result, Err(Error::Rma(RmaFault::Handle)));
            }
            old = new;
        }
        old.exercise(&endpoint);
    });
}

#[test]
fn two_processes_that_connect_to_each_other_at_once_get_two_connections() {
    fn cross(endpoint: &Endpoint, peer: &str) {
        endpoint.ask(peer);
        let mut received = Vec::new();
        while received.len() < 2 {
            match endpoint.event() {
                OwnedEvent::ConnectRequest(request) => request.accept(1),
                OwnedEvent::Connect { result, context, .. } | OwnedEvent::Accept { result, context, .. } => {
                    result.unwrap().send_silent(&[context as u8], 0).unwrap();
                }
                OwnedEvent::Recv { connection, data, .. } => received.push((connection.context(), data[0])),
                other => panic!("unexpected {other:?}"),
            }
        }
        received.sort();
        assert_eq!(received, [(0, 1), (1, 0)]);
    }
    each_link(|link| {
        let mut other = Process::spawn(link, |link| {
            let endpoint = Endpoint::bind(link).unwrap();
            loop {
                Parent::tell(endpoint.uri());
                cross(&endpoint, &Parent::hear());
            }
        });
        let endpoint = Endpoint::bind(link).unwrap();
        for _ in 0..size(20, 200) {
            let peer = other.hear();
            other.tell(endpoint.uri());
            cross(&endpoint, &peer);
        }
        other.hear();
    });
}

#[test]
fn a_client_that_gives_up_during_the_accept_leaves_nothing_behind() {
    each_link_alone(|link| {
        let (echo, endpoint) = (Echo::start(link), Endpoint::bind(link).unwrap());
        let steady = Remote::open(&endpoint, &echo.uri, KIB);
        settle(&endpoint, &steady.connection);
        let before = [Usage::ours(), Usage::of(echo.id())];
        let (mut random, rounds, mut gave_up) = (Random::new(0), size(200, 5000), 0);
        for _ in 0..rounds {
            let timeout = Duration::from_micros(random.length(3000) as u64);
            endpoint.connect(&echo.uri, b"", Attribute::ReliableOrdered, 0, Some(timeout)).unwrap();
            match endpoint.connected() {
                Ok(connection) => connection.disconnect(),
                Err(Error::TimedOut) => gave_up += 1,
                Err(error) => panic!("{error}"),
            }
        }
        round_trip(&endpoint, &steady.connection);
        before[0].await_return(std::process::id());
        before[1].await_return(echo.id());
        figure(link, format!("{gave_up} of {rounds} connects gave up"));
    });
}

#[test]
fn an_accept_for_a_client_that_has_died_ends_in_an_event() {
    each_link(|link| {
        let server = Endpoint::builder().keepalive(Some(ms(5000))).bind(link).unwrap();
        let mut client = Process::spawn(link, |link| drop(Endpoint::bind(link).unwrap().reach(&Parent::hear())));
        client.tell(server.uri());
        let request = server.request();
        client.kill();
        request.accept(0);
        match server.accepted() {
            Ok(_) => assert_eq!(server.disconnected(), DisconnectReason::Lost),
            Err(error) => assert_eq!(error, Error::Disconnected),
        }
        server.assert_quiet();
    });
}

#[test]
fn unanswered_requests_time_out_and_are_capped() {
    each_link(|link| {
        const CAP: usize = 8;
        let mut server = Process::spawn(link, |link| {
            let endpoint = Endpoint::builder().max_requests(CAP).bind(link).unwrap();
            Parent::tell(endpoint.uri());
            Parent::hear();
            let waiting = std::iter::from_fn(|| endpoint.wait_event_timeout(QUIET)).count();
            assert!(waiting <= CAP, "{waiting} requests were held");
            serve(&endpoint);
        });
        let (uri, endpoint) = (server.hear(), Endpoint::bind(link).unwrap());
        let start = Instant::now();
        for context in 0..50 {
            endpoint.connect(&uri, b"", Attribute::ReliableOrdered, context, Some(ms(1500))).unwrap();
        }
        let timed_out = (0..50).filter(|_| endpoint.connected().unwrap_err() == Error::TimedOut).count();
        assert_on_time(start, ms(1500));
        assert_eq!(timed_out, CAP, "the others should have been turned away at once");
        server.tell("answer now");
        round_trip(&endpoint, &endpoint.reach(&server.hear()));
    });
}

#[test]
fn health_checks_probes_and_idle_sockets_neither_stall_nor_busy_nor_fill_the_listener() {
    each_link(|link| {
        let (mut echo, endpoint) = (Echo::start(link), Endpoint::bind(link).unwrap());
        let steady = endpoint.reach(&echo.uri);
        settle(&endpoint, &steady);
        let before = Usage::of(echo.id());
        let greetings: [&[u8]; 5] =
            [b"", b"\x03", b"\r\n", b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n", &[0x16, 3, 1, 2, 0, 1]];
        let mut idle = Vec::new();
        for round in 0..size(20, 500) {
            for greeting in greetings {
                let Some(socket) = system::plain_socket(&echo.uri) else { return };
                if !greeting.is_empty() {
                    rustix::net::send(&socket, greeting, SendFlags::NOSIGNAL).ok();
                }
                match round {
                    0..4 => idle.push(socket),
                    _ if round % 2 == 0 => {
                        rustix::net::sockopt::set_socket_linger(&socket, Some(Duration::ZERO)).unwrap()
                    }
                    _ => {}
                }
            }
            round_trip(&endpoint, &steady);
        }
        let fresh = endpoint.reach(&echo.uri);
        round_trip(&endpoint, &fresh);
        fresh.disconnect();

        let used = system::cpu_time(echo.id());
        thread::sleep(ms(500));
        let used = system::cpu_time(echo.id()) - used;
        assert!(used < ms(50), "idle sockets cost {used:?} in half a second");
        assert_is!(endpoint.get_event(), None);
        drop(idle);
        before.await_return(echo.id());
        echo.assert_alive();
        figure(link, format!("{} probes; 20 idle sockets cost {used:.1?} in 500 ms", 5 * size(20, 500)));
    });
}
