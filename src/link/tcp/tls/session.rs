//! One socket's TLS: its handshake, and reads and writes that behave like the socket's own.
//!
//! We neither send nor expect `close_notify`. The frames say for themselves whether a connection has ended in order.
//!
//! Each call is lent a `buffer` of at least one record, so that an idle session holds none.

use std::io::{self, BufRead, IoSlice, Write};
use std::sync::Arc;

use rustix::io::Errno;
use rustls::pki_types::ServerName;
use rustls::{ClientConnection, Connection, ServerConnection};
use zerocopy::IntoBytes;

use super::config::Tls;
use super::cursors::{Input, Output};
use super::records::{IncomingRecords, RECORDS_PER_KEY};
use super::{causes, certificates};
use crate::key::Binding;
use crate::link::Secured;
use crate::link::tcp::greeting::{self, Protection, TcpGreeting};
use crate::link::tcp::reader::{ReadError, WireRead};
use crate::memory::{Destination, Span};
use crate::os::tcp::TcpSocket;

/// The most plain text in a record, and the most that one takes on the wire.
const RECORD_LEN: usize = 16 << 10;
const WIRE_RECORD_LEN: usize = RECORD_LEN + 22;
/// The records in one system call. They are the most that fit the kernel's largest segment, which is a little under
/// 64 KiB. Any other number is a twentieth slower, and more are held for a peer that has stopped reading.
const RECORDS_PER_WRITE: usize = 3;
/// What rustls keeps for a socket's input, when it holds none.
const IDLE_BUFFER_LEN: usize = 4 << 10;
const NO_PLAIN_TEXT: &str = "the peer sent far more TLS records that hold no data than any endpoint does";
const BINDING_LABEL: &[u8] = b"EXPORTER-fabricci-binding";

/// The clear greetings, while the handshake lasts.
#[derive(Default)]
struct Greetings {
    /// How much of ours has been written.
    sent: usize,
    /// As much of the peer's as has come.
    theirs: Vec<u8>,
}

pub(crate) struct Session {
    protection: Protection,
    connection: Connection,
    greetings: Option<Greetings>,
    binding: Option<Binding>,
    /// If the last read could not deliver all that had come: the bytes that rustls has yet to take. It may hold others.
    surplus: Option<Vec<u8>>,
    /// The last write kept a byte out of its count. See [`Self::write`].
    has_uncounted_byte: bool,
    records_sent: u32,
    incoming: IncomingRecords,
    wire_read: WireRead,
    failure: Option<ReadError>,
}

impl Session {
    /// `host` is the name or address that the program dialled, which a certificate must have.
    pub(crate) fn client(tls: &Tls, host: &str) -> Result<Self, String> {
        let name = match tls.protection {
            Protection::Certificates => ServerName::try_from(host.to_owned()),
            _ => ServerName::try_from("unused"),
        };
        let name = name.map_err(|_| format!("no certificate can have the name {host:?}"))?;
        let connection = ClientConnection::new(tls.client.clone(), name).map_err(|error| causes::of_session(&error))?;
        Ok(Self::new(tls, connection.into()))
    }

    pub(crate) fn server(tls: &Tls) -> Self {
        Self::new(tls, ServerConnection::new(tls.server.clone()).expect("the settings are valid").into())
    }

    fn new(tls: &Tls, mut connection: Connection) -> Self {
        connection.set_buffer_limit(None);
        Self {
            protection: tls.protection,
            connection,
            greetings: Some(Greetings::default()),
            binding: None,
            surplus: None,
            has_uncounted_byte: false,
            records_sent: 0,
            incoming: IncomingRecords::default(),
            wire_read: WireRead::default(),
            failure: None,
        }
    }

    #[inline]
    pub(crate) fn is_handshaking(&self) -> bool {
        self.greetings.is_some()
    }

    pub(crate) fn binding(&self) -> &Binding {
        self.binding.as_ref().expect("nothing is read before the handshake has ended")
    }

    /// What a call has meant by `Errno::PROTO`. The session is of no further use after that error.
    pub(crate) fn take_failure(&mut self) -> Option<ReadError> {
        self.failure.take()
    }

    /// Whether the peer's clear greeting has come.
    pub(crate) fn is_greeted(&self) -> bool {
        self.greetings.as_ref().is_none_or(|greetings| greetings.theirs.len() == size_of::<TcpGreeting>())
    }

    /// Ask after each step of the handshake and each read.
    #[inline]
    pub(crate) fn take_wire_read(&mut self) -> WireRead {
        std::mem::take(&mut self.wire_read)
    }

