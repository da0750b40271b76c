//! Keeps our packets away from the two places where psm3 hangs or aborts the process.
//!
//! Its first send to a peer connects within the call, and aborts if nobody answers. So we first *knock* on a UDP port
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

/// The slots of a peer's queue that we may fill. It has 256, for all its peers.
const SLOTS: u64 = 192;
const SLOT_SIZE: usize = 8 << 10;
/// A longer packet waits at our end until the peer asks for it.
const LONGEST_EAGER: usize = 16 << 10;
const PING_EVERY: u64 = SLOTS / 3;
const KNOCK_EVERY: Duration = Duration::from_millis(50);
/// An answer that is older than this says nothing of now.
const FRESH: Duration = Duration::from_millis(500);
/// The knocks and answers that one call reads.
const BATCH: usize = 256;

/// psm3's name for an endpoint.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Name {
    /// The low three bits are the kind of address, and on Ethernet the next is the protocol.
    format: U32,
    ipv4: U32,
    ipv6: [U64; 2],
    unit: [u8; 4],
    /// Where to knock. psm3 does not read these bytes of a peer's name.
    port: U32,
}

impl Name {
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

    fn door(&self) -> Option<SocketAddr> {
        let port = u16::try_from(self.port.get()).ok().filter(|&port| port != 0)?;
        Some((self.ip()?, port).into())
    }
}

/// A knock, or the same sent back as its answer.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Probe {
    magic: [u8; 8],
    /// Whom it is for, since a later endpoint may have the port.
    name: Name,
    /// The knocker's number for that peer, and the microseconds on its clock.
    peer: U64,
    time: U64,
}

const KNOCK: [u8; 8] = *b"fcci:kn\x01";
const ANSWER: [u8; 8] = *b"fcci:an\x01";

enum Contact {
    /// With when we last knocked.
    Unmet(Option<Instant>),
    /// It answered a knock that was made then.
    Answered(Instant),
    Met,
}

struct PeerQuota {
    name: Name,
    acquaintance: Contact,
    /// The slots used so far, by the last ping, and by the last that was echoed.
    used: u64,
    pinged: u64,
    echoed: u64,
}

pub(crate) struct Psm3Guard {
    name: Name,
    socket: Option<UdpSocket>,
    epoch: Instant,
    accounts: HashMap<FiAddr, PeerQuota>,
    /// The pings to send, each with what its echo will confirm.
    pub(crate) pings: Vec<(FiAddr, u64)>,
}

impl Psm3Guard {
    /// Opens the port, and writes it into the endpoint's `name`.
    pub(crate) fn open(name: &mut Vec<u8>) -> Self {
        let mut ours = Name::read(name);
        let bound = ours.ip().and_then(|ip| UdpSocket::bind((ip, 0)).ok());
        let socket = bound.filter(|socket| socket.set_nonblocking(true).is_ok());
        let port = socket.as_ref().and_then(|socket| socket.local_addr().ok()).map_or(0, |address| address.port());
        ours.port = u32::from(port).into();
        *name = ours.as_bytes().into();
        Self { name: ours, socket, epoch: Instant::now(), accounts: HashMap::new(), pings: Vec::new() }
    }

    /// Whether a name has our kind of address and our protocol. psm3 aborts on any other.
    pub(crate) fn is_like_ours(&self, name: &[u8]) -> bool {
        let bits = if self.name.ip().is_some() { 15 } else { 7 };
        (Name::read(name).format.get() ^ self.name.format.get()) & bits == 0
    }

    pub(crate) fn enter(&mut self, peer: FiAddr, name: &[u8]) {
        let name = Name::read(name);
        let knocks = self.socket.is_some() && name.door().is_some();
        let acquaintance = if knocks { Contact::Unmet(None) } else { Contact::Met };
        self.accounts.entry(peer).or_insert(PeerQuota { name, acquaintance, used: 0, pinged: 0, echoed: 0 });
    }

    pub(crate) fn forget(&mut self, peer: FiAddr) {
        self.accounts.remove(&peer);
    }

    /// Whether the provider has been, or may now be, made to connect to a peer.
    pub(crate) fn has_met(&mut self, peer: FiAddr) -> bool {
        let Some(account) = self.accounts.get_mut(&peer) else { return false };
        account.acquaintance = match account.acquaintance {
            Contact::Met => return true,
            Contact::Answered(knocked) if knocked.elapsed() < FRESH => Contact::Met,
            Contact::Unmet(Some(knocked)) if knocked.elapsed() < KNOCK_EVERY => return false,
            Contact::Unmet(_) | Contact::Answered(_) => {
                let time = (self.epoch.elapsed().as_micros() as u64).into();
                let knock = Probe { magic: KNOCK, name: account.name, peer: peer.into(), time };
                if let (Some(socket), Some(door)) = (&self.socket, account.name.door()) {
                    // A knock that is lost is made again.
                    let _ = socket.send_to(knock.as_bytes(), door);
                }
                Contact::Unmet(Some(Instant::now()))
            }
        };
        matches!(account.acquaintance, Contact::Met)
    }

    /// Whether a packet may go to a peer now. If so, it is counted.
    pub(crate) fn admits(&mut self, peer: FiAddr, len: usize) -> bool {
        let is_met = |account: &PeerQuota| matches!(account.acquaintance, Contact::Met);
        let account = match self.accounts.get_mut(&peer) {
            Some(account) if is_met(account) => account,
            _ => return self.has_met(peer) && self.admits(peer, len),
        };
        if account.used - account.echoed >= SLOTS {
            return false;
        }
        account.used += 1 + if len > LONGEST_EAGER { 0 } else { (len / SLOT_SIZE) as u64 };
        if account.used - account.pinged >= PING_EVERY {
            account.pinged = account.used;
            self.pings.push((peer, account.used));
        }
        true
    }

    pub(crate) fn take_echo(&mut self, peer: FiAddr, confirmed: u64) {
        if let Some(account) = self.accounts.get_mut(&peer) {
            account.echoed = confirmed.clamp(account.echoed, account.used);
        }
    }

    /// A peer has shown that it lives. If we wait for its echo, that may have been lost.
    pub(crate) fn heard_from(&mut self, peer: FiAddr) {
        let waiting = self.accounts.get(&peer).filter(|account| account.used - account.echoed >= SLOTS);
        self.pings.extend(waiting.map(|account| (peer, account.used)));
    }

    /// Answers knocks, and takes answers. Returns whether there were any.
    pub(crate) fn listen(&mut self) -> bool {
        let Some(socket) = &self.socket else { return false };
        let (mut bytes, mut any) = ([0; size_of::<Probe>()], false);
        for _ in 0..BATCH {
            let Ok((len, sender)) = socket.recv_from(&mut bytes) else { break };
            let Ok(knock) = Probe::mut_from_bytes(&mut bytes[..len]) else { continue };
            if knock.magic == KNOCK && knock.name.as_bytes() == self.name.as_bytes() {
                knock.magic = ANSWER;
                any |= socket.send_to(knock.as_bytes(), sender).is_ok();
            } else if let Some(account) = self.accounts.get_mut(&knock.peer.get())
                && (knock.magic, knock.name.as_bytes()) == (ANSWER, account.name.as_bytes())
                && !matches!(account.acquaintance, Contact::Met)
                && let Some(knocked) = self.epoch.checked_add(Duration::from_micros(knock.time.get()))
            {
                (account.acquaintance, any) = (Contact::Answered(knocked), true);
            }
        }
        any
    }
}
