//! Copies a file by RMA: `file_copy receive NEW_PATH [URI]`, then `file_copy send PATH RECEIVER_URI [OWN_URI]`.
//!
//! The receiver offers a region of a few slots. The sender writes each chunk into the next slot, with its length as
//! the completion message, and the receiver answers once the slot is free. An empty message ends the file.
//! Each answer is the checksum so far, which the sender compares with its own.

use std::collections::VecDeque;
use std::error::Error;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::process::ExitCode;

use crc32fast::Hasher;
use fabricci::{Access, Attribute, Connection, Endpoint, Message, OwnedEvent, RemoteHandle, Rma};
use indicatif::{ProgressBar, ProgressStyle};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const CHUNK: usize = 1 << 20;
const SLOTS: usize = 4;

fn main() -> ExitCode {
    let args: Vec<_> = std::env::args().skip(1).collect();
    let outcome = match &args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["receive", path, own @ ..] => receive(path, own.first().copied()),
        ["send", path, receiver, own @ ..] => send(path, receiver, own.first().copied()),
        _ => Err("usage: file_copy receive NEW_PATH [URI] | file_copy send PATH RECEIVER_URI [OWN_URI]".into()),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    eprintln!("file_copy: {error}");
    ExitCode::FAILURE
}

fn send(path: &str, receiver: &str, own: Option<&str>) -> Result<()> {
    let file = File::open(path).map_err(|error| format!("cannot open {path}: {error}"))?;
    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} {bytes_per_sec}")?;
    let bar = ProgressBar::new(file.metadata()?.len()).with_style(style);
    let endpoint = own.map_or_else(Endpoint::new, Endpoint::bind)?;
    let slots = endpoint.allocate(SLOTS * CHUNK, Access::Local)?;
    endpoint.connect(receiver, b"", Attribute::ReliableOrdered, 0, None)?;
    let (connection, handle) = next_message(&endpoint)?;
    let target = RemoteHandle::from_bytes(&handle)?;

    let (mut checksum, mut chunk, mut unanswered) = (Hasher::new(), Vec::new(), VecDeque::new());
    for offset in (0..SLOTS * CHUNK).step_by(CHUNK).cycle() {
        chunk.clear();
        let len = (&file).take(CHUNK as u64).read_to_end(&mut chunk)?;
        if len == 0 {
            break;
        }
        if unanswered.len() == SLOTS {
            check_answer(&endpoint, &mut unanswered)?;
        }
        slots.copy_in(offset, &chunk)?;
        let rma = Rma::new(&slots, target, len).local_offset(offset).remote_offset(offset as u64);
        connection.write(rma.message(&(len as u32).to_le_bytes()), 0)?;
        checksum.update(&chunk);
        unanswered.push_back(checksum.clone().finalize());
        bar.inc(len as u64);
    }
    while !unanswered.is_empty() {
        check_answer(&endpoint, &mut unanswered)?;
    }
    connection.send(b"", 0)?;
    unanswered.push_back(checksum.clone().finalize());
    check_answer(&endpoint, &mut unanswered)?;
    bar.finish();
    println!("sent {} bytes, CRC-32 {:08x}", bar.position(), checksum.finalize());
    Ok(())
}

fn check_answer(endpoint: &Endpoint, unanswered: &mut VecDeque<u32>) -> Result<()> {
    let theirs = u32::from_le_bytes(next_message(endpoint)?.1[..].try_into()?);
    if unanswered.pop_front() == Some(theirs) { Ok(()) } else { Err("the receiver's checksum differs".into()) }
}

fn receive(path: &str, own: Option<&str>) -> Result<()> {
    let endpoint = own.map_or_else(Endpoint::new, Endpoint::bind)?;
    let file = File::create_new(path).map_err(|error| format!("cannot create {path}: {error}"))?;
    println!("{}", endpoint.uri());
    store(&endpoint, file).inspect_err(|_| _ = fs::remove_file(path))
}

fn store(endpoint: &Endpoint, mut file: File) -> Result<()> {
    let slots = endpoint.allocate(SLOTS * CHUNK, Access::Write)?;
    let mut accepting = true;
    let connection = loop {
        match endpoint.wait_event() {
            OwnedEvent::ConnectRequest(request) if std::mem::take(&mut accepting) => request.accept(0),
            OwnedEvent::Accept { result, .. } => break result?,
            OwnedEvent::DeviceFailed { error, .. } => return Err(error.into()),
            _ => {}
        }
    };
    connection.send(&slots.handle().to_bytes(), 0)?;

    let (mut checksum, mut buffer, mut total) = (Hasher::new(), vec![0; CHUNK], 0);
    for offset in (0..SLOTS * CHUNK).step_by(CHUNK).cycle() {
        let (_, message) = next_message(endpoint)?;
        if message.is_empty() {
            break;
        }
        let len = u32::from_le_bytes(message[..].try_into()?) as usize;
        let chunk = buffer.get_mut(..len).ok_or("the chunk is larger than its slot")?;
        slots.copy_out(offset, chunk)?;
        file.write_all(chunk)?;
        checksum.update(chunk);
        total += len;
        connection.send(&checksum.clone().finalize().to_le_bytes(), 0)?;
    }
    file.sync_all()?;
    let checksum = checksum.finalize();
    connection.send(&checksum.to_le_bytes(), 0)?;
    println!("received {total} bytes, CRC-32 {checksum:08x}");
    Ok(())
}

/// Waits for a message. Any failure on the way is an error, and any connect request is rejected.
fn next_message(endpoint: &Endpoint) -> Result<(Connection, Message)> {
    loop {
        match endpoint.wait_event() {
            OwnedEvent::Recv { connection, data, .. } => return Ok((connection, data)),
            OwnedEvent::Connect { result, .. } => _ = result?,
            OwnedEvent::Send { result, .. } => result?,
            OwnedEvent::Disconnected { reason, .. } => return Err(reason.into()),
            OwnedEvent::DeviceFailed { error, .. } => return Err(error.into()),
            _ => {}
        }
    }
}
