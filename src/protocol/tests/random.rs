//! Random programs on both sides, held to the contract by the model.

use std::time::Duration;

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::model::{Call, Flaw, Model, Outcome, Transfer};
use crate::memory::Direction;
use crate::protocol::{MAX_SHORT_MESSAGE, Settings};
use crate::testing::sim::{DirectAccess, Nature, Pair};

fn nature() -> impl Strategy<Value = Nature> {
    let reach = select(vec![DirectAccess::Frames, DirectAccess::InCall, DirectAccess::Started]);
    (any::<u64>(), select(vec![1, 2, 8, 1000]), reach, any::<bool>())
        .prop_map(|(seed, room, reach, outlasts_close)| Nature { seed, room, reach, outlasts_close })
}

fn settings() -> impl Strategy<Value = Settings> {
    let budgets =
        (select(vec![2, 12, 1000]), select(vec![2 * MAX_SHORT_MESSAGE, 32 << 20]), select(vec![1, 1000, 8 << 20]));
    (budgets, any::<bool>(), any::<bool>()).prop_map(|(budgets, keepalive, has_background)| {
        let (max_operations, max_queued_bytes, short_read_ahead) = budgets;
        let mut settings = Settings {
            max_send_size: MAX_SHORT_MESSAGE,
            max_operations,
            max_queued_bytes,
            short_read_ahead,
            has_background,
            ..Settings::default()
        };
        settings.timeouts.set_keepalive(keepalive.then_some(Duration::from_secs(3)));
        settings
    })
}

fn outcome() -> impl Strategy<Value = Outcome> {
    select(vec![Outcome::Event, Outcome::Event, Outcome::Silent, Outcome::Ticket])
}

fn transfer() -> impl Strategy<Value = Transfer> {
    let flaw = prop_oneof![12 => Just(None), 1 => Just(Some(Flaw::Secret)), 1 => Just(Some(Flaw::Range))];
    let len = prop_oneof![1..40usize, 1..1000usize];
    let (directions, piece_len) = (select(vec![Direction::Read, Direction::Write]), select(vec![1000, 1000, 300, 9]));
    (directions, 0..4usize, 0..4usize, (len, piece_len), flaw, any::<bool>(), 0..3u8).prop_map(
        |(direction, local, remote, (len, piece_len), flaw, message, fence)| Transfer {
            direction,
            local,
            remote,
            len,
            piece_len,
            flaw,
            message,
            fence: fence == 0,
        },
    )
}

/// Programs that only send and take events. Most lengths are short, and the others soon fill the window.
fn messaging() -> impl Strategy<Value = Call> {
    let len = prop_oneof![2 => 0..30usize, 1 => 0..100usize, 1 => 50_000..=MAX_SHORT_MESSAGE];
    prop_oneof![
        4 => (0..3usize, len, outcome()).prop_map(|(lane, len, outcome)| Call::Send { lane, len, outcome }),
        2 => Just(Call::Progress),
        2 => Just(Call::Tick),
        5 => (1..8usize).prop_map(Call::Take),
    ]
}

fn with_rma() -> impl Strategy<Value = Call> {
    prop_oneof![
        30 => messaging(),
        15 => (0..3usize, transfer(), outcome()).prop_map(|(lane, rma, outcome)| Call::Rma { lane, rma, outcome }),
        1 => (0..4usize).prop_map(Call::Deregister),
        1 => Just(Call::Settle),
    ]
}

fn with_closing() -> impl Strategy<Value = Call> {
    prop_oneof![
        50 => with_rma(),
        1 => (0..3usize).prop_map(Call::Disconnect),
        1 => any::<bool>().prop_map(|accept| Call::Connect { accept }),
    ]
}

fn with_failures() -> impl Strategy<Value = Call> {
    prop_oneof![
        60 => with_closing(),
        1 => (0..3usize).prop_map(Call::Cut),
        1 => (0..40u64).prop_map(|seconds| Call::Stall(Duration::from_secs(seconds))),
    ]
}

/// Adds pausing, readers and queue limits to other calls.
fn diverting(others: impl Strategy<Value = Call>) -> impl Strategy<Value = Call> {
    prop_oneof![
        20 => others,
        2 => (0..3usize, any::<bool>()).prop_map(|(lane, paused)| Call::Pause { lane, paused }),
        2 => (0..3usize, any::<bool>()).prop_map(|(lane, present)| Call::Reader { lane, present }),
        3 => (0..3usize, 1..5usize).prop_map(|(lane, count)| Call::Read { lane, count }),
        1 => (0..3usize, select(vec![None, Some(0), Some(100)])).prop_map(|(lane, bytes)| Call::Limit { lane, bytes }),
    ]
}

