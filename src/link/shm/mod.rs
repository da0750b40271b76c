//! The built-in same-host link: for each connection, a pair of rings and a Unix socket.
//!
//! Only *active* rings are polled. The others are parked, and their writers ring the socket.

mod arena;
#[cfg(any(test, fuzzing))]
pub(crate) mod bare;
mod control;
mod doorbell;
mod reach;
mod ring;
mod socket;

use std::collections::{HashMap, VecDeque};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use rustix::event::epoll;
use rustix::io::Errno;

use arena::Arena;
pub(crate) use arena::Plot;
use control::{Dial, LISTENER, Process, RETRY};
use reach::Reach;
pub(crate) use reach::probe_process_copy;
use ring::{Garbled, Rings};
use socket::{Socket, note};

use super::{Backing, Cause, Channel, Grant, Header, Link, Memory, Moved, Rest, Sink, Span, Token, Traits, Transfer};
use crate::error::{Error, Result};
use crate::focus::Table;
use crate::uri::{Address, Transport};

const TRAITS: Traits = Traits {
    transport: Transport::Sm,
    chunk: 16 << 10,
    datagram: None,
    direct_allocated: Some(0),
    // Below this, two copies through the ring cost less than the system calls.
    direct_registered: Some(64 << 10),
    outlasts_close: true,
};
/// This many rings are polled however idle they are.
const ALWAYS_ACTIVE: usize = 8;
/// How often idle rings are parked, and how long after a sleep writers may stop fencing.
const SWEEP: Duration = Duration::from_millis(2);
/// What one poll takes from a ring that was not empty at the last. Each record counts 1 KiB on top of its length.
const BATCH: usize = 96 << 10;
/// How many times a ring is looked at while a reply is awaited, before anything else gets a turn.
const LOOKS: u32 = 16;

struct Peer {
    /// `None` until a newcomer has sent them, and again once the channel has ended.
    rings: Option<Rings>,
    token: Token,
    /// Our place in the active list.
    active: Option<usize>,
    /// The last poll found a record.
    flowing: bool,
    /// There was traffic since the last sweep.
    used: bool,
    /// A refused write needs the ring to reach this far.
    blocked: Option<u64>,
    socket: Socket,
    joined: bool,
    buried: bool,
    same_user: bool,
    pid: i32,
    watches_process: bool,
    has_our_arena: bool,
    reach: Reach,
}

impl Peer {
    fn new(socket: Socket, token: Token, rings: Option<Rings>) -> Self {
        Self {
            rings,
            token,
            active: None,
            flowing: false,
            used: true,
            blocked: None,
            socket,
            joined: false,
            buried: false,
            same_user: false,
            pid: 0,
            watches_process: false,
            has_our_arena: false,
            reach: Reach::default(),
        }
    }

    /// Reports records until `budget` is spent, and returns whether there were any.
    #[inline(always)]
    fn receive(&mut self, sink: &mut (impl Sink + ?Sized), budget: usize) -> Result<bool, Garbled> {
        let Some(rings) = &mut self.rings else { return Ok(false) };
        let mut spent = 0;
        while let Some((header, body)) = rings.read()? {
            sink.frame(self.token, header, body);
            if rings.free_read() && rings.must_ring() {
                self.socket.wake_peer();
            }
            spent += 1024 + header.len();
            if spent >= budget {
                break;
            }
        }
        self.flowing = spent != 0;
        self.used |= self.flowing;
        Ok(self.flowing)
    }

    /// Reports at least all that is in the ring now.
    fn drain(&mut self, sink: &mut dyn Sink) -> Result<bool, Garbled> {
        self.receive(sink, 128 << 20)
    }

    fn has_room_again(&mut self) -> bool {
        self.blocked.zip(self.rings.as_mut()).is_some_and(|(end, rings)| rings.reaches(end))
    }

    fn has_work(&mut self) -> bool {
        self.rings.as_ref().is_some_and(Rings::has_record) || self.has_room_again()
    }
}

