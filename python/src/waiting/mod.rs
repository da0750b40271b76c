//! How a thread, an asyncio task or a callback waits for the library.

pub mod calls;
mod driver;
mod when_ready;

pub use calls::{Attempt, Attempted, Call, Deadline};
pub use driver::{Driver, Wakeups};
pub use when_ready::when_ready;
