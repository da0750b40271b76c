//! A server thread: it accepts its client thread's connections, and plays the passive part of each pass.

use anyhow::Result;
use fabricci::{Connection, Event};

use super::events::{Events, Role, aside, context_in, receive};
use super::memory::Slots;
use super::payload::Payload;
use super::plan::Test;
use super::team::{Member, Work};

pub struct Responder;

impl Work for Responder {
    type Output = ();

    fn run(&self, member: &Member<'_>, events: impl Events) -> Result<()> {
        let Member { plan, endpoint, thread, .. } = *member;
        let connection = &accept(events)?;
        let passes = Passes { member, connection, events };
        let payload = |size| Payload::new(size, plan.verify, thread);
        match plan.test {
            // The echo reads the payload, and the client checks what comes back.
            Test::SendLat => passes.run(|number| receive(events, |data| Ok(connection.send(data, number)?))),
            Test::SendRate | Test::SendBw => {
                let mut payload = payload(plan.size);
                passes.run(|number| receive(events, |data| payload.read(number, data)))
            }
            Test::ConnectRate => {
                let mut tail = payload(plan.size - size_of::<u64>());
                passes.run(|_| accept_passing(events, &mut tail))
            }
            Test::WriteLat | Test::WriteBw | Test::ReadLat | Test::ReadBw => {
                let mut slots = Slots::new(endpoint, plan, plan.server_slots(), thread)?;
                if plan.verify && !plan.test.is_write() {
                    (0..plan.server_slots()).try_for_each(|slot| slots.fill(slot))?;
                }
                connection.send_silent(&slots.region().handle().to_bytes(), 0)?;
                if plan.verify && plan.test.is_write() {
                    return passes.run(|number| {
                        receive(events, |_| slots.check(number, number))?;
                        passes.signal()
                    });
                }
                // Waiting for the next meeting is what serves the client's RMA.
                (0..=plan.passes().count()).try_for_each(|_| passes.meet())
            }
        }
    }
}

/// Accepts the idle connections, and then the measured one.
fn accept(events: impl Events) -> Result<Connection> {
    loop {
        let connection = events.next(|event| match event {
            Event::ConnectRequest(request) => {
                if let Some(context) = context_in(request.payload()) {
                    request.accept(context);
                }
                Ok(None)
            }
            Event::Accept { context, result: Ok(connection), .. } if Role::Measured.is_in(context) => {
                Ok(Some(connection))
            }
            other => aside(other).map(|()| None),
        })?;
        if let Some(connection) = connection {
            return Ok(connection);
        }
    }
}

fn accept_passing(events: impl Events, tail: &mut Payload) -> Result<()> {
    let mut accepted = false;
    while !accepted {
        events.next(|event| {
            let Event::ConnectRequest(request) = event else { return aside(event) };
            if let Some(context) = context_in(request.payload()).filter(|&context| Role::Passing.is_in(context)) {
                tail.read(0, &request.payload()[size_of::<u64>()..])?;
                request.accept(context);
                accepted = true;
            }
            Ok(())
        })?;
    }
    Ok(())
}

struct Passes<'a, E> {
    member: &'a Member<'a>,
    connection: &'a Connection,
    events: E,
}

impl<E: Events> Passes<'_, E> {
    /// Calls `answer` with the number of each operation.
    #[inline(never)]
    fn run(&self, mut answer: impl FnMut(u64) -> Result<()>) -> Result<()> {
        let mut first = 0;
        for count in self.member.plan.passes() {
            self.meet()?;
            for number in first..first + count {
                answer(number)?;
            }
            first += count;
        }
        self.meet()
    }

    /// Both sides count operations, so the message that follows a pass is known to be the client's call to meet.
    #[inline(never)]
    fn meet(&self) -> Result<()> {
        receive(self.events, |_| Ok(()))?;
        self.member.barrier()?;
        self.signal()
    }

    fn signal(&self) -> Result<()> {
        Ok(self.connection.send_silent(&[], 0)?)
    }
}
