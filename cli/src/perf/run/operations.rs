//! The operation that each test repeats: how the client starts one, and which event ends it.

use anyhow::Result;
use fabricci::{Attribute, Connection, Endpoint, Event, RemoteHandle};

use super::events::{Input, ignore_if_harmless};
use super::memory::{Buffers, Pages};
use super::payload::Payload;
use super::purpose::Purpose;
use super::route::Route;
use crate::perf::plan::Plan;

/// One kind of operation. Both sides number operations from 0, across the passes.
pub trait Operation {
    /// Starts one, or says `false` if the connection is full.
    fn start(&mut self, number: u64) -> Result<bool>;

    /// Takes an event, and says whether it completes an operation. `done` have completed before it.
    fn take(&mut self, done: u64, input: Input<'_>) -> Result<bool>;
}

#[inline(always)]
fn send(route: &mut impl Route, payload: &mut Payload, number: u64) -> Result<bool> {
    route.offer(
        #[inline(always)]
        |connection| connection.send(payload.bytes(number), number),
    )
}

#[inline(always)]
fn is_sent(route: &mut impl Route, input: Input<'_>) -> Result<bool> {
    match input {
        Input::Sent(connection) => route.finished(connection).map(|()| true),
        other => ignore_if_harmless(other),
    }
}

/// A message, until its `Send` event.
pub struct Sending<R> {
    pub route: R,
    pub payload: Payload,
}

impl<R: Route> Operation for Sending<R> {
    #[inline(always)]
    fn start(&mut self, number: u64) -> Result<bool> {
        send(&mut self.route, &mut self.payload, number)
    }

    #[inline(always)]
    fn take(&mut self, _: u64, input: Input<'_>) -> Result<bool> {
        is_sent(&mut self.route, input)
    }
}

/// A long message, which `send_bytes` does not copy, until its `Send` event.
pub struct SendingBytes<R>(pub Sending<R>);

impl<R: Route> Operation for SendingBytes<R> {
    fn start(&mut self, number: u64) -> Result<bool> {
        let Sending { route, payload } = &mut self.0;
        route.offer(|connection| connection.send_bytes(payload.shared(number), number))
    }

    fn take(&mut self, done: u64, input: Input<'_>) -> Result<bool> {
        self.0.take(done, input)
    }
}

/// A message, until its echo.
pub struct RoundTrip<R> {
    pub route: R,
    pub payload: Payload,
}

impl<R: Route> Operation for RoundTrip<R> {
    #[inline(always)]
    fn start(&mut self, number: u64) -> Result<bool> {
        send(&mut self.route, &mut self.payload, number)
    }

    #[inline(always)]
    fn take(&mut self, done: u64, input: Input<'_>) -> Result<bool> {
        match input {
            Input::Message(connection, data) => {
                self.route.finished(connection)?;
                self.payload.read(done, data).map(|()| true)
            }
            other => ignore_if_harmless(other),
        }
    }
}

/// An RMA, until its `Send` event.
pub struct Transfer<'a, R> {
    pub route: R,
    pub plan: &'a Plan,
    pub buffers: Buffers,
    pub pages: Pages,
    pub remote: RemoteHandle,
}

impl<R: Route> Operation for Transfer<'_, R> {
    #[inline(always)]
    fn start(&mut self, number: u64) -> Result<bool> {
        let (rma, is_write) =
            (self.pages.rma(self.plan, self.buffers.region(), self.remote), self.plan.test.is_write());
        self.route
            .offer(|connection| if is_write { connection.write(rma, number) } else { connection.read(rma, number) })
    }

    #[inline(always)]
    fn take(&mut self, _: u64, input: Input<'_>) -> Result<bool> {
        is_sent(&mut self.route, input)
    }
}

/// An RMA, until its bytes are checked. The server checks a write on its completion message, and answers.
///
/// It takes one connection, since buffers are reused in the order in which their operations started.
pub struct VerifiedTransfer<'a>(pub Transfer<'a, &'a Connection>);

impl Operation for VerifiedTransfer<'_> {
    fn start(&mut self, number: u64) -> Result<bool> {
        let Transfer { mut route, plan, ref mut buffers, ref pages, remote } = self.0;
        if plan.test.is_write() {
            buffers.fill(number)?;
        }
        let rma = pages
            .rma(plan, buffers.region(), remote)
            .local_offset(buffers.offset(number))
            .remote_offset(number % plan.server_buffers() * plan.bytes() as u64);
        route.offer(|connection| {
            if plan.test.is_write() {
                connection.write(rma.message(b"?"), number)
            } else {
                connection.read(rma, number)
            }
        })
    }

    fn take(&mut self, done: u64, input: Input<'_>) -> Result<bool> {
        let Transfer { plan, ref mut buffers, .. } = self.0;
        match input {
            Input::Message(..) if plan.test.is_write() => Ok(true),
            Input::Sent(_) if !plan.test.is_write() => buffers.check(done, done % plan.server_buffers()).map(|()| true),
            other => ignore_if_harmless(other),
        }
    }
}

/// A connect, until its `Connect` event.
pub struct Connecting<'a> {
    pub endpoint: &'a Endpoint,
    pub uri: &'a str,
    pub attribute: Attribute,
    pub purpose: Purpose,
    pub thread: usize,
    /// Its first eight bytes are left for the context.
    pub payload: Vec<u8>,
    /// The measured connections, in the order in which they opened.
    pub measured: Vec<Connection>,
}

impl Operation for Connecting<'_> {
    fn start(&mut self, number: u64) -> Result<bool> {
        let context = self.purpose.context(self.thread, if self.purpose == Purpose::Measured { number } else { 0 });
        self.payload[..size_of::<u64>()].copy_from_slice(&context.to_le_bytes());
        self.endpoint.connect(self.uri, &self.payload, self.attribute, context, None)?;
        Ok(true)
    }

    fn take(&mut self, _: u64, input: Input<'_>) -> Result<bool> {
        let Input::Other(Event::Connect { result: Ok(connection), .. }) = input else {
            return ignore_if_harmless(input);
        };
        match self.purpose {
            Purpose::Measured => self.measured.push(connection),
            Purpose::Idle => {}
            Purpose::ShortLived => connection.disconnect(),
        }
        Ok(true)
    }
}
