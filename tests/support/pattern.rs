//! Seeded random numbers, and data that shows when it is damaged, cut short or misplaced.

use std::sync::LazyLock;

/// A prime, so that data misplaced by any number of pages or chunks looks different.
const PERIOD: usize = 65_537;
/// A message starts with its number and its length.
const HEADER: usize = 12;

/// A linear congruential generator, which keeps a seed's meaning from one version of the suite to the next.
pub struct Random(u64);

impl Random {
    /// Different streams give different numbers from the same `FABRICCI_SEED`.
    pub fn new(stream: u64) -> Self {
        let seed: u64 = std::env::var("FABRICCI_SEED").map_or(1, |seed| seed.parse().expect("a whole number"));
        Self(seed.rotate_left(32) ^ stream.wrapping_mul(0x9e37_79b9_7f4a_7c15))
    }

    /// A number in `0..bound`, for a bound up to 2^32.
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (((self.0 >> 32) * bound as u64) >> 32) as usize
    }

    pub fn bytes(&mut self, len: usize) -> Vec<u8> {
        (0..len).map(|_| self.below(256) as u8).collect()
    }

    /// A message length from 12 to `max`, with small ones as likely as large ones.
    pub fn length(&mut self, max: usize) -> usize {
        let bound = (max >> self.below(12)).max(HEADER);
        HEADER + self.below(bound - HEADER + 1)
    }
}

static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| Random(7).bytes(PERIOD).repeat(2));

/// `len` bytes that depend on `key`.
pub fn pattern(key: u64, len: usize) -> Vec<u8> {
    let period = &NOISE[(key.wrapping_mul(7919) % PERIOD as u64) as usize..][..PERIOD];
    let mut bytes = Vec::with_capacity(len);
    while bytes.len() < len {
        bytes.extend_from_slice(&period[..PERIOD.min(len - bytes.len())]);
    }
    bytes
}

/// A message of at least 12 bytes, all of which [`number_of`] can check.
pub fn message(number: u64, len: usize) -> Vec<u8> {
    let mut bytes = pattern(number, len);
    bytes[..8].copy_from_slice(&number.to_le_bytes());
    bytes[8..HEADER].copy_from_slice(&(len as u32).to_le_bytes());
    bytes
}

/// Checks every byte of a [`message`], and returns its number.
#[track_caller]
pub fn number_of(data: &[u8]) -> u64 {
    assert!(data.len() >= HEADER, "a message was cut to {} bytes", data.len());
    let number = u64::from_le_bytes(data[..8].try_into().unwrap());
    assert!(data == message(number, data.len()), "message {number} of {} bytes is damaged", data.len());
    number
}
