//! The descriptors that an endpoint is slept on.

use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;

use crate::gpu::Wakeup;
use crate::link::Links;
use crate::link::batching::HoldTimer;
use crate::os::poller::{Poller, Trigger};
use crate::os::signal::{EventFd, TimerFd};

pub(super) struct Signals {
    /// Readable when there is progress to make: the armed links' descriptors, then `gpu_copies` and `deadline`.
    pub(super) sources: Vec<RawFd>,
    pub(super) gpu_copies: Arc<Wakeup>,
    pub(super) deadline: TimerFd,
    /// These wake the thread that sleeps on the sources, and the background thread.
    pub(super) leader: Arc<EventFd>,
    pub(super) background: Arc<EventFd>,
    pub(super) hold_timer: Option<Arc<HoldTimer>>,
    /// The descriptor that the program may watch: an epoll set of `readiness` and the sources.
    pub(super) descriptor: Poller,
    pub(super) readiness: EventFd,
    #[cfg(feature = "tokio")]
    pub(super) has_background: bool,
    #[cfg(feature = "tokio")]
    pub(super) reactor: std::sync::OnceLock<super::tasks::Registration>,
}

impl Signals {
    pub(super) fn new(links: &mut Links, has_background: bool) -> io::Result<Self> {
        let (deadline, readiness, descriptor) = (TimerFd::new()?, EventFd::new()?, Poller::new()?);
        descriptor.add(readiness.fd(), 0, Trigger::WhileReadable)?;
        let gpu_copies = Arc::new(Wakeup::new()?);
        Ok(Self {
            sources: [links.descriptors(), vec![gpu_copies.fd(), deadline.fd()]].concat(),
            gpu_copies,
            deadline,
            leader: Arc::new(EventFd::new()?),
            background: Arc::new(EventFd::new()?),
            hold_timer: if has_background { links.hold_timer()? } else { None },
            descriptor,
            readiness,
            #[cfg(feature = "tokio")]
            has_background,
            #[cfg(feature = "tokio")]
            reactor: std::sync::OnceLock::new(),
        })
    }

    /// The links' descriptors alone.
    pub(super) fn links(&self) -> &[RawFd] {
        &self.sources[..self.sources.len() - 2]
    }
}