    /// Takes the handshake as far as one read of the socket brings it. `Errno::AGAIN` asks for another call when the socket
    /// has more, or has room.
    /// After a success, read at once: more may have come with the handshake's last bytes.
    pub(crate) fn handshake(&mut self, socket: &TcpSocket, buffer: &mut [u8]) -> Result<Secured, Errno> {
        let received = self.receive_handshake(socket, &mut buffer[..WIRE_RECORD_LEN]);
        // Even a peer that we refuse gets our greeting or an alert, from which it can tell why.
        let sent = self.flush(socket, false);
        match received {
            Ok(()) | Err(Errno::AGAIN) => sent.and(received)?,
            Err(error) => return Err(error),
        }
        let ours = TcpGreeting::before_tls(self.protection);
        let (ours, theirs) = (ours.as_bytes(), &self.greetings.as_ref().expect("it is handshaking").theirs[..]);
        let greetings = if matches!(self.connection, Connection::Client(_)) { [ours, theirs] } else { [theirs, ours] };
        let binding = self.connection.export_keying_material([0; 32], BINDING_LABEL, Some(&greetings.concat()));
        let binding = binding.map_err(|error| self.fail(&error))?;
        let has_certificates = self.protection == Protection::Certificates;
        let chain = self.connection.peer_certificates().filter(|_| has_certificates);
        let identity = chain.and_then(|chain| certificates::identity(chain.first()?)).map(Arc::new);
        (self.greetings, self.binding) = (None, Some(binding));
        Ok(Secured { binding, identity })
    }

    fn receive_handshake(&mut self, socket: &TcpSocket, buffer: &mut [u8]) -> Result<(), Errno> {
        if self.connection.is_handshaking() {
            let len = self.read_wire(socket, buffer)?;
            if len == 0 {
                return Err(Errno::CONNRESET);
            }
            let mut records = self.take_greeting(&buffer[..len])?;
            while self.connection.is_handshaking() && !records.is_empty() {
                self.decrypt(&mut records)?;
            }
            self.surplus = Some(records.into());
        }
        if self.connection.is_handshaking() { Err(Errno::AGAIN) } else { Ok(()) }
    }

    fn read_wire(&mut self, socket: &TcpSocket, buffer: &mut [u8]) -> Result<usize, Errno> {
        let len = socket.read(&[Destination::from(&mut *buffer)])?;
        self.wire_read = WireRead { len, may_have_more: len == buffer.len() };
        Ok(len)
    }

