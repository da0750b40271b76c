//! Sends notices, and sends again those that the provider refused.

use super::RdmLink;
use super::control::{ControlKind, ControlMessage};
use super::liveness::BEAT;
use crate::link::fabric::packets::channels::{ChannelState, cause_of};
use crate::link::fabric::packets::format::ChannelId;
use crate::link::fabric::quirks::provider::DeathSign;
use crate::link::fabric::raw::{Code, FiAddr};

/// The notices that are not heartbeats and may wait for the provider.
const MAX_FAREWELLS: usize = 1024;

impl RdmLink {
    /// Sends a channel's notice, now or when the provider will take it.
    pub(super) fn announce(&mut self, id: ChannelId) {
        let watch = &self.watches[id.index() as usize];
        if !watch.owed && !self.try_announce(id) {
            self.owing.push(id);
        }
    }

    /// Returns false if it must be tried again.
    fn try_announce(&mut self, id: ChannelId) -> bool {
        let Some(channel) = self.channels.find(id) else { return true };
        let say = match channel.state {
            ChannelState::Opening => ControlKind::Open,
            ChannelState::Up => ControlKind::Alive,
            ChannelState::Broken(..) | ChannelState::Ended => return true,
        };
        let notice = ControlMessage { say, from: id, to: channel.peer_id, sent: channel.sent };
        let watch = &mut self.watches[id.index() as usize];
        let watched = watch.is_suspect() && self.provider.death_sign() == DeathSign::FailedSend;
        let outcome = notice.send(&self.name, watch.peer, watched, &mut self.channels);
        watch.owed = outcome == Err(Code::AGAIN);
        match outcome {
            Ok(()) | Err(Code::AGAIN) => {}
            Err(code) => self.fail(id, cause_of(code, "send a packet")),
        }
        outcome != Err(Code::AGAIN)
    }

    pub(super) fn say_closed(&mut self, peer: FiAddr, from: ChannelId, to: ChannelId, sent: u64) {
        self.say(peer, ControlMessage { say: ControlKind::Closed, from, to, sent });
    }

    /// Sends a notice now, or within a heartbeat if the provider will take it by then.
    pub(super) fn say(&mut self, peer: FiAddr, notice: ControlMessage) {
        let refused = notice.send(&self.name, peer, false, &mut self.channels) == Err(Code::AGAIN);
        // If it is dropped, the peer asks for another, or keeps some scratch pages.
        if refused && self.farewells.len() < MAX_FAREWELLS {
            self.farewells.push((peer, notice, self.ticks.wrapping_add(BEAT)));
        }
    }

    /// Releases one key of a channel's peer, or all, once no transfer uses it.
    pub(super) fn release(&mut self, index: usize, key: Option<u64>) {
        let channel = &self.channels.table[index];
        let notice = ControlMessage {
            say: ControlKind::Released,
            from: channel.id,
            to: channel.peer_id,
            sent: key.unwrap_or(0),
        };
        self.releases.push((self.watches[index].peer, notice));
        self.send_releases();
    }

    fn send_releases(&mut self) {
        let transfers = &self.aside.regions.transfers;
        let is_due = |(_, notice): &mut (FiAddr, ControlMessage)| !transfers.is_busy(notice.from, notice.key());
        for (peer, notice) in self.releases.extract_if(.., is_due).collect::<Vec<_>>() {
            self.say(peer, notice);
        }
    }

    #[inline]
    pub(super) fn send_pings(&mut self) {
        while let Some((peer, sent)) = self.channels.psm3.as_mut().and_then(|psm3| psm3.pings.pop()) {
            self.say(
                peer,
                ControlMessage { say: ControlKind::Ping, from: ChannelId::default(), to: ChannelId::default(), sent },
            );
        }
    }

    pub(super) fn retry(&mut self) {
        self.send_releases();
        let mut owing = std::mem::take(&mut self.owing);
        owing.retain(|&id| !self.try_announce(id));
        self.owing.append(&mut owing);
        self.farewells.retain(|&(peer, notice, until)| {
            until != self.ticks && notice.send(&self.name, peer, false, &mut self.channels) == Err(Code::AGAIN)
        });
    }
}
