//! Peers that are frozen by `SIGSTOP`, and peers that are only busy.

use std::thread;

use crate::assert_is;
use crate::support::*;

const TIMEOUT: Duration = ms(500);

#[test]
fn every_timer_fires_on_time_against_a_frozen_peer() {
    each_link(|link| {
        let (echo, endpoint) = (Echo::start(link), Endpoint::builder().connect_timeout(TIMEOUT).bind(link).unwrap());
        endpoint.connect(&echo.uri, b"", Attribute::ReliableOrdered, 0, Some(PATIENCE)).unwrap();
        let connection = endpoint.connected().unwrap();
        round_trip(&endpoint, &connection);
        let start = Instant::now();
        connection.set_keepalive(Some(TIMEOUT)).unwrap();
        echo.freeze();
        assert_is!(endpoint.event(), OwnedEvent::KeepaliveTimedOut { .. });
        let keepalive = assert_on_time(start, TIMEOUT);

        let start = Instant::now();
        connection.set_send_timeout(Some(TIMEOUT)).unwrap();
        connection.send(b"unheard", 0).unwrap();
        assert_eq!(endpoint.completions_then_end(1), (0, DisconnectReason::TimedOut));
        let send = assert_on_time(start, TIMEOUT);

        let start = Instant::now();
        endpoint.ask(&echo.uri);
        assert_eq!(endpoint.connected(), Err(Error::TimedOut));
        let connect = assert_on_time(start, TIMEOUT);
        figure(
            link,
            format!("timers of {TIMEOUT:?}: keepalive {keepalive:.1?}, send {send:.1?}, connect {connect:.1?}"),
        );

        echo.thaw();
        endpoint.connect(&echo.uri, b"", Attribute::ReliableOrdered, 0, Some(PATIENCE)).unwrap();
        round_trip(&endpoint, &endpoint.connected().unwrap());
    });
}

#[test]
fn no_blocking_call_deregistration_or_drop_waits_for_a_frozen_peer_without_bound() {
    each_link(|link| {
        let (echo, endpoint) = (Echo::start(link), Endpoint::builder().linger(TIMEOUT).bind(link).unwrap());
        let remotes = [(); 4].map(|()| Remote::open(&endpoint, &echo.uri, 16 * MIB));
        let ours = Memory::new(&endpoint, Kind::Registered, 16 * MIB, Access::ReadWrite);
        let rma = |remote: &Remote| Rma::new(&ours, remote.handle(Kind::Registered), 16 * MIB);
        echo.freeze();
        remotes[..3].iter().for_each(|remote| remote.connection.set_send_timeout(Some(TIMEOUT)).unwrap());
        let start = Instant::now();
        let results = thread::scope(|scope| {
            let calls = [
                scope.spawn(|| remotes[0].connection.send_blocking(b"")),
                scope.spawn(|| remotes[1].connection.write(rma(&remotes[1]), Completion::Blocking)),
                scope.spawn(|| remotes[2].connection.read(rma(&remotes[2]), Completion::Blocking)),
            ];
            calls.map(|call| call.join().unwrap())
        });
        assert_eq!(results, [const { Err(Error::TimedOut) }; 3]);
        let blocking = assert_on_time(start, TIMEOUT);

        remotes[3].connection.write(rma(&remotes[3]), 0).unwrap();
        remotes[3].connection.read(rma(&remotes[3]), 1).unwrap();
        remotes[3].connection.send(b"", 2).unwrap();
        let start = Instant::now();
        let freed = ours.deregister();
        let deregistration = assert_on_time(start, Duration::ZERO);
        drop(freed);
        let start = Instant::now();
        drop(endpoint);
        let closing = start.elapsed();
        assert!(closing < TIMEOUT + ms(2000));
        figure(
            link,
            format!(
                "frozen peer, limits of {TIMEOUT:?}: blocking {blocking:.1?}, deregister {deregistration:.1?}, drop {closing:.1?}"
            ),
        );
    });
}

#[test]
fn a_peer_that_is_only_busy_is_not_reported_dead() {
    each_link(|link| {
        let mut busy = Process::spawn(link, |link| {
            let endpoint = Endpoint::bind(link).unwrap();
            Parent::tell(endpoint.uri());
            endpoint.admit();
            endpoint.poll(|_| {
                while !system::is_readable(std::io::stdin(), Duration::ZERO) {
                    std::hint::black_box(pattern(0, MIB));
                }
            });
        });
        let limit = Some(ms(750));
        let endpoint = Endpoint::builder().send_timeout(limit).keepalive(limit).bind(link).unwrap();
        let connection = endpoint.reach(&busy.hear());
        for _ in 0..size(2, 5) {
            connection.send_blocking(b"work").unwrap();
            assert_is!(endpoint.wait_event_timeout(ms(1000)), None);
        }
        busy.tell("done");
        busy.finish();
    });
}

#[test]
fn a_process_that_was_frozen_itself_does_not_blame_its_peer() {
    each_link(|link| {
        let echo = Echo::start(link);
        let mut client = Process::spawn(link, |link| {
            let limit = Some(ms(1000));
            let endpoint = Endpoint::builder().send_timeout(limit).keepalive(limit).bind(link).unwrap();
            let connection = endpoint.reach(&Parent::hear());
            Parent::tell("connected");
            Parent::hear();
            endpoint.assert_quiet();
            round_trip(&endpoint, &connection);
        });
        client.tell(&echo.uri);
        client.hear();
        client.freeze();
        thread::sleep(ms(1300));
        client.thaw();
        client.tell("go on");
        client.finish();
    });
}

/// If it cost much more, a server that once fell behind would stay behind, as each new client gave up in its turn.
#[test]
fn a_backlog_of_clients_that_gave_up_costs_the_server_about_what_live_ones_do() {
    const CLIENTS: usize = 200;
    each_link_alone(|link| {
        let (echo, endpoint) = (Echo::start(link), Endpoint::bind(link).unwrap());
        let steady = endpoint.reach(&echo.uri);
        let cost_of = |clients: &dyn Fn()| {
            let before = system::cpu_time(echo.id());
            clients();
            // This one is answered after the others.
            endpoint.reach(&echo.uri).disconnect();
            round_trip(&endpoint, &steady);
            system::cpu_time(echo.id()) - before
        };
        let live = cost_of(&|| (0..CLIENTS).for_each(|_| endpoint.reach(&echo.uri).disconnect()));
        let abandoned = cost_of(&|| {
            echo.freeze();
            for _ in 0..CLIENTS {
                endpoint.connect(&echo.uri, b"", Attribute::ReliableOrdered, 0, Some(ms(500))).unwrap();
            }
            (0..CLIENTS).for_each(|_| assert_is!(endpoint.connected(), Err(Error::TimedOut)));
            echo.thaw();
        });
        figure(link, format!("{CLIENTS} clients cost the server {live:.1?} live, {abandoned:.1?} abandoned"));
        assert!(abandoned < 4 * live + ms(20), "{live:?} live, {abandoned:?} abandoned");
    });
}
