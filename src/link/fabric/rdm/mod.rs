//! The `ofi` link: channels on one reliable datagram endpoint (`FI_EP_RDM`), which has no connections and reports no deaths.
//!
//! So channels open, show that they live and close by [control messages](ControlMessage).

mod control_rx;
mod control_tx;
mod dialling;
mod directory;
mod failed;
mod liveness;
mod lookups;
mod names;
mod state;
#[cfg(test)]
mod tests;

use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use failed::FailedLink;
pub(super) use state::RdmLink;

use super::data_path::{RETRY, shared_link_methods};
use super::packets::{ChannelId, ControlKind, ControlMessage};
use super::quirks::Psm3Guard;
use crate::error::Result;
use crate::link::{
    Capabilities, Channel, CloseCause, Grant, Header, Link, Sink, Sleep, Token, Transfer, TransferStatus,
};
use crate::memory::{Access, Memory, Span};
use crate::uri::Address;

/// The sleep between polls just after traffic, on a link with no descriptor. Shorter costs CPU, and longer adds latency.
const SHORTEST_SLEEP: Duration = Duration::from_micros(20);

impl RdmLink {
    /// How long a link with no descriptor sleeps between polls. More is likely to follow soon on any traffic.
    fn polling_interval(&mut self) -> Duration {
        let now = Instant::now();
        if std::mem::take(&mut self.data.channels.had_traffic) || !self.data.rma.transfers.is_idle() {
            self.quiet_since = now;
        }
        ((now - self.quiet_since) / 64).clamp(SHORTEST_SLEEP, RETRY)
    }

    /// Frees the entries of peers, the aliases and the provider's error reports that are no longer needed.
    fn free_unused(&mut self, now: Instant) {
        let in_use = self.data.channels.table.iter().map(|(_, channel)| channel.peer);
        // A provider may never finish the operations of a peer that is forgotten, or may read its freed entry.
        for peer in self.directory.sweep(in_use.chain(self.data.rma.transfers.peers()), now) {
            if let Some(guard) = &mut self.data.channels.psm3 {
                guard.remove_peer(peer);
            }
        }
        self.data.rma.aliases.trim();
        if let Some(errors) = &self.errors {
            errors.log_errors();
        }
    }
}

impl Link for RdmLink {
    shared_link_methods!();

    fn connect(&mut self, peer: &Address, token: Token, timeout: Duration) -> Result<(Channel, Capabilities)> {
        Ok((self.dial(peer, token, timeout)?.channel(), self.capabilities))
    }

    /// The address stays taken, since every channel is on the one endpoint.
    fn stop_listening(&mut self) {
        self.dial_only = true;
    }

    fn close(&mut self, channel: Channel) {
        let index = channel.index();
        let (id, peer_id) = (self.data.channels.table[index].id, self.data.channels.table[index].peer_id);
        self.data.rma.cut_off(id);
        if self.data.rma.is_aliased() && peer_id != ChannelId::NONE {
            self.control_tx.release(index, None, &mut self.data);
        }
        let channel = self.data.channels.remove(index);
        self.accepted.remove(&(channel.peer, peer_id));
        self.attempts.remove(&id);
        self.lookups.waiting.retain(|request| request.channel != id);
        if peer_id != ChannelId::NONE && !self.liveness[index].closing {
            self.send_closed(channel.peer, id, peer_id, channel.sent);
        }
        self.unread = true;
    }

    #[inline]
    fn poll(&mut self, sink: &mut dyn Sink) -> bool {
        if self.data.channels.table.is_empty() {
            return false;
        }
        let happened = self.data.poll(sink);
        self.read_control(sink);
        self.control_tx.send_pings(&mut self.data.channels);
        happened
    }

    fn on_tick(&mut self, sink: &mut dyn Sink, now: Instant, signalled: bool) -> bool {
        let must_read = std::mem::take(&mut self.unread) || signalled || !self.has_descriptor();
        if !must_read && self.data.channels.table.is_empty() && !self.control_tx.has_refused() {
            return false;
        }
        let mut happened = must_read && self.data.read(sink);
        if self.data.channels.psm3.as_mut().is_some_and(Psm3Guard::read_probes) {
            happened = true;
            self.data.channels.had_traffic = true;
        }
        let is_check_due = now >= self.next_check;
        if is_check_due {
            self.check_liveness(now);
            self.free_unused(now);
        }
        self.advance_dials(now);
        self.claim_sockets(now);
        self.control_tx.send_releases(&mut self.data);
        for id in std::mem::take(&mut self.owing) {
            self.try_announce(id);
        }
        self.control_tx.retry(is_check_due.into(), &mut self.data.channels);
        if !self.data.channels.broken.is_empty() {
            let is_drained = self.data.drain(sink);
            for (id, cause) in self.data.channels.take_broken(is_drained, |id| self.data.rma.awaits_adapter(id), now) {
                self.end(id, cause, sink);
            }
            happened = true;
        }
        self.read_control(sink);
        happened |= self.data.on_tick(sink);
        self.control_tx.send_pings(&mut self.data.channels);
        // With no channels nothing polls, so the descriptor must stay ready to tell of the next one.
        if self.data.channels.table.is_empty() {
            self.arm();
        }
        happened
    }

