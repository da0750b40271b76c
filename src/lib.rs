//! Connections, small messages and remote memory access (RMA) over shared memory and libfabric.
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

mod config;
mod connection;
mod device;
mod endpoint;
mod error;
mod event;
mod focus;
#[cfg(fuzzing)]
pub mod fuzzing;
#[cfg(all(test, not(fuzzing)))]
mod fuzzing;
mod link;
mod lock;
mod os;
mod protocol;
mod request;
mod rma;
mod uri;

pub use connection::{Completion, Connection};
pub use device::{Device, Libfabric, cross_process_copy, devices, libfabric};
pub use endpoint::{Builder, Endpoint, Progress};
pub use error::{DisconnectReason, Error, Result, RmaFault};
pub use event::{Event, Message, OwnedEvent};
pub use link::Access;
pub use protocol::{Attribute, Counters, DEFAULT_MAX_MESSAGE, MAX_MESSAGE, MAX_PAYLOAD, RemoteHandle};
pub use request::ConnectRequest;
pub use rma::{Region, Rma};
pub use uri::Transport;
