//! Carries the frames of channels in packets, for both kinds of link.

mod budget;
mod buffers;
mod channels;
mod control;
mod format;
mod receiving;
mod sending;

pub(super) use buffers::{Buffers, Done, MAX_RECEIVES};
pub(super) use channels::{ChannelState, Channels};
pub(super) use control::{ControlKind, ControlMessage};
pub(super) use format::{ChannelId, MAX_MTU, MIN_MTU, datagram_limit, packet_capacity};
pub(super) use receiving::is_unproven;
