//! Tells whether the peer of a channel with no connection lives.
//!
//! Deadlines count our own checks and not time, so that a pause of this process is never blamed on a peer. Each longer
//! one reports a loss later, and each shorter one sooner gives up a peer that is only slow.

use std::time::Duration;

/// The time between checks. A shorter one costs an idle link more CPU, and a longer one makes the deadlines coarse.
pub(super) const CHECK_PERIOD: Duration = Duration::from_millis(250);
/// Checks between a channel's heartbeats. Fewer cost packets, and more need longer deadlines.
pub(super) const HEARTBEAT: u32 = 4;
/// A silent peer is gone if the provider refuses packets for it for this many checks.
const REFUSED: u32 = 12;
/// A peer is gone after this many silent checks, whatever the provider says.
const SILENT: u32 = 240;
/// A packet is lost if it is awaited for this many checks at which its sender had been heard.
const MISSING: u32 = 10;

/// The signs of life of one channel's peer.
#[derive(Default)]
pub(super) struct Liveness {
    /// The provider has yet to take the channel's latest `Open` or `Alive`.
    pub(super) owed: bool,
    /// A control message has come since the last check.
    pub(super) heard: bool,
    /// The peer has closed, after sending `announced` packets.
    pub(super) closing: bool,
    pub(super) announced: u64,
    /// The packets that had been received by the last check.
    received: u64,
    /// The counts of checks towards the three deadlines.
    silent: u32,
    refused: u32,
    missing: u32,
}

impl Liveness {
    /// Whether a heartbeat of the peer's is overdue.
    pub(super) fn is_suspect(&self) -> bool {
        self.silent > HEARTBEAT
    }

    /// Returns why the channel is over, if it is.
    pub(super) fn check(&mut self, received: u64, refused: bool) -> Option<&'static str> {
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

    /// The checks until a channel is given up, if it is within a thousand.
    fn lifetime(mut liveness: Liveness, heard: bool, refused: bool) -> Option<u32> {
        (0..1000).find(|_| {
            liveness.heard = heard;
            liveness.check(0, refused).is_some()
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
