//! Carries the frames of channels in packets, for both kinds of link.

pub(super) mod budget;
pub(super) mod buffers;
pub(super) mod channels;
pub(super) mod control;
pub(super) mod format;
mod receiving;
mod sending;
