//! The peer's RMAs on our regions. A write is dealt with as it arrives, and every other request by a response in its turn.

mod responses;
mod state;
mod writes;

pub(super) use state::Responder;
