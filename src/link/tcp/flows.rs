//! Opens, uses and closes a channel's further flows.
//!
//! A channel stays one ordered stream of frames in each direction. Each flow carries a stretch of it, which ends with a
//! `Switch` that names the flow of the next. The receiver reads only that flow, and the others wait in the kernel. So
//! nothing is reordered or buffered here, and a byte that a flow has lost stops the stream at that very place.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use zerocopy::little_endian::U128;

use super::control::{Control, FlowOffer, JoinTicket};
use super::flow_set::{Finding, Flow, FlowSet};
use super::gauge::Advice;
use super::state::{SocketEntry, Tcp};
use super::stream::{FrameStream, Opening, TurnEnd};
use super::writer::Body;
use crate::link::{CloseCause, Header, Sink, Sleep};
use crate::os::{self, tcp};

/// The most channels of a link that have further flows. That many transfers fill a network by themselves, and more
/// would only use up descriptors.
const MAX_SETS: usize = 64;
/// A channel opens flows at most once in this time. Less lets a peer make us open more sockets, and more may turn down an
/// honest request.
const REST: Duration = Duration::from_millis(250);
/// Once a flow has ended, how long a channel with no peer timeout waits for the bytes that come before that end. A
/// shorter time may cut a slow line off, and a longer one hides a dead peer.
const LAST_BYTES_TIMEOUT: Duration = Duration::from_secs(30);

fn new_secret() -> Option<U128> {
    Some(U128::new(u128::from(os::random().ok()?) << 64 | u128::from(os::random().ok()?)))
}

/// Takes the same time wherever they differ.
fn is_same_secret(one: U128, other: U128) -> bool {
    std::hint::black_box(one.get() ^ other.get()) == 0
}

/// Opening.
impl Tcp {
    fn set(&mut self, channel: u32) -> Option<&mut FlowSet> {
        self.state(channel).flows.as_deref_mut()
    }

    fn first_stream(&self, channel: u32) -> &FrameStream {
        self.sockets[channel as usize].stream.as_ref().expect("frames have come on it")
    }

    /// Sends one of the link's own frames in a channel's stream.
    fn send_in_stream(&mut self, channel: u32, control: Control) {
        if !self.state(channel).is_finished {
            self.send_control(self.sending_key(channel), control);
        }
    }

    /// A peer that has yet to prove the key gets no flows, and has us open none.
    fn may_open_flows(&mut self, channel: u32, sink: &dyn Sink) -> bool {
        let state = self.state(channel);
        let has_rested = state.flows_opened_at.is_none_or(|at| at.elapsed() >= REST);
        if !has_rested || state.flows.is_some() || state.is_finished || !sink.trusts(state.token) {
            return false;
        }
        // A peer that never answers our `Retire` holds no place, unless it holds sockets.
        let sets = self.with_flows.iter().filter_map(|&other| self.sockets[other as usize].state.flows.as_ref());
        let mut holders = sets.filter(|set| !set.is_retired || set.further_keys().next().is_some());
        self.max_flows > 1 && holders.nth(MAX_SETS - 1).is_none()
    }

    fn add_set(&mut self, channel: u32, offer: FlowOffer, count: usize) {
        self.state(channel).flows = Some(Box::new(FlowSet::new(offer, channel, count, Instant::now())));
        self.state(channel).flows_opened_at = Some(Instant::now());
        self.with_flows.push(channel);
    }

    pub(super) fn take_advice(&mut self, channel: u32, advice: Advice, sink: &dyn Sink) {
        match advice {
            Advice::OpenFlows if self.first_stream(channel).opening() == Opening::Accepted => {
                self.offer_flows(channel, sink)
            }
            Advice::OpenFlows if self.may_open_flows(channel, sink) => self.send_in_stream(channel, Control::Ask),
            Advice::OpenFlows => {}
            Advice::CloseFlows => self.retire_flows(channel, "one socket may do as well"),
        }
    }

    fn offer_flows(&mut self, channel: u32, sink: &dyn Sink) {
        // With no listener, the dialler would reach nobody, or whoever has the port now.
        if self.listener.is_some()
            && self.may_open_flows(channel, sink)
            && let (Some(secret), Some(answer)) = (new_secret(), new_secret())
        {
            let offer = FlowOffer { ticket: JoinTicket { channel: channel.into(), secret }, answer };
            self.add_set(channel, offer, self.max_flows);
            self.send_in_stream(channel, Control::Offer(self.max_flows as u32, offer));
        }
    }

    /// Dials the address that the first socket did, which is the one that leads through any NAT or forwarded port.
    fn dial_flows(&mut self, channel: u32, limit: u32, offer: FlowOffer, sink: &dyn Sink) {
        let count = if self.may_open_flows(channel, sink) { self.max_flows.min(limit as usize) } else { 1 };
        let peer = self.first_stream(channel).peer();
        self.add_set(channel, offer, count);
        for number in 1..count {
            let key = self.sockets.vacant_key() as u32;
            let flow = match self.dialler.dial_flow(&mut self.io, channel, key, peer) {
                Ok(stream) => Flow::Joining(self.add_flow_socket(channel, stream)),
                Err(cause) => {
                    tracing::debug!(%peer, ?cause, "cannot open a further flow");
                    Flow::Failed
                }
            };
            self.set(channel).expect("it was just added").flows[number] = flow;
        }
        self.retire_if_none_opened(channel);
    }

