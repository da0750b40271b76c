//! Acts on the notices that have come.

use super::Connectionless;
use super::control::{Notice, Say};
use crate::link::fabric::packets::channels::{State, Stream};
use crate::link::fabric::packets::format::Id;
use crate::link::fabric::raw::{self, Peer};
use crate::link::{Channel, CloseCause, Sink};
use std::time::Instant;

impl Connectionless {
    #[cold]
    pub(super) fn read_notices(&mut self, sink: &mut dyn Sink) {
        if self.aside.inbox.0.iter().any(|(notice, _)| notice.say == Say::Open) {
            self.streams.drain(sink, &mut self.aside);
        }
        let mut notices = std::mem::take(&mut self.aside.inbox.0);
        for (notice, sender) in notices.drain(..) {
            self.streams.had_traffic |= matches!(notice.say, Say::Open | Say::Rouse);
            match notice.say {
                Say::Rouse => {}
                Say::Released => self.aside.regions.aliases.release(notice.to, notice.key()),
                Say::Ping | Say::Echo => self.take_ping_or_echo(notice, sender.bytes(), sink),
                Say::Open | Say::Alive | Say::Closed => self.take_news_of_channel(notice, sender.bytes(), sink),
            }
        }
        self.aside.inbox.0 = notices;
        self.claim_sockets(Instant::now());
    }

    fn take_ping_or_echo(&mut self, notice: Notice, sender: &[u8], sink: &mut dyn Sink) {
        if self.streams.gate.is_some()
            && self.is_like_ours(sender)
            && let (Ok(peer), Some(gate)) = (self.enter(sender), &mut self.streams.gate)
        {
            if notice.say == Say::Ping {
                return self.say(peer, Notice { say: Say::Echo, ..notice });
            }
            gate.take_echo(peer, notice.sent);
            self.streams.flush_all();
            self.aside.regions.transfers.on_tick(&mut self.streams, sink);
        }
    }

    fn take_news_of_channel(&mut self, notice: Notice, sender: &[u8], sink: &mut dyn Sink) {
        let known = |stream: &&mut Stream| [notice.from, Id::default()].contains(&stream.peer_id);
        let socket = self.socket_in(sender);
        if let Some(stream) = self.streams.find(notice.to).filter(known) {
            if let (State::Opening, Some(socket)) = (&stream.state, socket) {
                self.settle_on(notice.to, socket);
            }
            self.note(notice, sink);
        } else if notice.say != Say::Closed
            && self.is_like_ours(sender)
            && let Ok(peer) = self.enter(socket.map(raw::socket_to_name).as_deref().unwrap_or(sender))
        {
            match notice.say {
                Say::Open if !self.dial_only => {
                    self.unclaimed.extend(socket);
                    self.answer(peer, notice.from, sink);
                }
                _ => self.say_closed(peer, notice.to, notice.from, 0),
            }
        }
    }

    fn answer(&mut self, peer: Peer, from: Id, sink: &mut dyn Sink) {
        if let Some(&id) = self.opened.get(&(peer, from)) {
            return self.announce(id);
        }
        let Ok(id) = self.add(0, peer) else { return self.say_closed(peer, Id::default(), from, 0) };
        self.opened.insert((peer, from), id);
        let stream = &mut self.streams.table[id.index() as usize];
        stream.peer_id = from;
        stream.token = sink.incoming(Channel(id.index()), self.capabilities);
        self.streams.bring_up(id);
        self.announce(id);
    }

    /// Takes a notice for one of our channels.
    fn note(&mut self, notice: Notice, sink: &mut dyn Sink) {
        let index = notice.to.index() as usize;
        let (stream, watch) = (&mut self.streams.table[index], &mut self.watches[index]);
        stream.peer_id = notice.from;
        watch.heard = true;
        watch.announced = watch.announced.max(notice.sent);
        watch.closing |= notice.say == Say::Closed;
        if watch.closing && stream.received >= watch.announced && !Self::awaits_adapter(&self.aside.regions, notice.to)
        {
            return self.end(notice.to, CloseCause::Gone("the peer closed the connection".into()), sink);
        }
        if stream.refused || watch.owed {
            self.streams.gate.iter_mut().for_each(|gate| gate.heard_from(watch.peer));
        }
        self.streams.bring_up(notice.to);
    }
}
