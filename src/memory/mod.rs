//! Bytes, and who owns them: spans of foreign memory, what backs a region, and the slots that hold messages.

mod arena;
mod region;
mod slot;
mod span;

pub(crate) use arena::{Arena, Plot, plot_size};
pub use region::Access;
pub(crate) use region::{Backing, Direction, Memory, Piece};
pub(crate) use slot::{Pool, Returns, Slot, SlotQueue};
pub(crate) use span::Span;
