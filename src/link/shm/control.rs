//! Watches the link's descriptors: admits clients, reads the notes on peers' sockets, and notices that a peer is gone.

use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::time::Instant;

use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, geteuid, pidfd_open};
use smallvec::SmallVec;

use super::listener::LocalListener;
use super::peer::Peer;
use super::peer_memory::PeerArena;
use super::polling::PeerSet;
use super::ready_bitmap::ReadyBitmap;
use super::ring::Rings;
use super::socket::{self, note};
use super::weak_cache::WeakCache;
use crate::error::{Error, Result};
use crate::link::{Channel, CloseCause, Sink};
use crate::origin::Origin;
use crate::os::poller::{Poller, Trigger};
use crate::os::process::peer_credentials;
use crate::os::{self, mapping};
use crate::uri::Address;

/// A key in the poller is one of these plus a peer's index, a pid or a listener's index.
const SOCKET: u64 = 0;
const PROCESS: u64 = 1 << 32;
const LISTENER: u64 = 2 << 32;
/// The most clients that one round admits, and the most notes that it reads from one socket. More would let a flood
/// hold the lock for longer, and fewer take more rounds.
const CLIENTS_PER_ROUND: usize = 128;
const NOTES_PER_ROUND: usize = 64;
const OTHER_USER: &str = "it belongs to another user: set any_user at both ends to allow that";
const UNKNOWN_USER: &str =
    "the kernel cannot tell whose it is, as in gVisor before November 2025: set any_user at both ends to allow that";
pub(super) const PROCESS_ENDED: &str = "its process has ended";

pub(super) struct Control {
    poller: Poller,
    listeners: Vec<LocalListener>,
    any_user: bool,
    bitmap_file: OwnedFd,
    /// The peers that are to get our ready bitmap once they are trusted.
    awaiting_bitmap: Vec<usize>,
    pidfds: WeakCache<i32, OwnedFd>,
    /// By the identity of their files. Each keeps its file in existence, so no other file can get that identity.
    peer_bitmaps: WeakCache<(u64, u64), ReadyBitmap>,
    peer_arenas: WeakCache<(u64, u64), PeerArena>,
}

pub(super) fn gone(reason: &str) -> CloseCause {
    CloseCause::Gone(reason.into())
}

impl Control {
    pub(super) fn new(bitmap_file: OwnedFd, any_user: bool) -> Result<Self, Errno> {
        Ok(Self {
            poller: Poller::new()?,
            listeners: Vec::new(),
            any_user,
            bitmap_file,
            awaiting_bitmap: Vec::new(),
            pidfds: WeakCache::new(),
            peer_bitmaps: WeakCache::new(),
            peer_arenas: WeakCache::new(),
        })
    }

    pub(super) fn fd(&self) -> RawFd {
        self.poller.as_fd().as_raw_fd()
    }

    /// Whether a peer at `address` may be another user's. At a socket file, the file's permissions have decided that.
    pub(super) fn allows_any_user(&self, address: &Address) -> bool {
        self.any_user || matches!(address, Address::Ipc(_))
    }

    /// Listens for peers that dial `address`, or for a network address those of this host. Returns the address, which has
    /// been given a free name if it had none.
    pub(super) fn listen(&mut self, address: &Address) -> Result<Address> {
        while *address == Address::Sm(String::new()) {
            // Containers have the same process ids, so the second number is random. It fits a C `int`.
            match self.listen(&Address::Sm(format!("{}/{}", std::process::id(), os::random()? >> 33))) {
                Err(Error::AddressInUse { .. }) => {}
                outcome => return outcome,
            }
        }
        self.listeners.push(LocalListener::open(address, &self.poller, LISTENER + self.listeners.len() as u64)?);
        Ok(address.clone())
    }

    pub(super) fn stop_listening(&mut self) {
        self.listeners.drain(..).for_each(|listener| listener.close(&self.poller));
    }

