//! Opening a socket to a peer, at each of its addresses in turn.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rustix::io::Errno;

use super::stream::{FrameStream, cause_of};
use super::{Tcp, TcpChannel};
use crate::error::Result;
use crate::host;
use crate::link::attempts::{self, Attempts};
use crate::link::network::{keeps_source, wrong_family, wrong_peer};
use crate::link::{CloseCause, Token};
use crate::os::tcp::TcpSocket;
use crate::uri::{Address, Transport};

impl Tcp {
    /// Adds a channel to `peer`, and returns its index.
    pub(super) fn dial(&mut self, peer: &Address, token: Token, timeout: Duration) -> Result<u32> {
        let sockets = peer.sockets();
        if peer.transport() != Transport::Tcp || !sockets.iter().any(|&socket| self.reaches(socket)) {
            return Err(wrong_peer(&Address::Socket(Transport::Tcp, self.bound), peer));
        }
        let index = self.channels.vacant_key() as u32;
        let [only] = *sockets else {
            let now = Instant::now();
            self.channels.insert(TcpChannel::new(token, None, false));
            self.attempts.insert(index, Attempts::new(sockets, now, attempts::end_of(timeout)));
            self.dial_next(index, None, now);
            return Ok(index);
        };
        match self.open_stream(index, only).map_err(|error| cause_of(error, only)) {
            Ok(stream) => {
                // With no other address to turn to, the first frames need not wait for the peer's greeting.
                self.channels.insert(TcpChannel::new(token, Some(stream), true));
                self.note_written(index);
            }
            Err(CloseCause::Local(error)) => return Err(error),
            Err(cause) => {
                self.channels.insert(TcpChannel::new(token, None, false));
                self.ended.push((index, cause));
            }
        }
        Ok(index)
    }

    fn reaches(&self, peer: SocketAddr) -> bool {
        self.any_source || peer.is_ipv4() == self.bound.is_ipv4()
    }

    fn open_stream(&self, index: u32, peer: SocketAddr) -> Result<FrameStream, Errno> {
        let socket = TcpSocket::new(peer)?;
        if !self.any_source && keeps_source(self.bound, peer) {
            socket.bind_source(host::with_port(self.bound, 0))?;
        }
        socket.connect(peer)?;
        FrameStream::new(socket, peer, false, &self.poller, index)
    }

    /// Gives up the address that a channel is dialling, which has `failed` or is only slow, and dials the next.
    pub(super) fn dial_next(&mut self, index: u32, failed: Option<CloseCause>, now: Instant) {
        self.close_stream(index);
        let Some(attempts) = self.attempts.remove(&index) else { return };
        let dial = |peer| {
            if !self.reaches(peer) {
                return Err(CloseCause::Gone(wrong_family(self.bound.is_ipv4())));
            }
            let stream = self.open_stream(index, peer).map_err(|error| cause_of(error, peer))?;
            self.channels[index as usize].stream = Some(stream);
            Ok(())
        };
        match attempts.dial_next(failed, now, dial) {
            Ok(rest) => {
                self.attempts.insert(index, rest);
                self.write(index);
            }
            Err(cause) => self.ended.push((index, cause)),
        }
    }
}
