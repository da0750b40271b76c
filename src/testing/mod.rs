//! What only tests and fuzz targets use: the simulated link, the targets' bodies, and rings with no socket.

mod bare_ring;
pub mod fuzzing;
pub(crate) mod sim;
mod socket_bytes;
