//! Deadlines.

pub(crate) mod deadlines;
pub(crate) mod on_timeout;
