//! The program's memory: borrowing its bytes, and keeping it alive while an operation uses it.

mod buffer;
mod dlpack;
mod held_bytes;
mod keep_alive;
mod layout;
pub mod lists;
pub mod parts;
mod purpose;
mod receive_buffer;

pub use buffer::RawBuffer;
pub use held_bytes::HeldBytes;
pub use keep_alive::{KeepAlive, defer_finalizers};
pub use purpose::Purpose;
pub use receive_buffer::ReceiveBuffer;
