//! The public types: thin handles on the runtime, and their documentation.

mod builder;
mod connection;
mod endpoint;
mod event;
mod event_channel;
mod gpu;
mod inbox;
mod opening;
mod operation;
mod receiving;
mod region;
mod registering;
mod request;
mod rma;
mod security;
#[cfg(feature = "tokio")]
mod sink;
#[cfg(feature = "tokio")]
mod tasks;
mod waiting;
mod window;

pub use builder::{Builder, Progress};
pub use connection::{Completion, Connection};
pub use endpoint::Endpoint;
pub use event::{Event, Message, OwnedEvent};
pub use gpu::GpuMemory;
pub use inbox::Inbox;
pub use operation::{Connecting, Operation, Place, Work};
pub use receiving::Receiving;
pub use region::Region;
pub use request::ConnectRequest;
pub use rma::Rma;
#[cfg(feature = "tokio")]
pub use sink::MessageSink;
pub use waiting::{Driver, Readiness};
pub use window::Window;
