//! Opens channels: connects a socket to the peer's listener, and passes it a new pair of rings.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::io::Errno;

use super::control::{Control, PROCESS_ENDED, gone};
use super::peer::Peer;
use super::polling::PeerSet;
use super::ring::Rings;
use super::socket::{self, note};
use crate::error::{Error, Result};
use crate::host;
use crate::link::{Capabilities, Channel, CloseCause, Sink, Token};
use crate::os::forks::PrivateSocket;
use crate::os::signal::is_readable;
use crate::uri::Address;

/// How soon a dial that must wait is tried again. Later slows a crowd of clients, and sooner wakes each more often.
const RETRY: Duration = Duration::from_millis(2);
/// The dials that one tick tries again. More hold the lock for longer, and fewer take more ticks.
const RETRIES_PER_TICK: usize = 256;

pub(super) struct LocalDialler {
    max_send_size: usize,
    /// The dials whose listeners had no room for them yet, oldest first.
    waiting: VecDeque<Dial>,
}

struct Dial {
    index: usize,
    address: Address,
    rings_file: OwnedFd,
}

fn open_error(error: Errno) -> Error {
    Error::os("open a shared-memory connection", error)
}

impl LocalDialler {
    pub(super) fn new(max_send_size: usize) -> Self {
        Self { max_send_size, waiting: VecDeque::new() }
    }

    /// Returns the index of a new peer, and the file of its rings.
    fn add_peer(&self, peers: &mut PeerSet, socket: PrivateSocket, token: Token) -> Result<(usize, OwnedFd)> {
        let (rings, file) = Rings::create(self.max_send_size).map_err(open_error)?;
        rings.offer_ready_bit(peers.table().vacant_key());
        Ok((peers.table().insert(Peer::new(socket, token, Some(rings))), file))
    }

    /// See [`Link::connect`](crate::link::Link::connect).
    pub(super) fn dial(
        &mut self,
        peers: &mut PeerSet,
        control: &mut Control,
        address: &Address,
        token: Token,
    ) -> Result<(Channel, Capabilities)> {
        let (index, rings_file) = self.add_peer(peers, socket::open().map_err(open_error)?, token)?;
        let dial = Dial { index, address: address.clone(), rings_file };
        if self.waiting.iter().any(|earlier| earlier.address == *address) || !dial.advance(peers, control) {
            self.waiting.push_back(dial);
        }
        Ok((Channel(index as u32), peers.peer(index).capabilities()))
    }

    pub(super) fn retry(&mut self, peers: &mut PeerSet, control: &mut Control, sink: &mut dyn Sink) {
        // One full listener must neither hold up the others nor cost a system call for each dial that waits for it.
        let mut full: Vec<Address> = Vec::new();
        for _ in 0..self.waiting.len().min(RETRIES_PER_TICK) {
            let Some(dial) = self.waiting.pop_front() else { break };
            if !full.contains(&dial.address) {
                if dial.advance(peers, control) {
                    let peer = peers.peer(dial.index);
                    sink.located(peer.token, peer.origin);
                    continue;
                }
                full.push(dial.address.clone());
            }
            self.waiting.push_back(dial);
        }
    }

    /// When to [retry](Self::retry), if any dial waits.
    pub(super) fn due(&self, now: Instant) -> Option<Instant> {
        (!self.waiting.is_empty()).then(|| now + RETRY)
    }

    pub(super) fn cancel(&mut self, index: usize) {
        self.waiting.retain(|dial| dial.index != index);
    }

