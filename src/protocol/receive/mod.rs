//! Receiving.

pub(crate) mod admission;
pub(crate) mod budget;
pub(crate) mod credit;
pub(crate) mod frames;
pub(crate) mod long_message;
pub(crate) mod receiver;
