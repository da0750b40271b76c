//! The thread that makes progress whenever the program does not.
//!
//! While the program is active the thread only asks for ticks: it raises a flag, which the program's next call answers by
//! doing the slow work itself. A flag still raised a period later means that the program has gone away. Only then
//! does the thread take the lock, and it keeps the endpoint going, asleep on the links, until a call comes again. It
//! does not wait for a tick if the program has left frames behind that a link was holding for more to join.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::shared::{BACKGROUND, SIGNALLED, Shared, Stage, TICK};
use super::signals::Signals;
use crate::error::Result;
use crate::os::process;

/// How often the thread asks for a tick. Less costs a busy program more, and more leaves a peer waiting longer once the
/// program stops calling.
const PERIOD: Duration = Duration::from_millis(2);

pub(super) fn start(shared: &Arc<Shared>) -> Result<()> {
    let ours = Arc::clone(shared);
    let hold_timer = shared.signals.hold_timer.as_ref().map(|timer| timer.fd());
    let descriptors = [shared.signals.links(), hold_timer.as_slice()].concat();
    shared.spawn("fabricci", move |_| {
        process::ask_for_short_slices();
        while take_over(&ours).is_some() && tick_while_active(&ours, &descriptors).is_some() {}
    })
}

fn running(shared: &Shared) -> Option<()> {
    (!shared.is_stopping.load(Ordering::Acquire)).then_some(())
}

/// Returns when the program has gone away. `None` means that the endpoint is closing.
fn tick_while_active(shared: &Shared, descriptors: &[RawFd]) -> Option<()> {
    let Signals { background, hold_timer, .. } = &shared.signals;
    while shared.engine.raise(TICK) & TICK == 0 {
        let (end, mut watched) = (Instant::now() + PERIOD, descriptors);
        while let Some(left) = end.checked_duration_since(Instant::now()) {
            running(shared)?;
            if !background.sleep(watched, Some(left)) {
                continue;
            }
            match hold_timer.as_ref().and_then(|timer| timer.answer(shared.engine.is_held())) {
                Some(true) => return Some(()),
                Some(false) => {}
                None => {
                    shared.engine.raise(SIGNALLED);
                    // The links stay readable until the program has looked, so they are watched once a period.
                    watched = &descriptors[shared.signals.links().len()..];
                }
            }
        }
    }
    Some(())
}

/// Returns when the program makes a call.
fn take_over(shared: &Shared) -> Option<()> {
    let signals = &shared.signals;
    shared.engine.raise(BACKGROUND);
    let in_charge = || shared.engine.flags() & BACKGROUND != 0;
    let mut busy_at = None;
    while in_charge() {
        running(shared)?;
        let mut engine =
            Some(shared.wrap(shared.engine.lock_without_bias())).filter(|engine| engine.stage == Stage::Open)?;
        let now = Instant::now();
        let sources = if engine.sleepers.has_leader() {
            // A waiting thread does our job.
            Some(&[][..])
        } else {
            if engine.protocol.tick(now, true) {
                busy_at = Some(now);
            }
            // A peer that is in the middle of an RMA has more on the way.
            let is_idle = busy_at.is_none_or(|at| now - at >= shared.spin.min(PERIOD));
            (is_idle && engine.arm(signals)).then_some(&signals.sources[..])
        };
        drop(engine);
        match sources {
            Some(sources) if in_charge() => _ = signals.background.sleep(sources, None),
            _ => std::thread::yield_now(),
        }
    }
    running(shared)
}
