//! Timeouts, and work that can wait. The hot path never reads a clock: it sets flags, which the next tick turns into times.

mod deadlines;
mod on_timeout;

#[cfg(test)]
pub(super) use deadlines::ACK_DELAY;
pub(super) use deadlines::{Deadlines, Timers};
