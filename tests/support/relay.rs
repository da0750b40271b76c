//! A slow or long line on loopback.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;

use super::{Duration, Instant, ms, tcp_address};

/// Relays connections to a `tcp` endpoint. They share its rate in each direction.
pub struct Line {
    /// The URI to dial.
    pub uri: String,
    towards_server: Arc<Direction>,
}

struct Direction {
    bytes_per_second: f64,
    delay: Duration,
    free_at: Mutex<Instant>,
    carried: AtomicUsize,
}

impl Line {
    pub fn to(uri: &str, megabits: f64, round_trip: Duration) -> Self {
        let (listener, server) = (TcpListener::bind("127.0.0.1:0").unwrap(), tcp_address(uri).unwrap().to_owned());
        let [there, back] = [(); 2].map(|()| {
            let (bytes_per_second, delay) = (megabits * 1e6 / 8.0, round_trip / 2);
            Arc::new(Direction { bytes_per_second, delay, free_at: Instant::now().into(), carried: 0.into() })
        });
        let line =
            Self { uri: format!("tcp://{}", listener.local_addr().unwrap()), towards_server: Arc::clone(&there) };
        thread::spawn(move || -> io::Result<()> {
            loop {
                let (near, far) = (listener.accept()?.0, TcpStream::connect(&server)?);
                Arc::clone(&there).carry(near.try_clone()?, far.try_clone()?);
                Arc::clone(&back).carry(far, near);
            }
        });
        line
    }

    /// The bytes that have gone from the clients to the server.
    pub fn carried(&self) -> usize {
        self.towards_server.carried.load(Ordering::Relaxed)
    }
}

impl Direction {
    fn carry(self: Arc<Self>, mut from: TcpStream, mut to: TcpStream) {
        let (departures, arrivals) = mpsc::channel::<(Instant, Vec<u8>)>();
        thread::spawn(move || {
            let mut buffer = vec![0; (self.bytes_per_second / 50.0) as usize];
            while let Ok(len @ 1..) = from.read(&mut buffer) {
                let mut free_at = self.free_at.lock().unwrap();
                let sent_at =
                    Instant::now().max(*free_at) + Duration::from_secs_f64(len as f64 / self.bytes_per_second);
                *free_at = sent_at;
                drop(free_at);
                self.carried.fetch_add(len, Ordering::Relaxed);
                departures.send((sent_at + self.delay, buffer[..len].into())).ok();
                thread::sleep(sent_at.saturating_duration_since(Instant::now() + ms(10)));
            }
        });
        thread::spawn(move || -> io::Result<()> {
            to.set_nodelay(true)?;
            for (due, bytes) in arrivals {
                thread::sleep(due.saturating_duration_since(Instant::now()));
                to.write_all(&bytes)?;
            }
            to.shutdown(Shutdown::Write)
        });
    }
}
