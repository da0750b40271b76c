//! How a `tcp` channel takes its socket over from the provider, once that has connected it. See [`pipes`](super::pipes).
//!
//! No byte of ours may reach an end whose provider still reads the socket. So:
//!
//! 1. Each end that has found its socket adds [`OFFER`] to its greeting, the server only if the client did.
//! 2. If both have, the server sends one empty packet through the provider, and closes its provider's endpoint.
//! 3. The client waits for that packet, and closes its own. It is always the first to send a frame.
#![allow(unsafe_code)]

use std::os::fd::{BorrowedFd, RawFd};

use zerocopy::IntoBytes;

use super::packet::{Id, Prefix};
use super::raw::{self, Code, Outcome};
use super::streams::{Streams, cause_of};

/// Follows a greeting. A peer of release 0.1 ignores it.
pub(super) const OFFER: &[u8] = b"socket\x01";

/// Whether the provider is known to leave a socket as it is when its endpoint closes.
pub(super) fn is_possible() -> bool {
    raw::version().is_ok_and(|(major, _)| major <= 2) && std::env::var_os("FI_TCP_IO_URING").is_none()
}

/// The server's step.
pub(super) fn announce(streams: &mut Streams, id: Id) -> Outcome {
    let Some(stream) = streams.find(id) else { return Ok(()) };
    let (endpoint, peer) = stream.route.as_ref().ok_or(Code(libc::ENOTCONN))?;
    // The socket is empty, so the provider writes this during the call.
    endpoint.inject(Prefix { id: stream.peer_id.0.into(), sequence: 0.into() }.as_bytes(), *peer)
}

/// Whether the client has had the server's packet.
pub(super) fn is_announced(streams: &mut Streams, id: Id) -> bool {
    streams.find(id).is_none_or(|stream| stream.received != 0)
}

/// Gives a channel a pipe on the provider's `socket`, and returns whether it could. The caller then closes the endpoint.
pub(super) fn take_socket(streams: &mut Streams, id: Id, socket: RawFd) -> bool {
    let (Some(token), Some(pipes)) = (streams.find(id).map(|stream| stream.token), &mut streams.pipes) else {
        return false;
    };
    // SAFETY: the provider keeps the socket open for as long as the channel has its endpoint.
    let ours = unsafe { BorrowedFd::borrow_raw(socket) }.try_clone_to_owned();
    let added = ours.and_then(|ours| pipes.add(id.index() as usize, ours, token));
    match added.map_err(|error| Code(error.raw_os_error().unwrap_or(libc::EIO))) {
        Ok(()) => streams.bring_up(id),
        Err(code) => streams.fail(id, cause_of(code, "open a connection")),
    }
    streams.has_pipe(id.index() as usize)
}
