//! Acts on the control messages that have arrived.

use std::time::Instant;

use super::state::RdmLink;
use crate::link::fabric::packets::ControlKind::{Alive, Closed, Echo, Open, Ping, Released, RmaStarted};
use crate::link::fabric::packets::{ChannelId, ChannelState, ControlMessage, is_unproven};
use crate::link::fabric::raw::{self, FiAddr};
use crate::link::{CloseCause, Sink};

/// The channels that may wait at once for their peers to prove the key. More let strangers take memory, and fewer make a
/// crowd of honest peers ask again a second later.
pub(super) const MAX_UNPROVEN: usize = 4096;

impl RdmLink {
    #[inline]
    pub(super) fn read_control(&mut self, sink: &mut dyn Sink) {
        if !self.data.channels.control_inbox.is_empty() {
            self.empty_inbox(sink);
        }
    }

    #[cold]
    fn empty_inbox(&mut self, sink: &mut dyn Sink) {
        if self.data.channels.control_inbox.iter().any(|(message, _)| message.kind == Open) {
            self.data.drain(sink);
        }
        let mut inbox = std::mem::take(&mut self.data.channels.control_inbox);
        for (message, sender) in inbox.drain(..) {
            self.data.channels.had_traffic |= matches!(message.kind, Open | RmaStarted);
            match message.kind {
                RmaStarted => {}
                Released => self.data.rma.aliases.release(message.to, message.key()),
                Ping | Echo => self.on_ping_or_echo(message, &sender, sink),
                Open | Alive | Closed => self.on_channel_message(message, &sender, sink),
            }
        }
        self.data.channels.control_inbox = inbox;
        self.claim_sockets(Instant::now());
    }

    fn on_ping_or_echo(&mut self, message: ControlMessage, sender: &[u8], sink: &mut dyn Sink) {
        if self.data.channels.psm3.is_some()
            && self.can_reach(sender)
            && let (Ok(peer), Some(guard)) = (self.enter_peer(sender, None), &mut self.data.channels.psm3)
        {
            if message.kind == Ping {
                return self.control_tx.send(peer, ControlMessage { kind: Echo, ..message }, &mut self.data.channels);
            }
            guard.take_echo(peer, message.value);
            self.data.channels.flush_all();
            self.data.retry(sink);
        }
    }

    fn on_channel_message(&mut self, message: ControlMessage, sender: &[u8], sink: &mut dyn Sink) {
        let (id, socket) = (message.to, self.socket_in(sender));
        if let Some(channel) =
            self.data.channels.find(id).filter(|it| [message.from, ChannelId::NONE].contains(&it.peer_id))
        {
            if let (ChannelState::Opening, Some(socket)) = (&channel.state, socket) {
                self.unclaimed.insert(socket);
                // The answer ends the attempts. It may have come from an address that we had moved on from.
                if self.attempts.remove(&id).is_some_and(|attempts| attempts.includes(socket))
                    && let Err(cause) = self.set_peer_socket(id, socket)
                {
                    self.data.channels.fail(id, cause);
                }
            }
            self.update_channel(message, sink);
        } else if message.kind != Closed
            && self.can_reach(sender)
            && (message.kind != Open || self.has_room_for_unproven(sink))
            && let Ok(peer) = self.enter_peer(socket.map(raw::socket_to_name).as_deref().unwrap_or(sender), None)
        {
            if message.kind != Open || self.dial_only {
                return self.send_closed(peer, id, message.from, 0);
            }
            self.unclaimed.extend(socket);
            self.accept(peer, message.from, sink);
        }
    }

    /// If there is none, an `Open` is dropped, and its sender repeats it.
    fn has_room_for_unproven(&mut self, sink: &dyn Sink) -> bool {
        if self.unproven.len() >= MAX_UNPROVEN {
            let channels = &mut self.data.channels;
            self.unproven.retain(|&id| channels.find(id).is_some_and(|channel| is_unproven(channel.token, sink)));
        }
        self.unproven.len() < MAX_UNPROVEN
    }

    pub(super) fn send_closed(&mut self, peer: FiAddr, from: ChannelId, to: ChannelId, sent: u64) {
        self.control_tx.send(peer, ControlMessage { kind: Closed, from, to, value: sent }, &mut self.data.channels);
    }

    fn accept(&mut self, peer: FiAddr, peer_id: ChannelId, sink: &mut dyn Sink) {
        if let Some(&id) = self.accepted.get(&(peer, peer_id)) {
            return self.announce(id);
        }
        let Ok(id) = self.add_channel(0) else { return self.send_closed(peer, ChannelId::NONE, peer_id, 0) };
        self.set_peer(id, peer);
        self.accepted.insert((peer, peer_id), id);
        let channel = &mut self.data.channels.table[id.index()];
        channel.peer_id = peer_id;
        channel.token = sink.incoming(id.channel(), self.capabilities);
        channel.order.is_accepted = true;
        self.unproven.extend(is_unproven(channel.token, sink).then_some(id));
        self.data.channels.bring_up(id);
        self.announce(id);
    }

    /// Takes a message for one of our channels.
    fn update_channel(&mut self, message: ControlMessage, sink: &mut dyn Sink) {
        let id = message.to;
        let (channel, liveness) = (&mut self.data.channels.table[id.index()], &mut self.liveness[id.index()]);
        channel.peer_id = message.from;
        liveness.heard = true;
        liveness.announced = liveness.announced.max(message.value);
        liveness.closing |= message.kind == Closed;
        if liveness.closing && channel.order.received >= liveness.announced && !self.data.rma.awaits_adapter(id) {
            return self.end(id, CloseCause::Gone("the peer closed the connection".into()), sink);
        }
        if let (true, Some(guard)) = (channel.refused || liveness.owed, &mut self.data.channels.psm3) {
            guard.heard_from(channel.peer);
        }
        self.data.channels.bring_up(id);
    }
}
