//! How long the last of a burst of sends takes to arrive, when the sender goes on to compute.
//!
//! | Arguments | Prints |
//! |---|---|
//! | `receive URI` | the URI that it has bound; then, once the sender has closed, the median delay in microseconds |
//! | `send SERVER SENDS BURSTS` | `done`, after that many bursts of `SENDS` messages |
//!
//! A URI such as `socket://127.0.0.1:0` means a plain socket. The receiver polls. A message is 8 bytes: in the last of
//! a burst, the nanoseconds of `CLOCK_MONOTONIC` at its send, and in the others zero.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use fabricci::{Attribute, Endpoint, Event};
use rustix::time::{ClockId, clock_gettime};

const PLAIN_SOCKET: &str = "socket://";
/// The sender sleeps for this long before a burst.
const IDLE: Duration = Duration::from_millis(10);
/// The sender spins for this long after a burst, with no call to the library.
const COMPUTING: Duration = Duration::from_millis(10);

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["receive", uri] => {
            let mut delays = uri.strip_prefix(PLAIN_SOCKET).map_or_else(|| receive(uri), receive_plain)?;
            delays.sort();
            println!("{}", *delays.get(delays.len() / 2).context("no burst arrived")? as f64 / 1e3);
        }
        ["send", server, sends, bursts] => {
            match server.strip_prefix(PLAIN_SOCKET) {
                Some(address) => send_plain(address, sends.parse()?, bursts.parse()?)?,
                None => send(server, sends.parse()?, bursts.parse()?)?,
            }
            println!("done");
        }
        _ => bail!("usage: bursts receive URI | send SERVER SENDS BURSTS"),
    }
    Ok(())
}

fn nanoseconds() -> i64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec * 1_000_000_000 + time.tv_nsec
}

/// The nanoseconds since a message was sent, if it is the last of its burst.
fn delay(message: [u8; 8]) -> Option<i64> {
    let sent = i64::from_le_bytes(message);
    (sent != 0).then(|| nanoseconds() - sent)
}

fn burst(sends: u32, mut send: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
    std::thread::sleep(IDLE);
    for _ in 1..sends {
        send(&[0; 8])?;
    }
    send(&nanoseconds().to_le_bytes())?;
    let start = Instant::now();
    while start.elapsed() < COMPUTING {}
    Ok(())
}

fn send(server: &str, sends: u32, bursts: u32) -> Result<()> {
    let endpoint = Endpoint::facing(server)?;
    let connection = endpoint.connect_blocking(server, &[], Attribute::ReliableOrdered, 0, None)?;
    for _ in 0..bursts {
        burst(sends, |message| Ok(connection.send(message, 0)?))?;
        for _ in 0..sends {
            endpoint.with_event(|event| match event {
                Event::Send { result, .. } => Ok(result?),
                other => bail!("unexpected {other:?}"),
            })?;
        }
    }
    Ok(())
}

fn send_plain(address: &str, sends: u32, bursts: u32) -> Result<()> {
    let mut socket = TcpStream::connect(address)?;
    socket.set_nodelay(true)?;
    (0..bursts).try_for_each(|_| burst(sends, |message| Ok(socket.write_all(message)?)))
}

fn receive(uri: &str) -> Result<Vec<i64>> {
    let endpoint = Endpoint::bind(uri)?;
    println!("{}", endpoint.uri());
    let (mut delays, mut is_open) = (Vec::new(), true);
    while is_open {
        endpoint.poll(|event| {
            match event {
                Event::ConnectRequest(request) => request.accept(0),
                Event::Recv { data, .. } => delays.extend(delay(data.try_into()?)),
                Event::Disconnected { .. } => is_open = false,
                _ => {}
            }
            anyhow::Ok(())
        })?;
    }
    Ok(delays)
}

fn receive_plain(address: &str) -> Result<Vec<i64>> {
    let listener = TcpListener::bind(address)?;
    println!("{PLAIN_SOCKET}{}", listener.local_addr()?);
    let (socket, _) = listener.accept()?;
    socket.set_nonblocking(true)?;
    let (mut reader, mut delays, mut message) = (BufReader::new(Polled(socket)), Vec::new(), [0; 8]);
    while !reader.fill_buf()?.is_empty() {
        reader.read_exact(&mut message)?;
        delays.extend(delay(message));
    }
    Ok(delays)
}

/// A non-blocking socket whose reads spin until something comes.
struct Polled(TcpStream);

impl Read for Polled {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.0.read(buffer) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                outcome => return outcome,
            }
        }
    }
}
