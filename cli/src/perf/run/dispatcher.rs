//! Dispatches the events of an endpoint that several threads use.

use std::collections::VecDeque;

use fabricci::{Endpoint, OwnedEvent};
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::purpose::{context_in, thread_in};
use crate::perf::plan::Wait;

/// Hands each event of a shared endpoint to the thread that owns its connection. One waiting thread at a time
/// takes events, which keeps them in order.
pub struct Dispatcher<'a> {
    endpoint: &'a Endpoint,
    wait: Wait,
    queues: Mutex<Queues>,
    changed: Condvar,
}

struct Queues {
    of_thread: Vec<VecDeque<OwnedEvent>>,
    /// Whether a thread is in `wait_event`. The others then wait on `changed`.
    has_sleeper: bool,
}

impl<'a> Dispatcher<'a> {
    pub fn new(endpoint: &'a Endpoint, wait: Wait, threads: usize) -> Self {
        let queues = Queues { of_thread: (0..threads).map(|_| VecDeque::new()).collect(), has_sleeper: false };
        Self { endpoint, wait, queues: Mutex::new(queues), changed: Condvar::new() }
    }

    pub fn take(&self, thread: usize) -> OwnedEvent {
        let mut queues = self.queues.lock();
        loop {
            if let Some(event) = queues.of_thread[thread].pop_front() {
                return event;
            }
            let event = match self.wait {
                Wait::Spin => self.endpoint.get_event(),
                Wait::Sleep if queues.has_sleeper => {
                    self.changed.wait(&mut queues);
                    continue;
                }
                Wait::Sleep => {
                    queues.has_sleeper = true;
                    let event = MutexGuard::unlocked(&mut queues, || self.endpoint.wait_event());
                    queues.has_sleeper = false;
                    self.changed.notify_all();
                    Some(event)
                }
            };
            let Some(event) = event else {
                MutexGuard::unlocked(&mut queues, std::thread::yield_now);
                continue;
            };
            let owner = owner(&event).filter(|&owner| owner < queues.of_thread.len()).unwrap_or(thread);
            queues.of_thread[owner].push_back(event);
        }
    }
}

fn owner(event: &OwnedEvent) -> Option<usize> {
    let context = match event {
        OwnedEvent::ConnectRequest(request) => context_in(request.payload())?,
        OwnedEvent::Connect { context, .. } | OwnedEvent::Accept { context, .. } | OwnedEvent::Wake { context, .. } => {
            *context
        }
        other => other.connection()?.context(),
    };
    Some(thread_in(context))
}