    /// Checks who is on a peer's connected socket, and starts to watch the socket and the process.
    pub(super) fn watch(&mut self, peer: &mut Peer, index: usize, any_user: bool) -> Result<(), CloseCause> {
        let failed = |error: Errno| CloseCause::Local(Error::os("watch a shared-memory peer", error));
        let credentials = peer_credentials(peer.socket().as_fd()).map_err(failed)?;
        peer.same_user = credentials.is_some_and(|them| them.uid == geteuid().as_raw());
        if !peer.same_user && !any_user {
            let _ = socket::send(peer.socket(), note::WRONG_USER, None);
            return Err(gone(if credentials.is_some() { OTHER_USER } else { UNKNOWN_USER }));
        }
        let add = |fd: RawFd, key| self.poller.add(fd, key, Trigger::WhileReadable);
        add(peer.socket().as_fd().as_raw_fd(), SOCKET + index as u64).map_err(failed)?;
        peer.is_watched = true;
        let Some(libc::ucred { pid, uid, gid }) = credentials else { return Ok(()) };
        peer.pid = pid;
        peer.origin = Origin::Process { pid: (pid > 0).then_some(pid as u32), uid, gid };
        let Some(process) = Pid::from_raw(pid).filter(|_| pid != std::process::id() as i32) else { return Ok(()) };
        let pidfd = match self.pidfds.get_or_make(pid, || pidfd_open(process, PidfdFlags::empty())) {
            Ok(pidfd) => pidfd,
            Err(Errno::SRCH) => return Err(gone(PROCESS_ENDED)),
            Err(error @ (Errno::MFILE | Errno::NFILE)) => return Err(failed(error)),
            // An old kernel or a sandbox: the socket alone must tell.
            Err(_) => return Ok(()),
        };
        if Arc::strong_count(&pidfd) == 1 {
            add(pidfd.as_raw_fd(), PROCESS + pid as u64).map_err(failed)?;
        }
        peer.pidfd = Some(pidfd);
        Ok(())
    }

    /// Stops watching and polling a peer. A forked child may hold its descriptors, so closing them would not do that.
    pub(super) fn unwatch(&mut self, peers: &mut PeerSet, index: usize) {
        let peer = peers.peer(index);
        if std::mem::take(&mut peer.is_watched) {
            self.poller.remove(peer.socket());
        }
        if let Some(pidfd) = peer.pidfd.take().and_then(Arc::into_inner) {
            self.poller.remove(pidfd);
        }
        peers.stop_polling(index);
        self.awaiting_bitmap.retain(|&other| other != index);
    }

    pub(super) fn remove(&mut self, peers: &mut PeerSet, index: usize) {
        self.unwatch(peers, index);
        peers.remove(index);
    }

    /// Handles the descriptors that are readable. Returns whether a peer came or went.
    pub(super) fn handle_signals(&mut self, peers: &mut PeerSet, sink: &mut dyn Sink) -> bool {
        let (mut newcomers, mut listeners, mut keys) = (Vec::new(), Vec::new(), SmallVec::<[u64; 8]>::new());
        self.poller.take_ready(|ready| keys.push(ready.key));
        for key in keys {
            let number = key as u32 as usize;
            match key - number as u64 {
                LISTENER => listeners.push(number),
                PROCESS => {
                    let dead =
                        peers.table().iter().filter(|(_, peer)| peer.pidfd.is_some() && peer.pid == number as i32);
                    // A peer may have written all it had to say and exited before we have even seen its rings.
                    for index in dead.map(|(index, _)| index).collect::<Vec<_>>() {
                        self.read_socket(peers, index);
                        peers.end(index, gone(PROCESS_ENDED));
                    }
                }
                _ if peers.peer(number).rings.is_none() => newcomers.push(number),
                _ => self.read_socket(peers, number),
            }
        }
        newcomers.iter().for_each(|&index| self.read_socket(peers, index));
        listeners.iter().for_each(|&listener| self.admit(peers, listener, sink));
        !listeners.is_empty() || !newcomers.is_empty() || peers.has_ended_channels()
    }

    fn admit(&mut self, peers: &mut PeerSet, listener: usize, sink: &mut dyn Sink) {
        let any_user = self.any_user || self.listeners[listener].has_file();
        for _ in 0..CLIENTS_PER_ROUND {
            let Some(socket) = self.listeners[listener].accept(&self.poller) else { return };
            let index = peers.table().insert(Peer::new(socket, 0, None));
            let peer = peers.peer(index);
            if let Err(cause) = self.watch(peer, index, any_user) {
                tracing::warn!(?cause, "refused a shared-memory peer");
                if let CloseCause::Local(_) = cause {
                    let _ = socket::send(peer.socket(), note::EXHAUSTED, None);
                }
                self.remove(peers, index);
            } else {
                peer.token = sink.incoming(Channel(index as u32), peer.capabilities());
            }
        }
    }