pub(crate) struct Shm {
    peers: Table<Peer>,
    active: Vec<usize>,
    /// Channels that have ended, and whose end is not yet reported.
    doomed: Vec<(usize, Cause)>,
    /// The writers of the active rings have been asked to ring.
    armed: bool,
    slept: bool,
    /// `offer` has found nothing since it last found a record.
    awaiting: bool,
    /// `offer` has found its ring empty since the last poll.
    just_empty: bool,
    swept_at: Option<Instant>,
    epoll: OwnedFd,
    listener: Option<Socket>,
    deaf_until: Option<Instant>,
    dials: VecDeque<Dial>,
    processes: HashMap<i32, Process>,
    arena: Option<Arena>,
    max_message: usize,
    any_user: bool,
}

impl Shm {
    /// A link that can dial, but does not listen yet.
    pub(super) fn new(max_message: usize, any_user: bool) -> Result<Self> {
        Ok(Self {
            peers: Table::new(),
            active: Vec::new(),
            doomed: Vec::new(),
            armed: false,
            slept: false,
            awaiting: false,
            just_empty: false,
            swept_at: None,
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC).map_err(|error| Error::os("open an endpoint", error))?,
            listener: None,
            deaf_until: None,
            dials: VecDeque::new(),
            processes: HashMap::new(),
            arena: None,
            max_message,
            any_user,
        })
    }

    /// Listens for those who dial `address`, which for a network address means those on this host.
    pub(super) fn listen(&mut self, address: &Address) -> Result<Address> {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        if *address == Address::Sm(String::new()) {
            // Another pid namespace may have taken the name.
            loop {
                match self.listen(&Address::Sm(format!(
                    "{}/{}",
                    std::process::id(),
                    NEXT.fetch_add(1, Ordering::Relaxed)
                ))) {
                    Err(Error::AddressInUse { .. }) => {}
                    outcome => return outcome,
                }
            }
        }
        let listener = Socket::listen(&socket_name(address))
            .and_then(|listener| self.watch(&listener, LISTENER).map(|()| listener))
            .map_err(|error| match error {
                Errno::ADDRINUSE => Error::AddressInUse { uri: address.to_string() },
                _ => Error::os(format!("listen on {address}"), error),
            })?;
        self.listener = Some(listener);
        Ok(address.clone())
    }

    /// Connects to the endpoint at a network address, if that is on this host, of our user, and listens here too.
    pub(super) fn shortcut(&mut self, peer: &Address, token: Token) -> Option<(Channel, Traits)> {
        self.dial_if_ours(socket_name(peer), token).map(|index| (Channel::Local(index as u32), TRAITS))
    }

    pub(super) fn allocate(&mut self, len: usize) -> Result<Backing> {
        let failed = |error: Errno| Error::os(format!("allocate {len} bytes"), error);
        let arena = match &mut self.arena {
            Some(arena) => arena,
            none => none.insert(Arena::new().map_err(failed)?),
        };
        arena.allocate(len).map(Backing::Shared).map_err(failed)
    }

    #[inline(always)]
    pub(super) fn has_active_rings(&self) -> bool {
        !self.active.is_empty()
    }

    /// See [`Links::watch`](super::Links::watch).
    #[inline(always)]
    pub(super) fn watch_ring(&mut self, gap: u32) -> Option<u32> {
        let Some(Peer { rings: Some(rings), .. }) = self.sole_peer() else { return Some(0) };
        (!rings.watch(gap, LOOKS)).then_some(2 * LOOKS)
    }

    /// The peer in focus, if no other has an active ring.
    #[inline(always)]
    fn sole_peer(&mut self) -> Option<&mut Peer> {
        let [index] = self.active[..] else { return None };
        self.peers.in_focus(index as u64)
    }

    #[inline(never)]
    fn write(&mut self, index: usize, header: Header, first: Span<'_>, second: Span<'_>) -> bool {
        let peer = &mut self.peers[index];
        let Some(rings) = &mut peer.rings else { return false };
        let written = rings.write(header, [first, second]);
        peer.used = true;
        match written {
            Ok(()) if rings.must_ring() => peer.socket.wake_peer(),
            Ok(()) => {}
            Err(end) => peer.blocked = Some(peer.blocked.map_or(end, |other| other.min(end))),
        }
        // An answer is likely, and it comes sooner to a ring that we poll.
        if peer.active.is_none() && peer.joined {
            self.activate(index);
        }
        written.is_ok()
    }

    #[inline(never)]
    fn activate(&mut self, index: usize) {
        let peer = &mut self.peers[index];
        peer.used = true;
        if let (None, Some(rings)) = (peer.active, &peer.rings) {
            rings.rouse(false);
            peer.active = Some(self.active.len());
            self.active.push(index);
        }
    }

    fn deactivate(&mut self, index: usize) {
        if let Some(place) = self.peers[index].active.take() {
            self.active.swap_remove(place);
            if let Some(&moved) = self.active.get(place) {
                self.peers[moved].active = Some(place);
            }
        }
    }

    fn active_rings(&self) -> impl Iterator<Item = (&Peer, &Rings)> {
        self.active.iter().map(|&index| &self.peers[index]).filter_map(|peer| Some((peer, peer.rings.as_ref()?)))
    }

    /// Asks the writers of the chosen active rings to ring from now on.
    fn doze(&self, chosen: impl Fn(&Peer) -> bool) {
        let rings = self.active_rings().filter(|(peer, _)| chosen(peer));
        doorbell::settle(rings.fold(false, |heavy, (_, rings)| rings.doze() | heavy));
    }

    #[cold]
    fn disarm(&mut self) {
        self.armed = false;
        self.active_rings().for_each(|(_, rings)| rings.rouse(false));
    }

    /// Parks the rings that were idle since the last sweep. If we have not slept since, the rest stop fencing.
    fn sweep(&mut self) {
        if self.active.len() > ALWAYS_ACTIVE {
            self.doze(|peer| !peer.used);
            for place in (0..self.active.len()).rev() {
                let index = self.active[place];
                if !self.peers[index].used && !self.peers[index].has_work() {
                    self.deactivate(index);
                }
            }
        }
        // A ring that was idle may be parked soon, which costs a heavy fence if it spins.
        let (spin, few) = (!std::mem::take(&mut self.slept), self.active.len() <= ALWAYS_ACTIVE);
        self.active_rings().for_each(|(peer, rings)| rings.rouse(spin && (few || peer.used)));
        self.active.iter().for_each(|&index| self.peers[index].used = false);
    }

    fn drain_all(&mut self, sink: &mut dyn Sink) {
        for &index in &self.active {
            if self.peers[index].drain(sink).is_err() {
                self.doomed.push((index, Cause::Garbled));
            }
        }
    }
}

