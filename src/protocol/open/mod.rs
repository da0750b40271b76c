//! Opening and closing a connection.

pub(crate) mod close;
pub(crate) mod handshake;
pub(crate) mod key_exchange;
pub(crate) mod peer;
