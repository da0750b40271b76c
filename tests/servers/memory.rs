//! What an endpoint holds stays bounded, and goes back once it is not needed.

use std::process;

use crate::assert_is;
use crate::common::*;
use crate::support::system::Usage;
use crate::support::*;

#[test]
fn one_writable_event_waits_at_most_for_a_sender_that_takes_none() {
    each_link(|link| {
        let pair = Pair::new(link);
        let (mut sent, mut taken, mut recoveries) = (0, 0, 0);
        while recoveries < size(100, 10_000) {
            let mut was_full = false;
            while pair.to_server.send_silent(&message(sent, 16 * KIB), 0) == Err(Error::Full) {
                expect_messages(&pair.server, taken..taken + 1);
                (taken, was_full) = (taken + 1, true);
            }
            (sent, recoveries) = (sent + 1, recoveries + u32::from(was_full));
        }
        expect_messages(&pair.server, taken..sent);
        assert_is!(pair.client.event(), OwnedEvent::Writable { .. });
        pair.client.assert_quiet();
    });
}

#[test]
fn a_region_dropped_during_its_write_is_freed_when_that_completes() {
    each_link_alone(|link| {
        let (echo, endpoint, len) = (Echo::start(link), Endpoint::bind(link).unwrap(), size(64, 512) * MIB);
        let remote = Remote::open(&endpoint, &echo.uri, len);
        let before = Usage::ours().resident;
        let source = Memory::holding(&endpoint, Kind::Allocated, &vec![1; len], Access::Local);
        remote.connection.write(Rma::new(&source, remote.handle(Kind::Registered), len), 1).unwrap();
        drop(source);
        assert_eq!(endpoint.sent(), (1, Ok(())));
        let start = Instant::now();
        eventually("the region is freed", || Usage::ours().resident < before + len / 4);
        figure(link, format!("a dropped region of {} MiB: freed {:.1?} after its write", len / MIB, start.elapsed()));
        round_trip(&endpoint, &remote.connection);
    });
}

#[test]
fn connections_that_idle_after_a_burst_give_its_memory_back() {
    on_shared_memory(|link| {
        system::set_limit(rustix::process::Resource::Nofile, None);
        let (echo, endpoint, count) = (Echo::start(link), Endpoint::bind(link).unwrap(), size(300, 2000));
        let connections = reach_many(&endpoint, &echo.uri, count);
        let resident = || [process::id(), echo.id()].map(|process| Usage::of(process).resident);
        let burst = |connection: &Connection| {
            (0..32).for_each(|number| connection.send_silent(&message(number, 4 * KIB), 0).unwrap());
            expect_messages(&endpoint, 0..32);
        };
        let before = resident();
        connections.iter().for_each(burst);
        let (peak, start) = (resident(), Instant::now());
        let is_back =
            |now: [usize; 2]| (0..2).all(|at| now[at] < before[at] + 2 * MIB + count * 5 * rustix::param::page_size());
        eventually("the memory is back", || {
            std::thread::sleep(ms(100));
            is_back(resident())
        });
        let [before, peak, after] = [before, peak, resident()].map(|both| both.map(|bytes| bytes / MIB));
        let took = start.elapsed();
        figure(
            link,
            format!("{count} bursts, MiB of client and server: {before:?}, {peak:?}, {after:?} in {took:.1?}"),
        );
        connections.iter().step_by(10).for_each(burst);
    });
}
