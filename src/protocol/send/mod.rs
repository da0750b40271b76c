//! Sending.

pub(crate) mod backpressure;
pub(crate) mod budget;
pub(crate) mod long_message;
pub(crate) mod recall;
pub(crate) mod sender;
pub(crate) mod start;
pub(crate) mod transmit;
pub(crate) mod writer;
