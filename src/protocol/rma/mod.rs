//! Remote memory access. On each connection we are both the *initiator* of our own RMAs, and the *responder* to the peer's.

mod calls;
mod gpu_copies;
mod handle;
mod initiator;
mod regions;
mod request;
mod responder;
mod staging;
mod state;

pub(super) use handle::RawHandle;
pub use handle::RemoteHandle;
pub(super) use regions::Regions;
pub use request::RmaMethod;
pub(crate) use request::RmaRequest;
pub(super) use state::RmaState;
