//! Sorts an endpoint's one stream of events by who wants each: a connection's reader, a transfer, `accept`, or the
//! program's own loop over events.
//!
//! The library's inboxes would do part of this for threads, but its descriptor, on which asyncio waits, is about events.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use fabricci::{ConnectRequest, Counters, DisconnectReason, Error, Message, OwnedEvent};
use pyo3::prelude::*;

use crate::errors::Failure;

/// Names what a caller can wait for. Connections and operations have keys, which are also their contexts in the library.
pub type Key = u64;

/// The context of sends and wake-ups that nobody waits for.
pub const NOBODY: Key = 0;
pub const REQUESTS: Key = 2;
pub const EVENTS: Key = 4;

/// A connection that holds this much that the program has not read leaves its messages with the library, until half
/// of it is left.
const MOST_MESSAGES: usize = 1024;
const MOST_BYTES: usize = 8 << 20;

/// A program that has taken no event yet may still do so. Up to this many connections are kept for that once they end.
const MOST_KEPT_FOR_EVENTS: usize = 1024;

/// Other keys are even, and the one after a connection's stands for room to send on it. A connect is waited for in the
/// same way, since there is none until it ends.
pub fn room_key(connection: Key) -> Key {
    connection + 1
}

/// Undoes [`room_key`], and leaves any other key as it is.
pub fn connection_of(key: Key) -> Key {
    key & !1
}

/// What all handles to a connection share.
pub struct Peer {
    pub connection: fabricci::Connection,
    pub end: OnceLock<End>,
}

pub struct End {
    /// `None` if this program closed it.
    pub reason: Option<DisconnectReason>,
    pub counters: Counters,
}

impl Peer {
    pub fn key(&self) -> Key {
        self.connection.context()
    }

    /// The error of using the connection after its end, as exact as is known yet.
    pub fn ended(&self) -> Failure {
        let uri = || self.connection.peer_uri().into();
        self.end.get().map_or(Error::Disconnected.into(), |end| Failure::Ended(uri(), end.reason))
    }
}

pub enum Mail {
    Message(Message),
    KeepaliveTimedOut,
    End,
}

struct Mailbox {
    peer: Arc<Peer>,
    mail: VecDeque<Mail>,
    bytes: usize,
    /// `recv` has been called, so its mail is not given out as events.
    has_reader: bool,
    is_paused_by_program: bool,
    is_overfull: bool,
    /// Meanwhile this keeps its messages out of the events.
    overflow: Option<fabricci::Inbox>,
    /// False from a send that found the connection full until the library says that it no longer is.
    has_room: bool,
    owes_writable: bool,
}

impl Mailbox {
    fn is_held_back(&self) -> bool {
        self.is_paused_by_program && self.mail.iter().any(|mail| matches!(mail, Mail::Message(_)))
    }

    fn gives_events(&self) -> bool {
        !self.has_reader && !self.is_held_back()
    }
}

/// Where an operation's end is left. A connect gives its connection.
pub type Outcome = Arc<OnceLock<Result<Option<Arc<Peer>>, Error>>>;

pub struct Operation {
    /// The key of its connection, or `NOBODY` for a connect.
    pub connection: Key,
    pub outcome: Outcome,
    /// The program's context, if it wants an event.
    pub context: Option<Py<PyAny>>,
    /// The local region of an RMA, which would fail if the program's last reference to that went.
    pub _region: Option<Py<PyAny>>,
}

/// An event for the program.
pub enum Event {
    Request(ConnectRequest),
    Connect(Py<PyAny>, Result<Arc<Peer>, Error>),
    Mail(Arc<Peer>, Mail),
    Send(Arc<Peer>, Py<PyAny>, Result<(), Error>),
    Writable(Arc<Peer>),
    Wake(Py<PyAny>),
    DeviceFailed(Error),
}

/// A place in the order of events. Requests and mail stay in their own queues, since another call may yet claim them.
enum Turn {
    Request,
    Mail(Key),
    Other(Event),
}

/// Keys are our own, so they need no hash that resists attack.
type ByKey<T> = rustc_hash::FxHashMap<Key, T>;

