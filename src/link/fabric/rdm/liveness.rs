//! Tells whether the peer of a channel with no connection lives.
//!
//! Deadlines count our own ticks and not time, so that a pause of this process is never blamed on a peer.

use std::time::Duration;

use crate::link::fabric::raw::FiAddr;

pub(crate) const TICK: Duration = Duration::from_millis(250);
/// Ticks between a channel's heartbeats.
pub(crate) const BEAT: u32 = 4;
/// A silent peer is gone if the provider refuses packets for it for this many ticks.
const REFUSED: u32 = 12;
/// A peer is gone after this many silent ticks, whatever the provider says.
const SILENT: u32 = 240;
/// A packet is lost if it is awaited for this many ticks in which its sender was heard.
const MISSING: u32 = 10;

/// What tells whether a channel's peer lives.
#[derive(Default)]
pub(crate) struct Liveness {
    pub(crate) peer: FiAddr,
    /// The provider has yet to take the channel's latest notice.
    pub(crate) owed: bool,
    pub(crate) heard: bool,
    /// The peer has closed, after sending `announced` packets.
    pub(crate) closing: bool,
    pub(crate) announced: u64,
    /// The packets that had been received by the last tick.
    received: u64,
    /// Ticks for which each has been so.
    silent: u32,
    refused: u32,
    missing: u32,
}

impl Liveness {
    pub(crate) fn new(peer: FiAddr) -> Self {
        Self { peer, ..Self::default() }
    }

    /// Whether a heartbeat of the peer's is overdue.
    pub(crate) fn is_suspect(&self) -> bool {
        self.silent > BEAT
    }

    /// Returns why the channel is over, if it is.
    pub(crate) fn tick(&mut self, received: u64, refused: bool) -> Option<&'static str> {
        let advanced = std::mem::replace(&mut self.received, received) != received;
        let heard = std::mem::take(&mut self.heard) || advanced;
        let awaited = received < self.announced;
        self.silent = if heard { 0 } else { self.silent + 1 };
        self.refused = if heard || !(refused || self.owed) { 0 } else { self.refused + 1 };
        self.missing = if advanced || !awaited { 0 } else { self.missing + u32::from(heard || self.closing) };
        match () {
            _ if self.closing && (!awaited || self.missing > MISSING) => Some("the peer closed the connection"),
            _ if self.refused > REFUSED => Some("the provider finds nobody there"),
            _ if self.silent > SILENT => Some("the peer does not answer"),
            _ if self.missing > MISSING => Some("the provider lost a packet"),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The ticks until a channel is given up, if it is within a thousand.
    fn lifetime(mut watch: Liveness, heard: bool, refused: bool) -> Option<u32> {
        (0..1000).find(|_| {
            watch.heard = heard;
            watch.tick(0, refused).is_some()
        })
    }

    #[test]
    fn a_channel_is_given_up_only_for_silence_or_a_lost_packet() {
        assert_eq!(lifetime(Liveness::default(), true, true), None);
        assert_eq!(lifetime(Liveness::default(), false, true), Some(REFUSED));
        assert_eq!(lifetime(Liveness::default(), false, false), Some(SILENT));
        assert_eq!(lifetime(Liveness { announced: 1, ..Liveness::default() }, true, false), Some(MISSING));
        assert_eq!(lifetime(Liveness { announced: 1, ..Liveness::default() }, false, false), Some(SILENT));
    }
}
