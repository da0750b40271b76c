//! The bytes that operations carry: writing them, reading them, and with `--verify` checking them.

use std::hint::black_box;

use anyhow::{Result, bail};
use fabricci::{Bytes, MAX_MESSAGE};

/// One thread's buffers for operations of one size.
pub struct Payload {
    outgoing: Vec<u8>,
    incoming: Vec<u8>,
    /// A copy of `outgoing`, once it is wanted.
    shared: Option<Bytes>,
    verify: bool,
    thread: u64,
}

impl Payload {
    pub fn new(size: usize, verify: bool, thread: usize) -> Self {
        let mut payload =
            Self { outgoing: vec![0; size], incoming: vec![0; size], shared: None, verify, thread: thread as u64 };
        payload.fill(0);
        payload
    }

    /// The bytes of operation `number`. Without `--verify` they are always the same.
    #[inline(always)]
    pub fn bytes(&mut self, number: u64) -> &[u8] {
        if self.verify {
            self.fill(number);
        }
        &self.outgoing
    }

    pub fn shared(&mut self, number: u64) -> Bytes {
        match &self.shared {
            Some(bytes) if !self.verify => bytes.clone(),
            _ => {
                let bytes = Bytes::copy_from_slice(self.bytes(number));
                self.shared.insert(bytes).clone()
            }
        }
    }

    /// Reads all of `data`, which operation `number` brought. A long message is left where it is, as the bytes of an
    /// RMA are: it has come to memory that the program could keep.
    #[inline(always)]
    pub fn read(&mut self, number: u64, data: &[u8]) -> Result<()> {
        if self.verify || data.len() != self.incoming.len() {
            return self.check(number, data);
        }
        // A call to `memcpy` would cost the smallest messages a good part of their time.
        match <[u8; 8]>::try_from(data) {
            Ok(word) => _ = black_box(u64::from_ne_bytes(word)),
            Err(_) if data.len() > MAX_MESSAGE => _ = black_box(data),
            Err(_) => black_box(&mut self.incoming[..]).copy_from_slice(data),
        }
        Ok(())
    }

    /// Checks the bytes of operation `number`, which `fetch` copies out of a region.
    pub fn check_fetched(&mut self, number: u64, fetch: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<()> {
        let mut incoming = std::mem::take(&mut self.incoming);
        let outcome = fetch(&mut incoming).and_then(|()| self.check(number, &incoming));
        self.incoming = incoming;
        outcome
    }

    /// Makes bytes that differ by thread, by operation and by offset.
    #[inline(never)]
    fn fill(&mut self, number: u64) {
        let mut word =
            (number + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ self.thread.wrapping_mul(0x0101_0101_0101_0101);
        let (words, tail) = self.outgoing.as_chunks_mut();
        for bytes in words {
            *bytes = word.to_le_bytes();
            word = word.wrapping_add(0xd134_2543_de82_ef95);
        }
        tail.copy_from_slice(&word.to_le_bytes()[..tail.len()]);
    }

    #[inline(never)]
    fn check(&mut self, number: u64, data: &[u8]) -> Result<()> {
        if data.len() != self.outgoing.len() {
            bail!("operation {number} brought {} bytes, not {}", data.len(), self.outgoing.len());
        }
        self.fill(number);
        if data != self.outgoing {
            let offset = data.iter().zip(&self.outgoing).take_while(|(got, wanted)| got == wanted).count();
            let (got, wanted) = (data[offset], self.outgoing[offset]);
            bail!("verification failed: byte {offset} of operation {number} is {got:#04x}, not {wanted:#04x}");
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn verify_finds_any_one_wrong_byte() {
        let mut payload = Payload::new(21, true, 0);
        let good = payload.bytes(7).to_vec();
        payload.read(7, &good).unwrap();
        for offset in 0..good.len() {
            let mut bad = good.clone();
            bad[offset] ^= 1;
            assert!(payload.read(7, &bad).unwrap_err().to_string().contains(&format!("byte {offset} of operation 7")));
        }
    }

    #[test]
    fn verify_finds_a_repeated_short_or_misrouted_message() {
        let mut payload = Payload::new(1, true, 0);
        let earlier = payload.bytes(6).to_vec();
        assert!(payload.read(7, &earlier).is_err());
        assert!(payload.read(7, &[]).is_err());
        assert!(payload.read(7, Payload::new(1, true, 1).bytes(7)).is_err());
    }
}
