//! Shares out the events of an endpoint that several threads use.

use std::collections::VecDeque;

use fabricci::{Endpoint, OwnedEvent};
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::plan::Wait;
use super::role::{context_in, thread_in};

/// Hands each event of a shared endpoint to the thread that owns its connection. One waiting thread at a time
/// takes events, which keeps them in order.
pub struct Sorter<'a> {
    endpoint: &'a Endpoint,
    wait: Wait,
    trays: Mutex<Trays>,
    changed: Condvar,
}

struct Trays {
    of_thread: Vec<VecDeque<OwnedEvent>>,
    someone_takes: bool,
}

impl<'a> Sorter<'a> {
    pub fn new(endpoint: &'a Endpoint, wait: Wait, threads: usize) -> Self {
        let trays = Trays { of_thread: (0..threads).map(|_| VecDeque::new()).collect(), someone_takes: false };
        Self { endpoint, wait, trays: Mutex::new(trays), changed: Condvar::new() }
    }

    pub fn take(&self, thread: usize) -> OwnedEvent {
        let mut trays = self.trays.lock();
        loop {
            if let Some(event) = trays.of_thread[thread].pop_front() {
                return event;
            }
            let event = match self.wait {
                Wait::Spin => self.endpoint.get_event(),
                Wait::Sleep if trays.someone_takes => {
                    self.changed.wait(&mut trays);
                    continue;
                }
                Wait::Sleep => {
                    trays.someone_takes = true;
                    let event = MutexGuard::unlocked(&mut trays, || self.endpoint.wait_event());
                    trays.someone_takes = false;
                    self.changed.notify_all();
                    Some(event)
                }
            };
            let Some(event) = event else {
                MutexGuard::unlocked(&mut trays, std::thread::yield_now);
                continue;
            };
            let owner = owner(&event).filter(|&owner| owner < trays.of_thread.len()).unwrap_or(thread);
            trays.of_thread[owner].push_back(event);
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
