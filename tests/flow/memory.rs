//! The receive budget holds, and costs no byte a second crossing.

use std::thread;

use crate::common::*;
use crate::support::system::Usage;
use crate::support::*;

#[test]
fn senders_that_share_a_small_budget_send_each_byte_once() {
    on_tcp(|link| {
        let server = taking(MIB).max_receive_bytes(4 * MIB).bind(link).unwrap();
        let (client, line) = (taking(MIB).bind(link).unwrap(), Line::to(server.uri(), 100.0, ms(80)));
        (0..16).for_each(|_| client.ask(&line.uri));
        let requests = [(); 16].map(|()| server.request());
        requests.into_iter().for_each(|request| request.accept(0));
        let connections = [(); 16].map(|()| server.accepted().and_then(|_| client.connected()).unwrap());
        let (start, each) = (Instant::now(), size(2, 8));
        thread::scope(|scope| {
            for connection in &connections {
                scope.spawn(move || {
                    (0..each).for_each(|number| connection.send_blocking(&message(number, MIB)).unwrap())
                });
            }
            (0..16 * each).for_each(|_| _ = number_of(&server.received()));
        });
        let (sent, carried) = (16 * each as usize * MIB, line.carried());
        let rate = sent as f64 * 8e-6 / start.elapsed().as_secs_f64();
        figure(
            link,
            format!("16 senders and a budget of 4 MiB: {carried} bytes for {sent}, at {rate:.0} of 100 Mbit/s"),
        );
        assert!(carried < sent + sent / 100, "{carried} bytes for {sent}");
    });
}

fn longest() -> usize {
    size(4, 16) * MIB
}

/// Sends messages of random lengths on each of 64 connections.
fn senders(link: &str) {
    let (endpoint, uri) = (taking(longest()).bind(link).unwrap(), Parent::hear());
    let (connections, data) = ([(); 64].map(|()| endpoint.reach(&uri)), fabricci::Bytes::from(vec![1; longest()]));
    Parent::hear();
    thread::scope(|scope| {
        for (connection, stream) in connections.iter().zip(0..) {
            let (mut random, data) = (Random::new(stream), &data);
            let mut next = move || data.slice(..1 + random.below(longest()));
            scope.spawn(move || (0..8).for_each(|_| connection.send_bytes(next(), Completion::Blocking).unwrap()));
        }
    });
    Parent::hear();
}

#[test]
fn messages_of_random_lengths_stay_within_the_budget_and_then_give_it_back() {
    each_link_alone(|link| {
        let budget = 16 * longest();
        let endpoint = taking(longest()).max_receive_bytes(budget).bind(link).unwrap();
        let senders = Process::spawn(link, senders);
        senders.tell(endpoint.uri());
        let _connections = [(); 64].map(|()| endpoint.admit());
        let before = Usage::ours();
        senders.tell("go");
        for number in 0..64 * 8 {
            // It is behind for a while, and then keeps up.
            thread::sleep(ms(if number < 200 { 3 } else { 0 }));
            crate::assert_is!(endpoint.event(), OwnedEvent::Recv { .. });
        }
        // The rings of shared memory are the link's, and no part of the budget.
        let rings = if transport(link) == Transport::Sm { 64 * 512 * KIB } else { 0 };
        let peak = Usage::ours().peak_resident - before.resident - rings;
        eventually("the memory is given back", || Usage::ours().resident < before.resident + 12 * MIB);
        figure(link, format!("64 senders and a budget of {} MiB: {} MiB at the peak", budget / MIB, peak / MIB));
        // Beyond the budget are the message with the overdraft, and the one that this program has just taken.
        assert!(peak <= budget + 2 * longest() + 2 * MIB, "{} MiB at the peak", peak / MIB);
    });
}

#[test]
fn the_memory_of_a_flood_of_short_messages_is_given_back() {
    each_link_alone(|link| {
        let endpoint = Endpoint::bind(link).unwrap();
        let mut senders = Process::spawn(link, |link| {
            let (endpoint, uri) = (Endpoint::bind(link).unwrap(), Parent::hear());
            let connections = [(); 300].map(|()| endpoint.reach(&uri));
            Parent::hear();
            (0..15).for_each(|_| connections.iter().for_each(|it| it.send_blocking(&[1; 16_000]).unwrap()));
            Parent::tell("sent");
            Parent::hear();
        });
        senders.tell(endpoint.uri());
        let _connections = [(); 300].map(|()| endpoint.admit());
        let before = Usage::ours().resident;
        senders.tell("go");
        senders.hear();
        // Those that the program keeps lie among the rest.
        let kept = Vec::from_iter(
            (0..300 * 15).map(|number| (number, endpoint.event())).filter(|(number, _)| number % 100 == 99),
        );
        eventually("the memory is given back", || Usage::ours().resident < before + 24 * MIB);
        drop(kept);
    });
}
