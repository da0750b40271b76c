//! An endpoint's links: which one carries a channel, and how often each is polled.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub(crate) use super::addresses::Route;
use super::addresses::{Dialled, LOCAL, Layout, ListenAddresses};
use super::batching::{Batching, HoldTimer, Timing};
use super::shm::{REPLY_POLLS, Shm};
use super::{FrameSink, Header, Link, PollHint, Sink, Sleep, Token};
use crate::error::Result;
use crate::memory::{Backing, Memory, Span};
use crate::uri::Address;

/// A poll of the network takes about as long as this many of a ring.
const NETWORK_WEIGHT: u32 = 32;
/// After any traffic, the network is *active* for this many polls, and is polled whenever the rings have nothing. More
/// slows the rings for longer, and with fewer a reply from the network waits for an idle network's poll.
const ACTIVE_POLLS: u32 = 256;
/// Beside hot rings, an idle network is polled once in this many polls. That costs the rings a few percent of their time,
/// and a longer interval delays the network's next message.
const IDLE_POLL_INTERVAL: u32 = 32 * NETWORK_WEIGHT;
/// How often an active network is polled while the program has events waiting. A shorter period slows those events with
/// system calls, and a longer one delays the network's peers.
const BUSY_PERIOD: Duration = Duration::from_micros(50);

#[derive(Default)]
pub(crate) struct Links {
    /// Apart from the others, so that the hot path can be inlined.
    local: Option<Shm>,
    networks: Vec<Box<dyn Link>>,
    active_polls_left: u32,
    /// The polls of the rings since the last of the network.
    skipped: u32,
    next_busy_poll: Option<Instant>,
    batching: Batching,
    addresses: ListenAddresses,
}

impl Links {
    pub(crate) fn open(layout: &Layout) -> Result<Self> {
        crate::os::sync::register();
        let mut networks = Vec::new();
        let (addresses, local) = ListenAddresses::open(layout, &mut networks)?;
        Ok(Self { local, networks, addresses, ..Self::default() })
    }

    /// See [`ListenAddresses::listeners`].
    pub(crate) fn listeners(&self) -> impl Iterator<Item = &Address> {
        self.addresses.listeners()
    }

    /// See [`Link::stop_listening`]. Shared memory is first, so whoever gets a port also gets its same-host socket.
    pub(crate) fn stop_listening(&mut self) {
        self.each().for_each(|(_, link)| link.stop_listening());
    }

