//! What the Python objects of one endpoint share.

mod contexts;
mod endpoint;
pub mod peers;

pub use contexts::EventContext;
pub use endpoint::EndpointState;
pub use peers::{Key, Peer};