#[derive(Default)]
pub struct Sorter {
    keys: Key,
    mailboxes: ByKey<Mailbox>,
    operations: ByKey<Operation>,
    requests: VecDeque<ConnectRequest>,
    turns: VecDeque<Turn>,
    /// `accept` or `next_request` has been called, so requests are not events.
    has_acceptor: bool,
    has_event_loop: bool,
    device_failure: Option<Error>,
    /// The keys that may have become ready since this was last emptied.
    pub changed: Vec<Key>,
}

/// These call into the library, or drop Python objects, so they must run without the GIL.
impl Sorter {
    pub fn sort(&mut self, event: OwnedEvent) {
        match event {
            OwnedEvent::Recv { connection, data, .. } => self.post(connection.context(), Mail::Message(data)),
            OwnedEvent::Send { context, result, .. } => self.finish(context, result.map(|()| None)),
            OwnedEvent::Connect { context, result, .. } => match result {
                Ok(connection) if !self.operations.contains_key(&context) => connection.disconnect(),
                result => {
                    let result = result.map(|connection| Some(self.add_connection(connection)));
                    self.finish(context, result);
                }
            },
            OwnedEvent::ConnectRequest(request) => {
                self.requests.push_back(request);
                if self.has_acceptor { self.changed.push(REQUESTS) } else { self.add_turn(Turn::Request) }
            }
            OwnedEvent::Writable { connection, .. } => self.note_room(connection.context()),
            OwnedEvent::KeepaliveTimedOut { connection, .. } => {
                self.post(connection.context(), Mail::KeepaliveTimedOut)
            }
            OwnedEvent::Disconnected { connection, reason, .. } => {
                let key = connection.context();
                let Some(mailbox) = self.mailboxes.get(&key) else { return };
                let counters = connection.counters().unwrap_or_default();
                let _ = mailbox.peer.end.set(End { reason: Some(reason), counters });
                self.changed.push(room_key(key));
                self.post(key, Mail::End);
                self.forget_if_forsaken(key, 0);
            }
            OwnedEvent::DeviceFailed { error, .. } => {
                self.device_failure = Some(error.clone());
                self.changed.push(REQUESTS);
                self.add_event(Event::DeviceFailed(error));
            }
            _ => {}
        }
    }

    fn post(&mut self, key: Key, mail: Mail) {
        let Some(mailbox) = self.mailboxes.get_mut(&key) else { return };
        if let Mail::Message(message) = &mail {
            mailbox.bytes += message.len();
        }
        mailbox.mail.push_back(mail);
        let fills = !mailbox.is_overfull && (mailbox.mail.len() >= MOST_MESSAGES || mailbox.bytes >= MOST_BYTES);
        mailbox.is_overfull |= fills;
        if mailbox.gives_events() {
            self.add_turn(Turn::Mail(key));
        } else {
            self.changed.push(key);
        }
        if fills {
            self.pause_or_resume(key);
        }
    }

    fn pause_or_resume(&mut self, key: Key) {
        let Some(mailbox) = self.mailboxes.get_mut(&key) else { return };
        let connection = &mailbox.peer.connection;
        mailbox.overflow =
            mailbox.is_overfull.then(|| mailbox.overflow.take().or_else(|| connection.inbox().ok())).flatten();
        if mailbox.is_paused_by_program {
            connection.pause()
        } else {
            connection.resume()
        }
        if mailbox.is_paused_by_program || mailbox.is_overfull {
            // If it has ended already, that news is now held back too. Only another attempt tells a waiting sender.
            mailbox.has_room = true;
            self.changed.push(room_key(key));
        }
    }

    fn finish(&mut self, key: Key, result: Result<Option<Arc<Peer>>, Error>) {
        let Some(operation) = self.operations.remove(&key) else { return };
        let _ = operation.outcome.set(result.clone());
        self.changed.push(if operation.connection == NOBODY { room_key(key) } else { key });
        let Some(context) = operation.context else { return };
        if let Some(mailbox) = self.mailboxes.get(&operation.connection) {
            self.add_event(Event::Send(Arc::clone(&mailbox.peer), context, result.map(drop)));
        } else if let (NOBODY, Some(result)) = (operation.connection, result.transpose()) {
            self.add_event(Event::Connect(context, result));
        }
    }

