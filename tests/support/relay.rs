//! A slow line on loopback.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;

use super::{Duration, tcp_address};

/// Relays one connection to the `tcp` endpoint at `uri`, whose bytes pass at 16 Mbit/s. Returns the URI to dial.
pub fn slow_line_to(uri: &str) -> String {
    let (listener, server) = (TcpListener::bind("127.0.0.1:0").unwrap(), tcp_address(uri).unwrap().to_owned());
    let near_end = format!("tcp://{}", listener.local_addr().unwrap());
    thread::spawn(move || -> io::Result<()> {
        let (mut near, mut far) = (listener.accept()?.0, TcpStream::connect(server)?);
        let (mut from, mut to) = (near.try_clone()?, far.try_clone()?);
        thread::spawn(move || io::copy(&mut from, &mut to));
        let mut buffer = [0; 20_000];
        while let len @ 1.. = far.read(&mut buffer)? {
            near.write_all(&buffer[..len])?;
            thread::sleep(Duration::from_micros(len as u64 / 2));
        }
        Ok(())
    });
    near_end
}
