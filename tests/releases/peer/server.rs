//! The server: it treats each connection as its purpose says, until all have closed.

use std::collections::{HashMap, VecDeque};

use fabricci::{Access, ConnectRequest, Connection, DisconnectReason, Error, Event};

use super::{LAST_MESSAGE_LEN, LAST_MESSAGES, Memory, RESUME, Side, purpose, tell_test};
use crate::support::{message, number_of, pattern};

pub fn serve(side: &Side) {
    tell_test(side.endpoint.uri());
    let mut server = Server { side, open: HashMap::new(), has_accepted: false };
    while !server.has_accepted || !server.open.is_empty() {
        side.next(|event| server.handle(event));
    }
}

struct Server<'a> {
    side: &'a Side,
    open: HashMap<Connection, State>,
    has_accepted: bool,
}

#[derive(Default)]
struct State {
    /// Messages that wait for a `Writable` event.
    unsent: VecDeque<Vec<u8>>,
    sent: u64,
    completed: u64,
    received: u64,
    /// The writable one, and the read-only one.
    regions: Vec<Memory>,
}

impl State {
    fn send(&mut self, connection: &Connection, data: &[u8]) {
        self.unsent.push_back(data.into());
        if self.unsent.len() == 1 {
            self.flush(connection);
        }
    }

    fn flush(&mut self, connection: &Connection) {
        while let Some(data) = self.unsent.front() {
            match connection.send(data, self.sent) {
                Err(Error::Full) => return,
                outcome => outcome.unwrap(),
            }
            self.sent += 1;
            self.unsent.pop_front();
        }
    }
}

impl Server<'_> {
    fn handle(&mut self, event: Event<'_>) {
        match event {
            Event::ConnectRequest(request) => answer(request),
            Event::Accept { result, .. } => self.welcome(result.unwrap()),
            Event::Recv { connection, data, .. } => self.receive(connection, data),
            Event::Writable { connection, .. } => self.open.get_mut(connection).unwrap().flush(connection),
            Event::Send { connection, context, result, .. } => {
                result.unwrap();
                let state = self.open.get_mut(connection).unwrap();
                assert_eq!(context, state.completed, "a Send event is out of order");
                state.completed += 1;
            }
            Event::Disconnected { connection, reason, .. } => {
                assert_eq!(reason, DisconnectReason::Closed);
                let state = self.open.remove(connection).unwrap();
                assert_eq!(state.completed, state.sent, "a Send event is missing");
                if connection.context() as u8 == purpose::CLIENT_CLOSES {
                    assert_eq!(state.received, LAST_MESSAGES);
                    self.broadcast(&[]);
                }
            }
            other => panic!("the server did not expect {other:?}"),
        }
    }

    fn welcome(&mut self, connection: Connection) {
        let mut state = State::default();
        match connection.context() as u8 {
            purpose::STALL => assert_eq!(std::io::stdin().lines().next().unwrap().unwrap(), RESUME),
            kind @ (purpose::ALLOCATED | purpose::REGISTERED) => {
                for access in [Access::ReadWrite, Access::Read] {
                    let memory = Memory::new(&self.side.endpoint, kind, access);
                    state.send(&connection, &memory.handle().to_bytes());
                    state.regions.push(memory);
                }
            }
            purpose::SERVER_CLOSES => {
                for number in 0..LAST_MESSAGES {
                    connection.send_silent(&message(number, LAST_MESSAGE_LEN), number).unwrap();
                }
                return connection.disconnect();
            }
            _ => {}
        }
        self.has_accepted = true;
        self.open.insert(connection, state);
    }

    fn receive(&mut self, connection: &Connection, data: &[u8]) {
        let state = self.open.get_mut(connection).unwrap();
        state.received += 1;
        match connection.context() as u8 {
            purpose::BROADCAST => self.broadcast(data),
            purpose::CLIENT_CLOSES => assert_eq!(number_of(data), state.received - 1),
            purpose::ALLOCATED | purpose::REGISTERED => {
                let words: Vec<usize> = str::from_utf8(data).unwrap().split(' ').flat_map(str::parse).collect();
                let [key, offset, len] = words[..] else { panic!("a refused RMA delivered its message") };
                assert!(state.regions[0].bytes(offset, len) == pattern(key as u64, len), "RMA {words:?} is damaged");
                state.send(connection, data);
            }
            _ => state.send(connection, data),
        }
    }

    fn broadcast(&mut self, data: &[u8]) {
        for (connection, state) in &mut self.open {
            if connection.context() as u8 == purpose::ECHO {
                state.send(connection, data);
            }
        }
    }
}

fn answer(request: ConnectRequest) {
    let (&purpose, rest) = request.payload().split_first().unwrap();
    let rest = rest.to_vec();
    assert!(rest == pattern(0, rest.len()), "a connect payload is damaged");
    match purpose {
        purpose::REJECT => request.reject_with(&rest).unwrap(),
        purpose::IGNORE => drop(request),
        _ => request.accept(purpose.into()),
    }
}
