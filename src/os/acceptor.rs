//! A listening socket in a poller, which pauses when the process has no descriptor or memory for another client.

use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, Instant};

use rustix::io::{Errno, Result};
use rustix::net::{Shutdown, shutdown};

use super::poller::{Poller, Trigger};
use crate::error::Error;

/// How long a pause lasts. A longer one keeps clients waiting after the shortage, and a shorter one floods the log.
const PAUSE: Duration = Duration::from_millis(50);

pub(crate) struct Acceptor<S> {
    socket: S,
    key: u64,
    trigger: Trigger,
    /// Meanwhile the socket is out of the poller, which would otherwise report the waiting clients without end.
    paused_until: Option<Instant>,
}

impl<S: AsFd> Acceptor<S> {
    pub(crate) fn new(socket: S, poller: &Poller, key: u64, trigger: Trigger) -> Result<Self> {
        poller.add(socket.as_fd().as_raw_fd(), key, trigger)?;
        Ok(Self { socket, key, trigger, paused_until: None })
    }

    /// The next client, from `accept`. `action` completes "cannot " in the log.
    pub(crate) fn accept<T>(&mut self, poller: &Poller, action: &str, accept: fn(&S) -> Result<T>) -> Option<T> {
        loop {
            match accept(&self.socket) {
                Ok(client) => return Some(client),
                Err(Errno::AGAIN) => return None,
                Err(Errno::CONNABORTED) => {}
                Err(error) => {
                    tracing::warn!("{}", Error::os(action, error));
                    poller.remove(&self.socket);
                    self.paused_until = Some(Instant::now() + PAUSE);
                    return None;
                }
            }
        }
    }

    /// Closes the socket. A child that has only just been started may have a copy, so closing alone would neither end the
    /// watch nor refuse clients.
    pub(crate) fn close(self, poller: &Poller) {
        if self.paused_until.is_none() {
            poller.remove(&self.socket);
        }
        let _ = shutdown(&self.socket, Shutdown::Both);
    }

    pub(crate) fn paused_until(&self) -> Option<Instant> {
        self.paused_until
    }

    pub(crate) fn resume_if_due(&mut self, poller: &Poller, now: Instant) {
        if self.paused_until.is_some_and(|until| until <= now) {
            let watched = poller.add(self.socket.as_fd().as_raw_fd(), self.key, self.trigger);
            self.paused_until = watched.is_err().then(|| now + PAUSE);
        }
    }
}