fn socket_name(address: &Address) -> String {
    match address {
        Address::Sm(name) => format!("sm/{name}"),
        network => format!("net/{network}"),
    }
}

impl Link for Shm {
    fn connect(&mut self, peer: &Address, token: Token) -> Result<(Channel, Traits)> {
        Ok((Channel::Local(self.dial(socket_name(peer), token)? as u32), TRAITS))
    }

    #[inline(always)]
    fn send(&mut self, channel: Channel, header: Header, body: [Span<'_>; 2]) -> bool {
        self.write(channel.index(), header, body[0], body[1])
    }

    #[inline(always)]
    fn focus(&mut self, channel: Channel) -> bool {
        self.peers.focus(channel.index() as u64, channel.index(), |peer| {
            // Whatever `offer` leaves, a poll is to take only that.
            peer.flowing = false;
            // A ring that is in use is not parked.
            peer.used && peer.blocked.is_none()
        })
    }

    #[inline(always)]
    fn send_short(&mut self, channel: Channel, header: Header, body: &[u8], taken: impl FnOnce()) -> bool {
        let Some(Peer { rings: Some(rings), socket, .. }) = self.peers.in_focus(channel.index() as u64) else {
            return false;
        };
        if !rings.write_short(header, body.into()) {
            return false;
        }
        taken();
        if rings.must_ring() {
            socket.wake_peer();
        }
        true
    }

    fn close(&mut self, channel: Channel) {
        self.remove(channel.index());
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut dyn Sink) -> bool {
        if self.armed {
            self.disarm();
        }
        // Each look takes the cache line from the writer, and what a second one found would go the slow way.
        if std::mem::take(&mut self.just_empty) && self.sole_peer().is_some() && self.doomed.is_empty() {
            return false;
        }
        let mut happened = false;
        for &index in &self.active {
            let peer = &mut self.peers[index];
            // After a lone record, looking for another would cost a cache miss before the first is delivered.
            match peer.receive(sink, if peer.flowing { BATCH } else { 0 }) {
                Ok(received) => happened |= received,
                Err(Garbled) => self.doomed.push((index, Cause::Garbled)),
            }
            if peer.blocked.is_some() && peer.has_room_again() {
                peer.blocked = None;
                sink.writable(peer.token);
                happened = true;
            }
        }
        if !self.doomed.is_empty() {
            self.bury(sink);
            happened = true;
        }
        happened
    }

    #[inline(always)]
    fn offer(&mut self, channel: Channel, take: impl FnOnce(Header, Span<'_>) -> bool) {
        if self.peers.in_focus(channel.index() as u64).is_none() {
            self.focus(channel);
        }
        let Some(Peer { rings: Some(rings), socket, .. }) = self.peers.in_focus(channel.index() as u64) else { return };
        let Some(record) = rings.peek() else {
            self.awaiting = true;
            self.just_empty = !rings.has_record();
            return;
        };
        if self.awaiting {
            (self.awaiting, self.just_empty) = (false, false);
            rings.prepare_for(record);
        }
        if take(record.header, rings.body(record)) {
            rings.pass(record);
            if rings.free_read() && rings.must_ring() {
                socket.wake_peer();
            }
        }
    }

    fn tend(&mut self, sink: &mut dyn Sink, now: Instant, signalled: bool) -> bool {
        self.just_empty = false;
        let mut happened = false;
        // A newcomer takes two rounds: one for its socket and one for its rings.
        if signalled && self.take_signals(sink, now) {
            self.bury(sink);
            self.take_signals(sink, now);
            happened = true;
        }
        self.retry_dials();
        if let Some(listener) = self.listener.as_ref().filter(|_| self.deaf_until.is_some_and(|until| until <= now)) {
            self.deaf_until = self.watch(listener, LISTENER).err().map(|_| now + RETRY);
        }
        if self.swept_at.is_none_or(|at| now >= at + SWEEP) {
            self.swept_at = Some(now);
            self.sweep();
        }
        self.poll(sink) | happened
    }

    fn arm(&mut self) -> Rest {
        (self.armed, self.slept) = (true, true);
        self.doze(|_| true);
        if !self.doomed.is_empty() || self.active.iter().any(|&index| self.peers[index].has_work()) {
            Rest::Busy
        } else if !self.dials.is_empty() {
            Rest::For(RETRY)
        } else if self.deaf_until.is_some() {
            Rest::For(25 * RETRY)
        } else {
            Rest::UntilSignalled
        }
    }

    fn descriptors(&self) -> Vec<RawFd> {
        vec![self.epoll.as_raw_fd()]
    }

    fn grant(&mut self, channel: Channel, memory: &Memory) -> Option<Grant> {
        // The arena's file opens all our allocated regions, so another user gets frames, which we check.
        let peer = Some(&mut self.peers[channel.index()]).filter(|peer| peer.same_user)?;
        let Backing::Shared(plot) = memory.backing() else {
            return Some(Grant {
                words: reach::process_words(memory),
                read_only: true,
                fetches: reach::can_read(peer.pid),
            });
        };
        if !peer.has_our_arena {
            peer.socket.send(note::ARENA, Some(self.arena.as_ref()?.file())).ok()?;
            peer.has_our_arena = true;
        }
        Some(Grant { words: reach::mapped_words(plot, memory), read_only: false, fetches: false })
    }

    fn lend(&mut self, _channel: Channel, memory: &Memory) -> Option<[u64; 4]> {
        Some(reach::process_words(memory))
    }

    fn transfer(&mut self, channel: Channel, transfer: Transfer<'_>) -> Moved {
        // The file was sent before the grant, so it is in the socket by now.
        if self.peers[channel.index()].reach.lacks_arena(transfer.words) {
            self.read_socket(channel.index());
        }
        let peer = &mut self.peers[channel.index()];
        if peer.same_user { peer.reach.transfer(peer.pid, &transfer) } else { Moved::Unsupported }
    }

    fn forget(&mut self, channel: Channel, words: [u64; 4]) {
        self.peers[channel.index()].reach.forget(words);
    }
}
