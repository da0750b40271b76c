//! The part of libfabric's ABI that fabricci uses, loaded at run time.
//!
//! Call [`load`] for the exported functions. Everything else is a call through an object's function table.
#![allow(unsafe_code)]

mod calls;
#[allow(missing_docs, non_camel_case_types, non_upper_case_globals, unsafe_op_in_unsafe_fn)]
#[allow(clippy::all, clippy::undocumented_unsafe_blocks)]
mod generated;
mod guard;
mod loader;

pub use calls::*;
pub use generated::*;
pub use guard::{tidily, with_own_settings, without_rxm_segments};
pub use loader::{Library, load, set_fallback};

/// The version that the structs here belong to. Asking for it keeps a newer library from writing past their ends.
pub const API_VERSION: u32 = 1 << 16 | 17;

/// No address: what connected endpoints pass for their peer.
pub const FI_ADDR_UNSPEC: fi_addr_t = u64::MAX;

/// Keeps a registration out of the provider's cache. It is not in the public headers, but is the same from 1.17 to 2.6.
pub const OFI_MR_NOCACHE: u64 = 1 << 60;
