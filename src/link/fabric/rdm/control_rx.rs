//! Acts on the notices that have come.

use super::RdmLink;
use super::control::{ControlKind, ControlMessage};
use crate::link::fabric::packets::channels::{ChannelState, FabricChannel};
use crate::link::fabric::packets::format::ChannelId;
use crate::link::fabric::raw::{self, FiAddr};
use crate::link::{Channel, CloseCause, Sink};
use std::time::Instant;

impl RdmLink {
    #[cold]
    pub(super) fn read_notices(&mut self, sink: &mut dyn Sink) {
        if self.aside.inbox.0.iter().any(|(notice, _)| notice.say == ControlKind::Open) {
            self.channels.drain(sink, &mut self.aside);
        }
        let mut notices = std::mem::take(&mut self.aside.inbox.0);
        for (notice, sender) in notices.drain(..) {
            self.channels.had_traffic |= matches!(notice.say, ControlKind::Open | ControlKind::Rouse);
            match notice.say {
                ControlKind::Rouse => {}
                ControlKind::Released => self.aside.regions.aliases.release(notice.to, notice.key()),
                ControlKind::Ping | ControlKind::Echo => self.take_ping_or_echo(notice, sender.bytes(), sink),
                ControlKind::Open | ControlKind::Alive | ControlKind::Closed => {
                    self.take_news_of_channel(notice, sender.bytes(), sink)
                }
            }
        }
        self.aside.inbox.0 = notices;
        self.claim_sockets(Instant::now());
    }

    fn take_ping_or_echo(&mut self, notice: ControlMessage, sender: &[u8], sink: &mut dyn Sink) {
        if self.channels.psm3.is_some()
            && self.is_like_ours(sender)
            && let (Ok(peer), Some(psm3)) = (self.enter(sender), &mut self.channels.psm3)
        {
            if notice.say == ControlKind::Ping {
                return self.say(peer, ControlMessage { say: ControlKind::Echo, ..notice });
            }
            psm3.take_echo(peer, notice.sent);
            self.channels.flush_all();
            self.aside.regions.transfers.on_tick(&mut self.channels, sink);
        }
    }

    fn take_news_of_channel(&mut self, notice: ControlMessage, sender: &[u8], sink: &mut dyn Sink) {
        let known = |channel: &&mut FabricChannel| [notice.from, ChannelId::default()].contains(&channel.peer_id);
        let socket = self.socket_in(sender);
        if let Some(channel) = self.channels.find(notice.to).filter(known) {
            if let (ChannelState::Opening, Some(socket)) = (&channel.state, socket) {
                self.settle_on(notice.to, socket);
            }
            self.note(notice, sink);
        } else if notice.say != ControlKind::Closed
            && self.is_like_ours(sender)
            && let Ok(peer) = self.enter(socket.map(raw::socket_to_name).as_deref().unwrap_or(sender))
        {
            match notice.say {
                ControlKind::Open if !self.dial_only => {
                    self.unclaimed.extend(socket);
                    self.answer(peer, notice.from, sink);
                }
                _ => self.say_closed(peer, notice.to, notice.from, 0),
            }
        }
    }

    fn answer(&mut self, peer: FiAddr, from: ChannelId, sink: &mut dyn Sink) {
        if let Some(&id) = self.opened.get(&(peer, from)) {
            return self.announce(id);
        }
        let Ok(id) = self.add(0, peer) else { return self.say_closed(peer, ChannelId::default(), from, 0) };
        self.opened.insert((peer, from), id);
        let channel = &mut self.channels.table[id.index() as usize];
        channel.peer_id = from;
        channel.token = sink.incoming(Channel(id.index()), self.capabilities);
        self.channels.bring_up(id);
        self.announce(id);
    }

    /// Takes a notice for one of our channels.
    fn note(&mut self, notice: ControlMessage, sink: &mut dyn Sink) {
        let index = notice.to.index() as usize;
        let (channel, watch) = (&mut self.channels.table[index], &mut self.watches[index]);
        channel.peer_id = notice.from;
        watch.heard = true;
        watch.announced = watch.announced.max(notice.sent);
        watch.closing |= notice.say == ControlKind::Closed;
        if watch.closing && channel.received >= watch.announced && !Self::awaits_adapter(&self.aside.regions, notice.to)
        {
            return self.end(notice.to, CloseCause::Gone("the peer closed the connection".into()), sink);
        }
        if channel.refused || watch.owed {
            self.channels.psm3.iter_mut().for_each(|psm3| psm3.heard_from(watch.peer));
        }
        self.channels.bring_up(notice.to);
    }
}
