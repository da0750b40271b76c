//! The thread that makes progress whenever the program does not.
//!
//! While the program is active the thread only ticks: it raises a flag, which the program's next call answers by
//! doing the slow work itself. A flag still raised at the next tick means that the program has gone away. Only then
//! does the thread take the lock, and it keeps the endpoint going, asleep on the links, until a call comes again.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::Shared;
use crate::error::Result;
use crate::os::process;

/// Bits of `Shared::attention`. A tick is due.
const TICK: u32 = 1;
/// A link's descriptor is readable.
pub(super) const CONTROL: u32 = 2;
/// The thread has taken over, and must be woken to tick again.
pub(super) const BACKGROUND: u32 = 4;

const PERIOD: Duration = Duration::from_millis(2);

pub(super) fn start(shared: &Arc<Shared>) -> Result<()> {
    let ours = Arc::clone(shared);
    let thread =
        process::spawn("fabricci", move || while take_over(&ours).is_some() && tick_while_active(&ours).is_some() {})?;
    shared.threads.lock().handles.push(thread);
    Ok(())
}

fn running(shared: &Shared) -> Option<()> {
    (!shared.stopping.load(Ordering::Acquire)).then_some(())
}

/// Returns when the program has made no call for a whole period. `None` means that the endpoint is closing.
fn tick_while_active(shared: &Shared) -> Option<()> {
    let (bell, attention) = (&shared.signals.background, &shared.attention);
    while attention.fetch_or(TICK, Ordering::Relaxed) & TICK == 0 {
        let end = Instant::now() + PERIOD;
        // The descriptors stay readable until the program has looked, so they are watched once a period.
        let mut watched = shared.signals.links();
        while let Some(left) = end.checked_duration_since(Instant::now()) {
            running(shared)?;
            if bell.sleep(watched, Some(left)) {
                attention.fetch_or(CONTROL, Ordering::Relaxed);
                watched = &[];
            }
        }
    }
    Some(())
}

/// Returns when the program makes a call.
fn take_over(shared: &Shared) -> Option<()> {
    let signals = &shared.signals;
    shared.attention.fetch_or(BACKGROUND, Ordering::Relaxed);
    let in_charge = || shared.attention.load(Ordering::Relaxed) & BACKGROUND != 0;
    let mut busy_at = None;
    while in_charge() {
        running(shared)?;
        let mut engine = shared.wrap(shared.engine.lock_as_guest())?;
        let now = Instant::now();
        let sources = if engine.watch.leader.is_some() {
            // A waiting thread does our job.
            Some(&[][..])
        } else {
            if engine.protocol.tick(now, true) {
                busy_at = Some(now);
            }
            // A peer that is in the middle of an RMA has more on the way.
            let lull = busy_at.is_none_or(|at| now - at >= shared.spin.min(PERIOD));
            (lull && engine.arm(signals)).then_some(&signals.sources[..])
        };
        drop(engine);
        match sources {
            Some(sources) if in_charge() => _ = signals.background.sleep(sources, None),
            _ => std::thread::yield_now(),
        }
    }
    running(shared)
}
