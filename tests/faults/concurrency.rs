//! Many threads on one endpoint, full rate both ways, and two processes on one core.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread;

use crate::support::*;

#[test]
fn eight_threads_send_and_take_events_on_one_endpoint() {
    each_link(|link| {
        let (echo, endpoint) = (Echo::start(link), Endpoint::bind(link).unwrap());
        let shared = endpoint.reach(&echo.uri);
        let remotes = [(); 8].map(|()| Remote::open(&endpoint, &echo.uri, 20 * KIB));
        let (each, start) = (size(2000, 100_000), Instant::now());
        // A message's cell gains 1 for its completion and 16 for its echo.
        let cells: Vec<_> = (0..8 * each).map(|_| AtomicU64::new(0)).collect();
        let take = |event: Event<'_>| match event {
            Event::Send { context, result: Ok(()), .. } => cells[context as usize].fetch_add(1, SeqCst),
            Event::Recv { data, .. } => cells[number_of(data) as usize].fetch_add(16, SeqCst),
            other => panic!("unexpected {other:?}"),
        };
        let await_cell = |number: u64| {
            let start = Instant::now();
            while cells[number as usize].load(SeqCst) < 17 {
                assert!(start.elapsed() < PATIENCE, "message {number} was lost");
                endpoint.with_event_timeout(ms(1), take);
            }
        };
        let work = |index: u64, remote: &Remote| {
            let (mut random, first) = (Random::new(index), index * each);
            for number in first..first + each {
                let connection = [&shared, &remote.connection][random.below(2)];
                connection.send(&message(number, random.length(2000)), number).unwrap();
                if number % 500 == 0 {
                    let (local, theirs) = (Kind::BOTH[random.below(2)], Kind::BOTH[random.below(2)]);
                    write_and_read_back(&endpoint, connection, local, remote.handle(theirs), number);
                }
                if number >= first + 100 {
                    await_cell(number - 100);
                }
            }
            (first..first + each).for_each(await_cell);
        };
        thread::scope(|scope| {
            for (index, remote) in (0..).zip(&remotes) {
                scope.spawn(move || work(index, remote));
            }
        });
        endpoint.assert_quiet();
        assert!(cells.iter().all(|cell| cell.load(SeqCst) == 17), "an event came twice");
        figure(link, format!("8 threads: {} messages echoed once each in {:.1?}", 8 * each, start.elapsed()));
    });
}

/// Sends whenever there is room, and takes events only when there is none.
fn blast(endpoint: &Endpoint, connection: &Connection) -> u64 {
    let (count, mut random) = (size(50_000, 2_000_000), Random::new(0));
    let (mut sent, mut completed, mut received, mut full) = (0, 0, 0, false);
    while completed < count || received < count {
        while !full && sent < count {
            match connection.send(&message(sent, random.length(16 * KIB)), sent) {
                Ok(()) => sent += 1,
                Err(Error::Full) => full = true,
                Err(error) => panic!("{error}"),
            }
        }
        match endpoint.event() {
            OwnedEvent::Send { context, result: Ok(()), .. } if context == completed => completed += 1,
            OwnedEvent::Recv { data, .. } if number_of(&data) == received => received += 1,
            OwnedEvent::Writable { .. } if full => full = false,
            other => panic!("unexpected {other:?}"),
        }
    }
    count
}

#[test]
fn both_sides_send_at_full_rate_without_deadlock() {
    each_link(|link| {
        let endpoint = Endpoint::bind(link).unwrap();
        let peer = Process::spawn(link, |link| {
            let endpoint = Endpoint::bind(link).unwrap();
            blast(&endpoint, &endpoint.reach(&Parent::hear()));
        });
        peer.tell(endpoint.uri());
        let (connection, start) = (endpoint.admit(), Instant::now());
        let count = blast(&endpoint, &connection);
        figure(
            link,
            format!(
                "{count} messages each way in {:.1?}, full {} times",
                start.elapsed(),
                endpoint.counters().unwrap().times_full
            ),
        );
        peer.finish();
    });
}

#[test]
fn two_spinning_processes_share_one_core() {
    each_link_alone(|link| {
        system::stay_on_one_core();
        let echo = Echo::from(Process::spawn(link, |link| {
            let endpoint = Endpoint::bind(link).unwrap();
            Parent::tell(endpoint.uri());
            loop {
                endpoint.poll(|event| match event {
                    Event::Recv { connection, data, .. } => connection.send_silent(data, 0).unwrap(),
                    Event::ConnectRequest(request) => request.accept(0),
                    _ => {}
                });
            }
        }));
        let endpoint = Endpoint::bind(link).unwrap();
        let connection = endpoint.reach(&echo.uri);
        let (rounds, start, used) = (size(500_u32, 20_000), Instant::now(), system::cpu_time(echo.id()));
        for number in 0..rounds.into() {
            connection.send_silent(&message(number, 64), 0).unwrap();
            assert!(endpoint.poll(|event| matches!(event, Event::Recv { data, .. } if number_of(data) == number)));
        }
        let used = (system::cpu_time(echo.id()) - used) / rounds;
        figure(
            link,
            format!(
                "one core: {rounds} round trips of {:.1?}, the server using {used:.1?} for each",
                start.elapsed() / rounds
            ),
        );
        assert!(used < ms(1) * slowdown(), "the server spun for {used:?} a round instead of yielding");
    });
}