    pub(super) fn read_socket(&mut self, peers: &mut PeerSet, index: usize) {
        for _ in 0..NOTES_PER_ROUND {
            let peer = peers.peer(index);
            let outcome = match socket::receive(peer.socket()) {
                Err(Errno::AGAIN | Errno::INTR) => break,
                Ok((note, file)) => self.handle_note(peer, index, note, file),
                Err(_) => Err(gone("it closed the connection")),
            };
            if let Err(cause) = outcome {
                peers.end(index, cause);
                break;
            }
        }
        peers.heat_if_woken(index);
    }

    fn handle_note(
        &mut self,
        peer: &mut Peer,
        index: usize,
        note: [u8; 8],
        file: Option<OwnedFd>,
    ) -> Result<(), CloseCause> {
        // We map no file of another user's but the rings.
        let identify = |file: OwnedFd| Some((mapping::identity(file.as_fd()).ok().filter(|_| peer.same_user)?, file));
        match (note, &peer.rings) {
            (note::WAKE, _) => return Ok(()),
            (note::SPILL_AREA, Some(rings)) => {
                if let Some(file) = file.filter(|_| peer.same_user) {
                    peer.puller.prepare(file.as_fd(), peer.pid);
                }
                peer.puller.publish_sources(rings, &peer.memory);
                return Ok(());
            }
            (note::ARENA, Some(rings)) => {
                let open = |(identity, file)| self.peer_arenas.get_or_make(identity, || Ok(PeerArena::new(file))).ok();
                peer.memory.add_arena(file.and_then(identify).and_then(open));
                peer.puller.publish_sources(rings, &peer.memory);
                return Ok(());
            }
            (note::READY_BITMAP, Some(rings)) => {
                let open = |(identity, file)| self.peer_bitmaps.get_or_make(identity, || ReadyBitmap::map(&file)).ok();
                peer.notifier.ready_bit = file.and_then(identify).and_then(open).zip(Some(rings.offered_ready_bit()));
            }
            (note::RINGS, None) => {
                let rings = attach_rings(peer, file)?;
                peer.rings.insert(rings).offer_ready_bit(index);
            }
            (note::WRONG_USER, _) => return Err(gone(OTHER_USER)),
            (note::EXHAUSTED, _) => {
                return Err(gone(
                    "it is out of descriptors or memory: raise its RLIMIT_NOFILE (ulimit -n) or vm.max_map_count",
                ));
            }
            _ => return Err(CloseCause::Garbled),
        }
        // Our ready bitmap answers a client's rings, or a server's bitmap. Another user could clear the marks of the
        // other peers, so it keeps to the socket.
        if peer.same_user && !peer.has_our_bitmap && !self.awaiting_bitmap.contains(&index) {
            self.awaiting_bitmap.push(index);
        }
        Ok(())
    }

    /// Resumes paused listeners, and sends our ready bitmap, which cannot be taken back, to the peers that are trusted by
    /// now. If that fails, the peer keeps to the socket.
    pub(super) fn on_tick(&mut self, peers: &mut PeerSet, sink: &dyn Sink, now: Instant) {
        self.awaiting_bitmap.retain(|&index| {
            let (peer, file) = (peers.peer(index), self.bitmap_file.as_fd());
            let is_trusted = sink.trusts(peer.token);
            peer.has_our_bitmap = is_trusted && socket::send(peer.socket(), note::READY_BITMAP, Some(file)).is_ok();
            !is_trusted
        });
        self.listeners.iter_mut().for_each(|listener| listener.acceptor.resume_if_due(&self.poller, now));
    }

    /// When a paused listener needs a tick.
    pub(super) fn due(&self) -> Option<Instant> {
        self.listeners.iter().filter_map(|listener| listener.acceptor.paused_until()).min()
    }
}

fn attach_rings(peer: &Peer, file: Option<OwnedFd>) -> Result<Rings, CloseCause> {
    // With no descriptor free, the kernel drops the file.
    file.ok_or(Errno::MFILE).and_then(|file| Rings::attach(file.as_fd())).map_err(|error| {
        if !matches!(error, Errno::MFILE | Errno::NOMEM) {
            return CloseCause::Garbled;
        }
        let _ = socket::send(peer.socket(), note::EXHAUSTED, None);
        let error = Error::os("take a shared-memory connection", error);
        tracing::warn!("{error}");
        CloseCause::Local(error)
    })
}
