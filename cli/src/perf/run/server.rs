//! A server thread: it accepts its client thread's connections, and plays the passive part of each pass.

use std::ops::Range;

use anyhow::{Context, Result};
use fabricci::{Connection, Event, Window};

use super::events::{EventSource, Input, ignore_if_harmless, receive, receive_each, take_each};
use super::memory::{self, Buffers};
use super::payload::Payload;
use super::purpose::{Purpose, context_in, index_in};
use super::team::{Member, Work};
use crate::perf::plan::Test;

pub struct Server;

impl Work for Server {
    type Output = ();

    fn run(&self, member: &Member<'_>, events: impl EventSource) -> Result<()> {
        let Member { plan, endpoint, thread, .. } = *member;
        let connection = &accept(events, thread)?;
        let passes = ServerPasses { member, connection, events };
        let payload = |size| Payload::new(size, plan.verify, thread);
        match plan.test {
            // The echo reads the payload, and the client checks what comes back.
            Test::SendLat => passes.answer(|number, connection, data| Ok(connection.send(data, number)?)),
            Test::SendRate | Test::SendBw if plan.active > 1 => passes.read_rotation(payload(plan.size)),
            Test::SendRate | Test::SendBw => {
                let mut payload = payload(plan.size);
                passes.answer(|number, _, data| payload.read(number, data))
            }
            Test::ConnectRate => {
                let mut tail = payload(plan.size - size_of::<u64>());
                passes.run(|numbers| take_each(events, numbers, |_, input| accept_short_lived(input, &mut tail)))
            }
            Test::WriteLat | Test::WriteBw | Test::ReadLat | Test::ReadBw => {
                let mut buffers = Buffers::new(endpoint, plan, plan.server_buffers(), thread)?;
                if plan.verify && !plan.test.is_write() {
                    (0..plan.server_buffers()).try_for_each(|buffer| buffers.fill(buffer))?;
                }
                let window = memory::window(plan, buffers.region(), connection)?;
                let handle = window.as_ref().map_or(buffers.region().handle(), Window::handle);
                connection.send_silent(&handle.to_bytes(), 0)?;
                if plan.verify && plan.test.is_write() {
                    return passes.answer(|number, _, _| {
                        buffers.check(number, number)?;
                        passes.send_empty()
                    });
                }
                // The wait to synchronize makes the progress that serves the client's RMA.
                passes.run(|_| Ok(()))
            }
        }
    }
}

/// Accepts connections until the last one, which is the measured one with index 0, and returns it.
fn accept(events: impl EventSource, thread: usize) -> Result<Connection> {
    let mut last = None;
    take_each(events, 0..1, |_, input| match input {
        Input::Other(Event::ConnectRequest(request)) => {
            if let Some(context) = context_in(request.payload()) {
                request.accept(context);
            }
            Ok(false)
        }
        Input::Other(Event::Accept { context, result: Ok(connection), .. })
            if context == Purpose::Measured.context(thread, 0) =>
        {
            last = Some(connection);
            Ok(true)
        }
        other => ignore_if_harmless(other),
    })?;
    last.context("no connection was accepted")
}

/// Says whether `input` was a request of `connect-rate`.
fn accept_short_lived(input: Input<'_>, tail: &mut Payload) -> Result<bool> {
    let Input::Other(Event::ConnectRequest(request)) = input else { return ignore_if_harmless(input) };
    let Some(context) = context_in(request.payload()).filter(|&context| Purpose::ShortLived.is_in(context)) else {
        return Ok(false);
    };
    tail.read(0, &request.payload()[size_of::<u64>()..])?;
    request.accept(context);
    Ok(true)
}

struct ServerPasses<'a, E> {
    member: &'a Member<'a>,
    connection: &'a Connection,
    events: E,
}

impl<E: EventSource> ServerPasses<'_, E> {
    /// Calls `pass` with the numbers of each pass's operations. Both sides count operations, so the message that
    /// follows a pass is known to be the client's request to synchronize.
    fn run(&self, mut pass: impl FnMut(Range<u64>) -> Result<()>) -> Result<()> {
        self.each_pass(|numbers| {
            pass(numbers)?;
            receive(self.events).map(drop)
        })
    }

    /// Gives each operation's message to `f`, with its number.
    fn answer(&self, mut f: impl FnMut(u64, &Connection, &[u8]) -> Result<()>) -> Result<()> {
        self.run(|numbers| {
            receive_each(
                self.events,
                numbers,
                #[inline(always)]
                |number, connection, data| f(number, connection, data),
            )
        })
    }

    /// Reads messages that rotate over the connections. Only those of one connection come in order, so the request
    /// to synchronize may overtake the end of a pass. It is the message that follows connection 0's last operation.
    fn read_rotation(&self, mut payload: Payload) -> Result<()> {
        let active = self.member.plan.active;
        let mut next_numbers: Vec<u64> = (0..active).collect();
        self.each_pass(|Range { start, end }| {
            receive_each(
                self.events,
                start..end + 1,
                #[inline(always)]
                |_, connection, data| {
                    let index = index_in(connection.context());
                    let number = next_numbers.get_mut(index).context("a message came on an unknown connection")?;
                    if index != 0 || *number < end {
                        payload.read(*number, data)?;
                        *number += active;
                    }
                    Ok(())
                },
            )
        })
    }

    /// Synchronizes before and after each `pass`, which must also receive the client's request that follows the pass.
    fn each_pass(&self, mut pass: impl FnMut(Range<u64>) -> Result<()>) -> Result<()> {
        receive(self.events)?;
        self.synchronize()?;
        let mut first = 0;
        for count in self.member.plan.passes() {
            pass(first..first + count)?;
            self.synchronize()?;
            first += count;
        }
        Ok(())
    }

    /// Answers the client's request to synchronize, once all server threads have received theirs.
    fn synchronize(&self) -> Result<()> {
        self.member.barrier()?;
        self.send_empty()
    }

    fn send_empty(&self) -> Result<()> {
        Ok(self.connection.send_silent(&[], 0)?)
    }
}
