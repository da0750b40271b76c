//! A stream of messages, writes or reads over a long line, which a relay on loopback stands in for.
//!
//! | Arguments | Prints |
//! |---|---|
//! | `receive URI` | the URI that it has bound |
//! | `relay SERVER ROUND_TRIP_MS MEGABITS` | the URI that leads to the server over such a line, whose rate is for each socket |
//! | `send\|write\|read SERVER COUNT LEN...` | the microseconds for each of `COUNT` operations, whose lengths take turns |
//!
//! A URI such as `socket://127.0.0.1:0` means a plain socket, which only sends. The time runs from the first send on a new connection until
//! the sender knows that the last has arrived.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use fabricci::{Access, Attribute, Builder, Bytes, Completion, Endpoint, Error, OwnedEvent, RemoteHandle, Rma};

const PLAIN_SOCKET: &str = "socket://";
const LONGEST: usize = 128 << 20;
/// The relay moves bytes in packets of up to this length.
const PACKET: usize = 128 << 10;
/// How far ahead of the line the relay accepts bytes, as a router's queue does.
const QUEUE: Duration = Duration::from_millis(2);

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["receive", uri] => uri.strip_prefix(PLAIN_SOCKET).map_or_else(|| receive(uri), receive_plain),
        ["relay", server, round_trip, megabits] => {
            relay(server, Duration::from_secs_f64(round_trip.parse::<f64>()? / 2e3), megabits.parse()?)
        }
        [how @ ("send" | "write" | "read"), server, count, ref lens @ ..] if !lens.is_empty() => {
            let (count, lens) = (count.parse()?, lens.iter().map(|len| len.parse()).collect::<Result<Vec<_>, _>>()?);
            let data = Bytes::from(vec![1; lens.iter().copied().max().unwrap_or(0)]);
            let messages = lens.iter().cycle().take(count).map(|&len| data.slice(..len));
            let time = match server.strip_prefix(PLAIN_SOCKET) {
                Some(address) => send_plain(address, messages)?,
                None => send(server, how, &data, messages)?,
            };
            println!("{}", time.as_secs_f64() * 1e6 / count as f64);
            Ok(())
        }
        _ => {
            bail!("usage: line receive URI | relay SERVER ROUND_TRIP_MS MEGABITS | send|write|read SERVER COUNT LEN...")
        }
    }
}

fn builder() -> Builder {
    Endpoint::builder().max_send_size(LONGEST)
}

fn receive(uri: &str) -> Result<()> {
    let endpoint = builder().bind(uri)?;
    let region = endpoint.allocate(LONGEST, Access::ReadWrite)?;
    println!("{}", endpoint.uri());
    loop {
        match endpoint.wait_event() {
            OwnedEvent::ConnectRequest(request) => request.accept(0),
            OwnedEvent::Accept { result, .. } => result?.send_silent(&region.handle().to_bytes(), 0)?,
            _ => {}
        }
    }
}

fn send(server: &str, how: &str, data: &Bytes, messages: impl Iterator<Item = Bytes>) -> Result<Duration> {
    let endpoint = builder().facing(server)?;
    let connection = endpoint.connect_blocking(server, &[], Attribute::ReliableOrdered, 0, None)?;
    let OwnedEvent::Recv { data: handle, .. } = endpoint.wait_event() else { bail!("the server sent no handle") };
    let (handle, source) = (RemoteHandle::from_bytes(&handle)?, endpoint.share(data.clone())?);
    let target = endpoint.allocate(data.len(), Access::Local)?;
    let until_taken = |start: &dyn Fn() -> Result<(), Error>| loop {
        match start() {
            Err(Error::Full) => _ = endpoint.wait_event(),
            outcome => break outcome,
        }
    };
    let start = Instant::now();
    for message in messages {
        until_taken(&|| match how {
            "write" => connection.write(Rma::new(&source, handle, message.len()), Completion::Silent(0)),
            "read" => connection.read(Rma::new(&target, handle, message.len()), Completion::Silent(0)),
            _ => connection.send_bytes(message.clone(), Completion::Silent(0)),
        })?;
    }
    until_taken(&|| connection.send_blocking(&[]))?;
    Ok(start.elapsed())
}

fn receive_plain(address: &str) -> Result<()> {
    let listener = TcpListener::bind(address)?;
    println!("{PLAIN_SOCKET}{}", listener.local_addr()?);
    let (mut socket, mut buffer) = (listener.accept()?.0, vec![0; 1 << 20]);
    while socket.read(&mut buffer)? != 0 {}
    Ok(())
}

/// It gathers short messages, as a program that wants speed would.
fn send_plain(address: &str, messages: impl Iterator<Item = Bytes>) -> Result<Duration> {
    let mut socket = TcpStream::connect(address)?;
    socket.set_nodelay(true)?;
    let (mut writer, start) = (io::BufWriter::with_capacity(64 << 10, socket.try_clone()?), Instant::now());
    for message in messages {
        writer.write_all(&message)?;
    }
    writer.flush()?;
    socket.shutdown(Shutdown::Write)?;
    socket.read_to_end(&mut Vec::new())?;
    Ok(start.elapsed())
}

fn relay(server: &str, delay: Duration, megabits: f64) -> Result<()> {
    let (scheme, address) = server.split_once("://").context("the server is a URI")?;
    let listener = TcpListener::bind("127.0.0.1:0")?;
    println!("{scheme}://{}", listener.local_addr()?);
    for near in listener.incoming() {
        let (near, far) = (near?, TcpStream::connect(address)?);
        carry(near.try_clone()?, far.try_clone()?, delay, megabits);
        carry(far, near, delay, megabits);
    }
    Ok(())
}

/// Starts the two threads of one direction: one paces what enters the line, and the other delays it.
fn carry(mut from: TcpStream, mut to: TcpStream, delay: Duration, megabits: f64) {
    let ((departures, arrivals), (used, spare)) = (mpsc::channel(), mpsc::channel());
    thread::spawn(move || -> Result<()> {
        let mut free_at = Instant::now();
        loop {
            let mut packet: Vec<u8> = spare.try_recv().unwrap_or_else(|_| vec![0; PACKET]);
            let len = from.read(&mut packet).unwrap_or(0);
            free_at = free_at.max(Instant::now()) + Duration::from_secs_f64(len as f64 * 8e-6 / megabits);
            departures.send((free_at + delay, packet, len))?;
            if len == 0 {
                return Ok(());
            }
            thread::sleep(free_at.saturating_duration_since(Instant::now() + QUEUE));
        }
    });
    thread::spawn(move || -> io::Result<()> {
        to.set_nodelay(true)?;
        for (due, packet, len) in arrivals {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            to.write_all(&packet[..len])?;
            let _ = used.send(packet);
        }
        to.shutdown(Shutdown::Write)
    });
}
