//! The ways in which a thread gets its events. The loops are compiled once for each.

use std::ops::Range;

use anyhow::{Context, Result, anyhow, bail};
use fabricci::{Connection, Endpoint, Error, Event, OwnedEvent};
use tokio::runtime::Runtime;

use super::dispatcher::Dispatcher;
use super::purpose::Purpose;

/// An event of either form, as a loop sees it. Inlining leaves just one match, on the library's own type.
pub enum Input<'a> {
    Message(&'a Connection, &'a [u8]),
    /// A `Send` event that tells of success.
    Sent(&'a Connection),
    Other(Event<'a>),
}

/// An event loop without its waiting, so that both a thread and a task can run it.
pub trait EventLoop {
    /// Does all that needs no event. Says `false` if the loop has ended.
    fn proceed(&mut self) -> Result<bool>;

    /// Takes an event, and says whether to call `proceed` now.
    fn take(&mut self, input: Input<'_>) -> Result<bool>;
}

pub trait EventSource: Copy {
    /// Runs `body` to its end.
    fn run(self, body: impl EventLoop) -> Result<()>;
}

/// Lent events from `poll`.
#[derive(Clone, Copy)]
pub struct LentSpinning<'a>(pub &'a Endpoint);

/// Lent events from `with_event`.
#[derive(Clone, Copy)]
pub struct LentSleeping<'a>(pub &'a Endpoint);

/// Owned events from `get_event`.
#[derive(Clone, Copy)]
pub struct OwnedSpinning<'a>(pub &'a Endpoint);

/// Owned events from `wait_event`.
#[derive(Clone, Copy)]
pub struct OwnedSleeping<'a>(pub &'a Endpoint);

/// Owned events from `next_event`, awaited by the main task of the thread's own runtime.
#[derive(Clone, Copy)]
pub struct Awaited<'a>(pub &'a Endpoint, pub &'a Runtime);

/// One thread's part of the events of a shared endpoint.
#[derive(Clone, Copy)]
pub struct Dispatched<'a>(pub &'a Dispatcher<'a>, pub usize);

/// A way to get events that blocks the thread.
trait Blocking: Copy {
    /// Waits for one event, and gives it to `body`.
    fn deliver(self, body: &mut impl EventLoop) -> Result<bool>;
}

impl<B: Blocking> EventSource for B {
    #[inline(never)]
    fn run(self, mut body: impl EventLoop) -> Result<()> {
        while body.proceed()? {
            while !self.deliver(&mut body)? {}
        }
        Ok(())
    }
}

impl EventSource for Awaited<'_> {
    fn run(self, mut body: impl EventLoop) -> Result<()> {
        let Self(endpoint, runtime) = self;
        runtime.block_on(async move {
            while body.proceed()? {
                while !give_owned(endpoint.next_event().await, &mut body)? {}
            }
            Ok(())
        })
    }
}

impl Blocking for LentSpinning<'_> {
    #[inline(always)]
    fn deliver(self, body: &mut impl EventLoop) -> Result<bool> {
        self.0.poll(
            #[inline(always)]
            |event| give_lent(event, body),
        )
    }
}

impl Blocking for LentSleeping<'_> {
    #[inline(always)]
    fn deliver(self, body: &mut impl EventLoop) -> Result<bool> {
        self.0.with_event(
            #[inline(always)]
            |event| give_lent(event, body),
        )
    }
}

impl Blocking for OwnedSpinning<'_> {
    #[inline(always)]
    fn deliver(self, body: &mut impl EventLoop) -> Result<bool> {
        match self.0.get_event() {
            Some(event) => give_owned(event, body),
            None => Ok(false),
        }
    }
}

impl Blocking for OwnedSleeping<'_> {
    #[inline(always)]
    fn deliver(self, body: &mut impl EventLoop) -> Result<bool> {
        give_owned(self.0.wait_event(), body)
    }
}

