//! What the Python objects of one endpoint share.

mod contexts;
mod endpoint;
pub mod peers;

pub use contexts::Context;
pub use endpoint::Shared;
pub use peers::{Key, Peer};
