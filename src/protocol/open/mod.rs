//! A connection's life: the handshake that opens it, and the ways in which it ends.

mod byte_stream;
mod close;
mod handshake;
mod key_exchange;
mod lifecycle;
mod peer;
mod refusal;

pub(super) use lifecycle::{Lifecycle, Phase};
pub(crate) use peer::{PeerInfo, PeerRequest};
