//! Ending connections: by our choice, by the peer's, or by a failure.

use zerocopy::IntoBytes;
use zerocopy::little_endian::U32;

use super::lifecycle::Phase;
use crate::error::{DisconnectReason, Error, Result};
use crate::link::{Links, Token};
use crate::protocol::conn::Conn;
use crate::protocol::endpoint::{Connections, Protocol};
use crate::protocol::ids::ConnId;
use crate::protocol::report::Fault;
use crate::protocol::settings::Timeouts;
use crate::protocol::state::EndpointState;
use crate::protocol::wire::{flag, kind};
use crate::uri::Transport;

impl Protocol {
    /// Returns whether the program still wanted the connection's events.
    pub(crate) fn disconnect(&mut self, id: ConnId) -> bool {
        let Some((conn, state)) = self.conns.find(id) else { return false };
        let was_wanted = conn.events.is_wanted();
        // The program gives up the news of what has failed so far.
        if was_wanted {
            conn.sender.take_unreported_losses();
        }
        conn.leave(state);
        self.transmit_dirty();
        was_wanted
    }

    /// Whether the reader of a byte stream has taken a message, and has yet to read all of it.
    #[cfg(feature = "tokio")]
    pub(crate) fn set_partly_read(&mut self, id: ConnId, is_partly_read: bool) {
        if let Ok((conn, _)) = self.conns.find_wanted(id) {
            conn.lifecycle.owes_reset = is_partly_read;
        }
    }

    #[cfg(feature = "tokio")]
    pub(crate) fn note_shutdown(&mut self, id: ConnId) {
        if let Some((conn, _)) = self.conns.find(id) {
            conn.lifecycle.is_shut_down = true;
        }
    }

    #[cfg(feature = "tokio")]
    pub(crate) fn peer_left_after_shutdown(&mut self, id: ConnId) -> bool {
        self.conns.find_wanted(id).is_ok_and(|(conn, _)| conn.lifecycle.peer_left_after_shutdown)
    }

    /// Like [`end_reason`](Self::end_reason), but a reset shows while the peer is still sending its last bytes.
    #[cfg(feature = "tokio")]
    pub(crate) fn stream_end_reason(&mut self, id: ConnId) -> Option<DisconnectReason> {
        let is_reset = self.conns.find(id)?.0.lifecycle.is_reset;
        self.end_reason(id).or(is_reset.then_some(DisconnectReason::Reset))
    }

    /// Closes the listeners, and hangs up on the peers that have yet to make their request.
    pub(crate) fn stop_listening(&mut self) {
        self.links.stop_listening();
        self.conns.state.has_stopped_listening = true;
        for (_, conn) in self.conns.table.iter_mut().filter(|(_, conn)| conn.phase() == Phase::Greeting) {
            conn.end(&mut self.conns.state, DisconnectReason::Closed, Error::Closed);
        }
        self.transmit_dirty();
        self.conns.state.wake_acceptor();
    }

    /// Returns whether every connection has ended. Call it between rounds of progress until they have.
    pub(crate) fn disconnect_all(&mut self) -> bool {
        self.conns.leave_all();
        self.transmit_dirty();
        self.conns.have_all_ended()
    }

    /// Fails if closing has given up on anything since the last call.
    pub(crate) fn take_undelivered(&mut self) -> Result<()> {
        match std::mem::take(&mut self.conns.state.undelivered) {
            0 => Ok(()),
            operations => Err(Error::Undelivered { operations }),
        }
    }

    /// Ends whatever is left at once, shuts peers out of every region, and closes the links. Returns the events
    /// and messages that are left, whose drop may call the endpoint.
    pub(crate) fn shut_down(&mut self) -> impl Sized + use<> {
        self.conns.leave_all();
        for (_, conn) in self.conns.table.iter_mut() {
            conn.end(&mut self.conns.state, DisconnectReason::Closed, Error::Closed);
        }
        self.transmit_dirty();
        let state = &mut self.conns.state;
        state.regions.deregister_all(&mut self.links);
        self.links = Links::default();
        state.pool.clear();
        std::mem::take(&mut self.conns.table).iter_mut().for_each(|(_, conn)| conn.count_undelivered(state));
        (state.events.close(), self.take_finished_messages().collect::<Vec<_>>())
    }
}