    pub fn add_connection(&mut self, connection: fabricci::Connection) -> Arc<Peer> {
        let peer = Arc::new(Peer { connection, end: OnceLock::new() });
        let mailbox = Mailbox {
            peer: Arc::clone(&peer),
            mail: VecDeque::new(),
            bytes: 0,
            has_reader: false,
            is_paused_by_program: false,
            is_overfull: false,
            overflow: None,
            has_room: true,
            owes_writable: false,
        };
        self.mailboxes.insert(peer.key(), mailbox);
        peer
    }

    /// Ends a connection, or gives up a connect. No event of it follows, so its unfinished operations fail now.
    pub fn disconnect(&mut self, key: Key) {
        self.operations.remove(&key);
        let Some(Mailbox { peer, .. }) = self.mailboxes.remove(&key) else { return };
        let _ = peer.end.set(End { reason: None, counters: peer.connection.counters().unwrap_or_default() });
        peer.connection.disconnect();
        self.turns.retain(|turn| match turn {
            Turn::Mail(other) => *other != key,
            Turn::Other(Event::Send(peer, ..) | Event::Writable(peer)) => peer.key() != key,
            _ => true,
        });
        self.fail_operations(key, &Error::Disconnected);
    }

    /// Ends a connection whose peer has been silent. What has arrived can still be read.
    pub fn time_out(&mut self, key: Key) {
        let Some(Mailbox { peer, mail, bytes, overflow, .. }) = self.mailboxes.get_mut(&key) else { return };
        let counters = peer.connection.counters().unwrap_or_default();
        if peer.end.set(End { reason: Some(DisconnectReason::TimedOut), counters }).is_err() {
            return;
        }
        let mut inbox = overflow.take().map_or_else(|| peer.connection.inbox(), Ok);
        peer.connection.resume();
        while let Ok(Ok(Some(message))) = inbox.as_mut().map(fabricci::Inbox::try_recv) {
            *bytes += message.len();
            mail.push_back(Mail::Message(message));
        }
        peer.connection.disconnect();
        mail.push_back(Mail::End);
        self.fail_operations(key, &Error::TimedOut);
    }

    fn fail_operations(&mut self, key: Key, error: &Error) {
        for (key, operation) in self.operations.extract_if(|_, operation| operation.connection == key) {
            let _ = operation.outcome.set(Err(error.clone()));
            self.changed.push(key);
        }
        self.changed.extend([key, room_key(key)]);
    }

    /// Drops an ended connection's mail if nobody can come for it, but for so many handles that are on their way out.
    pub fn forget_if_forsaken(&mut self, key: Key, leaving: usize) {
        let may_take_events = self.has_event_loop || self.mailboxes.len() <= MOST_KEPT_FOR_EVENTS;
        let is_forsaken = |mailbox: &Mailbox| {
            Arc::strong_count(&mailbox.peer) == 1 + leaving && (mailbox.has_reader || !may_take_events)
        };
        if self.mailboxes.get(&key).is_some_and(is_forsaken) {
            self.disconnect(key);
        }
    }

    pub fn set_paused(&mut self, key: Key, is_paused: bool) {
        let Some(mailbox) = self.mailboxes.get_mut(&key) else { return };
        mailbox.is_paused_by_program = is_paused;
        self.turns.retain(|turn| !matches!(turn, Turn::Mail(other) if *other == key));
        if mailbox.gives_events() {
            self.turns.extend(mailbox.mail.iter().map(|_| Turn::Mail(key)));
        }
        self.changed.extend([key, EVENTS]);
        self.pause_or_resume(key);
    }

    /// Lets more messages in, once [`has_drained`](Self::has_drained).
    pub fn resume_if_drained(&mut self, key: Key) {
        if let (true, Some(mailbox)) = (self.has_drained(key), self.mailboxes.get_mut(&key)) {
            mailbox.is_overfull = false;
            self.pause_or_resume(key);
        }
    }
}

/// These may also run with the GIL.
impl Sorter {
    pub fn new_key(&mut self) -> Key {
        self.keys += 2;
        EVENTS + self.keys
    }

    pub fn add_operation(&mut self, operation: Operation) -> Key {
        let key = self.new_key();
        self.operations.insert(key, operation);
        key
    }

    /// Takes back an operation that the library refused.
    pub fn remove_operation(&mut self, key: Key) -> Option<Operation> {
        self.operations.remove(&key)
    }