    /// See [`Link::connect`].
    pub(crate) fn connect(&mut self, peer: &Address, token: Token, timeout: Duration) -> Result<Dialled<'_>> {
        self.addresses.connect(self.local.as_mut(), &mut self.networks, peer, token, timeout)
    }

    #[cfg(any(test, fuzzing))]
    pub(crate) fn only(link: impl Link + 'static) -> Self {
        Self { networks: vec![Box::new(link)], ..Self::default() }
    }

    /// The link of a channel that is about to be used.
    #[inline]
    pub(crate) fn of(&mut self, route: Route) -> &mut dyn Link {
        match &mut self.local {
            Some(shm) if route.link == LOCAL => shm,
            _ => {
                self.active_polls_left = ACTIVE_POLLS;
                &mut *self.networks[route.link as usize]
            }
        }
    }

    fn each(&mut self) -> impl Iterator<Item = (u32, &mut (dyn Link + 'static))> {
        let local = self.local.iter_mut().map(|shm| (LOCAL, shm as &mut dyn Link));
        local.chain((0..).zip(self.networks.iter_mut().map(|network| &mut **network)))
    }

    /// Sends a frame at once, with any that its channel holds. See [`Link::send`].
    pub(crate) fn send_now(&mut self, route: Route, header: Header, body: &[Span<'_>]) -> bool {
        let taken = self.of(route).send(route.channel, header, body);
        self.push(route);
        taken
    }

    /// See [`Link::push`].
    pub(crate) fn push(&mut self, route: Route) {
        if let Some(link) = self.networks.get_mut(route.link as usize) {
            link.push(route.channel);
        }
    }

    /// Sends the one frame of a program's call, and calls `taken` once the link has it. With `TINY` it may decline any
    /// frame that is not a tiny one for a ring. No `writable` report follows such a refusal.
    #[inline(always)]
    pub(crate) fn send_and_then<const TINY: bool>(
        &mut self,
        route: Route,
        header: Header,
        body: &[Span<'_>],
        taken: impl FnOnce(),
    ) -> bool {
        let sent = match &mut self.local {
            Some(shm) if route.link == LOCAL && TINY => return shm.write_tiny(route.channel, header, body, taken),
            Some(shm) if route.link == LOCAL => shm.send(route.channel, header, body),
            _ => !TINY && self.send_on_network(route, header, body),
        };
        if sent {
            taken();
        }
        sent
    }

    fn send_on_network(&mut self, route: Route, header: Header, body: &[Span<'_>]) -> bool {
        let taken = self.of(route).send(route.channel, header, body);
        if taken {
            self.end_call(route);
        }
        taken
    }

    /// A program's call has handed over its frames. Sends them, or [holds them](super::batching) for more to join.
    #[inline]
    pub(crate) fn end_call(&mut self, route: Route) {
        let Some(link) = self.networks.get_mut(route.link as usize) else { return };
        match self.batching.time_send(|| link.now()) {
            Timing::Now => {
                link.push(route.channel);
                self.batching.note_prompt_send(link.now());
            }
            Timing::Hold => {}
            Timing::Check => self.flush_if_overdue(),
        }
    }

    /// Changes from one burst of sends to the next, and is not zero at first.
    pub(crate) fn burst_number(&self) -> u32 {
        self.batching.burst_number
    }

    #[cfg(any(feature = "tokio", test, fuzzing))]
    pub(crate) fn holds_frames(&self) -> bool {
        self.batching.is_holding()
    }

    /// Sends the frames that are held, or the next of them.
    #[inline]
    fn flush(&mut self) {
        if self.batching.is_holding() {
            let is_done = self.networks.iter_mut().fold(true, |is_done, network| network.push_all() & is_done);
            self.batching.note_flush(self.networks[0].now(), is_done, self.channels_holding() != 0);
        }
    }

    fn channels_holding(&self) -> usize {
        self.networks.iter().map(|network| network.holding()).sum()
    }

    fn flush_if_overdue(&mut self) {
        if self.batching.is_overdue(self.networks[0].now(), self.channels_holding()) {
            self.flush();
        }
    }

    /// The caller has run out of work, so held frames have nothing to wait for. See [`Sink::has_operations`].
    #[inline]
    pub(crate) fn end_burst(&mut self, has_operations: bool) {
        self.flush();
        self.batching.end_burst(has_operations);
    }

    /// What tells a background thread that the caller has stopped calling while frames are held, if any can be.
    pub(crate) fn hold_timer(&mut self) -> std::io::Result<Option<Arc<HoldTimer>>> {
        (!self.networks.is_empty()).then(|| self.batching.add_timer()).transpose()
    }

    /// See [`Link::poll`].
    #[inline(always)]
    pub(crate) fn poll(&mut self, sink: &mut impl FrameSink, hint: PollHint) -> bool {
        match &mut self.local {
            Some(shm) if self.networks.is_empty() => shm.poll_rings(sink, hint),
            _ => self.poll_all(sink, hint),
        }
    }

    #[inline(never)]
    fn poll_all(&mut self, sink: &mut impl FrameSink, hint: PollHint) -> bool {
        // A spin on the rings would keep the network waiting.
        let hint = if hint == PollHint::ReplyShortly && self.polls_network_fully() { PollHint::Reply } else { hint };
        let happened = self.local.as_mut().is_some_and(|shm| shm.poll_rings(sink, hint));
        self.skipped += if hint == PollHint::ReplyShortly && !happened { REPLY_POLLS } else { 0 };
        self.poll_networks_if_due(sink, happened) | happened
    }

    /// A poll for a sink that [is busy](Sink::is_busy).
    pub(crate) fn poll_briefly(&mut self, sink: &mut impl FrameSink) -> bool {
        let happened = self.local.as_mut().is_some_and(|shm| shm.poll_briefly(sink));
        if self.networks.is_empty() { happened } else { self.poll_networks_if_due(sink, happened) | happened }
    }

    #[inline(always)]
    fn poll_networks_if_due(&mut self, sink: &mut dyn Sink, rings_had_news: bool) -> bool {
        self.skipped = self.skipped.saturating_add(1);
        let due = self.skipped >= IDLE_POLL_INTERVAL
            || self.polls_network_fully() && if sink.is_busy() { self.busy_period_is_over() } else { !rings_had_news };
        if !due {
            return false;
        }
        if self.batching.is_flushing() {
            self.flush();
            // Reading would lead to sends, and so to more and smaller packets. A tick must read before it judges deadlines.
            if self.skipped < IDLE_POLL_INTERVAL {
                return true;
            }
        }
        let mut happened = false;
        for (number, network) in (0..).zip(&mut self.networks) {
            sink.reporting(number);
            happened |= network.poll(sink);
        }
        let channels = if self.batching.is_holding() { self.channels_holding() } else { 0 };
        if self.batching.is_out_of_work(!happened && !sink.is_busy(), channels) {
            self.end_burst(sink.has_operations());
        } else if self.batching.is_holding() {
            self.flush_if_overdue();
        }
        self.active_polls_left = if happened { ACTIVE_POLLS } else { self.active_polls_left.saturating_sub(1) };
        (self.skipped, self.next_busy_poll) = (0, None);
        happened
    }

    fn busy_period_is_over(&mut self) -> bool {
        let now = Instant::now();
        now >= *self.next_busy_poll.get_or_insert(now + BUSY_PERIOD)
    }

    #[inline(always)]
    fn polls_network_fully(&self) -> bool {
        self.active_polls_left != 0 || !self.local.as_ref().is_some_and(Shm::has_hot_rings)
    }

    /// How long an empty poll takes, in polls of a ring.
    pub(crate) fn weight(&self, hint: PollHint) -> u32 {
        match hint {
            _ if !self.networks.is_empty() && self.polls_network_fully() => NETWORK_WEIGHT,
            PollHint::ReplyShortly => REPLY_POLLS,
            _ => 1,
        }
    }

    /// Whether a poll makes next to no system calls.
    pub(crate) fn polls_only_rings(&self) -> bool {
        self.weight(PollHint::Anything) == 1
    }

    /// Whether the last poll of the rings took all that they had, so that the reader has caught up.
    pub(crate) fn has_caught_up_with_writer(&self) -> bool {
        self.polls_only_rings() && self.local.as_ref().is_some_and(Shm::has_caught_up)
    }

    /// See [`Link::drain`].
    pub(crate) fn drain(&mut self, sink: &mut dyn Sink) {
        for (number, link) in self.each() {
            sink.reporting(number);
            link.drain(sink);
        }
    }

    /// See [`Link::on_tick`].
    pub(crate) fn on_tick(&mut self, sink: &mut dyn Sink, now: Instant, signalled: bool) -> bool {
        // A sleep may follow, so the network must not miss its turn in the poll that comes first.
        self.skipped = IDLE_POLL_INTERVAL;
        let mut happened = self.each().fold(false, |happened, (number, link)| {
            sink.reporting(number);
            link.on_tick(sink, now, signalled) | happened
        });
        for network in &mut self.networks {
            if let Some(successor) = network.successor(sink) {
                *network = successor;
                happened = true;
            }
        }
        happened
    }

    /// See [`Link::arm`].
    pub(crate) fn arm(&mut self) -> Sleep {
        self.each().fold(Sleep::UntilSignalled, |rest, (_, link)| rest.and(link.arm()))
    }

    /// See [`Link::descriptors`].
    pub(crate) fn descriptors(&mut self) -> Vec<RawFd> {
        self.each().flat_map(|(_, link)| link.descriptors()).collect()
    }

    /// The descriptors of the links that [signal each arrival](Link::signals_each_arrival).
    #[cfg(feature = "tokio")]
    pub(crate) fn edge_descriptors(&self) -> Vec<RawFd> {
        self.networks.iter().filter(|link| link.signals_each_arrival()).flat_map(|link| link.descriptors()).collect()
    }

    /// One of those has signalled, so the next poll includes the networks.
    #[cfg(feature = "tokio")]
    pub(crate) fn note_signal(&mut self) {
        self.skipped = IDLE_POLL_INTERVAL;
        self.networks.iter_mut().for_each(|network| network.note_signal());
    }

    pub(crate) fn allocate(&mut self, len: usize) -> Result<Backing> {
        match &mut self.local {
            Some(shm) => shm.allocate(len),
            None => Backing::anonymous(len, self.networks.iter().any(|network| network.needs_shared_pages())),
        }
    }

    /// See [`Link::register`]. If one link refuses, none keeps it.
    pub(crate) fn register(&mut self, memory: &Arc<Memory>) -> Result<()> {
        let mut registered = 0;
        let outcome = self.each().try_for_each(|(_, link)| link.register(memory).map(|()| registered += 1));
        outcome.inspect_err(|_| self.each().take(registered).for_each(|(_, link)| link.deregister(memory)))
    }

    /// See [`Link::stop_sending_from`].
    pub(crate) fn stop_sending_from(&mut self, memory: &Memory) {
        self.each().for_each(|(_, link)| link.stop_sending_from(memory));
    }

    /// See [`Link::revoke_remote_access`]. The links also stop sending from it, since they may hold the answer to a read.
    pub(crate) fn revoke_remote_access(&mut self, memory: &Memory) {
        self.stop_sending_from(memory);
        self.networks.iter_mut().for_each(|network| network.revoke_remote_access(memory));
    }

    /// See [`Link::is_releasing`].
    pub(crate) fn is_releasing(&self, memory: &Memory) -> bool {
        self.networks.iter().any(|network| network.is_releasing(memory))
    }

    /// See [`Link::deregister`]. The links also stop sending from it.
    pub(crate) fn deregister(&mut self, memory: &Memory) {
        self.stop_sending_from(memory);
        self.each().for_each(|(_, link)| link.deregister(memory));
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering};

    use super::*;
    use crate::error::{Error, RmaFault};
    use crate::link::{Capabilities, Channel, CloseCause};

    /// A network on which nothing happens, and a sink for it. It counts its polls.
    #[derive(Clone, Default)]
    struct Idle {
        polls: Arc<AtomicU32>,
        registrations_left: Arc<AtomicU32>,
    }

    impl Link for Idle {
        fn connect(&mut self, _: &Address, _: Token, _: Duration) -> Result<(Channel, Capabilities)> {
            unreachable!()
        }
        fn send(&mut self, _: Channel, _: Header, _: &[Span<'_>]) -> bool {
            unreachable!()
        }
        fn close(&mut self, _: Channel) {}
        fn poll(&mut self, _: &mut dyn Sink) -> bool {
            self.polls.fetch_add(1, Ordering::Relaxed);
            false
        }
        fn on_tick(&mut self, _: &mut dyn Sink, _: Instant, _: bool) -> bool {
            false
        }
        fn arm(&mut self) -> Sleep {
            Sleep::UntilSignalled
        }
        fn descriptors(&self) -> Vec<RawFd> {
            Vec::new()
        }
        fn register(&mut self, _: &Arc<Memory>) -> Result<()> {
            self.registrations_left
                .fetch_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(1))
                .map(drop)
                .map_err(|_| Error::Full)
        }
        fn deregister(&mut self, _: &Memory) {
            self.registrations_left.fetch_add(1, Ordering::Relaxed);
        }
    }

    impl Sink for Idle {
        fn incoming(&mut self, _: Channel, _: Capabilities) -> Token {
            0
        }
        fn frame(&mut self, _: Token, _: Header, _: Span<'_>) {}
        fn datagram(&mut self, _: Token, _: Span<'_>) {}
        fn writable(&mut self, _: Token) {}
        fn transferred(&mut self, _: Token, _: u32, _: Result<(), RmaFault>) {}
        fn closed(&mut self, _: Token, _: CloseCause) {}
        fn failed(&mut self, _: Error) {}
    }

    impl FrameSink for Idle {}

    #[test]
    fn a_registration_that_one_link_refuses_is_undone_on_the_others() {
        let (roomy, full) = (Idle { registrations_left: Arc::new(1.into()), ..Idle::default() }, Idle::default());
        let mut links = Links { networks: vec![Box::new(roomy.clone()), Box::new(full.clone())], ..Links::default() };
        assert_eq!(links.register(&Memory::keeping(vec![0; 8].into())), Err(Error::Full));
        assert_eq!([roomy, full].map(|link| link.registrations_left.load(Ordering::Relaxed)), [1, 0]);
    }

    #[test]
    fn beside_hot_rings_an_idle_network_is_still_polled_but_takes_under_a_twentieth_of_the_time() {
        const POLLS: u32 = 100_000;
        let (mut idle, mut shm) = (Idle::default(), Shm::new(64, false).unwrap());
        let address = shm.listen(&Address::Sm(String::new())).unwrap();
        shm.connect(&address, 0, Duration::MAX).unwrap();
        let mut links = Links { local: Some(shm), ..Links::only(idle.clone()) };
        for _ in 0..POLLS {
            links.poll(&mut idle, PollHint::Reply);
        }
        let polls = idle.polls.load(Ordering::Relaxed);
        assert!(polls > 0 && polls * NETWORK_WEIGHT < POLLS / 20, "{polls} polls of the network");
    }
}
