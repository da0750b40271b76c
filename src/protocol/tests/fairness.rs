//! Connections take turns, in both directions.

use super::pair_on;
use crate::error::Error;
use crate::protocol::events::TURN;
use crate::protocol::{Attribute, ConnId, ConnectionEvent, EndpointEvent, NextEvent, Report};
use crate::testing::sim::{Nature, Pair};

fn each_pair(test: impl Fn(Pair)) {
    for (seed, room) in [(1, 8), (2, 100), (3, 1000)] {
        test(pair_on(Nature { seed, room, ..Nature::default() }));
    }
}

fn open<const N: usize>(pair: &mut Pair) -> [[ConnId; 2]; N] {
    [(); N].map(|()| pair.open(Attribute::ReliableOrdered))
}

fn flood(pair: &mut Pair, id: ConnId, count: usize) {
    (0..count).for_each(|_| pair.send(0, id, b"flood", Report::NONE).unwrap());
    pair.settle();
}

/// How many of the server's events come before the one that is `wanted`.
fn events_before(pair: &mut Pair, wanted: impl Fn(&NextEvent) -> bool) -> usize {
    std::iter::repeat_with(|| pair.take(1).expect("it never came")).take_while(|event| !wanted(event)).count()
}

#[test]
fn a_message_waits_for_one_turn_of_each_flood() {
    each_pair(|mut pair| {
        let [quiet, floods @ ..] = open::<4>(&mut pair);
        floods.iter().for_each(|ids| flood(&mut pair, ids[0], 2000));
        for _ in 0..20 {
            flood(&mut pair, quiet[0], 1);
            let waited = events_before(&mut pair, |event| matches!(event, NextEvent::Recv(id, _) if *id == quiet[1]));
            assert!(waited <= floods.len() * TURN as usize, "{waited}");
        }
    });
}

#[test]
fn a_request_waits_for_earlier_messages_but_for_no_more_than_1024() {
    for (backlog, expected) in [(10, 40..=40), (256, 1024..=1024), (1000, 1024..=1024), (3000, 1024..=1024)] {
        each_pair(|mut pair| {
            open::<4>(&mut pair).into_iter().for_each(|ids| flood(&mut pair, ids[0], backlog));
            pair.connect(0, b"", Attribute::ReliableOrdered, 0).unwrap();
            pair.settle();
            let waited =
                events_before(&mut pair, |event| matches!(event, NextEvent::Endpoint(EndpointEvent::Request(_))));
            assert!(expected.contains(&waited), "{waited} of {backlog}");
        });
    }
}

#[test]
fn senders_get_like_shares_beside_one_that_is_paused() {
    each_pair(|mut pair| {
        pair.sides[0].configure(|settings| settings.max_operations = 400).unwrap();
        let [paused, senders @ ..] = open::<9>(&mut pair);
        pair.sides[1].set_paused(paused[1], true);
        let fill = |pair: &mut Pair, id| {
            (0..).take_while(|_| pair.send(0, id, &[0; 4000], Report::event(0)) != Err(Error::Full)).count()
        };
        [paused].iter().chain(&senders).for_each(|ids| _ = fill(&mut pair, ids[0]));
        let mut sends = [0; 8];
        for _ in 0..100_000 {
            match pair.take(0) {
                Some(NextEvent::Connection(id, ConnectionEvent::Writable, _)) => {
                    let sent = fill(&mut pair, id);
                    senders.iter().position(|ids| ids[0] == id).into_iter().for_each(|at| sends[at] += sent);
                }
                Some(_) => {}
                None if sends.iter().sum::<usize>() > 2000 => break,
                None => while pair.tick(1) | pair.tick(0) | pair.take(1).is_some() {},
            }
        }
        sends.sort();
        assert!(sends[0] > 100 && sends[7] <= 2 * sends[0], "{sends:?}");
    });
}
