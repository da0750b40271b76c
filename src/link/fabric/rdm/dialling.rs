//! Finds a peer that was given by name, trying its addresses in turn.

use super::RdmLink;
use super::liveness::TICK;
use super::names::NameFormat;
use crate::error::Result;
use crate::link::attempts::{self, Attempts};
use crate::link::fabric::packets::channels::cause_of;
use crate::link::fabric::packets::format::ChannelId;
use crate::link::fabric::quirks::sockets;
use crate::link::fabric::raw::{self};
use crate::link::network::wrong_family;
use crate::link::{CloseCause, Token};
use std::net::SocketAddr;
use std::time::Instant;

impl RdmLink {
    /// Adds a channel that leads nowhere yet.
    pub(super) fn add_unrouted(&mut self, token: Token) -> Result<ChannelId> {
        let id = self.channels.add(token, None)?;
        self.watch(id, raw::NO_PEER);
        Ok(id)
    }

    fn route(&mut self, id: ChannelId, socket: SocketAddr) -> Result<(), CloseCause> {
        let name = raw::socket_to_name(socket);
        if !self.is_like_ours(&name) {
            return Err(CloseCause::Gone(wrong_family(!socket.is_ipv4())));
        }
        let peer = self.enter(&name).map_err(|code| cause_of(code, "connect"))?;
        self.channels.table[id.index() as usize].route = Some((self.channels.buffers.receiver().clone(), peer));
        self.watch(id, peer);
        Ok(())
    }

    /// Gives up the address that a channel is dialling, which has `failed` or is only slow, and dials the next.
    fn dial_next(&mut self, id: ChannelId, failed: Option<CloseCause>, now: Instant) {
        let Some(attempts) = self.attempts.remove(&id) else { return };
        match attempts.dial_next(failed, now, |socket| self.route(id, socket)) {
            Ok(rest) => {
                self.attempts.insert(id, rest);
                self.announce(id);
            }
            Err(cause) => self.channels.fail(id, cause),
        }
    }

    /// Fails a channel, unless it has another address to try.
    pub(super) fn fail(&mut self, id: ChannelId, cause: CloseCause) {
        match self.attempts.contains_key(&id) {
            true => self.dial_next(id, Some(cause), Instant::now()),
            false => self.channels.fail(id, cause),
        }
    }

    pub(super) fn tend_dials(&mut self, now: Instant) {
        for (id, ends, found) in self.lookups.take_finished() {
            match found {
                Ok(sockets) => {
                    self.attempts.insert(id, Attempts::new(&sockets, now, ends));
                    self.dial_next(id, None, now);
                }
                Err(cause) => self.channels.fail(id, cause),
            }
        }
        for id in attempts::overdue(&self.attempts, now) {
            self.dial_next(id, None, now);
        }
    }

    /// Ends a channel's attempts. The answer may have come from an address whose turn is over.
    pub(super) fn settle_on(&mut self, id: ChannelId, socket: SocketAddr) {
        self.unclaimed.insert(socket);
        if self.attempts.remove(&id).is_some_and(|attempts| attempts.includes(socket))
            && let Err(cause) = self.route(id, socket)
        {
            self.channels.fail(id, cause);
        }
    }

    /// Keeps the sockets of new channels from the programs that this process starts. The search is long, so it is rare.
    pub(super) fn claim_sockets(&mut self, now: Instant) {
        if !self.unclaimed.is_empty()
            && now >= self.next_claim
            && let Some(ours) = self.socket_in(&self.name)
        {
            sockets::claim_joined(ours, &std::mem::take(&mut self.unclaimed));
            self.next_claim = now + TICK;
        }
    }

    /// The IP address in a name, if this provider's names are such.
    pub(super) fn socket_in(&self, name: &[u8]) -> Option<SocketAddr> {
        let read = |name| raw::socket_from_name(name).filter(|_| self.form == NameFormat::Socket);
        let mut socket = read(name)?;
        // A peer's name has its own number for the zone of a link-local address, and not ours.
        if let (SocketAddr::V6(socket), Some(SocketAddr::V6(ours))) = (&mut socket, read(&self.name))
            && socket.scope_id() != 0
        {
            socket.set_scope_id(ours.scope_id());
        }
        Some(socket)
    }
}
