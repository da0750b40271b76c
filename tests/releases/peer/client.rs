//! The client's books: every event must be one that it expects, in its connection's order.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use fabricci::{Attribute, Connection, DisconnectReason, Error, Event, Result};

use super::Side;
use crate::support::pattern;

pub struct Client<'a> {
    pub side: &'a Side,
    server: &'a str,
    expected: HashMap<Connection, Expected>,
    /// The number of events in `expected`.
    pending: usize,
    last_context: u64,
}

#[derive(Default)]
struct Expected {
    /// The context and the result of each `Send` event.
    outcomes: VecDeque<(u64, Result<()>)>,
    messages: VecDeque<Vec<u8>>,
    close: bool,
}

impl<'a> Client<'a> {
    pub fn new(side: &'a Side, server: &'a str) -> Self {
        Self { side, server, expected: HashMap::new(), pending: 0, last_context: 0 }
    }

    /// Connects with a payload of the purpose and `extra` more bytes.
    pub fn try_connect(&mut self, purpose: u8, extra: usize, attribute: Attribute) -> Result<Connection> {
        let payload = [vec![purpose], pattern(0, extra)].concat();
        self.side.endpoint.connect(self.server, &payload, attribute, 7, None)?;
        loop {
            let outcome = self.side.next(|event| match event {
                Event::Connect { context: 7, result, .. } => Some(result),
                other => {
                    self.check(other);
                    None
                }
            });
            if let Some(outcome) = outcome {
                return outcome;
            }
        }
    }

    pub fn connect(&mut self, purpose: u8) -> Connection {
        self.try_connect(purpose, 0, Attribute::ReliableOrdered).unwrap()
    }

    fn expect(&mut self, connection: &Connection) -> &mut Expected {
        self.pending += 1;
        self.expected.entry(connection.clone()).or_default()
    }

    pub fn expect_message(&mut self, connection: &Connection, data: Vec<u8>) {
        self.expect(connection).messages.push_back(data);
    }

    pub fn expect_close(&mut self, connection: &Connection) {
        self.expect(connection).close = true;
    }

    /// Starts an operation with a new context, and expects its `Send` event. Says `false` if there is no room.
    pub fn try_start(&mut self, on: &Connection, outcome: Result<()>, start: impl FnOnce(u64) -> Result<()>) -> bool {
        let context = self.last_context + 1;
        match start(context) {
            Err(Error::Full) => return false,
            started => started.unwrap(),
        }
        self.last_context = context;
        self.expect(on).outcomes.push_back((context, outcome));
        true
    }

    /// Sends `len` new bytes, and expects them back. Says `false` if there is no room.
    pub fn try_echo(&mut self, connection: &Connection, len: usize) -> bool {
        let data = pattern(self.last_context, len);
        let sent = self.try_start(connection, Ok(()), |context| connection.send(&data, context));
        if sent {
            self.expect_message(connection, data);
        }
        sent
    }

    /// The same, but takes events until there is room.
    pub fn echo(&mut self, connection: &Connection, len: usize) {
        while !self.try_echo(connection, len) {
            while !self.take_event() {}
        }
    }

    /// Takes events until none is expected.
    pub fn settle(&mut self) {
        while self.pending > 0 {
            self.take_event();
        }
    }

    /// Takes events until none has come for `time`, and gives their number.
    pub fn take_until_quiet(&mut self, time: Duration) -> usize {
        let endpoint = &self.side.endpoint;
        std::iter::from_fn(|| endpoint.with_event_timeout(time, |event| self.check(event))).count()
    }

    /// Says whether the event was `Writable`.
    fn take_event(&mut self) -> bool {
        self.side.next(|event| self.check(event))
    }

    fn check(&mut self, event: Event<'_>) -> bool {
        match event {
            Event::Writable { .. } => return true,
            Event::Recv { connection, data, .. } => {
                let wanted = self.books(connection).messages.pop_front().expect("a message too many");
                assert!(data == wanted, "{} bytes came in place of {} others", data.len(), wanted.len());
            }
            Event::Send { connection, context, result, .. } => {
                assert_eq!(Some((context, result)), self.books(connection).outcomes.pop_front());
            }
            Event::Disconnected { connection, reason, .. } => {
                let expected = self.books(connection);
                assert!(expected.close && reason == DisconnectReason::Closed, "a connection ended: {reason}");
                assert_eq!(expected.messages.len(), 0, "the close overtook messages");
            }
            other => panic!("the client did not expect {other:?}"),
        }
        self.pending -= 1;
        false
    }

    fn books(&mut self, connection: &Connection) -> &mut Expected {
        self.expected.get_mut(connection).expect("an event came on a connection that expects none")
    }
}
