//! The slow side of the link: dialling, admitting peers, wake-ups, and noticing that a peer is gone.

use std::collections::hash_map::Entry;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::process::{Pid, geteuid};
use smallvec::SmallVec;

use super::peer::RECORD_COST;
use super::peer_memory::PeerArena;
use super::ready_bitmap::ReadyBitmap;
use super::ring::Rings;
use super::socket::{Incoming, UnixSocket, note};
use super::{Peer, Shm, TRAITS};
use crate::error::{Error, Result};
use crate::link::{Capabilities, Channel, CloseCause, FrameSink, Sink, Token};
use crate::origin::Origin;
use crate::os::local_socket::SocketName;
use crate::os::poller::Trigger;
use crate::os::process::{death_notice, peer_credentials};
use crate::os::signal::is_readable;

/// A key in the poller is one of these plus a peer's index, a pid or a listener's index.
const SOCKET: u64 = 0;
const PROCESS: u64 = 1 << 32;
pub(super) const LISTENER: u64 = 2 << 32;
/// How soon to try again after a full queue or a lack of descriptors.
pub(super) const RETRY: Duration = Duration::from_millis(2);
/// A budget that covers the largest ring, full of the smallest records.
const WHOLE_RING: usize = 2 * RECORD_COST * (1 << 20) / 16;
const OTHER_USER: &str = "it belongs to another user: set any_user at both ends to allow that";

/// A peer's process. Its pidfd tells of its death even while a child of it holds the socket.
pub(super) struct Process {
    pidfd: OwnedFd,
    channels: usize,
}

/// A channel whose listener had no room for it yet.
pub(super) struct Dial {
    index: usize,
    name: SocketName,
    file: OwnedFd,
}

fn gone(reason: &str) -> CloseCause {
    CloseCause::Gone(reason.into())
}

impl Shm {
    pub(super) fn watch(&self, fd: impl AsFd, key: u64) -> rustix::io::Result<()> {
        self.poller.add(fd.as_fd().as_raw_fd(), key, Trigger::WhileReadable)
    }

    /// A peer's channel, with its origin if its socket is connected.
    pub(super) fn channel(&self, index: usize) -> (Channel, Capabilities) {
        let peer = &self.peers[index];
        let credentials = peer_credentials(peer.notifier.socket.as_fd()).ok().filter(|_| peer.joined);
        let origin = credentials.map_or(Origin::Unknown, |libc::ucred { pid, uid, gid }| Origin::Process {
            pid: (pid > 0).then_some(pid as u32),
            uid,
            gid,
        });
        (Channel(index as u32), Capabilities { origin, ..TRAITS })
    }

    pub(super) fn dial(&mut self, name: SocketName, token: Token) -> Result<usize> {
        let failed = |error: Errno| Error::os("open a shared-memory connection", error);
        let socket = UnixSocket::new().map_err(failed)?;
        let (rings, file) = Rings::create(self.max_message).map_err(failed)?;
        rings.offer_ready_bit(self.peers.vacant_key());
        let index = self.peers.insert(Peer::new(socket, token, Some(rings)));
        let dial = Dial { index, name, file };
        match self.dials.iter().any(|waiting| waiting.name == dial.name) {
            true => self.dials.push_back(dial),
            false => _ = self.advance_dial(dial),
        }
        Ok(index)
    }

    /// Dials only if the listener is alive and of our own user, or says why not. `None` means that there is none.
    pub(super) fn dial_if_ours(&mut self, name: &SocketName, token: Token) -> Result<Option<usize>, String> {
        let failed = |error: Errno| Error::os("open a shared-memory connection", error).to_string();
        let socket = UnixSocket::new().map_err(failed)?;
        match socket.connect(name) {
            Err(Errno::CONNREFUSED | Errno::NAMETOOLONG) => return Ok(None),
            Err(Errno::AGAIN) => return Err("too many clients are waiting for it".into()),
            outcome => outcome.map_err(failed)?,
        }
        let (rings, file) = Rings::create(self.max_message).map_err(failed)?;
        rings.offer_ready_bit(self.peers.vacant_key());
        let index = self.peers.insert(Peer::new(socket, token, Some(rings)));
        let outcome = match self.join(index, false) {
            Err(CloseCause::Local(error)) => Err(error.to_string()),
            Err(_) if !self.peers[index].joined => Err("it belongs to another user".into()),
            Ok(()) if self.processes.get(&self.peers[index].pid).is_none_or(|process| !is_readable(&process.pidfd)) => {
                self.peers[index].notifier.socket.send(note::RINGS, Some(file.as_fd())).map_err(failed)
            }
            _ => Err("its process has ended".into()),
        };
        match outcome {
            Ok(()) => self.heat(index),
            Err(_) => self.remove(index),
        }
        outcome.map(|()| Some(index))
    }