impl Blocking for Dispatched<'_> {
    fn deliver(self, body: &mut impl EventLoop) -> Result<bool> {
        give_owned(self.0.take(self.1), body)
    }
}

#[inline(always)]
fn give_lent(event: Event<'_>, body: &mut impl EventLoop) -> Result<bool> {
    match event {
        Event::Recv { connection, data, .. } => body.take(Input::Message(connection, data)),
        Event::Send { connection, result, .. } => match result {
            Ok(()) => body.take(Input::Sent(connection)),
            Err(error) => Err(failed(error)),
        },
        other => body.take(Input::Other(other)),
    }
}

#[inline(always)]
fn give_owned(event: OwnedEvent, body: &mut impl EventLoop) -> Result<bool> {
    match event {
        OwnedEvent::Recv { connection, data, .. } => body.take(Input::Message(&connection, &data)),
        OwnedEvent::Send { connection, result, .. } => match result {
            Ok(()) => body.take(Input::Sent(&connection)),
            Err(error) => Err(failed(error)),
        },
        other => other.lend(|event| body.take(Input::Other(event))),
    }
}

#[cold]
fn failed(error: Error) -> anyhow::Error {
    anyhow!(error).context("an operation failed")
}

/// Handles an event that a loop does not wait for. Returns `false` if it is harmless, and otherwise an error.
#[inline(always)]
pub fn ignore_if_harmless(input: Input<'_>) -> Result<bool> {
    match input {
        Input::Sent(_) => Ok(false),
        Input::Message(_, data) => Err(unexpected(data)),
        Input::Other(event) => check_harmless(event).map(|()| false),
    }
}

#[cold]
fn unexpected(data: &[u8]) -> anyhow::Error {
    anyhow!("an unexpected message of {} bytes arrived", data.len())
}

#[cold]
fn check_harmless(event: Event<'_>) -> Result<()> {
    match event {
        Event::Connect { result, .. } => result.map(drop).context("a connect failed"),
        Event::Accept { context, result, .. } if !Purpose::ShortLived.is_in(context) => {
            result.map(drop).context("an accept failed")
        }
        Event::Disconnected { connection, reason, .. } if !Purpose::ShortLived.is_in(connection.context()) => {
            bail!(reason)
        }
        Event::DeviceFailed { error, .. } => bail!(error),
        Event::Wake { .. } => Err(anyhow!("the run was stopped")),
        _ => Ok(()),
    }
}

/// Gives events to `take` until it has said `true` for each of `numbers`.
pub fn take_each(
    events: impl EventSource,
    numbers: Range<u64>,
    take: impl FnMut(u64, Input<'_>) -> Result<bool>,
) -> Result<()> {
    events.run(Counting { numbers, take })
}

struct Counting<F> {
    numbers: Range<u64>,
    take: F,
}

impl<F: FnMut(u64, Input<'_>) -> Result<bool>> EventLoop for Counting<F> {
    #[inline(always)]
    fn proceed(&mut self) -> Result<bool> {
        Ok(self.numbers.start < self.numbers.end)
    }

    #[inline(always)]
    fn take(&mut self, input: Input<'_>) -> Result<bool> {
        let counts = (self.take)(self.numbers.start, input)?;
        self.numbers.start += u64::from(counts);
        Ok(counts)
    }
}

/// Waits for a message for each of `numbers`, and gives it to `f`.
pub fn receive_each(
    events: impl EventSource,
    numbers: Range<u64>,
    mut f: impl FnMut(u64, &Connection, &[u8]) -> Result<()>,
) -> Result<()> {
    take_each(
        events,
        numbers,
        #[inline(always)]
        move |number, input| match input {
            Input::Message(connection, data) => f(number, connection, data).map(|()| true),
            other => ignore_if_harmless(other),
        },
    )
}

/// Waits for one message, and gives its bytes.
pub fn receive(events: impl EventSource) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    receive_each(events, 0..1, |_, _, data| {
        bytes.extend(data);
        Ok(())
    })?;
    Ok(bytes)
}