    fn add_flow_socket(&mut self, channel: u32, stream: FrameStream) -> u32 {
        tcp::set_keepalive(stream.writer.socket.as_fd(), self.state(channel).peer_timeout);
        self.sockets.insert(SocketEntry::further(channel, stream)) as u32
    }

    fn retire_if_none_opened(&mut self, channel: u32) {
        if self.set(channel).is_some_and(|set| set.further_keys().next().is_none()) {
            self.retire_flows(channel, "none could be opened");
        }
    }

    /// Moves the socket of the new channel `key` to the channel that its ticket names. `None` is a refusal.
    fn admit_flow(&mut self, key: u32, number: usize, ticket: JoinTicket) -> Option<()> {
        let channel = ticket.channel.get();
        let set = self.sockets.get(channel as usize)?.state.flows.as_ref()?;
        let is_expected = is_same_secret(self.first_stream(key).shown_secret(set.offer.ticket.secret), ticket.secret)
            && set.flows.get(number) == Some(&Flow::Offered)
            && !set.is_retired;
        let answer = is_expected.then(|| self.first_stream(key).shown_secret(set.offer.answer))?;
        let (mut stream, new_key) = (self.take_stream(key)?, self.sockets.vacant_key() as u32);
        stream.writer.watch_as(&self.io.poller, new_key).ok()?;
        tracing::debug!(peer = %stream.peer(), number, "a further flow has joined");
        self.add_flow_socket(channel, stream);
        self.set(channel)?.flows[number] = Flow::Open { key: new_key, is_written: false };
        self.send_control(new_key, Control::Joined(answer));
        Some(())
    }

    /// Gives a turn to a flow that we have dialled and the server has yet to take.
    fn serve_joining(&mut self, channel: u32, key: u32, sink: &mut dyn Sink) -> Result<(), CloseCause> {
        let (token, set) = (self.state(channel).token, self.set(channel).expect("the flow is in it"));
        let (offer, number, is_awaited) = (set.offer, set.number_of(key), set.flows[set.receiving].key() == Some(key));
        let stream = self.sockets[key as usize].stream.as_mut().expect("a flow has a socket");
        let mut is_newly_greeted = false;
        let turn = stream.serve(&mut self.io, sink, token, || is_newly_greeted = true);
        match turn.map(|turn| turn.end) {
            Some(TurnEnd::Control(Control::Joined(answer)))
                if is_same_secret(answer, stream.shown_secret(offer.answer)) =>
            {
                self.set(channel).expect("the flow is in it").flows[number] = Flow::Open { key, is_written: false };
                self.io.ready.enqueue(key);
            }
            Some(TurnEnd::Control(_) | TurnEnd::Closed(_)) => {
                tracing::debug!(peer = %stream.peer(), number, "a further flow did not reach the connection's server");
                if is_awaited {
                    return Err(broken_flow());
                }
                self.set(channel).expect("the flow is in it").flows[number] = Flow::Failed;
                self.remove_socket(key);
                self.retire_if_none_opened(channel);
            }
            // The ticket goes only to what has shown itself to be a fabricci endpoint.
            _ if is_newly_greeted => {
                let ticket = JoinTicket { secret: stream.shown_secret(offer.ticket.secret), ..offer.ticket };
                self.send_control(key, Control::Join(number as u32, ticket));
            }
            _ => {}
        }
        Ok(())
    }
}

fn broken_flow() -> CloseCause {
    CloseCause::Gone("one of the connection's sockets broke".into())
}

/// Using.
impl Tcp {
    /// Like `add_frame`, for a channel that has a [`FlowSet`].
    #[inline(never)]
    pub(super) fn add_frame_to_flows(&mut self, channel: u32, header: Header, body: Body<'_>) -> bool {
        if !self.add_frame(self.sending_key(channel), header, body) {
            return false;
        }
        if let Some(next) = self.set(channel).and_then(|set| set.count_sent(header.len())) {
            self.switch_sending(channel, next);
        }
        true
    }

    fn switch_sending(&mut self, channel: u32, number: usize) {
        let key = self.sending_key(channel);
        if self.set(channel).is_some_and(|set| set.send_on(number)) {
            self.send_control(key, Control::Switch(number as u32));
        }
    }