    pub(super) fn retry_dials(&mut self, sink: &mut dyn Sink) {
        // One full listener must neither hold up the others nor cost a system call for each who waits for it.
        let mut full: Vec<SocketName> = Vec::new();
        for _ in 0..self.dials.len().min(256) {
            let Some(dial) = self.dials.pop_front() else { break };
            let (index, name) = (dial.index, dial.name.clone());
            if full.contains(&name) {
                self.dials.push_back(dial);
            } else if self.advance_dial(dial) {
                sink.located(self.peers[index].token, self.channel(index).1.origin);
            } else {
                full.push(name);
            }
        }
    }

    /// Returns false if the dial must wait, and is back in the queue.
    fn advance_dial(&mut self, dial: Dial) -> bool {
        match self.try_dial(&dial) {
            Ok(true) => self.heat(dial.index),
            Ok(false) => {
                self.dials.push_back(dial);
                return false;
            }
            Err(cause) => self.doomed.push((dial.index, cause)),
        }
        true
    }

    /// Returns whether it got through.
    fn try_dial(&mut self, dial: &Dial) -> Result<bool, CloseCause> {
        if !self.peers[dial.index].joined {
            match self.peers[dial.index].notifier.socket.connect(&dial.name) {
                // A file's permissions have decided already.
                Ok(()) => self.join(dial.index, self.any_user || matches!(dial.name, SocketName::File(_)))?,
                Err(Errno::AGAIN) => return Ok(false),
                Err(Errno::CONNREFUSED) => return Err(gone("nobody is listening")),
                Err(Errno::NOENT) => return Err(gone("there is no such socket file")),
                Err(Errno::ACCESS) => return Err(gone("permission denied: a client must be able to write the file")),
                Err(Errno::PROTOTYPE) => return Err(gone("what listens there is not a fabricci endpoint")),
                Err(error) => return Err(CloseCause::Gone(error.to_string())),
            }
        }
        match self.peers[dial.index].notifier.socket.send(note::RINGS, Some(dial.file.as_fd())) {
            // The kernel counts files in flight against the descriptor limit.
            Err(Errno::TOOMANYREFS | Errno::AGAIN) => Ok(false),
            // If the listener has hung up, the socket is about to tell us why.
            Ok(()) | Err(Errno::PIPE | Errno::CONNRESET) => Ok(true),
            Err(error) => Err(CloseCause::Local(Error::os("pass shared memory to the peer", error))),
        }
    }

