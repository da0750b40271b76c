//! Single flows that stall or break.

use std::thread;

use crate::support::*;
use crate::*;

/// Sends numbered messages of mixed lengths, stalls random flows meanwhile, and perhaps cuts one.
fn stall_and_cut(seed: u64, cuts: bool) {
    const COUNT: u64 = 24;
    let mut random = Random::new(seed);
    let (pair, network) = usual_pair();
    let ends = [Initiator::client(&pair), Initiator::server(&pair)];
    let Initiator { endpoint, connection, peer } = ends[random.below(2)];
    let flows = Initiator { endpoint, connection, peer }.spread(Bulk::Message, &network, 4);
    let len =
        |random: &mut Random| 16 + [random.below(100), random.below(64 * KIB), random.below(2 * MIB)][random.below(3)];
    let sent: Vec<_> = (0..COUNT).map(|number| Bytes::from(message(number, len(&mut random)))).collect();
    // The victim is stalled before this last message, which needs every flow.
    let sent = [sent, vec![Bytes::from(message(COUNT, LEN))]].concat();
    let (victim, cut_end) = (&flows[random.below(4)], random.below(2));
    thread::scope(|scope| {
        scope.spawn(|| {
            for (context, bytes) in (0..).zip(&sent) {
                if context == COUNT {
                    victim.set_stalled(true);
                }
                eventually("there is room", || connection.send_bytes(bytes.clone(), context) != Err(Error::Full));
                let flow = &flows[random.below(4)];
                if !Arc::ptr_eq(flow, victim) || context < COUNT {
                    flow.set_stalled(true);
                    thread::sleep(ms(random.below(8) as u64));
                    flow.set_stalled(false);
                }
            }
            if cuts {
                victim.cut(cut_end);
            }
            victim.set_stalled(false);
        });
    });
    let mut arrived = 0;
    while cuts || arrived < sent.len() {
        match peer.event() {
            OwnedEvent::Recv { data, .. } => assert!(*data == sent[arrived], "seed {seed}: message {arrived} is wrong"),
            OwnedEvent::Disconnected { reason: DisconnectReason::Lost, .. } if cuts => break,
            other => panic!("seed {seed}: unexpected {other:?}"),
        }
        arrived += 1;
    }
    if cuts {
        let (successes, reason) = endpoint.completions_then_end(COUNT + 1);
        assert_eq!(reason, DisconnectReason::Lost, "seed {seed}");
        assert!(successes as usize <= arrived, "seed {seed}: a message was lost in silence");
    } else {
        (0..=COUNT).for_each(|context| assert_eq!(endpoint.sent(), (context, Ok(())), "seed {seed}"));
        pair.assert_works();
    }
}

#[test]
fn stalled_flows_change_no_byte_and_no_order() {
    (0..size(2, 50)).for_each(|seed| stall_and_cut(seed, false));
}

#[test]
fn a_cut_flow_ends_the_connection_at_both_ends_and_no_lost_message_succeeds() {
    (0..size(6, 200)).for_each(|seed| stall_and_cut(seed, true));
}

#[test]
fn a_receiver_that_waits_on_a_stalled_flow_learns_that_the_sender_has_given_up() {
    let impatient = || builder().peer_timeout(Some(ms(1500)));
    let (pair, network) = capped_pair(impatient(), impatient(), Cap::EachFlow);
    Initiator::client(&pair).spread(Bulk::Message, &network, 4)[2].set_stalled(true);
    let outcome = pair.to_server.send_bytes(Bytes::from(vec![1; LEN]), Completion::Blocking);
    assert_eq!(outcome, Err(Error::TimedOut));
    assert_eq!(pair.server.disconnected(), DisconnectReason::TimedOut);
}
