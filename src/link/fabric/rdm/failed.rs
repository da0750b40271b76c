//! What is left of an `ofi` link whose adapter has failed.
//!
//! Its completion queue will report nothing more, so only closing the provider's endpoint takes our memory back from it.

use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::time::{Duration, Instant};

use crate::error::{Error, Result};
use crate::link::{Capabilities, Channel, Header, Link, Sink, Sleep, Token};
use crate::memory::{Memory, Span};
use crate::os::poller::Poller;
use crate::uri::Address;

/// All its channels have been reported closed.
pub(super) struct FailedLink {
    pub(super) error: Error,
    /// It is empty, and stays open because the endpoint goes on watching it.
    pub(super) poller: Poller,
}

impl Link for FailedLink {
    fn connect(&mut self, _: &Address, _: Token, _: Duration) -> Result<(Channel, Capabilities)> {
        Err(self.error.clone())
    }

    fn send(&mut self, _: Channel, _: Header, _: &[Span<'_>]) -> bool {
        false
    }

    fn close(&mut self, _: Channel) {}

    fn poll(&mut self, _: &mut dyn Sink) -> bool {
        false
    }

    fn on_tick(&mut self, _: &mut dyn Sink, _: Instant, _: bool) -> bool {
        false
    }

    fn arm(&mut self) -> Sleep {
        Sleep::UntilSignalled
    }

    fn descriptors(&self) -> Vec<RawFd> {
        vec![self.poller.as_fd().as_raw_fd()]
    }

    fn can_transfer(&self, _: &Memory) -> bool {
        false
    }
}