    /// Returns what follows the peer's greeting.
    fn take_greeting<'a>(&mut self, bytes: &'a [u8]) -> Result<&'a [u8], Errno> {
        let theirs = &mut self.greetings.as_mut().expect("it is handshaking").theirs;
        let (part, rest) = bytes.split_at(bytes.len().min(size_of::<TcpGreeting>() - theirs.len()));
        theirs.extend_from_slice(part);
        greeting::read(theirs, self.protection).map(|_| rest).map_err(|mismatch| {
            self.failure = Some(ReadError::Greeting(mismatch));
            Errno::PROTO
        })
    }

    /// Like [`TcpSocket::read`]: but the socket may have more even if this leaves room in the destinations, or gives
    /// `Errno::AGAIN`: see [`Self::take_wire_read`]. Only bytes of records that have been verified reach the destinations.
    ///
    /// It reads the socket at most once, since a peer decides how little plain text its bytes hold.
    pub(crate) fn read(
        &mut self,
        socket: &TcpSocket,
        destinations: &mut [Destination<'_>],
        buffer: &mut [u8],
    ) -> Result<usize, Errno> {
        let mut output = Output::new(destinations);
        if let Some(surplus) = self.surplus.take() {
            self.deliver(socket, &surplus, &mut output)?;
        }
        if output.room != 0 {
            // A record is of no use until it is whole, so this asks for enough to finish the last.
            let wanted = buffer.len().min(output.room + WIRE_RECORD_LEN);
            match self.read_wire(socket, &mut buffer[..wanted]) {
                Ok(len @ 1..) => self.deliver(socket, &buffer[..len], &mut output)?,
                end if output.len == 0 => return end,
                // The poller tells of a socket's end, so the next read finds that.
                _ => {}
            }
        }
        if output.len == 0 { Err(Errno::AGAIN) } else { Ok(output.len) }
    }

    /// Gives the output what has been decrypted, and then what `records` hold. Keeps what it has no room for.
    fn deliver(&mut self, socket: &TcpSocket, mut records: &[u8], output: &mut Output<'_, '_>) -> Result<(), Errno> {
        let may_have_grown = records.len() > IDLE_BUFFER_LEN;
        while output.room != 0 {
            let mut reader = self.connection.reader();
            match reader.fill_buf() {
                Ok([]) => return Err(Errno::CONNRESET),
                Ok(plain) => {
                    let len = output.put(plain);
                    reader.consume(len);
                }
                Err(_) if records.is_empty() => break,
                Err(_) => self.decrypt(&mut records).inspect_err(|_| _ = self.flush(socket, false))?,
            }
        }
        if output.room == 0 {
            self.surplus = Some(records.into());
        } else if may_have_grown {
            // rustls shrinks its own buffer when it is next asked to read.
            let _ = self.connection.read_tls(&mut Nothing);
        }
        Ok(())
    }

    /// Has rustls take and process the first of `records`, or as much as they have of it. rustls must hold no plain text.
    fn decrypt(&mut self, records: &mut &[u8]) -> Result<(), Errno> {
        let (mut part, whole_len) = self.incoming.take(records);
        while !part.is_empty() {
            if !matches!(self.connection.read_tls(&mut part), Ok(1..)) {
                return Err(self.fail(&rustls::Error::PeerSentOversizedRecord));
            }
        }
        let state = self.connection.process_new_packets().map_err(|error| self.fail(&error))?;
        let Some(len) = whole_len else { return Ok(()) };
        if state.plaintext_bytes_to_read() != 0 {
            self.incoming.count_with_text();
        } else if !self.incoming.count_without_text(len, self.is_handshaking()) {
            self.failure = Some(ReadError::Tls(NO_PLAIN_TEXT.into()));
            return Err(Errno::PROTO);
        }
        Ok(())
    }

    #[cold]
    fn fail(&mut self, error: &rustls::Error) -> Errno {
        self.failure.get_or_insert_with(|| ReadError::Tls(causes::of_session(error)));
        Errno::PROTO
    }

    /// Like [`TcpSocket::write`]: it counts all the bytes only if the kernel has them all.
    ///
    /// Records that the kernel refuses stay here, and their last byte is left out of the count. So the caller waits for
    /// room and offers that byte again, as with any socket.
    pub(crate) fn write(
        &mut self,
        socket: &TcpSocket,
        parts: &[Span<'_>],
        last: bool,
        buffer: &mut [u8],
    ) -> Result<usize, Errno> {
        let total = Span::total(parts);
        if self.is_handshaking() {
            return self.flush(socket, false).and(Err(Errno::AGAIN));
        }
        if total == 0 {
            return Ok(0);
        }
        let mut input = Input::new(parts);
        let mut taken = 0;
        if self.has_uncounted_byte {
            self.flush(socket, last || total > 1)?;
            self.has_uncounted_byte = false;
            taken = input.take(&mut [0]);
        }
        // Another thread may be changing the parts, so they cannot be lent to rustls as slices.
        let record = &mut buffer[..RECORD_LEN];
        while taken < total {
            for _ in 0..RECORDS_PER_WRITE.min((total - taken).div_ceil(RECORD_LEN)) {
                let len = input.take(record);
                self.encrypt(&record[..len])?;
                taken += len;
            }
            match self.flush(socket, last || taken < total) {
                Err(Errno::AGAIN) => {
                    self.has_uncounted_byte = true;
                    return Ok(taken - 1);
                }
                sent => sent?,
            }
        }
        Ok(taken)
    }

    fn encrypt(&mut self, plain: &[u8]) -> Result<(), Errno> {
        self.records_sent = self.records_sent.wrapping_add(1);
        if self.records_sent.is_multiple_of(RECORDS_PER_KEY) {
            let updated = match &mut self.connection {
                Connection::Client(client) => client.refresh_traffic_keys(),
                Connection::Server(server) => server.refresh_traffic_keys(),
            };
            updated.map_err(|error| self.fail(&error))?;
            self.incoming.expect_answer();
        }
        self.connection.writer().write_all(plain).map_err(|_| self.fail(&rustls::Error::EncryptError))
    }

    /// Writes what is left of our greeting, and the records that wait. If `more` follows, the kernel may hold them for that.
    fn flush(&mut self, socket: &TcpSocket, more: bool) -> Result<(), Errno> {
        if let Some(Greetings { sent, .. }) = &mut self.greetings {
            let ours = TcpGreeting::before_tls(self.protection);
            while let unsent @ [_, ..] = &ours.as_bytes()[*sent..] {
                *sent += socket.write(&[unsent.into()], self.connection.wants_write())?;
            }
        }
        while self.connection.wants_write() {
            let written = self.connection.write_tls(&mut SocketWriter { socket, more });
            written.map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))?;
        }
        Ok(())
    }
}

struct SocketWriter<'a> {
    socket: &'a TcpSocket,
    more: bool,
}

impl Write for SocketWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        Ok(self.socket.write(Span::from_io_slices(parts), self.more)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A source that never has bytes, and never ends.
struct Nothing;

impl io::Read for Nothing {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        Err(io::ErrorKind::WouldBlock.into())
    }
}
