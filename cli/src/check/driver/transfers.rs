//! Transfers that are kept in flight while something happens to their memory or their peer.

use anyhow::{Result, ensure};
use fabricci::{Completion, Error, Region, Rma};

use super::peer::{Direction, Peer, RemoteMemory, compare};
use crate::check::orders::{REGION_LEN, pattern};

const PARTS: usize = 4;
const PART_LEN: usize = REGION_LEN / PARTS;
/// The pattern that local memory holds before a transfer.
pub const OURS: u8 = 1;

/// One transfer for each part of a region, each started again when it has succeeded.
pub struct Transfers<'a> {
    peer: &'a Peer<'a>,
    direction: Direction,
    remote: &'a RemoteMemory,
    in_flight: [bool; PARTS],
    /// Why transfers failed or were refused.
    errors: Vec<Error>,
}

impl<'a> Transfers<'a> {
    /// Returns after as many completions as there are parts, so that the set-up of a first RMA is over.
    pub fn start(peer: &'a Peer<'a>, direction: Direction, local: &Region, remote: &'a RemoteMemory) -> Result<Self> {
        let mut transfers = Self { peer, direction, remote, in_flight: [false; PARTS], errors: Vec::new() };
        (0..PARTS).for_each(|part| transfers.post(local, part));
        (0..PARTS).try_for_each(|_| transfers.advance(local))?;
        transfers.errors.first().cloned().map_or(Ok(transfers), |error| Err(error.into()))
    }

    fn post(&mut self, local: &Region, part: usize) {
        let at = part * PART_LEN;
        let rma = Rma::new(local, self.remote.handle, PART_LEN).local_offset(at).remote_offset(at as u64);
        let posted = self.peer.start(self.direction, rma, Completion::Event(part as u64));
        self.in_flight[part] = posted.map_err(|error| self.errors.push(error)).is_ok();
    }

    /// Takes one completion, and returns its part if it succeeded. A read must then have brought the peer's bytes.
    fn take(&mut self, local: Option<&Region>) -> Result<Option<usize>> {
        let (context, result) = self.peer.completion()?;
        let (part, at) = (context as usize, context as usize * PART_LEN);
        ensure!(self.in_flight.get_mut(part).is_some_and(std::mem::take), "a transfer completed twice");
        if let Err(error) = result {
            self.errors.push(error);
            return Ok(None);
        }
        if let (Direction::Read, Some(local)) = (self.direction, local) {
            let mut found = vec![0; PART_LEN];
            local.copy_out(at, &mut found)?;
            compare("a read that succeeded", &found, &self.remote.bytes[at..][..PART_LEN])?;
            local.copy_in(at, &pattern(OURS)[at..][..PART_LEN])?;
        }
        Ok(Some(part))
    }

    pub fn any_in_flight(&self) -> bool {
        self.in_flight.contains(&true)
    }

    /// Waits for a transfer, and starts it again if it succeeded.
    pub fn advance(&mut self, local: &Region) -> Result<()> {
        if let Some(part) = if self.any_in_flight() { self.take(Some(local))? } else { None } {
            self.post(local, part);
        }
        Ok(())
    }

    /// Waits for the transfers that remain, and returns all the errors. `local` is `None` once it is deregistered.
    pub fn drain(mut self, local: Option<&Region>) -> Result<Vec<Error>> {
        while self.any_in_flight() {
            self.take(local)?;
        }
        self.peer.expect_no_completion().map(|()| self.errors)
    }
}
