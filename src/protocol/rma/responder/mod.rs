//! The peer's RMAs on our regions. A write is dealt with as it arrives, and every other request by a reply in its turn.

mod replies;
mod state;
mod writes;

pub(super) use state::Responder;
