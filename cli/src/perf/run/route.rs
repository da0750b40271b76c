//! Which connection carries each operation. The loops are compiled once for one connection, and once for many.

use anyhow::{Context, Result};
use fabricci::{Connection, Error};

use super::purpose::index_in;

pub trait Route {
    /// Calls `start` with the connection whose turn it is. Says `false` if that one has no room.
    fn offer(&mut self, start: impl FnOnce(&Connection) -> fabricci::Result<()>) -> Result<bool>;

    /// Notes that an operation on `connection` has finished.
    fn finished(&mut self, connection: &Connection) -> Result<()>;
}

impl Route for &Connection {
    #[inline(always)]
    fn offer(&mut self, start: impl FnOnce(&Connection) -> fabricci::Result<()>) -> Result<bool> {
        match start(self) {
            Ok(()) => Ok(true),
            Err(error) => refused(error),
        }
    }

    #[inline(always)]
    fn finished(&mut self, _: &Connection) -> Result<()> {
        Ok(())
    }
}

#[cold]
fn refused(error: Error) -> Result<bool> {
    if error == Error::Full { Ok(false) } else { Err(error.into()) }
}

/// Gives operation `n` to connection `n % count`, and limits the operations in flight on each.
pub struct Rotation<'a> {
    /// In the order of their indices.
    connections: &'a [Connection],
    in_flight: Vec<u64>,
    max_in_flight: u64,
    turn: usize,
}

impl<'a> Rotation<'a> {
    pub fn new(connections: &'a [Connection], max_in_flight: u64) -> Self {
        Self { connections, in_flight: vec![0; connections.len()], max_in_flight, turn: 0 }
    }
}

impl Route for Rotation<'_> {
    #[inline(always)]
    fn offer(&mut self, start: impl FnOnce(&Connection) -> fabricci::Result<()>) -> Result<bool> {
        let in_flight = &mut self.in_flight[self.turn];
        if *in_flight == self.max_in_flight || !(&self.connections[self.turn]).offer(start)? {
            return Ok(false);
        }
        *in_flight += 1;
        self.turn = if self.turn + 1 == self.connections.len() { 0 } else { self.turn + 1 };
        Ok(true)
    }

    #[inline(always)]
    fn finished(&mut self, connection: &Connection) -> Result<()> {
        let in_flight = self.in_flight.get_mut(index_in(connection.context())).filter(|count| **count > 0);
        *in_flight.context("an operation ended on a connection that had none in flight")? -= 1;
        Ok(())
    }
}