impl Connections {
    pub(crate) fn have_all_ended(&self) -> bool {
        self.table.iter().all(|(_, conn)| conn.phase() == Phase::Ended)
    }

    fn leave_all(&mut self) {
        self.state.events.unschedule_all();
        for (_, conn) in self.table.iter_mut() {
            // To wait for the rejection of each newcomer could take for ever.
            if self.state.is_closing && conn.phase() == Phase::Requested {
                conn.end(&mut self.state, DisconnectReason::Closed, Error::Closed);
            }
            conn.leave(&mut self.state);
        }
        self.state.is_closing = true;
    }

    /// Removes a connection that has ended, and that the program no longer wants.
    pub(crate) fn free(&mut self, token: Token) {
        let Some((conn, state)) = self.at(token) else { return };
        conn.deadlines.unschedule(&mut state.timers, token);
        state.add_connections(-isize::from(conn.lifecycle.has_opened));
        conn.count_undelivered(state);
        state.past_totals = state.past_totals.plus(&conn.totals());
        self.table.remove(token as usize);
    }
}

impl Conn {
    /// The connection is about to be freed. Adds the losses that the program has had no way to hear of to the endpoint's.
    fn count_undelivered(&mut self, state: &mut EndpointState) {
        let (peer, operations) = (&self.peer, self.sender.take_unreported_losses());
        if self.lifecycle.was_disconnected && operations != 0 {
            tracing::warn!(
                peer = peer.name(),
                operations,
                "the connection closed before the peer had taken what was sent to it"
            );
            self.counters.connections_cut_short += 1;
            state.undelivered += operations;
        }
    }

    /// Begins to close by our own choice.
    fn leave(&mut self, state: &mut EndpointState) {
        if self.events.is_wanted() {
            self.lifecycle.was_disconnected = true;
            // An empty message is only the end of the peer's writing.
            self.lifecycle.owes_reset |=
                self.lifecycle.is_byte_stream && self.events.first_held_message().is_some_and(|it| !it.is_empty());
            self.drop_events(state);
        }
        match self.phase() {
            Phase::Open => {
                tracing::debug!(peer = self.peer.name(), "disconnecting");
                self.queue_all_followers(state);
                self.report_rma_counts(state);
                let linger = state.settings.linger;
                self.change_timeouts(state, |it| {
                    *it = if linger.is_some() { Timeouts::NONE } else { Timeouts::CLOSING }
                });
                // The new timeouts run from now.
                self.sender.note_progress();
                self.enter(state, Phase::Leaving, linger);
            }
            Phase::Requested => self.reject(state, &[]),
            Phase::Connecting | Phase::Greeting => self.end(state, DisconnectReason::Closed, Error::Closed),
            Phase::Leaving | Phase::Parting | Phase::Ended => {}
        }
    }

    /// Follows each transmission: tells the link of a new peer timeout, sends our last frames, or closes the channel.
    pub(crate) fn advance_lifecycle(&mut self, state: &mut EndpointState, links: &mut Links) {
        let (route, peer_timeout) = (self.route, self.deadlines.timeouts().peer_timeout());
        if self.is_open() && std::mem::replace(&mut self.lifecycle.link_timeout, peer_timeout) != peer_timeout {
            links.of(route).set_peer_timeout(route.channel, peer_timeout);
        }
        if self.phase() == Phase::Leaving {
            self.send_last_frames(state, links);
        }
        if self.phase() == Phase::Ended && !std::mem::replace(&mut self.lifecycle.channel_is_closed, true) {
            // This tells a peer that is closing that nothing was lost.
            if self.lifecycle.peer_has_closed && self.receiver.owes_ack() {
                self.send_unsequenced(links, kind::ACK, 0, &[]);
                links.push(route);
            }
            links.of(route).close(route.channel);
        }
    }

