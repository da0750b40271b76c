//! An endpoint's descriptors as tokio's runtimes watch them.

use std::future::poll_fn;
use std::io;
use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::pin::pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll, Waker, ready};

use parking_lot::Mutex;
use tokio::io::unix::AsyncFd;
use tokio::runtime::Id;

use crate::os::poller::{Poller, Trigger, duplicate, register_with_tokio};
use crate::os::signal::{EventFd, TimerFd};

pub(in crate::runtime) struct Registration {
    /// These have a runtime call us at once, and after a time.
    pub(in crate::runtime) call_now: EventFd,
    pub(in crate::runtime) call_later: TimerFd,
    /// Those two and the `sources`. A source signals once for each arming, so that traffic which a spinning task takes
    /// wakes no other thread.
    poller: Poller,
    sources: Vec<RawFd>,
    /// The sources that have signalled since they were armed. Each has the [bit](source_bit) that is its key.
    spent_sources: AtomicU64,
    /// The descriptors that need no arming. A runtime watches these itself, which saves two system calls a wake-up.
    edges: Vec<OwnedFd>,
    /// What each runtime watches: the poller, and then the edges.
    runtimes: Mutex<Vec<(Id, Vec<AsyncFd<OwnedFd>>)>>,
}

/// What has signalled.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(in crate::runtime) struct Signalled {
    pub(in crate::runtime) poller: bool,
    pub(in crate::runtime) edge: bool,
}

fn source_bit(index: usize) -> u64 {
    1 << (index % 64)
}

impl Registration {
    /// `edges` are those of the `sources` that [signal each arrival](crate::link::Link::signals_each_arrival).
    pub(in crate::runtime) fn new(sources: &[RawFd], edges: &[RawFd]) -> io::Result<Self> {
        let (poller, call_now, call_later) = (Poller::new()?, EventFd::new()?, TimerFd::new()?);
        let sources: Vec<_> = sources.iter().copied().filter(|fd| !edges.contains(fd)).collect();
        let edges = edges.iter().map(|&fd| duplicate(fd)).collect::<io::Result<_>>()?;
        [call_now.fd(), call_later.fd()].into_iter().try_for_each(|fd| poller.add(fd, 0, Trigger::EachSignal))?;
        sources.iter().enumerate().try_for_each(|(at, &fd)| poller.add(fd, source_bit(at), Trigger::Once))?;
        Ok(Self {
            call_now,
            call_later,
            poller,
            sources,
            spent_sources: AtomicU64::new(0),
            edges,
            runtimes: Mutex::default(),
        })
    }

    pub(in crate::runtime) fn has_joined(&self, runtime: Id) -> bool {
        self.runtimes.lock().iter().any(|(id, _)| *id == runtime)
    }

    /// Has the current runtime, which is this one, watch the descriptors.
    pub(in crate::runtime) fn join(&self, runtime: Id) -> io::Result<()> {
        let all = [self.poller.as_fd()].into_iter().chain(self.edges.iter().map(AsFd::as_fd));
        let watched = all.map(|fd| register_with_tokio(fd.try_clone_to_owned()?)).collect::<io::Result<_>>()?;
        let mut runtimes = self.runtimes.lock();
        if runtimes.iter().all(|(id, _)| *id != runtime) {
            runtimes.push((runtime, watched));
        }
        Ok(())
    }

    /// Lets every source signal again. Returns whether it could.
    pub(in crate::runtime) fn renew(&self) -> bool {
        // A call for the tasks follows each addition to the set, so a bit that this misses is not lost.
        if self.spent_sources.load(Ordering::Relaxed) == 0 {
            return true;
        }
        let spent = self.spent_sources.swap(0, Ordering::Relaxed);
        let mut spent_ones = self.sources.iter().enumerate().filter(|&(at, _)| spent & source_bit(at) != 0);
        let renewed = spent_ones.all(|(at, &fd)| self.poller.change(fd, source_bit(at), Trigger::Once).is_ok());
        if !renewed {
            self.spent_sources.fetch_or(spent, Ordering::Relaxed);
        }
        renewed
    }

    /// Has a runtime call `waker` at the next signal, and returns what has signalled since the last call. That is nothing
    /// once the runtime is gone.
    pub(in crate::runtime) fn listen(&self, runtime: Id, waker: &Waker) -> Signalled {
        let (mut runtimes, mut signalled) = (self.runtimes.lock(), Signalled::default());
        let Some(at) = runtimes.iter().position(|(id, _)| *id == runtime) else { return signalled };
        let is_alive = runtimes[at].1.iter().enumerate().all(|(index, watched)| {
            take_signals(watched, waker, if index == 0 { &mut signalled.poller } else { &mut signalled.edge })
        });
        let gone = (!is_alive).then(|| runtimes.swap_remove(at));
        drop((runtimes, gone));
        if is_alive && signalled.poller {
            self.poller.take_ready(|ready| _ = self.spent_sources.fetch_or(ready.key, Ordering::Relaxed));
        }
        if is_alive { signalled } else { Signalled::default() }
    }

    pub(in crate::runtime) fn leave_runtimes(&self) {
        let runtimes = std::mem::take(&mut *self.runtimes.lock());
        drop(runtimes);
    }
}

/// Sets `has_signalled` if the descriptor has, and leaves `waker` with its runtime. Returns false if that is gone.
fn take_signals(watched: &AsyncFd<OwnedFd>, waker: &Waker, has_signalled: &mut bool) -> bool {
    let until_quiet = poll_fn(|cx| {
        while let Ok(mut ready) = ready!(watched.poll_read_ready(cx)) {
            ready.clear_ready();
            *has_signalled = true;
        }
        Poll::Ready(())
    });
    pin!(tokio::task::unconstrained(until_quiet)).poll(&mut Context::from_waker(waker)).is_pending()
}
