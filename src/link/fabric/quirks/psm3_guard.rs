//! Keeps our packets away from the places where psm3 hangs, aborts or corrupts the process.
//!
//! On its sockets, a peer's death makes it write through an unset pointer, or to a descriptor that it has closed. So a
//! peer that it would reach that way is refused.
//!
//! Its first send to a peer connects within the call, and aborts if nobody answers. So we first send a *probe* to a UDP port
//! that the peer's name carries, and send only just after an answer.
//!
//! A send spins for ever if the peer's queue is full. So each peer is sent only so much until it has echoed a ping, which
//! shows that it has emptied its queue of all that came before.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::link::fabric::raw::FiAddr;

/// The entries of a peer's queue that we may fill. It has 256, for all its peers. More risk the hang, and fewer
/// wait for echoes more often.
const QUEUE_ENTRIES: u64 = 192;
const ENTRY_SIZE: usize = 8 << 10;
/// A longer packet waits at our end until the peer asks for it.
const LONGEST_EAGER: usize = 16 << 10;
/// Rarer pings stall the sender until an echo comes, and more frequent ones cost packets.
const PING_EVERY: u64 = QUEUE_ENTRIES / 3;
/// Rarer probes delay a connection after a lost one, and more frequent ones flood an absent peer.
const PROBE_EVERY: Duration = Duration::from_millis(50);
/// How long an answer shows that its peer lives. Longer risks the abort, and shorter shuts out a slow peer.
const ANSWER_LIFETIME: Duration = Duration::from_millis(500);
/// The probes and answers that one call reads. More let a flood hold up the link, and fewer delay a crowd of peers.
const BATCH: usize = 256;

/// psm3's name for an endpoint.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Psm3Name {
    /// The low three bits are the kind of address, and on Ethernet the next is the protocol.
    format: U32,
    ipv4: U32,
    ipv6: [U64; 2],
    unit: [u8; 4],
    /// Where to send probes. psm3 does not read these bytes of a peer's name.
    port: U32,
}

impl Psm3Name {
    fn read(bytes: &[u8]) -> Self {
        let (mut name, len) = (zerocopy::transmute!([0u8; 32]), bytes.len().min(size_of::<Self>()));
        Self::as_mut_bytes(&mut name)[..len].copy_from_slice(&bytes[..len]);
        name
    }

    /// InfiniBand and Omni-Path addresses have none.
    fn ip(&self) -> Option<IpAddr> {
        match self.format.get() & 7 {
            4 => Some(Ipv4Addr::from(self.ipv4.get()).into()),
            6 => Some(Ipv6Addr::from(u128::from(self.ipv6[0].get()) << 64 | u128::from(self.ipv6[1].get())).into()),
            _ => None,
        }
    }

    fn probe_address(&self) -> Option<SocketAddr> {
        let port = u16::try_from(self.port.get()).ok().filter(|&port| port != 0)?;
        Some((self.ip()?, port).into())
    }
}

/// Whether a value of `PSM3_DEVICES` has both ways to reach this host's endpoints, before any other.
fn tries_host_first(devices: &str) -> bool {
    let devices = devices.to_ascii_lowercase();
    let mut words = devices.split(|letter: char| !letter.is_ascii_alphabetic()).filter(|word| !word.is_empty());
    let first = [words.next(), words.next()];
    devices.is_empty()
        || first.contains(&Some("self")) && first.iter().any(|word| matches!(word, Some("shm" | "shmem" | "amsh")))
}

/// A probe, or the same sent back as its answer.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Probe {
    magic: [u8; 8],
    /// Whom it is for, since a later endpoint may have the port.
    name: Psm3Name,
    /// The sender's number for that peer, and the microseconds on its clock.
    peer: U64,
    time: U64,
}

const PROBE: [u8; 8] = *b"fcci:kn\x01";
const ANSWER: [u8; 8] = *b"fcci:an\x01";

/// How far we are from letting psm3 connect to a peer.
enum Contact {
    /// With the time of our last probe.
    Unconfirmed(Option<Instant>),
    /// It answered a probe that was made then.
    Answered(Instant),
    Connected,
}

struct PeerQuota {
    name: Psm3Name,
    contact: Contact,
    /// The entries used so far, by the last ping, and by the last that was echoed.
    used: u64,
    pinged: u64,
    echoed: u64,
}

/// Decides whether a packet may be given to psm3 now.
pub(crate) struct Psm3Guard {
    name: Psm3Name,
    keeps_host_off_network: bool,
    socket: Option<UdpSocket>,
    epoch: Instant,
    peers: HashMap<FiAddr, PeerQuota>,
    /// The pings to send, each with what its echo will confirm.
    pub(crate) pings: Vec<(FiAddr, u64)>,
}

impl Psm3Guard {
    /// Opens the port, and writes it into the endpoint's `name`.
    pub(crate) fn open(name: &mut Vec<u8>) -> Self {
        let mut ours = Psm3Name::read(name);
        let bound = ours.ip().and_then(|ip| UdpSocket::bind((ip, 0)).ok());
        let socket = bound.filter(|socket| socket.set_nonblocking(true).is_ok());
        let port = socket.as_ref().and_then(|socket| socket.local_addr().ok()).map_or(0, |address| address.port());
        ours.port = u32::from(port).into();
        *name = ours.as_bytes().into();
        let keeps_host_off_network = std::env::var("PSM3_DEVICES").ok().is_none_or(|list| tries_host_first(&list));
        Self {
            name: ours,
            keeps_host_off_network,
            socket,
            epoch: Instant::now(),
            peers: HashMap::new(),
            pings: Vec::new(),
        }
    }

