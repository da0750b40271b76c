//! A server and a client that use all of the protocol, and panic at anything unexpected.
//!
//! This is compiled against every release, so it may use only the API of the first one.

mod client;
pub mod puppet;
mod scenarios;
mod server;

use std::io::{self, Write};
use std::ops::Deref;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use fabricci::{Access, Endpoint, Event, MAX_MESSAGE, Region};

/// The client's line to the test, which passes it on: a stalled server is to take events again.
pub const RESUME: &str = "resume";
/// The client's last line.
pub const FINISHED: &str = "finished";
/// How many messages are sent just before a disconnect.
const LAST_MESSAGES: u64 = 100;
const LAST_MESSAGE_LEN: usize = 1000;
const REGION_LEN: usize = 3 << 20;

/// What the server does with a connection. It is the first byte of the connect payload.
mod purpose {
    /// Echoes each message.
    pub const ECHO: u8 = 0;
    /// Takes no events until it hears `RESUME`, and then echoes.
    pub const STALL: u8 = 1;
    /// Sends each message on every `ECHO` connection.
    pub const BROADCAST: u8 = 2;
    /// Rejects it, with the rest of the payload as the reason.
    pub const REJECT: u8 = 3;
    /// Drops the request.
    pub const IGNORE: u8 = 4;
    /// Sends the handles of a writable and a read-only region. Checks and echoes each completion message.
    pub const ALLOCATED: u8 = 5;
    /// The same with registered regions.
    pub const REGISTERED: u8 = 6;
    /// Sends its last messages, and disconnects.
    pub const SERVER_CLOSES: u8 = 7;
    /// Checks the client's last messages, and broadcasts an empty one when the client has disconnected.
    pub const CLIENT_CLOSES: u8 = 8;
}

/// Takes `LINK WAIT` for a server, or `LINK WAIT SERVER` for a client. The link is a URI to bind, or `default`, and
/// the wait is `spin` or `sleep`. `puppet LINK SERVER` is a client that does as the test says.
pub fn run(arguments: &str) {
    match arguments.split(' ').collect::<Vec<_>>()[..] {
        ["puppet", link, server] => puppet::obey(link, server),
        [link, wait] => server::serve(&Side::open(link, wait)),
        [link, wait, server] => scenarios::run_all(&Side::open(link, wait), link, server),
        _ => panic!("wrong arguments: {arguments}"),
    }
}

/// Writes a line to the test. Standard input is a socket that leads there.
fn tell_test(line: &str) {
    let mut socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned().unwrap());
    socket.write_all(format!("{line}\n").as_bytes()).unwrap();
}

/// An endpoint, and how its events are awaited.
struct Side {
    endpoint: Endpoint,
    spins: bool,
}

impl Side {
    fn open(link: &str, wait: &str) -> Self {
        let spins = wait == "spin";
        let builder = Endpoint::builder().max_send_size(MAX_MESSAGE);
        let builder = if spins { builder } else { builder.spin(Duration::ZERO) };
        Self { endpoint: if link == "default" { builder.open() } else { builder.bind(link) }.unwrap(), spins }
    }

    fn next<R>(&self, f: impl FnOnce(Event<'_>) -> R) -> R {
        if self.spins { self.endpoint.poll(f) } else { self.endpoint.wait_event().lend(f) }
    }
}

/// A region of `REGION_LEN` bytes.
struct Memory {
    /// Comes before `_own`, so that it is deregistered before that is freed.
    region: Region,
    _own: Vec<u8>,
}

impl Memory {
    /// The kind is `purpose::ALLOCATED` or `purpose::REGISTERED`.
    #[allow(unsafe_code)]
    fn new(endpoint: &Endpoint, kind: u8, access: Access) -> Self {
        if kind == purpose::ALLOCATED {
            return Self { region: endpoint.allocate(REGION_LEN, access).unwrap(), _own: Vec::new() };
        }
        let mut own = vec![0; REGION_LEN];
        // SAFETY: the bytes are used only through the region, and are freed after it is dropped.
        let region = unsafe { endpoint.register(own.as_mut_ptr(), REGION_LEN, access) }.unwrap();
        Self { region, _own: own }
    }

    fn bytes(&self, offset: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.region.copy_out(offset, &mut bytes).unwrap();
        bytes
    }
}

impl Deref for Memory {
    type Target = Region;

    fn deref(&self) -> &Region {
        &self.region
    }
}