    fn send_last_frames(&mut self, state: &mut EndpointState, links: &mut Links) {
        let has_opened = self.lifecycle.has_opened;
        let flags = match (self.lifecycle.is_shut_down, self.lifecycle.owes_reset) {
            (true, _) => flag::SHUT_DOWN,
            (false, true) => flag::UNREAD,
            (false, false) => 0,
        };
        if self.has_work_before_close(state) {
            // `LEAVING` goes at once, so that the peer does not wait for acks that will never come. It must follow `WELCOME`.
            if has_opened && !self.lifecycle.has_sent_leaving && !self.receiver.owes_handshake() {
                let last = U32::new(self.receiver.received());
                self.lifecycle.has_sent_leaving = self.send_unsequenced(links, kind::LEAVING, flags, last.as_bytes());
            }
            return;
        }
        if has_opened && !self.send_unsequenced(links, kind::CLOSE, flags, &[]) {
            return;
        }
        if self.capabilities.outlasts_close {
            self.sender.assume_all_acked();
            self.end(state, DisconnectReason::Closed, Error::Closed);
        } else {
            // Closing a socket with unread input resets it, which could destroy our last frames on their way.
            self.lifecycle.phase = Phase::Parting;
            links.of(self.route).finish(self.route.channel);
        }
    }

    /// The peer is closing, and will ack nothing past `last`.
    pub(crate) fn on_leaving(&mut self, state: &mut EndpointState, flags: u8, last: u32) {
        self.lifecycle.peer_is_leaving = true;
        self.check_for_reset(flags, last);
        self.queue_all_followers(state);
        self.rma.initiator.stop_awaiting_acks(last, self.sender.acked());
        self.fail_operations(state, last, Fault::Disconnected, false);
    }

    /// A stream is reset by bytes that the peer has dropped, and by those that it will never take. As on a socket, a
    /// peer that shut down first has ended the stream cleanly: HTTP/2 closes so, without reading the other side's goodbye.
    fn check_for_reset(&mut self, flags: u8, last: u32) {
        let lifecycle = &mut self.lifecycle;
        let has_loss = flags & flag::UNREAD != 0 || lifecycle.is_byte_stream && self.sender.has_bytes_past(last);
        lifecycle.peer_left_after_shutdown = flags & flag::SHUT_DOWN != 0;
        lifecycle.is_reset |= has_loss && !lifecycle.peer_left_after_shutdown;
    }

    pub(crate) fn on_close(&mut self, state: &mut EndpointState, flags: u8) {
        self.check_for_reset(flags, self.sender.acked());
        self.lifecycle.peer_has_closed = self.is_open() && !self.receiver.owes_responses();
        let reason = if self.lifecycle.is_reset { DisconnectReason::Reset } else { DisconnectReason::Closed };
        self.end(state, reason, Error::Disconnected);
        if self.lifecycle.is_byte_stream {
            self.sender.take_unreported_losses();
        }
    }

    pub(crate) fn time_out(&mut self, state: &mut EndpointState) {
        self.counters.timeouts += u64::from(matches!(self.phase(), Phase::Connecting | Phase::Open));
        self.end(state, DisconnectReason::TimedOut, Error::TimedOut);
    }

    /// Fails what is unfinished and says why. `error` is the outcome of a connect that was still waiting.
    pub(crate) fn end(&mut self, state: &mut EndpointState, reason: DisconnectReason, error: Error) {
        if self.phase() == Phase::Ended {
            return;
        }
        // A peer that has said `LEAVING` says `CLOSE` once all that it had to send is out.
        let is_cut_short = self.lifecycle.peer_is_leaving && reason == DisconnectReason::Lost;
        let reason = if is_cut_short { DisconnectReason::CutShort } else { reason };
        // Only on `tcp` is the peer's last ack sure to come before the end of the channel.
        if self.phase() == Phase::Parting && reason == DisconnectReason::Lost && self.peer.transport != Transport::Tcp {
            self.sender.assume_all_acked();
        }
        self.queue_all_followers(state);
        self.enter(state, Phase::Ended, None);
        self.receiver.drop_responses();
        self.report_connect(state, Err(error));
        let fault = if reason == DisconnectReason::TimedOut { Fault::TimedOut } else { Fault::Disconnected };
        self.fail_operations(state, self.sender.acked(), fault, true);
        if let Some(reason) = self.rma.hold_end_behind_gpu_writes(reason) {
            self.queue_end(state, reason);
        }
    }
}
