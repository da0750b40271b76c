//! A server that returns every message, and lends each client that asks a region of each kind.

use std::collections::{HashMap, VecDeque};
use std::ops::{Deref, DerefMut};

use super::*;

#[derive(Default)]
struct Client {
    regions: Vec<Memory>,
    unsent: VecDeque<Vec<u8>>,
}

impl Client {
    fn flush(&mut self, connection: &Connection) {
        while self.unsent.front().is_some_and(|data| connection.send_silent(data, 0) != Err(Error::Full)) {
            self.unsent.pop_front();
        }
    }
}

/// The server's connections. A connect payload of 8 bytes is the length of the regions wanted, and their handles
/// are then the first message.
#[derive(Default)]
pub struct Server {
    clients: HashMap<Connection, Client>,
    accepting: usize,
}

impl Server {
    pub fn handle(&mut self, endpoint: &Endpoint, event: OwnedEvent) {
        match event {
            OwnedEvent::ConnectRequest(request) => {
                let len = request.payload().try_into().map_or(0, u64::from_le_bytes);
                request.accept(len);
                self.accepting += 1;
            }
            OwnedEvent::Accept { result, context: len, .. } => {
                self.accepting = self.accepting.checked_sub(1).expect("an accept completed twice");
                let Ok(connection) = result else { return };
                let client = self.clients.entry(connection.clone()).or_default();
                if len > 0 {
                    client.regions =
                        Kind::BOTH.map(|kind| Memory::new(endpoint, kind, len as usize, Access::ReadWrite)).into();
                    client
                        .unsent
                        .push_back(client.regions.iter().flat_map(|region| region.handle().to_bytes()).collect());
                    client.flush(&connection);
                }
            }
            OwnedEvent::Recv { connection, data, .. } => {
                let client = self.client(&connection);
                client.unsent.push_back(data.to_vec());
                client.flush(&connection);
            }
            OwnedEvent::Writable { connection, .. } => self.client(&connection).flush(&connection),
            OwnedEvent::Send { connection, result: Err(_), .. } => self.client(&connection).unsent.clear(),
            OwnedEvent::Disconnected { connection, .. } => assert!(self.clients.remove(&connection).is_some()),
            other => panic!("unexpected {other:?}"),
        }
    }

    fn client(&mut self, connection: &Connection) -> &mut Client {
        self.clients.get_mut(connection).expect("an event came before Accept or after Disconnected")
    }

    /// Whether the endpoint at `uri` has, or may be about to have, a connection.
    pub fn knows(&self, uri: &str) -> bool {
        self.accepting > 0 || self.clients.keys().any(|connection| connection.peer_uri() == uri)
    }
}

/// Tells the parent the endpoint's URI, and serves for ever.
pub fn serve(endpoint: &Endpoint) {
    Parent::tell(endpoint.uri());
    let mut server = Server::default();
    loop {
        server.handle(endpoint, endpoint.wait_event());
    }
}

/// Sends a message to such a server, and checks the reply.
#[track_caller]
pub fn round_trip(endpoint: &Endpoint, connection: &Connection) {
    let data = message(42, 100);
    connection.send(&data, 42).unwrap();
    assert_eq!(endpoint.sent(), (42, Ok(())));
    assert_eq!(endpoint.received(), data);
}

/// Waits until both ends have finished setting up a new connection. On `sm` they map each other's boards only after it
/// has opened, which a count of mappings must not take for a leak.
#[track_caller]
pub fn settle(endpoint: &Endpoint, connection: &Connection) {
    for _ in 0..2 {
        endpoint.assert_quiet();
        round_trip(endpoint, connection);
    }
}

/// The server in a child process.
pub struct Echo {
    pub process: Process,
    pub uri: String,
}

impl Echo {
    #[track_caller]
    pub fn start(link: &str) -> Self {
        Self::from(Process::spawn(link, Self::role))
    }

    pub fn role(link: &str) {
        serve(&Endpoint::bind(link).unwrap());
    }
}

impl From<Process> for Echo {
    /// Waits until a process that plays [`Echo::role`] listens.
    #[track_caller]
    fn from(mut process: Process) -> Self {
        Self { uri: process.hear(), process }
    }
}

impl Deref for Echo {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for Echo {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}

/// A connection to the server, and the regions that it lent.
pub struct Remote {
    pub connection: Connection,
    handles: Vec<u8>,
}

impl Remote {
    #[track_caller]
    pub fn open(endpoint: &Endpoint, uri: &str, len: usize) -> Self {
        Self::dial(endpoint, uri, len, 0);
        Self::new(endpoint.connected().unwrap(), &endpoint.received())
    }

    #[track_caller]
    pub fn dial(endpoint: &Endpoint, uri: &str, len: usize, context: u64) {
        endpoint.connect(uri, &(len as u64).to_le_bytes(), Attribute::ReliableOrdered, context, None).unwrap();
    }

    pub fn new(connection: Connection, first_message: &[u8]) -> Self {
        Self { connection, handles: first_message.to_vec() }
    }

    pub fn handle(&self, kind: Kind) -> RemoteHandle {
        RemoteHandle::from_bytes(&self.handles[kind as usize * 32..][..32]).unwrap()
    }

    /// Checks messages, and a write read back, between every two kinds of region.
    #[track_caller]
    pub fn exercise(&self, endpoint: &Endpoint) {
        round_trip(endpoint, &self.connection);
        for (key, (local, remote)) in Kind::pairs().enumerate() {
            write_and_read_back(endpoint, &self.connection, local, self.handle(remote), key as u64);
        }
    }
}