    /// Connects at once to the endpoint at a network address, if that endpoint is on this host, is alive, is of our user
    /// and listens on shared memory too. Otherwise says why not.
    pub(super) fn dial_same_host(
        &self,
        peers: &mut PeerSet,
        control: &mut Control,
        address: &Address,
        token: Token,
    ) -> Result<(Channel, Capabilities), String> {
        let socket = find_same_host_listener(address)?;
        let (index, rings_file) = self.add_peer(peers, socket, token).map_err(|error| error.to_string())?;
        let peer = peers.peer(index);
        let outcome = match control.watch(peer, index, false) {
            Err(CloseCause::Local(error)) => Err(error.to_string()),
            Err(_) if !peer.same_user => Err("it belongs to another user".into()),
            Ok(()) if !peer.pidfd.as_ref().is_some_and(is_readable) => {
                let sent = socket::send(peer.socket(), note::RINGS, Some(rings_file.as_fd()));
                sent.map(|()| (Channel(index as u32), peer.capabilities()))
                    .map_err(|error| open_error(error).to_string())
            }
            _ => Err(PROCESS_ENDED.into()),
        };
        outcome.inspect(|_| peers.heat(index)).inspect_err(|_| control.remove(peers, index))
    }
}

impl Dial {
    /// Returns false if the dial must wait. Otherwise the channel is open, or has ended.
    fn advance(&self, peers: &mut PeerSet, control: &mut Control) -> bool {
        match self.connect_and_send(peers.peer(self.index), control) {
            Ok(false) => return false,
            Ok(true) => peers.heat(self.index),
            Err(cause) => peers.end(self.index, cause),
        }
        true
    }

    /// Returns whether the rings have been sent.
    fn connect_and_send(&self, peer: &mut Peer, control: &mut Control) -> Result<bool, CloseCause> {
        if !peer.is_watched {
            match socket::connect(peer.socket(), &self.address) {
                Ok(()) => control.watch(peer, self.index, control.allows_any_user(&self.address))?,
                Err(Errno::AGAIN) => return Ok(false),
                Err(Errno::CONNREFUSED) => return Err(gone("nobody is listening")),
                Err(Errno::NOENT) => return Err(gone("there is no such socket file")),
                Err(Errno::ACCESS) => return Err(gone("permission denied: a client must be able to write the file")),
                Err(Errno::PROTOTYPE) => return Err(gone("what listens there is not a fabricci endpoint")),
                Err(error) => return Err(CloseCause::Gone(error.to_string())),
            }
        }
        match socket::send(peer.socket(), note::RINGS, Some(self.rings_file.as_fd())) {
            // The kernel counts files in flight against the descriptor limit.
            Err(Errno::TOOMANYREFS | Errno::AGAIN) => Ok(false),
            // If the listener has hung up, the socket is about to tell us why.
            Ok(()) | Err(Errno::PIPE | Errno::CONNRESET) => Ok(true),
            Err(error) => Err(CloseCause::Local(Error::os("pass shared memory to the peer", error))),
        }
    }
}

/// Connects to the listener of the endpoint at a network address. That listener is named after the address that the
/// endpoint has bound, which may be a wildcard.
fn find_same_host_listener(address: &Address) -> Result<PrivateSocket, String> {
    let known = address.known_sockets();
    let own = known.iter().copied().filter(|&socket| host::is_own(socket)).map(host::canonical);
    let bound = own.flat_map(|socket| [socket, SocketAddr::new(host::wildcard(socket.ip()), socket.port())]);
    let names: Vec<_> = if known.is_empty() { vec![address.clone()] } else { bound.map(|at| address.at(at)).collect() };
    for name in &names {
        match socket::open().and_then(|socket| socket::connect(&socket, name).map(|()| socket)) {
            Err(Errno::CONNREFUSED | Errno::NAMETOOLONG) => {}
            Err(Errno::AGAIN) => return Err("too many clients are waiting for it".into()),
            outcome => return outcome.map_err(|error| open_error(error).to_string()),
        }
    }
    Err(match (known.is_empty(), names.is_empty()) {
        (true, _) => "no endpoint of this host that asked for same_host has that URI",
        (_, true) => "it is not on this host",
        _ => "it did not ask for same_host, or nobody is listening",
    }
    .into())
}
