//! Waiting for particular events, and a connected pair of endpoints.

use fabricci::{ConnectRequest, Result};

use super::*;

macro_rules! take {
    ($endpoint:expr, $pattern:pat => $value:expr) => {
        match $endpoint.event() {
            $pattern => $value,
            other => panic!("expected {}, got {other:?}", stringify!($pattern)),
        }
    };
}

/// Each method takes the very next event, and fails if it is of another kind or does not come in time.
pub trait Expect {
    fn endpoint(&self) -> &Endpoint;

    #[track_caller]
    fn event(&self) -> OwnedEvent {
        self.endpoint().wait_event_timeout(PATIENCE).expect("no event came in time")
    }

    #[track_caller]
    fn assert_quiet(&self) {
        if let Some(event) = self.endpoint().wait_event_timeout(QUIET) {
            panic!("expected no event, got {event:?}");
        }
    }

    #[track_caller]
    fn request(&self) -> ConnectRequest {
        take!(self, OwnedEvent::ConnectRequest(request) => request)
    }

    #[track_caller]
    fn connected(&self) -> Result<Connection> {
        take!(self, OwnedEvent::Connect { result, .. } => result)
    }

    #[track_caller]
    fn accepted(&self) -> Result<Connection> {
        take!(self, OwnedEvent::Accept { result, .. } => result)
    }

    #[track_caller]
    fn received(&self) -> Vec<u8> {
        take!(self, OwnedEvent::Recv { data, .. } => data.to_vec())
    }

    #[track_caller]
    fn sent(&self) -> (u64, Result<()>) {
        take!(self, OwnedEvent::Send { context, result, .. } => (context, result))
    }

    #[track_caller]
    fn disconnected(&self) -> DisconnectReason {
        take!(self, OwnedEvent::Disconnected { reason, .. } => reason)
    }

    /// Starts an ordered connection with no payload.
    #[track_caller]
    fn ask(&self, uri: &str) {
        self.endpoint().connect(uri, b"", Attribute::ReliableOrdered, 0, None).unwrap();
    }

    /// Connects to a peer that accepts by itself.
    #[track_caller]
    fn reach(&self, uri: &str) -> Connection {
        self.ask(uri);
        self.connected().unwrap()
    }

    /// Accepts the next request.
    #[track_caller]
    fn admit(&self) -> Connection {
        self.request().accept(0);
        self.accepted().unwrap()
    }

    /// Connects to `server`, and returns our end and its end.
    #[track_caller]
    fn pair_with(&self, server: &Endpoint) -> (Connection, Connection) {
        self.ask(server.uri());
        let theirs = server.admit();
        (self.connected().unwrap(), theirs)
    }

    /// Takes `Send` events up to `Disconnected`, checking that their contexts are `0..count` in order and that no
    /// success follows a failure. Returns how many succeeded, and the reason.
    #[track_caller]
    fn completions_then_end(&self, count: u64) -> (u64, DisconnectReason) {
        let (mut next, mut successes) = (0, 0);
        loop {
            match self.event() {
                OwnedEvent::Send { context, result, .. } => {
                    assert_eq!(context, next);
                    assert!(result.is_err() || successes == next, "{context} succeeded after a failure");
                    successes += u64::from(result.is_ok());
                    next += 1;
                }
                OwnedEvent::Writable { .. } => {}
                OwnedEvent::Disconnected { reason, .. } => {
                    assert_eq!(next, count, "operations were left without a completion");
                    return (successes, reason);
                }
                other => panic!("unexpected {other:?}"),
            }
        }
    }
}

impl Expect for Endpoint {
    fn endpoint(&self) -> &Endpoint {
        self
    }
}

/// Two endpoints of this process, and the two ends of a connection between them.
pub struct Pair {
    pub client: Endpoint,
    pub server: Endpoint,
    pub to_server: Connection,
    pub to_client: Connection,
}

impl Pair {
    #[track_caller]
    pub fn new(link: &str) -> Self {
        Self::with(link, Endpoint::builder(), Endpoint::builder(), Attribute::ReliableOrdered)
    }

    /// Polls both ends in turn, so that it works without background threads too.
    #[track_caller]
    pub fn with(link: &str, client: Builder, server: Builder, attribute: Attribute) -> Self {
        let (client, server) = (client.bind(link).unwrap(), server.bind(link).unwrap());
        client.connect(server.uri(), b"", attribute, 1, None).unwrap();
        let (mut to_server, mut to_client) = (None, None);
        eventually("the pair is connected", || {
            for event in [client.get_event(), server.get_event()].into_iter().flatten() {
                match event {
                    OwnedEvent::ConnectRequest(request) => request.accept(2),
                    OwnedEvent::Connect { result, .. } => to_server = Some(result.unwrap()),
                    OwnedEvent::Accept { result, .. } => to_client = Some(result.unwrap()),
                    other => panic!("unexpected {other:?}"),
                }
            }
            to_server.is_some() && to_client.is_some()
        });
        Self { client, server, to_server: to_server.unwrap(), to_client: to_client.unwrap() }
    }

    /// Checks that no event is left over, and that a message passes each way.
    #[track_caller]
    pub fn assert_works(&self) {
        self.to_server.send_blocking(b"there").unwrap();
        assert_eq!(self.server.received(), b"there");
        self.to_client.send_blocking(b"back").unwrap();
        assert_eq!(self.client.received(), b"back");
    }

    /// Checks a write and a read of `len` bytes between every two kinds of region.
    #[track_caller]
    pub fn assert_rma_works(&self, len: usize) {
        for (local, remote) in Kind::pairs() {
            let theirs = Memory::new(&self.server, remote, len, Access::ReadWrite);
            write_and_read_back(&self.client, &self.to_server, local, theirs.handle(), 1);
        }
    }
}

/// Sends numbered messages from 0, each with its number as context, until the connection is full. Returns how many.
#[track_caller]
pub fn fill(connection: &Connection, len: usize) -> u64 {
    for number in 0..1_000_000 {
        match connection.send(&message(number, len), number) {
            Err(Error::Full) => return number,
            other => other.unwrap(),
        }
    }
    panic!("the connection never became full");
}
