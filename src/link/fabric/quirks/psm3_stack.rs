//! Turns a crash of psm3's into the error that it means to return.
//!
//! When a send fails at once, as one to a dead peer's socket does, `psm3_mq_isend2` writes through a request pointer that
//! it has not set. That pointer is a local variable of its caller, and so holds whatever was last on the stack there. We
//! fill that part of the stack with the address of memory that nobody reads.

use std::hint::black_box;
use std::sync::atomic::AtomicU64;

/// The memory that nobody reads. It is longer than psm3's request.
static DECOY: [AtomicU64; 128] = [const { AtomicU64::new(0) }; 128];

/// The provider's function must be the very next call, since any other would use the same stack.
#[inline(never)]
pub(crate) fn fill_with_decoy() {
    black_box(&[DECOY.as_ptr(); 128]);
}
