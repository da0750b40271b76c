//! Sends control messages, and keeps those that cannot go yet.

use zerocopy::IntoBytes;

use super::liveness::HEARTBEAT;
use crate::link::fabric::data_path::DataPath;
use crate::link::fabric::packets::{Channels, ControlKind, ControlMessage};
use crate::link::fabric::raw::{Code, FiAddr, FiResult};

/// The refused messages that are kept. More let stalled peers cost memory and retries, and fewer make peers ask again.
const MAX_REFUSED: usize = 1024;

pub(super) struct ControlTx {
    /// Our endpoint's name, which every message carries.
    name: Vec<u8>,
    /// What the provider refused, each with the number of liveness checks left until it is dropped.
    refused: Vec<(FiAddr, ControlMessage, u32)>,
    /// The `Released` messages that wait for the transfers that use their keys.
    releases: Vec<(FiAddr, ControlMessage)>,
}

impl ControlTx {
    pub(super) fn new(name: Vec<u8>) -> Self {
        Self { name, refused: Vec::new(), releases: Vec::new() }
    }

    /// Tries once. If `ends_channel`, a failure that the provider reports later ends the message's channel.
    pub(super) fn try_send(
        &self,
        peer: FiAddr,
        message: ControlMessage,
        ends_channel: bool,
        channels: &mut Channels,
    ) -> FiResult {
        let words = message.encode();
        let is_admitted = channels.psm3.as_mut().is_none_or(|guard| match message.kind {
            ControlKind::Ping | ControlKind::Echo => guard.may_connect(peer),
            _ => guard.admits(peer, size_of_val(&words) + self.name.len()),
        });
        if !is_admitted {
            return Err(Code::AGAIN);
        }
        channels.send_control([words.as_bytes(), &self.name], peer, ends_channel.then_some(message.from))
    }

    /// Sends a message now, or within a heartbeat if the provider will take it by then.
    pub(super) fn send(&mut self, peer: FiAddr, message: ControlMessage, channels: &mut Channels) {
        // If it is dropped, the peer asks for another, or keeps some scratch pages.
        if self.try_send(peer, message, false, channels) == Err(Code::AGAIN) && self.refused.len() < MAX_REFUSED {
            self.refused.push((peer, message, HEARTBEAT));
        }
    }

    /// Releases one key of a channel's peer, or all, once no transfer uses it.
    pub(super) fn release(&mut self, index: usize, key: Option<u64>, data: &mut DataPath) {
        let (channel, kind) = (&data.channels.table[index], ControlKind::Released);
        let message = ControlMessage { kind, from: channel.id, to: channel.peer_id, value: key.unwrap_or(0) };
        self.releases.push((channel.peer, message));
        self.send_releases(data);
    }

    pub(super) fn send_releases(&mut self, data: &mut DataPath) {
        let due = self.releases.extract_if(.., |(_, message)| !data.rma.transfers.is_busy(message.from, message.key()));
        for (peer, message) in due.collect::<Vec<_>>() {
            self.send(peer, message, &mut data.channels);
        }
    }

    /// Sends the pings that psm3's guard has asked for.
    #[inline]
    pub(super) fn send_pings(&mut self, channels: &mut Channels) {
        while let Some((peer, value)) = channels.psm3.as_mut().and_then(|guard| guard.pings.pop()) {
            self.send(peer, ControlMessage::without_channel(ControlKind::Ping, value), channels);
        }
    }

    pub(super) fn has_refused(&self) -> bool {
        !self.refused.is_empty()
    }

    /// Offers the refused messages again. `checks` liveness checks have run since the last call.
    pub(super) fn retry(&mut self, checks: u32, channels: &mut Channels) {
        let mut refused = std::mem::take(&mut self.refused);
        refused.retain_mut(|(peer, message, left)| {
            *left -= checks;
            *left > 0 && self.try_send(*peer, *message, false, channels) == Err(Code::AGAIN)
        });
        self.refused = refused;
    }
}