    fn successor(&mut self, sink: &mut dyn Sink) -> Option<Box<dyn Link>> {
        let error = self.data.failure.clone()?;
        let poller = self.poller.take()?;
        if let Some(descriptor) = self.data.channels.buffers.completions.descriptor {
            poller.remove_raw(descriptor);
        }
        for id in self.data.channels.ids() {
            self.end(id, CloseCause::Local(error.clone()), sink);
        }
        Some(Box::new(FailedLink { error, poller }))
    }

    fn arm(&mut self) -> Sleep {
        if self.data.failure.is_some() && self.poller.is_some() {
            // The next tick replaces the link.
            return Sleep::For(Duration::ZERO);
        }
        let sleep = self.data.arm();
        self.unread = sleep == Sleep::Busy;
        self.control_tx.send_pings(&mut self.data.channels);
        let is_dialling = !self.lookups.waiting.is_empty() || !self.attempts.is_empty();
        let needs_retry = !self.owing.is_empty() || self.control_tx.has_refused() || self.data.needs_retry();
        match sleep {
            Sleep::UntilSignalled if !self.has_descriptor() => Sleep::For(self.polling_interval()),
            Sleep::UntilSignalled if is_dialling || needs_retry => Sleep::For(RETRY),
            Sleep::UntilSignalled if !self.data.channels.table.is_empty() => Sleep::until(self.next_check),
            sleep => sleep,
        }
    }

    fn descriptors(&self) -> Vec<RawFd> {
        let of_poller = self.poller.as_ref().map(|poller| poller.as_fd().as_raw_fd());
        of_poller.or(self.data.channels.buffers.completions.descriptor).into_iter().collect()
    }

    fn register(&mut self, memory: &Arc<Memory>) -> Result<()> {
        if let Err(error) = self.data.rma.register(memory, &self.data.channels.buffers) {
            tracing::warn!(%error, "this region's RMA goes as frames");
        }
        Ok(())
    }

    fn revoke_remote_access(&mut self, memory: &Memory) {
        if self.data.rma.is_aliased() {
            self.data.rma.aliases.revoke(memory);
        } else if memory.access() != Access::Local {
            // An adapter has one registration for peers and for us, so the rest of our own RMA goes as frames.
            self.deregister(memory);
        }
    }

    fn deregister(&mut self, memory: &Memory) {
        self.data.rma.deregister(memory);
    }

    /// On an endpoint that all peers share, nothing can cut a transfer short. A region that peers could never reach stays
    /// registered while our own RMA goes on, and nobody need wait for that.
    fn is_releasing(&self, memory: &Memory) -> bool {
        !self.data.rma.can_transfer(memory) && self.data.rma.transfers.is_using(memory)
    }

    fn transfer(&mut self, channel: Channel, transfer: Transfer<'_>) -> TransferStatus {
        let status = self.data.rma.transfer(&mut self.data.channels, channel.index(), transfer);
        // The peer's provider works only while it is polled, and gives the peer no sign of an RMA.
        if self.data.rma.is_aliased() && !self.has_descriptor() && matches!(status, TransferStatus::Started(_)) {
            let message = ControlMessage::without_channel(ControlKind::RmaStarted, 0);
            let peer = self.data.channels.table[channel.index()].peer;
            // If it is refused, the peer is only slower.
            let _ = self.control_tx.try_send(peer, message, false, &mut self.data.channels);
        }
        status
    }

    fn forget_grant(&mut self, channel: Channel, [_, key, ..]: [u64; 4]) {
        if self.data.rma.is_aliased() {
            self.control_tx.release(channel.index(), Some(key), &mut self.data);
        }
    }
}

impl Drop for RdmLink {
    fn drop(&mut self) {
        for id in self.data.channels.ids() {
            self.close(id.channel());
        }
        self.data.rma.close(&mut self.data.channels);
    }
}