    /// Whether a name has our kind of address and our protocol. psm3 aborts on any other.
    pub(crate) fn is_like_ours(&self, name: &[u8]) -> bool {
        let bits = if self.name.ip().is_some() { 15 } else { 7 };
        (Psm3Name::read(name).format.get() ^ self.name.format.get()) & bits == 0
    }

    /// Whether psm3 would reach a peer [like us](Self::is_like_ours) by its sockets, and not by verbs or shared memory.
    pub(crate) fn needs_sockets(&self, name: &[u8]) -> bool {
        const SOCKETS: u32 = 8;
        let (ours, theirs) = (&self.name, Psm3Name::read(name));
        let is_same_host = (ours.format, ours.ip()) == (theirs.format, theirs.ip());
        ours.ip().is_some() && ours.format.get() & SOCKETS != 0 && !(is_same_host && self.keeps_host_off_network)
    }

    pub(crate) fn add_peer(&mut self, peer: FiAddr, name: &[u8]) {
        let name = Psm3Name::read(name);
        let probes = self.socket.is_some() && name.probe_address().is_some();
        let contact = if probes { Contact::Unconfirmed(None) } else { Contact::Connected };
        self.peers.entry(peer).or_insert(PeerQuota { name, contact, used: 0, pinged: 0, echoed: 0 });
    }

    pub(crate) fn remove_peer(&mut self, peer: FiAddr) {
        self.peers.remove(&peer);
    }

    /// Whether the provider has been, or may now be, made to connect to a peer.
    pub(crate) fn may_connect(&mut self, peer: FiAddr) -> bool {
        let Some(quota) = self.peers.get_mut(&peer) else { return false };
        quota.contact = match quota.contact {
            Contact::Connected => return true,
            Contact::Answered(probed) if probed.elapsed() < ANSWER_LIFETIME => Contact::Connected,
            Contact::Unconfirmed(Some(probed)) if probed.elapsed() < PROBE_EVERY => return false,
            Contact::Unconfirmed(_) | Contact::Answered(_) => {
                let time = (self.epoch.elapsed().as_micros() as u64).into();
                let probe = Probe { magic: PROBE, name: quota.name, peer: peer.into(), time };
                if let (Some(socket), Some(address)) = (&self.socket, quota.name.probe_address()) {
                    // A probe that is lost is made again.
                    let _ = socket.send_to(probe.as_bytes(), address);
                }
                Contact::Unconfirmed(Some(Instant::now()))
            }
        };
        matches!(quota.contact, Contact::Connected)
    }

    /// Whether a packet may go to a peer now. If so, it is counted.
    pub(crate) fn admits(&mut self, peer: FiAddr, len: usize) -> bool {
        let is_connected = |quota: &PeerQuota| matches!(quota.contact, Contact::Connected);
        let quota = match self.peers.get_mut(&peer) {
            Some(quota) if is_connected(quota) => quota,
            _ => return self.may_connect(peer) && self.admits(peer, len),
        };
        if quota.used - quota.echoed >= QUEUE_ENTRIES {
            return false;
        }
        quota.used += 1 + if len > LONGEST_EAGER { 0 } else { (len / ENTRY_SIZE) as u64 };
        if quota.used - quota.pinged >= PING_EVERY {
            quota.pinged = quota.used;
            self.pings.push((peer, quota.used));
        }
        true
    }

    pub(crate) fn take_echo(&mut self, peer: FiAddr, confirmed: u64) {
        if let Some(quota) = self.peers.get_mut(&peer) {
            quota.echoed = confirmed.clamp(quota.echoed, quota.used);
        }
    }

    /// A peer has shown that it lives. If we wait for its echo, that may have been lost.
    pub(crate) fn heard_from(&mut self, peer: FiAddr) {
        let waiting = self.peers.get(&peer).filter(|quota| quota.used - quota.echoed >= QUEUE_ENTRIES);
        self.pings.extend(waiting.map(|quota| (peer, quota.used)));
    }

    /// Answers probes, and takes answers. Returns whether there were any.
    pub(crate) fn read_probes(&mut self) -> bool {
        let Some(socket) = &self.socket else { return false };
        let (mut bytes, mut any) = ([0; size_of::<Probe>()], false);
        for _ in 0..BATCH {
            let Ok((len, sender)) = socket.recv_from(&mut bytes) else { break };
            let Ok(probe) = Probe::mut_from_bytes(&mut bytes[..len]) else { continue };
            if probe.magic == PROBE && probe.name.as_bytes() == self.name.as_bytes() {
                probe.magic = ANSWER;
                any |= socket.send_to(probe.as_bytes(), sender).is_ok();
            } else if let Some(quota) = self.peers.get_mut(&probe.peer.get())
                && (probe.magic, probe.name.as_bytes()) == (ANSWER, quota.name.as_bytes())
                && !matches!(quota.contact, Contact::Connected)
                && let Some(probed) = self.epoch.checked_add(Duration::from_micros(probe.time.get()))
            {
                (quota.contact, any) = (Contact::Answered(probed), true);
            }
        }
        any
    }
}