    /// Checks who is on a connected socket, and starts to watch it and its process.
    fn join(&mut self, index: usize, any_user: bool) -> Result<(), CloseCause> {
        let failed = |error: std::io::Error| CloseCause::Local(Error::os("watch a shared-memory peer", error));
        let credentials = peer_credentials(self.peers[index].notifier.socket.as_fd()).map_err(failed)?;
        let same_user = credentials.uid == geteuid().as_raw();
        if !same_user && !any_user {
            let _ = self.peers[index].notifier.socket.send(note::WRONG_USER, None);
            return Err(gone(OTHER_USER));
        }
        self.watch(&self.peers[index].notifier.socket, SOCKET + index as u64).map_err(|error| failed(error.into()))?;
        let peer = &mut self.peers[index];
        (peer.joined, peer.same_user, peer.pid) = (true, same_user, credentials.pid);
        let Some(pid) = Pid::from_raw(peer.pid).filter(|_| peer.pid != std::process::id() as i32) else {
            return Ok(());
        };
        let process = match self.processes.entry(peer.pid) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => match death_notice(pid) {
                Ok(pidfd) => {
                    let watched = self.poller.add(pidfd.as_raw_fd(), PROCESS + peer.pid as u64, Trigger::WhileReadable);
                    watched.map_err(|error| failed(error.into()))?;
                    entry.insert(Process { pidfd, channels: 0 })
                }
                Err(Errno::SRCH) => return Err(gone("its process has ended")),
                Err(error @ (Errno::MFILE | Errno::NFILE)) => return Err(failed(error.into())),
                // An old kernel or a sandbox: the socket alone must tell.
                Err(_) => return Ok(()),
            },
        };
        process.channels += 1;
        peer.watches_process = true;
        Ok(())
    }

    /// Stops watching a peer. A forked child may hold its descriptors, so closing them would not do that.
    fn unwatch(&mut self, index: usize) {
        let peer = &mut self.peers[index];
        if std::mem::take(&mut peer.joined) {
            self.poller.remove(&peer.notifier.socket);
        }
        if std::mem::take(&mut peer.watches_process)
            && let Entry::Occupied(mut entry) = self.processes.entry(peer.pid)
        {
            entry.get_mut().channels -= 1;
            if entry.get().channels == 0 {
                self.poller.remove(entry.remove().pidfd);
            }
        }
        self.stop_polling(index);
        self.dials.retain(|dial| dial.index != index);
        self.awaiting_board.retain(|&other| other != index);
    }

    pub(super) fn remove(&mut self, index: usize) {
        self.unwatch(index);
        self.doomed.retain(|(other, _)| *other != index);
        self.peers.remove(index);
    }

    /// Reports the channels that have ended, each after its last frames. Returns true.
    #[cold]
    pub(super) fn report_ends(&mut self, sink: &mut (impl FrameSink + ?Sized)) -> bool {
        while let Some((index, cause)) = self.doomed.pop() {
            let garbled = cause == CloseCause::Garbled || self.peers[index].receive(sink, WHOLE_RING).is_err();
            self.unwatch(index);
            let peer = &mut self.peers[index];
            (peer.rings, peer.notifier.board) = (None, None);
            if !std::mem::replace(&mut peer.end_reported, true) {
                sink.closed(peer.token, if garbled { CloseCause::Garbled } else { cause });
            }
        }
        true
    }

    /// Handles what the descriptors have to say. Returns whether there was more than wake-ups.
    pub(super) fn take_signals(&mut self, sink: &mut dyn Sink, now: Instant) -> bool {
        let (mut newcomers, mut knocked, mut keys) = (Vec::new(), Vec::new(), SmallVec::<[u64; 8]>::new());
        self.poller.take_ready(|ready| keys.push(ready.key));
        for key in keys {
            let number = key as u32 as usize;
            match key - number as u64 {
                LISTENER => knocked.push(number),
                PROCESS => {
                    let dead = self.peers.iter().filter(|(_, peer)| peer.watches_process && peer.pid == number as i32);
                    // A peer may have written all it had to say and exited before we have even seen its rings.
                    for index in dead.map(|(index, _)| index).collect::<Vec<_>>() {
                        self.read_socket(index);
                        self.doomed.push((index, gone("its process has ended")));
                    }
                }
                _ if self.peers[number].rings.is_none() => newcomers.push(number),
                _ => self.read_socket(number),
            }
        }
        newcomers.iter().for_each(|&index| self.read_socket(index));
        let happened = !knocked.is_empty() || !newcomers.is_empty() || !self.doomed.is_empty();
        for listener in knocked {
            self.admit(listener, sink, now);
        }
        happened
    }

    pub(super) fn read_socket(&mut self, index: usize) {
        // Bounded, so that a peer that keeps writing cannot hold us here.
        for _ in 0..64 {
            let peer = &mut self.peers[index];
            let cause = match (peer.notifier.socket.receive(), peer.rings.is_some()) {
                (Incoming::Nothing, _) => break,
                (Incoming::Note(note::WAKE, _), _) => continue,
                (Incoming::Note(note::ARENA, file), true) => {
                    let arena = file
                        .filter(|_| peer.same_user)
                        .and_then(|file| self.peer_arenas.open(file, PeerArena::new).ok());
                    peer.peer_memory.take_arena(arena);
                    continue;
                }
                (Incoming::Note(note::READY_BIT, file), true) => {
                    let board = file
                        .filter(|_| peer.same_user)
                        .and_then(|file| self.peer_boards.open(file, |file| ReadyBitmap::map(file.as_fd())).ok());
                    peer.notifier.board = board.zip(peer.rings.as_ref().map(Rings::offered_ready_bit));
                    self.owe_board(index);
                    continue;
                }
                // With no descriptor free, the kernel drops the file.
                (Incoming::Note(note::RINGS, file), false) => {
                    match file.ok_or(Errno::MFILE).and_then(|file| Rings::attach(file.as_fd())) {
                        Ok(rings) => {
                            rings.offer_ready_bit(index);
                            peer.rings = Some(rings);
                            self.owe_board(index);
                            continue;
                        }
                        Err(error @ (Errno::MFILE | Errno::NOMEM)) => {
                            let _ = peer.notifier.socket.send(note::EXHAUSTED, None);
                            let error = Error::os("take a shared-memory connection", error);
                            tracing::warn!("{error}");
                            CloseCause::Local(error)
                        }
                        Err(_) => CloseCause::Garbled,
                    }
                }
                (Incoming::Note(note::WRONG_USER, _), _) => gone(OTHER_USER),
                (Incoming::Note(note::EXHAUSTED, _), _) => {
                    gone("it is out of descriptors or memory: raise its RLIMIT_NOFILE (ulimit -n) or vm.max_map_count")
                }
                (Incoming::Note(..), _) => CloseCause::Garbled,
                (Incoming::Closed, _) => gone("it closed the connection"),
            };
            self.doomed.push((index, cause));
            break;
        }
        self.note_wakeup(index);
    }

    /// A peer gets our board once. Another user could clear the marks of the rest, so it keeps to the socket.
    fn owe_board(&mut self, index: usize) {
        let peer = &self.peers[index];
        if peer.same_user && !peer.has_our_board && !self.awaiting_board.contains(&index) {
            self.awaiting_board.push(index);
        }
    }

    /// Sends the board to those who are trusted by now, since it cannot be taken back. If that fails, the peer keeps to
    /// the socket.
    pub(super) fn share_board(&mut self, sink: &dyn Sink) {
        self.awaiting_board.retain(|&index| {
            let peer = &mut self.peers[index];
            let trusted = sink.trusts(peer.token);
            peer.has_our_board =
                trusted && peer.notifier.socket.send(note::READY_BIT, Some(self.board_file.as_fd())).is_ok();
            !trusted
        });
    }

    fn admit(&mut self, listener: usize, sink: &mut dyn Sink, now: Instant) {
        for _ in 0..128 {
            let listener = &self.listeners[listener];
            let any_user = self.any_user || listener.file.is_some();
            let socket = match listener.socket.accept() {
                Ok(socket) => socket,
                Err(Errno::AGAIN) => return,
                Err(error) => {
                    // The listener stays readable, so stop watching it for a while.
                    tracing::warn!("{}", Error::os("take a shared-memory connection", error));
                    self.poller.remove(&listener.socket);
                    self.deaf_until = Some(now + 25 * RETRY);
                    return;
                }
            };
            let index = self.peers.insert(Peer::new(socket, 0, None));
            let joined = self.join(index, any_user);
            if let Err(cause) = joined {
                tracing::warn!(?cause, "refused a shared-memory peer");
                if let CloseCause::Local(_) = cause {
                    let _ = self.peers[index].notifier.socket.send(note::EXHAUSTED, None);
                }
                self.remove(index);
            } else {
                let (channel, capabilities) = self.channel(index);
                self.peers[index].token = sink.incoming(channel, capabilities);
            }
        }
    }
}
