//! The ways in which a thread gets its next event. The loops are compiled once for each.

use std::collections::VecDeque;

use anyhow::{Context, Result, anyhow, bail};
use fabricci::{Endpoint, Event, OwnedEvent};
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::plan::Wait;

/// What a connection is for. With its thread, it makes the context on both sides, and starts the connect payload.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Measured,
    Idle,
    /// One of those that `connect-rate` opens and closes.
    Passing,
}

impl Role {
    pub fn context(self, thread: usize) -> u64 {
        (self as u64) << 32 | thread as u64
    }

    pub fn is_in(self, context: u64) -> bool {
        context >> 32 == self as u64
    }
}

pub fn context_in(payload: &[u8]) -> Option<u64> {
    payload.first_chunk().copied().map(u64::from_le_bytes)
}

pub trait Events: Copy {
    fn next<R>(self, f: impl FnOnce(Event<'_>) -> R) -> R;
}

#[derive(Clone, Copy)]
pub struct Spinning<'a>(pub &'a Endpoint);

#[derive(Clone, Copy)]
pub struct Sleeping<'a>(pub &'a Endpoint);

/// One thread's part of the events of a shared endpoint.
#[derive(Clone, Copy)]
pub struct Sorted<'a>(pub &'a Sorter<'a>, pub usize);

impl Events for Spinning<'_> {
    #[inline(always)]
    fn next<R>(self, f: impl FnOnce(Event<'_>) -> R) -> R {
        self.0.poll(f)
    }
}

impl Events for Sleeping<'_> {
    #[inline(always)]
    fn next<R>(self, f: impl FnOnce(Event<'_>) -> R) -> R {
        self.0.with_event(f)
    }
}

impl Events for Sorted<'_> {
    fn next<R>(self, f: impl FnOnce(Event<'_>) -> R) -> R {
        self.0.take(self.1).lend(f)
    }
}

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

    fn take(&self, thread: usize) -> OwnedEvent {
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
    Some(context as u32 as usize)
}

/// Deals with an event that a loop does not wait for: most are harmless, and the rest end the run.
#[cold]
pub fn aside(event: Event<'_>) -> Result<()> {
    match event {
        Event::Send { result, .. } => result.context("an operation failed"),
        Event::Connect { result, .. } => result.map(drop).context("a connect failed"),
        Event::Accept { context, result, .. } if !Role::Passing.is_in(context) => {
            result.map(drop).context("an accept failed")
        }
        Event::Disconnected { connection, reason, .. } if !Role::Passing.is_in(connection.context()) => bail!(reason),
        Event::Recv { data, .. } => bail!("an unexpected message of {} bytes arrived", data.len()),
        Event::DeviceFailed { error, .. } => bail!(error),
        Event::Wake { .. } => Err(anyhow!("the run was stopped")),
        _ => Ok(()),
    }
}

/// Waits for a message, and gives it to `f`.
#[inline(always)]
pub fn receive(events: impl Events, mut f: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
    loop {
        let arrived = events.next(
            #[inline(always)]
            |event| match event {
                Event::Recv { data, .. } => f(data).map(|()| true),
                Event::Send { result: Ok(()), .. } => Ok(false),
                other => aside(other).map(|()| false),
            },
        )?;
        if arrived {
            return Ok(());
        }
    }
}
