//! The thread that copies between one GPU and the host for one endpoint.
//!
//! Any call of the driver may wait for the GPU, even one that only queues work. So all copies are made here, and the endpoint
//! only hands over batches and looks for their outcomes.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::thread::JoinHandle;

use bytes::Bytes;
use crossbeam_channel::{Receiver, Sender, bounded, unbounded};
use parking_lot::Mutex;

use super::Gpu;
use super::buffers::{BUFFER_LEN, PinnedPool, StagingBuffer};
use super::cuda::{self, CudaStream};
use crate::error::{Error, Result};
use crate::os::process::{self, OwnerProcess};
use crate::os::signal::EventFd;

/// A batch is full at this many pieces, however short. More make its list large, and fewer leave its buffer part empty.
const MAX_PIECES: usize = 16 << 10;
/// The most batches that are queued on the stream before we wait. More delay the first, and fewer leave the GPU idle.
const ROUND: usize = 8;

/// A descriptor that is readable once a copy has finished.
pub(crate) struct Wakeup {
    event: EventFd,
    is_notified: AtomicBool,
}

impl Wakeup {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self { event: EventFd::new()?, is_notified: AtomicBool::new(false) })
    }

    pub(crate) fn fd(&self) -> RawFd {
        self.event.fd()
    }

    fn notify(&self) {
        self.event.notify();
        self.is_notified.store(true, Ordering::Release);
    }

    /// Whoever is about to sleep calls this, and then looks for the outcomes that it awaits.
    pub(crate) fn clear(&self) {
        if self.is_notified.load(Ordering::Relaxed) && self.is_notified.swap(false, Ordering::Acquire) {
            self.event.clear();
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum CopyTo {
    Gpu,
    Host,
}

/// Pieces of a GPU's memory, and a buffer in which they lie end to end.
pub(crate) struct Batch {
    copier: Arc<Copier>,
    buffer: StagingBuffer,
    /// The address and length of each.
    pieces: Vec<(u64, usize)>,
    len: usize,
}

impl Batch {
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// The memory that it has touched.
    pub(crate) fn footprint(&self) -> usize {
        self.len.next_multiple_of(4096) + size_of_val(&self.pieces[..])
    }

    pub(crate) fn is_for(&self, copier: &Arc<Copier>) -> bool {
        Arc::ptr_eq(&self.copier, copier)
    }

    /// The part of the buffer that the next pieces will have. It is empty once the batch is full.
    pub(crate) fn room(&mut self) -> &mut [u8] {
        let start = if self.pieces.len() < MAX_PIECES { self.len } else { BUFFER_LEN };
        &mut self.buffer.as_mut()[start..]
    }

    /// Adds a piece, which the buffer must be able to hold. It `may_join` the last one if the byte before it is in the
    /// same allocation: the driver refuses a copy that spans two.
    ///
    /// # Safety
    /// The range must be this GPU's, and stay valid until the batch is dropped unsent, or has been sent and the copier
    /// [drained](Copier::drain).
    pub(crate) unsafe fn push(&mut self, address: u64, len: usize, may_join: bool) {
        assert!(len <= BUFFER_LEN - self.len);
        self.len += len;
        match self.pieces.last_mut() {
            Some((last, its_len)) if may_join && *last + *its_len as u64 == address => *its_len += len,
            _ => self.pieces.push((address, len)),
        }
    }

    /// Hands it to the copier, which takes batches in order.
    pub(crate) fn send(self, towards: CopyTo) -> PendingCopy {
        let outcome = Arc::<OnceLock<_>>::default();
        if Arc::clone(&self.copier).commands.send(CopierCommand::Copy(self, towards, Arc::clone(&outcome))).is_err() {
            outcome.get_or_init(|| Err(Error::Closed));
        }
        PendingCopy(outcome)
    }

    /// The target, source and length of each piece's copy.
    fn copies(&self, towards: CopyTo) -> Vec<(u64, u64, usize)> {
        let mut next = self.buffer.start().expose_provenance() as u64;
        let copy = |&(gpu, len): &(u64, usize)| {
            let host = next;
            next += len as u64;
            if towards == CopyTo::Gpu { (gpu, host, len) } else { (host, gpu, len) }
        };
        self.pieces.iter().map(copy).collect()
    }
}

/// Where a batch's outcome appears. Dropping it does not stop the copy.
pub(crate) struct PendingCopy(Arc<OnceLock<Result<Bytes>>>);

impl PendingCopy {
    /// `None` while the copy runs. One towards the host gives its whole buffer.
    #[inline]
    pub(crate) fn outcome(&self) -> Option<&Result<Bytes>> {
        self.0.get()
    }
}

enum CopierCommand {
    Copy(Batch, CopyTo, Arc<OnceLock<Result<Bytes>>>),
    /// Drop this once the copies before it have finished.
    Drain(#[expect(dead_code)] Sender<()>),
    Stop,
}

pub(crate) struct Copier {
    gpu: Gpu,
    /// The thread owns it, so that it is freed when the endpoint closes and not with the last region.
    pool: Weak<PinnedPool>,
    commands: Sender<CopierCommand>,
    thread: Mutex<Option<JoinHandle<()>>>,
    origin: OwnerProcess,
}

// Regions hold it, and none of the program's code runs in the middle of its calls.
impl std::panic::RefUnwindSafe for Copier {}

impl Copier {
    /// Starts the thread, and waits until it has its stream and its buffers.
    pub(crate) fn start(gpu: Gpu, wakeup: Arc<Wakeup>) -> Result<Arc<Self>> {
        let ((commands, taken), (ready, readiness)) = (unbounded(), bounded(1));
        let thread = process::spawn("fabricci-gpu", move || {
            let ran = cuda::with_stream(gpu, |stream| {
                let pool = PinnedPool::new(gpu)
                    .inspect_err(|error| tracing::warn!(%error, "copies to and from the GPU will be slow"));
                let _ = ready.send(Ok(pool.as_ref().map(Arc::downgrade).unwrap_or_default()));
                serve(stream, &taken, &wakeup);
            });
            let _ = ran.map_err(|error| ready.send(Err(error)));
        })?;
        let pool = match readiness.recv().unwrap_or(Err(Error::Closed)) {
            Ok(pool) => pool,
            Err(error) => {
                let _ = thread.join();
                return Err(error);
            }
        };
        Ok(Arc::new(Self { gpu, pool, commands, thread: Mutex::new(Some(thread)), origin: OwnerProcess::current() }))
    }

    pub(crate) fn gpu(&self) -> Gpu {
        self.gpu
    }

    /// An empty batch. Unless it `may_pin`, it takes no buffer from the pool.
    pub(crate) fn batch(self: &Arc<Self>, may_pin: bool) -> Result<Batch> {
        let buffer = StagingBuffer::take(self.pool.upgrade().filter(|_| may_pin))?;
        Ok(Batch { copier: Arc::clone(self), buffer, pieces: Vec::new(), len: 0 })
    }

    /// Waits until every batch that has been sent is finished. Never call it under the endpoint's lock.
    pub(crate) fn drain(&self) {
        if self.origin.is_current() {
            let (mark, passed) = bounded::<()>(0);
            drop(self.commands.send(CopierCommand::Drain(mark)));
            let _ = passed.recv();
        }
    }

    /// Drains it, and ends the thread. No batch may be sent from now on.
    pub(crate) fn stop(&self) {
        let _ = self.commands.send(CopierCommand::Stop);
        let thread = self.thread.lock().take();
        let _ = thread.map(JoinHandle::join);
    }
}

/// The copier's thread. Each round queues the batches that have come, up to any other command, and waits for them.
fn serve(stream: &CudaStream<'_>, commands: &Receiver<CopierCommand>, wakeup: &Wakeup) {
    let mut running = Vec::with_capacity(ROUND);
    for first in commands {
        let mut after_copies = None;
        for command in [first].into_iter().chain(commands.try_iter()).take(ROUND) {
            let CopierCommand::Copy(batch, towards, outcome) = command else {
                after_copies = Some(command);
                break;
            };
            // SAFETY: the buffer is kept until the wait below, and whoever pushed the pieces keeps those.
            let queued = unsafe { stream.copy(&batch.copies(towards)) };
            running.push((batch.buffer, towards, outcome, queued));
        }
        if !running.is_empty() {
            let waited = stream.wait();
            for (buffer, towards, outcome, queued) in running.drain(..) {
                let copied =
                    queued.and(waited.clone()).inspect_err(|error| tracing::error!(%error, "a GPU's copy failed"));
                let bytes = if towards == CopyTo::Host { Bytes::from_owner(buffer) } else { Bytes::new() };
                outcome.get_or_init(|| copied.map(|()| bytes));
            }
            wakeup.notify();
        }
        if matches!(after_copies, Some(CopierCommand::Stop)) {
            return;
        }
    }
}