/// Mixes long messages into a run, whose receivers have memory for one of them, or for a few.
fn long_runs(others: impl Strategy<Value = Call>) -> impl Strategy<Value = Run> {
    const LONGEST: usize = 80_000;
    let long = (0..3usize, MAX_SHORT_MESSAGE + 1..=LONGEST, outcome());
    let calls = prop_oneof![5 => others, 1 => long.prop_map(|(lane, len, outcome)| Call::Send { lane, len, outcome })];
    (runs(calls), select(vec![1, 2, 5, 1000])).prop_map(|(mut run, room)| {
        for settings in &mut run.1 {
            (settings.max_send_size, settings.max_receive_bytes) = (LONGEST, Some(room * LONGEST));
        }
        run
    })
}

/// The link, the settings, the position at which the first connection starts, and each side's calls.
type Run = (Nature, [Settings; 2], u32, Vec<(usize, Call)>);

fn runs(call: impl Strategy<Value = Call>) -> impl Strategy<Value = Run> {
    let start = (select(vec![0, 1 << 31]), 0..3000u32).prop_map(|(edge, before): (u32, u32)| edge.wrapping_sub(before));
    (nature(), [settings(), settings()], start, prop::collection::vec((0..2usize, call), 0..150))
}

fn check((nature, settings, start, calls): Run) {
    let mut model = Model::new(Pair::new(nature, settings), start);
    calls.into_iter().for_each(|(side, call)| model.call(side, call));
    model.finish();
}

/// Programs that poll and seldom tick, so that most messages go straight to the link.
fn polling() -> impl Strategy<Value = Call> {
    prop_oneof![
        10 => (0..30usize, outcome()).prop_map(|(len, outcome)| Call::Send { lane: 0, len, outcome }),
        10 => (1..4usize).prop_map(Call::Take),
        5 => Just(Call::Progress),
        1 => (transfer(), outcome()).prop_map(|(rma, outcome)| Call::Rma { lane: 0, rma, outcome }),
        3 => with_failures(),
    ]
}

#[test]
fn a_fence_holds_later_rma_back_even_if_its_own_region_is_deregistered() {
    let write = |local, fence| {
        let rma = Transfer {
            direction: Direction::Write,
            local,
            remote: 1,
            len: 32,
            piece_len: 32,
            flaw: None,
            message: false,
            fence,
        };
        Call::Rma { lane: 0, rma, outcome: Outcome::Event }
    };
    for seed in 0..32 {
        let grant = [write(0, false), Call::Settle];
        let race = [write(0, false), write(2, true), write(0, false), Call::Deregister(2)];
        let calls = grant.into_iter().chain(race).chain(vec![Call::Progress; 8]).map(|call| (0, call));
        check((
            Nature { seed, reach: DirectAccess::Started, ..Nature::default() },
            Default::default(),
            0,
            calls.collect(),
        ));
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn messages_arrive_once_and_in_order(run in runs(messaging())) {
        check(run);
    }

    #[test]
    fn a_polling_loop_keeps_the_contract_between_ticks(run in runs(polling())) {
        check(run);
    }

    #[test]
    fn rma_moves_the_right_bytes_or_fails_for_a_reason(run in runs(with_rma())) {
        check(run);
    }

    #[test]
    fn closing_loses_nothing(run in runs(with_closing())) {
        check(run);
    }

    #[test]
    fn pauses_and_readers_keep_messages_in_order(run in runs(diverting(messaging()))) {
        check(run);
    }

    #[test]
    fn pauses_and_readers_lose_nothing_to_closing(run in runs(diverting(with_closing()))) {
        check(run);
    }

    #[test]
    fn pauses_and_readers_bear_breaks_and_stalls(run in runs(diverting(with_failures()))) {
        check(run);
    }

    #[test]
    fn long_messages_keep_their_place_among_the_rest(run in long_runs(diverting(with_closing()))) {
        check(run);
    }

    #[test]
    fn long_messages_bear_breaks_and_stalls(run in long_runs(diverting(with_failures()))) {
        check(run);
    }

    #[test]
    fn breaks_and_stalls_complete_everything_once(run in runs(with_failures())) {
        check(run);
    }
}
