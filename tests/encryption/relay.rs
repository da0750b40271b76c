//! A relay on loopback that knows where TLS records begin, and can record, slow or damage them.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use crate::common::{FEATURES_AT, GREETING_LEN};
use crate::support::*;

const RECORD_HEADER: usize = 5;
/// The length of a record that holds a key update: the message, its type and the tag.
const KEY_UPDATE_LEN: usize = RECORD_HEADER + 5 + 1 + 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Side {
    Client,
    Server,
}

/// What is done to one record.
#[derive(Clone, Copy, Debug)]
pub enum Damage {
    FlipBit,
    Drop,
    Repeat,
    /// Its second half is left out, and the next record follows.
    Shorten,
    /// The stream ends in its middle.
    Cut,
}

#[derive(Default)]
pub struct RelayState {
    /// All that came from each side of each socket.
    pub recordings: Vec<Vec<u8>>,
    pub stops_recording: bool,
    /// By side.
    pub key_updates: [usize; 2],
    /// The side whose record is damaged, and how many of its long records pass first.
    pub damage: Option<(Side, usize, Damage)>,
    /// By side, the feature bits to flip in the greeting.
    pub greeting_flips: [u8; 2],
    /// What each socket carries in each direction in a millisecond, at most.
    pub bytes_per_ms: Option<usize>,
    /// Where the sockets after the first go, if not to the server.
    pub detour: Option<String>,
}

pub struct Relay {
    listener: TcpListener,
    state: Arc<Mutex<RelayState>>,
}

impl Relay {
    pub fn new() -> Self {
        Self { listener: TcpListener::bind("127.0.0.1:0").unwrap(), state: Arc::default() }
    }

    pub fn state(&self) -> MutexGuard<'_, RelayState> {
        self.state.lock().unwrap()
    }

    /// Starts to relay, and returns the URI to dial.
    pub fn to(&self, server: &str) -> String {
        let (listener, state, mut target) = (self.listener.try_clone().unwrap(), self.state.clone(), server.to_owned());
        thread::spawn(move || -> io::Result<()> {
            loop {
                let (near, far) = (listener.accept()?.0, TcpStream::connect(tcp_address(&target).unwrap())?);
                for (side, from, to) in [(Side::Client, &near, &far), (Side::Server, &far, &near)] {
                    let (from, to, state) = (from.try_clone()?, to.try_clone()?, state.clone());
                    thread::spawn(move || (carry(side, &from, &to, &state), to.shutdown(Shutdown::Write)));
                }
                target = state.lock().unwrap().detour.clone().unwrap_or(target);
            }
        });
        format!("tcp://{}", self.listener.local_addr().unwrap())
    }
}

fn carry(side: Side, mut from: &TcpStream, mut to: &TcpStream, state: &Mutex<RelayState>) -> io::Result<()> {
    to.set_nodelay(true)?;
    let mut greeting = [0; GREETING_LEN];
    from.read_exact(&mut greeting)?;
    let is_tls = greeting[FEATURES_AT] != 0;
    let number = {
        let mut state = state.lock().unwrap();
        state.recordings.push(greeting.into());
        greeting[FEATURES_AT] ^= state.greeting_flips[side as usize];
        state.recordings.len() - 1
    };
    to.write_all(&greeting)?;
    loop {
        let mut record = if is_tls { read_record(from)? } else { read_some(from)? };
        let (damage, bytes_per_ms) = {
            let mut state = state.lock().unwrap();
            if !state.stops_recording {
                state.recordings[number].extend(&record);
            }
            state.key_updates[side as usize] += usize::from(record.len() == KEY_UPDATE_LEN);
            (state.damage_to(side, &record), state.bytes_per_ms)
        };
        let middle = record.len() / 2;
        match damage {
            None => {}
            Some(Damage::FlipBit) => record[middle] ^= 1,
            Some(Damage::Drop) => record.clear(),
            Some(Damage::Repeat) => record.extend_from_within(..),
            Some(Damage::Shorten) => record.truncate(middle),
            Some(Damage::Cut) => return to.write_all(&record[..middle]),
        }
        for piece in record.chunks(bytes_per_ms.unwrap_or(usize::MAX)) {
            to.write_all(piece)?;
            bytes_per_ms.inspect(|_| thread::sleep(ms(1)));
        }
    }
}

impl RelayState {
    fn damage_to(&mut self, side: Side, record: &[u8]) -> Option<Damage> {
        let (_, before, _) = self.damage.as_mut().filter(|(target, ..)| *target == side && record.len() > KIB)?;
        if *before > 0 {
            *before -= 1;
            return None;
        }
        self.damage.take().map(|(.., damage)| damage)
    }
}

fn read_record(mut from: &TcpStream) -> io::Result<Vec<u8>> {
    let mut record = vec![0; RECORD_HEADER];
    from.read_exact(&mut record)?;
    record.extend(vec![0; u16::from_be_bytes([record[3], record[4]]).into()]);
    from.read_exact(&mut record[RECORD_HEADER..]).map(|()| record)
}

fn read_some(mut from: &TcpStream) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; 16 * KIB];
    let len = from.read(&mut bytes)?;
    bytes.truncate(len);
    if len == 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(bytes) }
}
