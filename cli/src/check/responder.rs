//! The worker that carries out a driver's orders. It judges nothing.

use anyhow::{Context, Result, bail};
use fabricci::{Access, Connection, Endpoint, OwnedEvent, Region, Window};
use rustix::process::{Signal, getpid, kill_process};

use super::job::{Update, step, tell_supervisor};
use super::orders::{self, GREETING, Memory, Order, POISON, WINDOW, pattern};
use crate::common::greeting;

/// The memory that the last `Lend` order made.
enum Held {
    Allocated(Region),
    Registered(Region),
    Window(Window, Region),
    /// The region of a revoked window.
    Revoked(Region),
    /// What was registered memory, or nothing.
    Bytes(Vec<u8>),
}

struct Responder<'a> {
    endpoint: &'a Endpoint,
    /// The driver's first connection. The others may end at any time.
    control: Option<Connection>,
    echoes_due: usize,
    held: Held,
}

pub fn run(endpoint: &Endpoint) -> Result<String> {
    step("waiting for the client");
    let mut responder = Responder { endpoint, control: None, echoes_due: 0, held: Held::Bytes(Vec::new()) };
    let outcome = responder.serve();
    if let (Err(error), Some(control)) = (&outcome, &responder.control) {
        orders::tell_failure(control, error);
    }
    outcome.map(|()| "the client saw no fault".into())
}

impl Responder<'_> {
    fn serve(&mut self) -> Result<()> {
        loop {
            match greeting::next_server_event(self.endpoint, GREETING)? {
                OwnedEvent::ConnectRequest(request) => request.accept(0),
                OwnedEvent::Accept { result: Ok(connection), .. } if self.control.is_none() => {
                    step("serving the client");
                    self.control = Some(connection);
                }
                OwnedEvent::Recv { connection, data, .. } => {
                    let data = orders::unless_failure(data)?;
                    if self.echoes_due > 0 {
                        self.echoes_due -= 1;
                        connection.send_silent(&data, 0)?;
                    } else if self.obey(&connection, serde_json::from_slice(&data).context("cannot read an order")?)? {
                        return Ok(());
                    }
                }
                OwnedEvent::Disconnected { connection, reason, .. } if self.control.as_ref() == Some(&connection) => {
                    bail!(reason)
                }
                _ => {}
            }
        }
    }

    /// Returns whether that was the last order.
    fn obey(&mut self, connection: &Connection, order: Order) -> Result<bool> {
        let mut answer = Vec::new();
        match order {
            Order::Echo(count) => self.echoes_due = count,
            Order::Lend(memory) => answer = self.expose(connection, memory)?.into(),
            Order::TakeBack => self.take_back()?,
            Order::Show => match &self.held {
                Held::Allocated(region)
                | Held::Registered(region)
                | Held::Window(_, region)
                | Held::Revoked(region) => {
                    answer = region.to_vec()?;
                }
                Held::Bytes(bytes) => answer.clone_from(bytes),
            },
            Order::Die => {
                connection.send_blocking(&answer)?;
                tell_supervisor(&Update::Dying);
                kill_process(getpid(), Signal::KILL)?;
                bail!("SIGKILL did not end the process");
            }
            Order::Finish => return Ok(connection.send_blocking(&answer).map(|()| true)?),
        }
        Ok(connection.send_silent(&answer, 0).map(|()| false)?)
    }

    fn expose(&mut self, connection: &Connection, memory: Memory) -> Result<[u8; 32]> {
        self.held = Held::Bytes(Vec::new());
        let access = if memory == Memory::Window { Access::Local } else { Access::ReadWrite };
        let region = memory.region_holding(self.endpoint, pattern(0), access)?;
        let mut handle = region.handle();
        self.held = match memory {
            Memory::Allocated => Held::Allocated(region),
            Memory::Registered => Held::Registered(region),
            Memory::Window => {
                let window = region.window(connection, Access::ReadWrite, WINDOW)?;
                handle = window.handle();
                Held::Window(window, region)
            }
        };
        Ok(handle.to_bytes())
    }

    fn take_back(&mut self) -> Result<()> {
        match std::mem::replace(&mut self.held, Held::Bytes(Vec::new())) {
            Held::Allocated(region) => region.deregister(),
            Held::Registered(region) => {
                let mut bytes = region.into_vec()?;
                bytes.copy_from_slice(pattern(POISON));
                self.held = Held::Bytes(bytes);
            }
            Held::Window(window, region) => {
                window.revoke();
                region.copy_in(0, pattern(POISON))?;
                self.held = Held::Revoked(region);
            }
            Held::Revoked(_) | Held::Bytes(_) => bail!("nothing is lent"),
        }
        Ok(())
    }
}
