//! Connections, messages and remote memory access (RMA) over shared memory, TCP and libfabric.
//!
//! Open an [`Endpoint`], [connect](Endpoint::connect) by URI, [send](Connection::send) messages, move bulk data
//! by [`Rma`], and learn of everything from one stream of [`Event`]s.
//!
//! ```
//! use fabricci::{Attribute, Endpoint, Event};
//!
//! let endpoint = Endpoint::bind("sm://")?;
//! endpoint.connect(endpoint.uri(), b"", Attribute::ReliableOrdered, 0, None)?;
//! let mut received = None;
//! while received.is_none() {
//!     endpoint.with_event(|event| {
//!         match event {
//!             Event::ConnectRequest(request) => request.accept(0),
//!             Event::Connect { result, .. } => result?.send(b"hello", 0)?,
//!             Event::Recv { data, .. } => received = Some(data.to_vec()),
//!             _ => {}
//!         }
//!         Ok::<_, fabricci::Error>(())
//!     })?;
//! }
//! assert_eq!(received.as_deref(), Some(&b"hello"[..]));
//! # Ok::<_, fabricci::Error>(())
//! ```

#[cfg(not(target_os = "linux"))]
compile_error!("fabricci runs on Linux only: it needs memfd, epoll and abstract Unix sockets");

mod api;
mod config;
mod device;
mod encryption;
mod error;
mod gpu;
mod host;
mod key;
mod link;
mod logging;
mod memory;
mod origin;
mod os;
mod protocol;
mod runtime;
#[cfg(feature = "tokio")]
pub mod stream;
#[cfg(any(test, fuzzing))]
mod testing;
mod uri;
mod versions;

#[cfg(feature = "tokio")]
pub use api::MessageSink;
pub use api::{
    Builder, Completion, ConnectRequest, Connecting, Connection, Driver, Endpoint, Event, GpuMemory, Inbox, Message,
    Operation, OwnedEvent, Place, Progress, Readiness, Receiving, Region, Rma, Window, Work,
};
#[doc(no_inline)]
pub use bytes::Bytes;
pub use device::{Device, Libfabric, cross_process_copy, devices, libfabric};
pub use encryption::{Encryption, Identity};
pub use error::{DisconnectReason, Error, Result, RmaFault};
pub use gpu::{Gpu, GpuKind, gpus};
pub use memory::Access;
pub use origin::Origin;
pub use protocol::{
    Attribute, Counters, DEFAULT_MAX_MESSAGE, MAX_MESSAGE, MAX_PAYLOAD, MAX_SEND_SIZE, RemoteHandle, RmaMethod,
};
#[cfg(fuzzing)]
pub use testing::fuzzing;
pub use uri::Transport;
