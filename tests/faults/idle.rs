//! A waiting endpoint costs nothing, and misses nothing.

use std::thread;

use crate::support::*;

#[test]
fn a_waiting_endpoint_with_100_connections_uses_under_a_thousandth_of_a_core() {
    each_link(|link| {
        let (echo, endpoint) = (Echo::start(link), Endpoint::bind(link).unwrap());
        let connections: Vec<_> = (0..100).map(|_| endpoint.reach(&echo.uri)).collect();
        connections.iter().for_each(|connection| round_trip(&endpoint, connection));
        // For some seconds the server trims its rings and runs a last timer for each connection. Emulated, that is too much.
        thread::sleep(if slowdown() > 1 { Duration::from_secs(12) } else { ms(300) });
        let (time, before) = (Duration::from_secs(size(2, 20)), system::cpu_time(echo.id()));
        thread::sleep(time);
        let used = system::cpu_time(echo.id()) - before;
        figure(link, format!("idle with 100 connections: {used:?} of CPU in {time:?}"));
        assert!(used < time / 1000, "it used {used:?} in {time:?}");
        connections.iter().for_each(|connection| round_trip(&endpoint, connection));
    });
}

/// With no spin and no background thread, every wait is a sleep that only the peer's message ends.
pub fn sleeper(link: &str) -> Endpoint {
    Endpoint::builder().spin(Duration::ZERO).progress(Progress::Manual).send_timeout(None).bind(link).unwrap()
}

/// Bounces messages off a server, at varying moments of its falling asleep. Returns the longest round trip.
pub fn sleeping_round_trips(endpoint: &Endpoint, server: &str, rounds: u64) -> Duration {
    let (connection, mut random) = (endpoint.reach(server), Random::new(0));
    let round = |number| {
        (0..random.length(2000)).for_each(|_| std::hint::spin_loop());
        let start = Instant::now();
        connection.send_silent(&message(number, 16), 0).unwrap();
        assert_eq!(number_of(&endpoint.received()), number);
        let took = start.elapsed();
        // The wait's last look, at its deadline, would find a message whose wake-up was lost.
        assert!(took < PATIENCE / 4, "round {number} took {took:?}");
        took
    };
    (0..rounds).map(round).max().unwrap()
}

#[test]
fn no_wake_up_is_lost_in_sleeping_round_trips() {
    each_link(|link| {
        let echo = Echo::from(Process::spawn(link, |link| serve(&sleeper(link))));
        let (rounds, start) = (size(10_000, 1_000_000), Instant::now());
        let longest = sleeping_round_trips(&sleeper(link), &echo.uri, rounds);
        figure(link, format!("{rounds} sleeping round trips in {:.1?}, the longest {longest:.1?}", start.elapsed()));
    });
}
