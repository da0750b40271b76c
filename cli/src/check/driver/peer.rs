//! A driver's connection to a responder, and the helpers that the checks share.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use fabricci::{Completion, Connection, Endpoint, Inbox, Message, OwnedEvent, RemoteHandle, Rma};

use crate::check::orders::{self, GREETING, Memory, Order, pattern};
use crate::common::greeting;

/// The context of an order's send.
const ORDER: u64 = u64::MAX;

/// A connection to a responder.
pub struct Peer<'a> {
    pub endpoint: &'a Endpoint,
    pub inbox: Inbox,
    uri: &'a str,
}

/// Memory that a responder has opened to RMA.
pub struct RemoteMemory {
    pub memory: Memory,
    pub handle: RemoteHandle,
    /// What the memory should hold, in the order that RMA sees.
    pub bytes: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    Write,
    Read,
}

/// Checks every byte, and names the first that is wrong.
pub fn compare(what: &str, found: &[u8], expected: &[u8]) -> Result<()> {
    ensure!(found.len() == expected.len(), "{what} has {} bytes, and not {}", found.len(), expected.len());
    if found == expected {
        return Ok(());
    }
    let mut wrong = (0..found.len()).filter(|&at| found[at] != expected[at]);
    let first = wrong.next().unwrap_or_default();
    bail!("{what} is wrong in {} of {} bytes, from byte {first}", 1 + wrong.count(), found.len())
}

impl Direction {
    pub fn name(self) -> &'static str {
        if self == Self::Write { "write" } else { "read" }
    }
}

impl<'a> Peer<'a> {
    pub fn connect(endpoint: &'a Endpoint, uri: &'a str) -> Result<Self> {
        Ok(Self { endpoint, inbox: greeting::connect(endpoint, uri, GREETING)?.inbox()?, uri })
    }

    /// A further connection to the same responder.
    pub fn another(&self) -> Result<Self> {
        Self::connect(self.endpoint, self.uri)
    }

    pub fn connection(&self) -> &Connection {
        self.inbox.connection()
    }

    pub fn tell(&self, order: &Order) -> Result<()> {
        Ok(self.connection().send_silent(&serde_json::to_vec(order)?, ORDER)?)
    }

    pub fn answer(&mut self) -> Result<Message> {
        orders::receive(&mut self.inbox)
    }

    pub fn try_answer(&mut self) -> Result<Option<Message>> {
        match self.inbox.try_recv() {
            Err(fabricci::Error::Empty) => Ok(None),
            Ok(Some(message)) => orders::unless_failure(message).map(Some),
            _ => self.answer().map(Some),
        }
    }

    pub fn ask(&mut self, order: &Order) -> Result<Message> {
        self.tell(order)?;
        self.answer()
    }

    pub fn ask_for_memory(&mut self, memory: Memory) -> Result<RemoteMemory> {
        let handle = RemoteHandle::from_bytes(&self.ask(&Order::Lend(memory))?)?;
        Ok(RemoteMemory { memory, handle, bytes: memory.in_rma_order(pattern(0)) })
    }

    pub fn start(&self, direction: Direction, rma: Rma<'_>, completion: Completion) -> fabricci::Result<()> {
        match direction {
            Direction::Write => self.connection().write(rma, completion),
            Direction::Read => self.connection().read(rma, completion),
        }
    }

    /// The next result of an operation on this connection, with its context.
    pub fn completion(&self) -> Result<(u64, fabricci::Result<()>)> {
        loop {
            if let Some(completion) = self.as_completion(self.endpoint.wait_event())? {
                return Ok(completion);
            }
        }
    }

    /// Checks that no operation completes a second time.
    pub fn expect_no_completion(&self) -> Result<()> {
        while let Some(event) = self.endpoint.wait_event_timeout(Duration::from_millis(20)) {
            ensure!(self.as_completion(event)?.is_none(), "an operation completed twice");
        }
        Ok(())
    }

    fn as_completion(&self, event: OwnedEvent) -> Result<Option<(u64, fabricci::Result<()>)>> {
        match event {
            // If an order's send fails, the wait for its answer fails too, and says why.
            OwnedEvent::Send { context: ORDER, .. } => Ok(None),
            OwnedEvent::Send { connection, context, result, .. } if connection == *self.connection() => {
                Ok(Some((context, result)))
            }
            OwnedEvent::DeviceFailed { error, .. } => bail!(error),
            _ => Ok(None),
        }
    }
}
