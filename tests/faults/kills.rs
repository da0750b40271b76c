//! Peers that are killed at random points of connect, send and RMA.

use std::collections::VecDeque;
use std::{env, process, thread};

use crate::assert_is;
use crate::support::system::{Scratch, Usage};
use crate::support::*;
use crate::traffic::Node;

#[test]
fn the_survivor_of_random_kills_hears_at_once_carries_on_and_keeps_nothing() {
    each_link_alone(|link| {
        let scratch = Scratch::enter();
        let (rounds, mut random) = (size(20, 1000), Random::new(0));
        let (bystander, mut node) = (Echo::start(link), Node::new(link, 0, false));
        let steady = Remote::open(&node.endpoint, &bystander.uri, KIB);
        steady.exercise(&node.endpoint);
        settle(&node.endpoint, &steady.connection);
        let (before, mut warm) = (Usage::ours(), Usage::ours());
        node.drive(&bystander.uri);

        // Loading libfabric is slow, so victims start ahead of their turn.
        let mut starting = (1..=rounds).map(|seed| Node::spawn(link, seed, false));
        let mut ready: VecDeque<_> = starting.by_ref().take(3).collect();
        let mut delays = Vec::new();
        while let Some(victim) = ready.pop_front() {
            let mut victim = Echo::from(victim);
            victim.tell(node.endpoint.uri());
            node.drive(&victim.uri);
            node.run_for(Duration::from_micros(random.length(40_000) as u64));
            delays.push(node.kill(&mut victim));
            ready.extend(starting.next());
            if delays.len() as u64 == rounds / 2 {
                warm = Usage::ours();
            }
        }
        node.wind_down();
        round_trip(&node.endpoint, &steady.connection);
        assert_eq!(node.endpoint.counters().unwrap().queued_operations, 0);
        let after = before.await_return(process::id());
        scratch.inspect(Scratch::assert_empty);

        delays.sort();
        let [median, most, worst] = [50, 90, 100].map(|percent| delays[(delays.len() - 1) * percent / 100]);
        let late = delays.iter().filter(|&&delay| delay > ms(100)).count();
        figure(
            link,
            format!("{rounds} kills: heard in {median:.1?} (median), {worst:.1?} (worst), {late} over 100 ms"),
        );
        figure(
            link,
            format!(
                "kills: resident {} KiB halfway, {} KiB after; {:?}",
                warm.resident / KIB,
                after.resident / KIB,
                node.totals
            ),
        );
        assert!(after.resident < warm.resident + 16 * MIB, "{warm:?} grew to {after:?}");
        // A loaded machine can hold any one process back for longer than 100 ms.
        assert!(
            most < ms(100) * slowdown() && worst < ms(2000),
            "half within {median:?}, 90% within {most:?}, all within {worst:?}"
        );
    });
}

#[test]
fn a_death_is_noticed_though_a_forked_child_survives() {
    each_link(|link| {
        let mut echo = Echo::from(Process::spawn(link, |link| {
            let endpoint = Endpoint::bind(link).unwrap();
            Parent::tell(endpoint.uri());
            endpoint.admit();
            // This one outlives its parent, and ends when the test closes the channel.
            system::fork(|| {
                Parent::tell("forked");
                Parent::hear();
            });
            loop {
                thread::park();
            }
        }));
        let endpoint = Endpoint::builder().send_timeout(Some(ms(1000))).bind(link).unwrap();
        let connection = endpoint.reach(&echo.uri);
        echo.hear();
        echo.kill();
        let start = Instant::now();
        let count = u64::from(connection.send(b"anyone there?", 0).is_ok());
        let outcome = endpoint.completions_then_end(count);
        if transport(link) == Transport::Sm || tcp_address(link).is_some() {
            assert_eq!(outcome, (0, DisconnectReason::Lost));
        } else {
            assert_is!(outcome, (0, DisconnectReason::TimedOut | DisconnectReason::Lost));
        }
        figure(
            link,
            format!("a forked child survives: {:?} after {:.1?}, send timeout 1 s", outcome.1, start.elapsed()),
        );
    });
}

/// `scripts/soak` runs this with `FABRICCI_SOAK_SECONDS` set.
#[test]
fn soak_in_mixed_traffic_with_random_kills() {
    each_link_alone(|link| {
        let time = Duration::from_secs(env::var("FABRICCI_SOAK_SECONDS").map_or(2, |text| text.parse().unwrap()));
        let (mut node, mut random) = (Node::new(link, 0, true), Random::new(1));
        let (before, start) = (Usage::ours(), Instant::now());
        let (mut peers, mut kills, mut worst, mut halfway) = (Vec::new(), 0, Duration::ZERO, before);
        while start.elapsed() < time {
            while peers.len() < 3 {
                let peer = Echo::from(Node::spawn(link, random.below(1 << 30) as u64, true));
                peer.tell(node.endpoint.uri());
                node.drive(&peer.uri);
                peers.push(peer);
            }
            node.run_for(ms(random.below(size(400, 4000)) as u64));
            worst = worst.max(node.kill(&mut peers.swap_remove(random.below(3))));
            kills += 1;
            if start.elapsed() < time / 2 {
                halfway = Usage::ours();
            }
        }
        let end = Usage::ours();
        for mut peer in peers {
            node.kill(&mut peer);
        }
        node.wind_down();
        let (totals, resident) = (node.totals, [halfway, end].map(|usage| usage.resident / KIB));
        figure(link, format!("soak of {time:?}: {kills} kills, heard in {worst:.1?} at worst; {totals:?}"));
        figure(link, format!("soak: resident KiB halfway and at the end: {resident:?}"));
        assert!(totals.messages > 0 && totals.rma_bytes > 0);
        assert!(end.resident < halfway.resident + 32 * MIB, "{halfway:?} grew to {end:?}");
        before.await_return(process::id());
    });
}
