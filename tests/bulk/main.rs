//! Long messages, the program's own memory, scattered pages and windows, with peers that freeze or die.

#[path = "../support/mod.rs"]
mod support;

mod frozen;
mod joined;
mod mapped_files;
mod messages;
mod own_buffers;
mod own_memory;
mod pieces;
mod pulls;
mod revoking;
mod sockets;
#[cfg(feature = "tokio")]
mod tasks;
mod windows;

use support::*;

/// The settings of an endpoint that takes messages of up to `len` bytes.
fn taking(len: usize) -> Builder {
    Endpoint::builder().max_send_size(len)
}

fn pair_taking(link: &str, len: usize) -> Pair {
    Pair::with(link, taking(len), taking(len), Attribute::ReliableOrdered)
}

/// The numbers below `count`, in an order that depends on `seed`.
fn shuffled(count: u32, seed: u64) -> Vec<u32> {
    let (mut numbers, mut random): (Vec<u32>, _) = ((0..count).collect(), Random::new(seed));
    (1..numbers.len()).for_each(|at| numbers.swap(at, random.below(at + 1)));
    numbers
}

fn is_all(bytes: &[u8], value: u8) -> bool {
    bytes == vec![value; bytes.len()]
}
