//! The listening socket.

use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, Instant};

use rustix::io::Errno;

use crate::error::Error;
use crate::os::poller::{Poller, Trigger};
use crate::os::tcp::TcpSocket;

/// The listener's key in the poller. A channel's is its index.
pub(super) const KEY: u32 = u32::MAX;
/// How long clients are left waiting when there is no descriptor or memory for them.
const REST: Duration = Duration::from_millis(50);

pub(super) struct Listener {
    socket: TcpSocket,
    /// It could not accept. When the poller watches it again, that reports the clients who are waiting.
    resting_until: Option<Instant>,
}

impl Listener {
    /// Returns also the address with its port.
    pub(super) fn open(address: SocketAddr, only_ipv6: bool, poller: &Poller) -> Result<(Self, SocketAddr), Errno> {
        let socket = TcpSocket::new(address)?;
        if only_ipv6 {
            socket.keep_to_ipv6()?;
        }
        let (bound, listener) = (socket.listen(address)?, Self { socket, resting_until: None });
        listener.watch(poller).map(|()| (listener, bound))
    }

    fn watch(&self, poller: &Poller) -> Result<(), Errno> {
        poller.add(self.socket.as_fd().as_raw_fd(), KEY.into(), Trigger::EachSignal)
    }

    /// The next client, and where it is.
    pub(super) fn accept(&mut self, poller: &Poller) -> Option<(TcpSocket, SocketAddr)> {
        loop {
            match self.socket.accept() {
                Ok(client) => return Some(client),
                Err(Errno::AGAIN) => return None,
                Err(Errno::CONNABORTED) => {}
                Err(error) => {
                    tracing::warn!("{}", Error::os("take a tcp connection", error));
                    poller.remove(&self.socket);
                    self.resting_until = Some(Instant::now() + REST);
                    return None;
                }
            }
        }
    }

    pub(super) fn resting_until(&self) -> Option<Instant> {
        self.resting_until
    }

    pub(super) fn end_rest_if_due(&mut self, poller: &Poller, now: Instant) {
        if self.resting_until.is_some_and(|until| until <= now) {
            self.resting_until = self.watch(poller).err().map(|_| now + REST);
        }
    }
}
