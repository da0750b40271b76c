//! Shared-memory connections that are too many to be polled directly.

use std::thread;

use crate::support::*;

/// Sends a few messages at a time on random connections, and waits for them to come back.
fn bounce_off(reader: fn(&str)) {
    system::set_limit(rustix::process::Resource::Nofile, Some(4096));
    let echo = Echo::from(Process::spawn("sm://", reader));
    let (endpoint, mut random) = (sleeper("sm://"), Random::new(0));
    let connections: Vec<_> = (0..300).map(|_| endpoint.reach(&echo.uri)).collect();
    for round in 0..size(2000, 200_000) {
        // Long enough for hot rings to cool.
        if round % 50 == 0 {
            thread::sleep(ms(3));
        }
        (0..random.length(2000)).for_each(|_| std::hint::spin_loop());
        let (count, start) = (1 + random.below(6), Instant::now());
        (0..count).for_each(|_| connections[random.below(300)].send_silent(&message(round, 16), 0).unwrap());
        (0..count).for_each(|_| assert_eq!(number_of(&endpoint.received()), round));
        // The wait's last look, at its deadline, would find a message whose wake-up was lost.
        assert!(start.elapsed() < PATIENCE / 2, "round {round} was slept through");
    }
}

/// With no spin and no background thread, every wait is a sleep that only the peer ends.
fn sleeper(link: &str) -> Endpoint {
    Endpoint::builder().spin(Duration::ZERO).progress(Progress::Manual).send_timeout(None).bind(link).unwrap()
}

#[test]
fn a_sleeping_reader_misses_no_message_on_cold_connections() {
    alone(|_| bounce_off(|link| serve(&sleeper(link))));
}

#[test]
fn a_polling_reader_misses_no_message_on_cold_connections() {
    alone(|_| {
        bounce_off(|link| {
            let (endpoint, mut server) = (sleeper(link), Server::default());
            Parent::tell(endpoint.uri());
            loop {
                match endpoint.get_event() {
                    Some(event) => server.handle(&endpoint, event),
                    None => std::hint::spin_loop(),
                }
            }
        });
    });
}
