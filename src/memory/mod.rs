//! Bytes, and who owns them: spans of foreign memory, what backs a region, the slots that hold messages, and tables.

mod arena;
mod caching;
mod extents;
mod held;
mod joined;
mod posted;
mod region;
mod slot;
mod span;
mod table;

pub(crate) use arena::{Arena, ArenaSegment, Writing, segment_size};
pub(crate) use caching::Caching;
pub(crate) use extents::{Extent, Extents, RangeMap, up_to};
pub(crate) use held::HeldSpans;
pub(crate) use joined::Joined;
pub(crate) use posted::PostedBuffer;
pub use region::Access;
pub(crate) use region::{Backing, Direction, Memory, Piece};
pub(crate) use slot::{Pool, Returns, Slot, SlotQueue};
pub(crate) use span::{Destination, Destinations, MAX_PARTS, Span, Spans};
pub(crate) use table::Table;

pub(crate) use crate::gpu::{Gpu, GpuKind};
