//! What an asyncio loop watches for one endpoint: the library's progress, and the tasks that have been woken.

use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::sync::{Arc, Mutex, Weak};
use std::task::{Wake, Waker};

use pyo3::prelude::*;
use rustix::event::{EventfdFlags, eventfd};

use crate::errors::{exception, unavailable};
use crate::fork::Process;
use crate::threads::lock;

/// Makes progress for an asyncio loop. It does not keep the endpoint open, so the loop may hold it.
#[pyclass(frozen, module = "fabricci._native")]
pub struct Driver {
    progress: fabricci::Driver,
    wakeups: Arc<Wakeups>,
    process: Process,
}

/// Tells the loop of its woken tasks, from any thread and without the GIL.
pub struct Wakeups {
    eventfd: OwnedFd,
    state: Mutex<WakeupState>,
}

#[derive(Default)]
struct WakeupState {
    woken: Vec<u64>,
    is_closed: bool,
    is_readable: bool,
    /// The loop is in `Driver::run`, and so needs no signal.
    is_running: bool,
}

impl Wakeups {
    fn announce(&self, change: impl FnOnce(&mut WakeupState)) {
        let mut state = lock(&self.state);
        change(&mut state);
        if !state.is_running && !std::mem::replace(&mut state.is_readable, true) {
            let _ = rustix::io::write(&self.eventfd, &1_u64.to_ne_bytes());
        }
    }

    pub fn announce_close(&self) {
        self.announce(|state| state.is_closed = true);
    }
}

/// Wakes the task that the loop knows by this number.
struct TaskWaker(Weak<Wakeups>, u64);

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        if let Some(wakeups) = self.0.upgrade() {
            wakeups.announce(|state| state.woken.push(self.1));
        }
    }
}

impl Driver {
    pub fn new(endpoint: &fabricci::Endpoint) -> PyResult<Self> {
        let eventfd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(|error| unavailable(format!("cannot open an endpoint: {error}")))?;
        let wakeups = Arc::new(Wakeups { eventfd, state: Mutex::default() });
        Ok(Self { progress: endpoint.driver(), wakeups, process: Process::current() })
    }

    pub fn wakeups(&self) -> Weak<Wakeups> {
        Arc::downgrade(&self.wakeups)
    }

    pub fn waker(&self, sleeper: u64) -> Waker {
        Arc::new(TaskWaker(self.wakeups(), sleeper)).into()
    }
}

#[pymethods]
impl Driver {
    /// Call `run` whenever either descriptor is readable.
    fn descriptors(&self) -> [RawFd; 2] {
        [self.progress.as_fd().as_raw_fd(), self.wakeups.eventfd.as_raw_fd()]
    }

    /// Makes progress, and gives the numbers of the tasks to wake. It raises `Closed` once the endpoint is closed.
    fn run(&self) -> PyResult<Vec<u64>> {
        self.process.check().map_err(exception)?;
        lock(&self.wakeups.state).is_running = true;
        self.progress.run();
        let mut state = lock(&self.wakeups.state);
        state.is_running = false;
        if std::mem::take(&mut state.is_readable) {
            let _ = rustix::io::read(&self.wakeups.eventfd, &mut [0; 8]);
        }
        let woken = (!state.is_closed).then(|| std::mem::take(&mut state.woken));
        drop(state);
        woken.ok_or_else(|| exception(fabricci::Error::Closed))
    }

    /// Whether `run` has a task to wake.
    fn has_woken(&self) -> bool {
        self.process.check().is_ok() && !lock(&self.wakeups.state).woken.is_empty()
    }
}
