//! What the peer has said about how its regions can be reached.

use std::collections::{HashMap, VecDeque};

use zerocopy::IntoBytes;
use zerocopy::little_endian::U64;

use crate::error::RmaFault;
use crate::link::Grant;
use crate::memory::Access;
use crate::protocol::rma::handle::RawHandle;
use crate::protocol::send::FrameWriter;
use crate::protocol::wire::{self, BadFrame, FRAME_COST, Granted, flag, kind};

/// The most handles that the peer is asked about at once. More make each look-up longer, and with fewer, RMAs on many new
/// regions take more round trips.
const MAX_RESOLVING: usize = 64;

/// A region's rights, and the way into it unless that is by frames.
pub(crate) type RegionTerms = (Access, Option<Grant>);

#[derive(Default)]
pub(crate) struct Grants {
    /// The peer revokes each when its region goes.
    known: HashMap<RawHandle, RegionTerms>,
    /// In the order of the questions, which the answers keep.
    resolving: VecDeque<RawHandle>,
    /// The latest handles that the peer has said it does not know, until they are looked up.
    unknown: VecDeque<RawHandle>,
    revoked: Vec<[u64; 4]>,
}

impl Grants {
    /// Asks the peer if it has not said yet, and gives `None` until it has.
    pub(crate) fn look_up(
        &mut self,
        out: &mut FrameWriter<'_>,
        handle: RawHandle,
    ) -> Result<Option<RegionTerms>, RmaFault> {
        if let Some(&terms) = self.known.get(&handle) {
            return Ok(Some(terms));
        }
        if let Some(at) = self.unknown.iter().position(|&unknown| unknown == handle) {
            self.unknown.remove(at);
            return Err(RmaFault::Handle);
        }
        self.ask(out, handle);
        Ok(None)
    }

    /// Returns whether the peer has been asked, now or before.
    pub(crate) fn ask(&mut self, out: &mut FrameWriter<'_>, handle: RawHandle) -> bool {
        if self.holds(&handle) || self.resolving.contains(&handle) {
            return true;
        }
        let is_sent = self.resolving.len() < MAX_RESOLVING
            && out.write(kind::RESOLVE, 0, &[handle.as_bytes().into()], FRAME_COST);
        self.resolving.extend(is_sent.then_some(handle));
        is_sent
    }

    pub(crate) fn holds(&self, handle: &RawHandle) -> bool {
        self.known.contains_key(handle)
    }

    pub(crate) fn keep_to_frames(&mut self, handle: RawHandle) {
        self.known.entry(handle).and_modify(|(_, grant)| *grant = None);
    }

    pub(crate) fn on_grant(&mut self, flags: u8, granted: Granted) -> Result<(), BadFrame> {
        if self.resolving.pop_front() != Some(granted.handle) {
            return Err(BadFrame("a grant never asked for"));
        }
        let has = |bit: u8| flags & bit != 0;
        if has(flag::KNOWN) {
            let words = granted.words.map(U64::get);
            let grant = Grant { words };
            let access = wire::decode(&wire::ACCESSES, granted.access)?;
            self.known.insert(granted.handle, (access, has(flag::HAS_WORDS).then_some(grant)));
        } else {
            self.unknown.truncate(MAX_RESOLVING - 1);
            self.unknown.push_front(granted.handle);
        }
        Ok(())
    }

    pub(crate) fn on_revoke(&mut self, handle: RawHandle) {
        if let Some((_, Some(grant))) = self.known.remove(&handle) {
            self.revoked.push(grant.words);
        }
    }

    pub(crate) fn forget_revoked(&mut self, out: &mut FrameWriter<'_>) {
        while let Some(words) = self.revoked.pop() {
            out.link.forget_grant(out.channel, words);
        }
    }
}
