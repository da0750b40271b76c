//! TLS 1.3 on a socket, by rustls.
//!
//! Each end first sends a greeting in clear, which says how it protects the socket. TLS follows only if the two agree, and
//! carries all that a plain socket would, from its own greeting on. [`Tls`] holds an endpoint's credentials, and a
//! [`Session`] is one socket's state.

mod causes;
mod certificates;
mod config;
mod cursors;
mod raw_key;
mod records;
mod session;

pub(crate) use config::Tls;
pub(super) use session::Session;