    /// Takes one of the link's own frames, which came on the socket `key`. An error ends the channel.
    pub(super) fn on_control(
        &mut self,
        channel: u32,
        key: u32,
        control: Control,
        sink: &dyn Sink,
    ) -> Result<(), CloseCause> {
        let opening = self.first_stream(channel).opening();
        let holds_region = self.first_stream(channel).writer.is_sending_region();
        let mut next_key = key;
        match (control, self.set(channel)) {
            (Control::Switch(number), Some(set)) if !set.peer_has_retired => {
                next_key = set.flows.get(number as usize).ok_or(CloseCause::Garbled)?.key().ok_or_else(broken_flow)?;
                set.receiving = number as usize;
                self.state(channel).gauge.iter_mut().for_each(|gauge| gauge.note_switch(Instant::now));
            }
            (Control::Ask, _) if opening == Opening::Accepted => self.offer_flows(channel, sink),
            (Control::Offer(limit, offer), None) if opening != Opening::Accepted => {
                self.dial_flows(channel, limit, offer, sink)
            }
            (Control::Join(number, ticket), None) if opening == Opening::Accepted && !holds_region => {
                if self.admit_flow(key, number as usize, ticket).is_none() {
                    tracing::debug!("refused a further flow that belongs to no connection here");
                }
                // The protocol took the socket for a new connection, and drops that in silence.
                return Err(CloseCause::Gone("the socket was a further flow".into()));
            }
            (Control::Retire, Some(set)) if key == channel && !set.peer_has_retired => {
                set.peer_has_retired = true;
                self.retire_flows(channel, "the peer has finished with them");
                self.send_in_stream(channel, Control::Retired);
            }
            (Control::Retired, Some(set)) if set.peer_has_retired && set.is_retired => self.close_flows(channel),
            _ => return Err(CloseCause::Garbled),
        }
        // The poller may have told of its bytes already, when they could not be read.
        self.io.ready.enqueue(next_key);
        Ok(())
    }

    /// Gives a turn to a socket that does not bring the peer's next frame. An error ends the channel.
    pub(super) fn serve_waiting(&mut self, channel: u32, key: u32, sink: &mut dyn Sink) -> Result<(), CloseCause> {
        let set = self.set(channel).expect("a channel with one socket reads that");
        let (Flow::Open { is_written, .. }, peer_has_retired) = (set.flows[set.number_of(key)], set.peer_has_retired)
        else {
            return self.serve_joining(channel, key, sink);
        };
        let token = self.state(channel).token;
        let writer = self.sockets[key as usize].writer().expect("a flow has a socket");
        if writer.is_stalled() {
            writer.write(&mut self.io);
            if !writer.is_stalled() {
                sink.writable(token);
            }
        }
        if !self.io.ready.is_ending(key) {
            return Ok(());
        }
        // The socket may still hold frames, so its end is reported only when the stream gets there. If frames of ours
        // may be lost, the peer must hear of it at once.
        match writer.find_error().filter(|_| is_written && !peer_has_retired) {
            Some(error) => self.break_sockets(channel, error),
            None => self.retire_flows(channel, "one has ended"),
        }
        self.set(channel).expect("the flow is in it").note_ended_flow();
        Ok(())
    }

    /// Has each of a channel's sockets end with `error`, behind what has arrived on it.
    fn break_sockets(&mut self, channel: u32, error: Errno) {
        for key in self.keys_of(channel).collect::<Vec<_>>() {
            self.sockets[key as usize].writer().expect("a flow has a socket").fail(error);
        }
    }
}

/// Closing.
impl Tcp {
    /// Sends no more on a channel's further flows. They close once each end knows that the other has read them out.
    fn retire_flows(&mut self, channel: u32, why: &str) {
        if self.state(channel).is_finished || self.set(channel).is_none_or(|set| set.is_retired) {
            return;
        }
        tracing::debug!(peer = %self.first_stream(channel).peer(), "closing the further flows: {why}");
        self.switch_sending(channel, 0);
        self.send_control(channel, Control::Retire);
        self.set(channel).expect("it was just seen").is_retired = true;
    }

    pub(super) fn close_flows(&mut self, channel: u32) {
        let state = self.state(channel);
        let Some(set) = state.flows.take() else { return };
        if let Some(gauge) = &mut state.gauge {
            gauge.note_flows_closed(Instant::now());
        }
        set.further_keys().for_each(|key| self.remove_socket(key));
        self.with_flows.retain(|&other| other != channel);
    }

    /// Closes idle flows, and gives up on channels that have fallen silent after the end of a flow.
    pub(super) fn check_flows(&mut self, now: Instant) {
        for at in 0..self.with_flows.len() {
            let channel = self.with_flows[at];
            let timeout = self.state(channel).peer_timeout.unwrap_or(LAST_BYTES_TIMEOUT);
            let key = self.sending_key(channel);
            let is_stalled = self.sockets[key as usize].writer().is_some_and(|writer| writer.is_stalled());
            match self.set(channel).and_then(|set| set.check(now)) {
                Some(Finding::Idle) if !is_stalled => self.retire_flows(channel, "they are idle"),
                Some(Finding::SilentFor(time)) if time >= timeout => self.break_sockets(channel, Errno::TIMEDOUT),
                _ => {}
            }
        }
    }

    /// How long the link may sleep before [`check_flows`](Self::check_flows).
    pub(super) fn flows_sleep(&self) -> Sleep {
        let sets = self.with_flows.iter().filter_map(|&channel| self.sockets[channel as usize].state.flows.as_ref());
        sets.filter_map(|set| set.next_check()).min().map_or(Sleep::UntilSignalled, Sleep::until)
    }
}
