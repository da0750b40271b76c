//! Opens channels to peers, trying each address of a host's name in turn, and keeps them open with heartbeats.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::liveness::{CHECK_PERIOD, HEARTBEAT};
use super::lookups::LookupRequest;
use super::names::NameFormat;
use super::state::RdmLink;
use crate::error::{Error, Result};
use crate::link::attempts::{self, Attempts};
use crate::link::fabric::packets::{ChannelId, ChannelState, ControlKind, ControlMessage};
use crate::link::fabric::quirks::DeathSign;
use crate::link::fabric::raw::{self, Code};
use crate::link::network::{wrong_family, wrong_peer};
use crate::link::{CloseCause, Token};
use crate::uri::{self, Address, Parsed};

impl RdmLink {
    /// See [`Link::connect`](crate::link::Link::connect).
    pub(super) fn dial(&mut self, peer: &Address, token: Token, timeout: Duration) -> Result<ChannelId> {
        let text = match (peer, &self.address) {
            (Address::Ofi { provider, address }, Address::Ofi { provider: ours, .. }) if provider == ours => address,
            _ => return Err(wrong_peer(&self.address, peer)),
        };
        if let (NameFormat::Socket, Some(Parsed::Named(_, name, port))) = (self.name_format, uri::host_and_port(text)) {
            let channel = self.add_channel(token)?;
            self.lookups.start(LookupRequest { channel, name, port, ends: attempts::end_of(timeout) });
            return Ok(channel);
        }
        let name = self.name_format.parse(text, peer)?;
        if self.data.channels.psm3.as_ref().is_some_and(|guard| guard.is_like_ours(&name) && guard.needs_sockets(&name))
        {
            let reason = "psm3 would reach it by sockets, on which a peer's death can corrupt this process: use tcp://";
            return Err(Error::InvalidUri { uri: peer.to_string(), reason: reason.into() });
        }
        if !self.can_reach(&name) {
            let reason = format!("its address is not of the same kind as this endpoint's, {}", self.address);
            return Err(Error::InvalidUri { uri: peer.to_string(), reason });
        }
        if self.shm.as_ref().is_some_and(|shm| shm.is_closed(&name)) {
            let id = self.add_channel(token)?;
            self.data.channels.fail(id, CloseCause::Gone("that endpoint is closed".into()));
            return Ok(id);
        }
        let alias = self.shm.as_ref().and_then(|shm| shm.alias(&name));
        let entered = self.enter_peer(&name, alias.as_deref()).map_err(|code| match code.is_shortage() {
            true => code.during(format!("connect to {peer}")),
            false => Error::Unreachable { uri: peer.to_string(), reason: format!("the provider refuses it: {code}") },
        })?;
        let id = self.add_channel(token)?;
        self.set_peer(id, entered);
        self.announce(id);
        Ok(id)
    }

    pub(super) fn set_peer_socket(&mut self, id: ChannelId, socket: SocketAddr) -> Result<(), CloseCause> {
        let name = raw::socket_to_name(socket);
        if !self.can_reach(&name) {
            return Err(CloseCause::Gone(wrong_family(!socket.is_ipv4())));
        }
        let peer = self.enter_peer(&name, None).map_err(|code| code.close_cause("connect"))?;
        self.set_peer(id, peer);
        Ok(())
    }

    /// Gives up the address that a channel is dialling, which has `failed` or is only slow, and dials the next.
    fn dial_next(&mut self, id: ChannelId, failed: Option<CloseCause>, now: Instant) {
        let Some(attempts) = self.attempts.remove(&id) else { return };
        match attempts.dial_next(failed, now, |socket| self.set_peer_socket(id, socket)) {
            Ok(rest) => {
                self.attempts.insert(id, rest);
                self.announce(id);
            }
            Err(cause) => self.data.channels.fail(id, cause),
        }
    }

    /// Fails a channel, unless it has another address to try.
    fn fail(&mut self, id: ChannelId, cause: CloseCause) {
        match self.attempts.contains_key(&id) {
            true => self.dial_next(id, Some(cause), Instant::now()),
            false => self.data.channels.fail(id, cause),
        }
    }

    /// Dials for the channels whose lookup has finished, or whose address has had its time.
    pub(super) fn advance_dials(&mut self, now: Instant) {
        for (LookupRequest { channel, ends, .. }, result) in self.lookups.take_finished() {
            match result {
                Ok(sockets) => {
                    self.attempts.insert(channel, Attempts::new(&sockets, now, ends));
                    self.dial_next(channel, None, now);
                }
                Err(cause) => self.data.channels.fail(channel, cause),
            }
        }
        for id in attempts::overdue(&self.attempts, now) {
            self.dial_next(id, None, now);
        }
    }

    /// Sends a channel's `Open` or `Alive`, now or when the provider will take it.
    pub(super) fn announce(&mut self, id: ChannelId) {
        if !self.liveness[id.index()].owed {
            self.try_announce(id);
        }
    }

    pub(super) fn try_announce(&mut self, id: ChannelId) {
        let Some(channel) = self.data.channels.find(id).filter(|channel| channel.is_live()) else { return };
        let kind = if channel.state == ChannelState::Up { ControlKind::Alive } else { ControlKind::Open };
        let message = ControlMessage { kind, from: id, to: channel.peer_id, value: channel.sent };
        let liveness = &mut self.liveness[id.index()];
        let ends_channel = liveness.is_suspect() && self.provider.death_sign() == DeathSign::FailedSend;
        let outcome = self.control_tx.try_send(channel.peer, message, ends_channel, &mut self.data.channels);
        liveness.owed = outcome == Err(Code::AGAIN);
        match outcome {
            Ok(()) => {}
            Err(Code::AGAIN) => self.owing.push(id),
            Err(code) => self.fail(id, code.close_cause("send a packet")),
        }
    }

    /// Gives up the channels whose peers are gone, and sends the heartbeats that are due.
    pub(super) fn check_liveness(&mut self, now: Instant) {
        self.next_check = now + CHECK_PERIOD;
        self.checks = self.checks.wrapping_add(1);
        for index in 0..self.liveness.len() {
            let channel = self.data.channels.table.get(index);
            let Some(channel) = channel.filter(|it| it.is_live() && it.endpoint.is_some()) else { continue };
            let (id, liveness) = (channel.id, &mut self.liveness[index]);
            let refused = channel.refused || liveness.is_suspect() && self.provider.death_sign() == DeathSign::Silence;
            if let Some(reason) = liveness.check(channel.order.received, refused) {
                self.fail(id, CloseCause::Gone(reason.into()));
            } else if !liveness.closing && self.checks.wrapping_add(index as u32).is_multiple_of(HEARTBEAT) {
                self.announce(id);
            }
        }
    }
}