    /// Whether an attempt at what the key stands for is worth making.
    pub fn is_ready(&self, key: Key) -> bool {
        let even = connection_of(key);
        match (key, self.mailboxes.get(&even)) {
            (REQUESTS, _) => !self.requests.is_empty() || self.device_failure.is_some(),
            (EVENTS, _) => !self.turns.is_empty(),
            _ if self.operations.contains_key(&even) => false,
            (_, None) => true,
            (_, Some(mailbox)) if key == mailbox.peer.key() => !mailbox.mail.is_empty() && !mailbox.is_held_back(),
            (_, Some(mailbox)) => mailbox.has_room || mailbox.peer.end.get().is_some(),
        }
    }

    pub fn add_event(&mut self, event: Event) {
        self.add_turn(Turn::Other(event));
    }

    fn add_turn(&mut self, turn: Turn) {
        self.turns.push_back(turn);
        self.changed.push(EVENTS);
    }

    pub fn take_event(&mut self) -> Option<Event> {
        self.has_event_loop = true;
        match self.turns.pop_front()? {
            Turn::Request => self.requests.pop_front().map(Event::Request),
            Turn::Mail(key) => Some(Event::Mail(Arc::clone(&self.mailboxes.get(&key)?.peer), self.pop_mail(key)?)),
            Turn::Other(event) => Some(event),
        }
    }

    pub fn take_request(&mut self) -> Result<Option<ConnectRequest>, Error> {
        if !std::mem::replace(&mut self.has_acceptor, true) {
            self.turns.retain(|turn| !matches!(turn, Turn::Request));
        }
        self.requests.pop_front().map(Ok).or_else(|| self.device_failure.clone().map(Err)).transpose()
    }

    /// A connection's next mail, for `recv`. Its end comes again and again.
    pub fn take_mail(&mut self, key: Key) -> Option<Mail> {
        let Some(mailbox) = self.mailboxes.get_mut(&key) else { return Some(Mail::End) };
        if !std::mem::replace(&mut mailbox.has_reader, true) && !mailbox.mail.is_empty() {
            self.turns.retain(|turn| !matches!(turn, Turn::Mail(other) if *other == key));
        }
        if mailbox.is_held_back() { None } else { self.pop_mail(key) }
    }

    fn pop_mail(&mut self, key: Key) -> Option<Mail> {
        let mailbox = self.mailboxes.get_mut(&key)?;
        let mail = mailbox.mail.pop_front()?;
        match &mail {
            Mail::Message(message) => mailbox.bytes -= message.len(),
            Mail::KeepaliveTimedOut => {}
            Mail::End => _ = self.mailboxes.remove(&key),
        }
        Some(mail)
    }

    /// Whether a connection that was paused for holding too much no longer does.
    pub fn has_drained(&self, key: Key) -> bool {
        let has_drained =
            |mailbox: &Mailbox| mailbox.mail.len() <= MOST_MESSAGES / 2 && mailbox.bytes <= MOST_BYTES / 2;
        self.mailboxes.get(&key).is_some_and(|mailbox| mailbox.is_overfull && has_drained(mailbox))
    }

    pub fn note_full(&mut self, key: Key) {
        self.mailboxes.get_mut(&key).into_iter().for_each(|mailbox| mailbox.has_room = false);
    }

    pub fn note_room(&mut self, key: Key) {
        let Some(mailbox) = self.mailboxes.get_mut(&key) else { return };
        mailbox.has_room = true;
        self.changed.push(room_key(key));
        if std::mem::take(&mut mailbox.owes_writable) && mailbox.peer.end.get().is_none() {
            let peer = Arc::clone(&mailbox.peer);
            self.add_event(Event::Writable(peer));
        }
    }

    /// The program has been told that a connection is full, so its loop over events hears when it no longer is.
    pub fn promise_writable(&mut self, key: Key) {
        let Some(mailbox) = self.mailboxes.get_mut(&key) else { return };
        // A program that takes no events must not gather them.
        if self.turns.iter().any(|turn| matches!(turn, Turn::Other(Event::Writable(peer)) if peer.key() == key)) {
            return;
        }
        mailbox.owes_writable = true;
        if mailbox.has_room {
            self.note_room(key);
        }
    }
}
