//! The links on connected endpoints (`FI_EP_MSG`), one for each channel: `verbs` and `sock`.

mod datagrams;
mod handshake;
mod manager;
mod state;
#[cfg(test)]
mod tests;

use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use datagrams::Datagrams;
pub(super) use state::ConnectedLink;

use super::data_path::{RETRY, shared_link_methods};
use super::packets::ChannelState;
use super::quirks::sockets;
use crate::error::Result;
use crate::link::attempts::{self, Attempts};
use crate::link::network::wrong_peer;
use crate::link::{
    Capabilities, Channel, CloseCause, Grant, Header, Link, Sink, Sleep, Token, Transfer, TransferStatus, ZeroCopyBody,
};
use crate::memory::{Memory, Span};
use crate::os::tcp;
use crate::uri::Address;

impl Link for ConnectedLink {
    shared_link_methods!();

    fn connect(&mut self, peer: &Address, token: Token, timeout: Duration) -> Result<(Channel, Capabilities)> {
        let sockets = peer.sockets();
        if peer.transport() != self.capabilities.transport || !sockets.iter().any(|&socket| self.reaches(socket)) {
            return Err(wrong_peer(&Address::Socket(self.capabilities.transport, self.bound), peer));
        }
        let id = self.data.channels.add(token)?;
        if sockets.len() > 1 {
            let now = Instant::now();
            self.attempts.insert(id, Attempts::new(sockets, now, attempts::end_of(timeout)));
            self.dial_next(id, None, now);
        } else if let Err(code) = self.dial(id, sockets[0]) {
            let action = format!("connect to {peer}");
            if code.is_shortage() {
                self.data.channels.remove(id.index());
                // verbs reports a lack of descriptors as a lack of memory.
                sockets::check_free_descriptors(1, &action)?;
                return Err(code.during(action));
            }
            self.data.channels.fail(id, code.close_cause(&action));
        }
        self.unread = true;
        Ok((id.channel(), self.capabilities_towards(sockets)))
    }

    fn send_zero_copy(&mut self, channel: Channel, header: Header, body: ZeroCopyBody<'_>) -> bool {
        !self.is_verbs() && self.data.channels.try_zero_copy(channel.index(), header, body)
            || self.send(channel, header, body.parts)
    }

    fn set_peer_timeout(&mut self, channel: Channel, timeout: Option<Duration>) {
        if let Some(socket) = self.socket(channel.index()) {
            tcp::set_keepalive(socket, timeout);
        }
    }

    fn unanswered_for(&self, channel: Channel) -> Option<Duration> {
        tcp::unanswered_for(self.socket(channel.index())?)
    }

    fn send_datagram(&mut self, channel: Channel, body: Span<'_>) -> bool {
        self.datagrams.as_mut().is_some_and(|datagrams| datagrams.send(&mut self.data.channels, channel.index(), body))
    }

    fn stop_listening(&mut self) {
        self.manager.stop_listening();
        self.unread = true;
    }

    fn close(&mut self, channel: Channel) {
        let channel = self.data.channels.remove(channel.index());
        self.attempts.remove(&channel.id);
        self.close_endpoint(channel.endpoint, channel.state != ChannelState::Opening);
    }

    #[inline]
    fn poll(&mut self, sink: &mut dyn Sink) -> bool {
        match &mut self.datagrams {
            _ if self.data.channels.table.is_empty() => false,
            None => self.data.poll(sink),
            Some(datagrams) => datagrams.poll_with(&mut self.data, sink),
        }
    }

    fn on_tick(&mut self, sink: &mut dyn Sink, now: Instant, signalled: bool) -> bool {
        let must_read = signalled || self.unread || !self.attempts.is_empty();
        if !must_read && self.data.channels.table.is_empty() {
            return false;
        }
        let events = if must_read { self.manager.read_events() } else { Vec::new() };
        self.unread = events.len() >= manager::EVENT_BATCH;
        let has_overdue = !attempts::overdue(&self.attempts, now).is_empty();
        let has_news = !events.is_empty() || !self.data.channels.broken.is_empty() || has_overdue;
        if has_news || must_read && self.data.channels.table.is_empty() {
            // What has arrived is reported before the end of its channel.
            if let Some(datagrams) = &mut self.datagrams {
                datagrams.drain(&mut self.data, sink);
            }
            let is_drained = self.data.drain(sink);
            self.handle_events(events, sink, now);
            for id in attempts::overdue(&self.attempts, now) {
                self.dial_next(id, None, now);
            }
            for (id, cause) in self.data.channels.take_broken(is_drained, |_| false, now) {
                self.end(id, cause, sink);
            }
        }
        let happened = has_news | self.data.on_tick(sink);
        if let Some(datagrams) = &mut self.datagrams {
            datagrams.read_both_next |= must_read;
        }
        // With no channels nothing polls the provider, so its descriptors must stay ready to tell of the next one.
        if must_read && self.data.channels.table.is_empty() {
            self.arm();
        }
        happened
    }

    fn arm(&mut self) -> Sleep {
        // The event queue comes last, because arming the others may find that a connection has ended.
        let limits = [
            self.data.arm(),
            if self.data.needs_retry() { Sleep::For(RETRY) } else { Sleep::UntilSignalled },
            self.datagrams.as_ref().map_or(Sleep::UntilSignalled, Datagrams::arm),
            if self.manager.events.arm().is_err() || self.unread { Sleep::Busy } else { Sleep::UntilSignalled },
            attempts::rest(&self.attempts),
        ];
        let sleep = limits.into_iter().fold(Sleep::UntilSignalled, Sleep::and);
        self.unread |= sleep == Sleep::Busy;
        sleep
    }

    fn descriptors(&self) -> Vec<RawFd> {
        let packets = self.data.channels.buffers.completions.descriptor;
        let datagrams = self.datagrams.as_ref().and_then(Datagrams::descriptor);
        [self.manager.events.descriptor, packets, datagrams].into_iter().flatten().collect()
    }

    fn register(&mut self, memory: &Arc<Memory>) -> Result<()> {
        self.data.rma.register(memory, &self.data.channels.buffers)
    }

    fn deregister(&mut self, memory: &Memory) {
        // An adapter can be made to stop a started transfer only by closing its connection.
        let Some(pinned) = self.data.rma.deregister(memory) else { return };
        for id in self.data.rma.transfers.users(&pinned) {
            self.data.channels.fail(id, CloseCause::Gone("a region was deregistered during a transfer".into()));
            let endpoint = self.data.channels.find(id).and_then(|channel| channel.endpoint.take());
            self.close_endpoint(endpoint, true);
        }
    }

    fn transfer(&mut self, channel: Channel, transfer: Transfer<'_>) -> TransferStatus {
        self.data.rma.transfer(&mut self.data.channels, channel.index(), transfer)
    }
}

impl Drop for ConnectedLink {
    fn drop(&mut self) {
        for id in self.data.channels.ids() {
            self.close(id.channel());
        }
        self.manager.reject_waiting();
    }
}
