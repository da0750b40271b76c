//! Opens a socket to a peer, at each of its addresses in turn.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::socket::Socket;
use super::stream::{FrameStream, Opening, cause_of};
use super::tls::{Session, Tls};
use super::writer::SharedIo;
use crate::error::Result;
use crate::link::attempts::{self, Attempts};
use crate::link::network::{keeps_source, wrong_family, wrong_peer};
use crate::link::{CloseCause, Sleep};
use crate::os::tcp::TcpSocket;
use crate::uri::{Address, Transport};

/// A socket that has begun to connect, or the cause to report for its channel.
type DialOutcome = Result<FrameStream, CloseCause>;

pub(super) struct TcpDialler {
    bound: SocketAddr,
    /// The kernel picks the address that a connection leaves from.
    any_source: bool,
    /// The channels whose peer has several addresses, none of which has greeted us yet.
    attempts: HashMap<u32, Attempts>,
    tls: Option<Arc<Tls>>,
    /// For the channels that were dialled by name and are encrypted: the name that the server's certificate must have.
    names: HashMap<u32, String>,
}

impl TcpDialler {
    pub(super) fn new(bound: SocketAddr, any_source: bool, tls: Option<Arc<Tls>>) -> Self {
        Self { bound, any_source, attempts: HashMap::new(), tls, names: HashMap::new() }
    }

    /// Dials for the channel `key`. An error is about our own end or the address, and means that there is no channel.
    pub(super) fn dial(
        &mut self,
        io: &mut SharedIo,
        key: u32,
        peer: &Address,
        timeout: Duration,
    ) -> Result<DialOutcome> {
        let sockets = peer.sockets();
        if peer.transport() != Transport::Tcp || !sockets.iter().any(|&socket| self.reaches(socket)) {
            return Err(wrong_peer(&Address::Socket(Transport::Tcp, self.bound), peer));
        }
        if let (Address::Several(_, name, _), Some(_)) = (peer, &self.tls) {
            self.names.insert(key, name.clone());
        }
        let [only] = *sockets else {
            let now = Instant::now();
            self.attempts.insert(key, Attempts::new(sockets, now, attempts::end_of(timeout)));
            return Ok(self.dial_next(io, key, None, now));
        };
        match self.connect(io, key, key, only, Opening::OnlyAddress) {
            Err(CloseCause::Local(error)) => {
                self.forget(key);
                Err(error)
            }
            outcome => Ok(outcome),
        }
    }

    /// Gives up the address that a channel [is trying](Self::is_trying), which has `failed` or is only slow, and dials the
    /// next.
    pub(super) fn dial_next(
        &mut self,
        io: &mut SharedIo,
        key: u32,
        failed: Option<CloseCause>,
        now: Instant,
    ) -> DialOutcome {
        let (attempts, mut stream) = (self.attempts.remove(&key).expect("the channel is trying addresses"), None);
        let dial = |peer| self.connect(io, key, key, peer, Opening::OneOfSeveral).map(|opened| stream = Some(opened));
        let rest = attempts.dial_next(failed, now, dial)?;
        self.attempts.insert(key, rest);
        let mut stream = stream.expect("the last dial succeeded");
        stream.writer.write(io);
        Ok(stream)
    }

    /// Dials a further flow to the address that a channel's first socket has reached.
    pub(super) fn dial_flow(&self, io: &mut SharedIo, channel: u32, key: u32, peer: SocketAddr) -> DialOutcome {
        self.connect(io, channel, key, peer, Opening::FurtherFlow).map(|mut stream| {
            stream.writer.write(io);
            stream
        })
    }

    fn reaches(&self, peer: SocketAddr) -> bool {
        self.any_source || peer.is_ipv4() == self.bound.is_ipv4()
    }

    fn connect(&self, io: &SharedIo, channel: u32, key: u32, peer: SocketAddr, opening: Opening) -> DialOutcome {
        if !self.reaches(peer) {
            return Err(CloseCause::Gone(wrong_family(self.bound.is_ipv4())));
        }
        let source = (!self.any_source && keeps_source(self.bound, peer)).then_some(self.bound);
        let host = || self.names.get(&channel).cloned().unwrap_or_else(|| peer.ip().to_canonical().to_string());
        let session = self.tls.as_ref().map(|tls| Session::client(tls, &host()));
        let session = session.transpose().map_err(CloseCause::Unauthenticated)?;
        let stream = TcpSocket::connect(peer, source)
            .and_then(|socket| FrameStream::new(Socket::new(socket, session), peer, opening, io, key));
        stream.map_err(|error| cause_of(error, peer))
    }

    pub(super) fn is_trying(&self, key: u32) -> bool {
        self.attempts.contains_key(&key)
    }

    /// Tries no further address for a channel.
    pub(super) fn stop(&mut self, key: u32) {
        self.attempts.remove(&key);
    }

    /// A channel has closed.
    pub(super) fn forget(&mut self, key: u32) {
        self.stop(key);
        self.names.remove(&key);
    }

    /// The channels that should turn to their next address.
    pub(super) fn overdue(&self, now: Instant) -> Vec<u32> {
        attempts::overdue(&self.attempts, now)
    }

    /// How long the link may sleep before a channel is overdue.
    pub(super) fn sleep(&self) -> Sleep {
        attempts::rest(&self.attempts)
    }
}
