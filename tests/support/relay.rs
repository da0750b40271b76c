//! Relays on loopback: a slow or long line, and a network that caps each flow.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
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

/// Relays each socket at a capped rate, as a cloud's network does. A test can stall, cut or misdirect single flows.
pub struct CappedNetwork {
    /// The URI to dial.
    pub uri: String,
    server: Arc<Mutex<String>>,
    flows: Arc<Mutex<Vec<Arc<RelayedFlow>>>>,
}

/// One socket's way through a [`CappedNetwork`].
pub struct RelayedFlow {
    /// Towards the client, and towards the server.
    ends: [TcpStream; 2],
    is_stalled: AtomicBool,
    is_cut: AtomicBool,
    open_directions: AtomicUsize,
    carried: AtomicUsize,
}

/// What a cap applies to.
#[derive(Clone, Copy, PartialEq)]
pub enum Cap {
    EachFlow,
    WholeLine,
}

impl CappedNetwork {
    pub fn to(uri: &str, megabits: f64, cap: Cap) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (server, flows) = Default::default();
        let network = Self { uri: format!("tcp://{}", listener.local_addr().unwrap()), server, flows };
        network.lead_to(uri);
        let (server, flows) = (Arc::clone(&network.server), Arc::clone(&network.flows));
        let shared_free_at = Arc::new(Mutex::new(Instant::now()));
        thread::spawn(move || {
            for near in listener.incoming().map_while(Result::ok) {
                let Ok(far) = TcpStream::connect(&*server.lock().unwrap()) else { continue };
                let (is_stalled, is_cut, carried) = Default::default();
                let flow =
                    Arc::new(RelayedFlow { ends: [near, far], is_stalled, is_cut, open_directions: 2.into(), carried });
                flows.lock().unwrap().push(Arc::clone(&flow));
                for from in 0..2 {
                    let own_free_at = Arc::new(Mutex::new(Instant::now()));
                    let free_at = if cap == Cap::WholeLine { Arc::clone(&shared_free_at) } else { own_free_at };
                    let flow = Arc::clone(&flow);
                    thread::spawn(move || flow.carry(from, megabits * 1e6 / 8.0, &free_at));
                }
            }
        });
        network
    }

    /// Sends the sockets that come from now on to `uri`, as a load balancer may.
    pub fn lead_to(&self, uri: &str) {
        *self.server.lock().unwrap() = tcp_address(uri).unwrap().to_owned();
    }

    /// All that there have been, the oldest first.
    pub fn flows(&self) -> Vec<Arc<RelayedFlow>> {
        self.flows.lock().unwrap().clone()
    }

    pub fn open_flows(&self) -> Vec<Arc<RelayedFlow>> {
        self.flows().into_iter().filter(|flow| flow.open_directions.load(Ordering::Relaxed) != 0).collect()
    }
}

impl RelayedFlow {
    /// The bytes that have passed, in both directions.
    pub fn carried(&self) -> usize {
        self.carried.load(Ordering::Relaxed)
    }

    /// A stalled flow passes on neither bytes nor the end of its stream.
    pub fn set_stalled(&self, is_stalled: bool) {
        self.is_stalled.store(is_stalled, Ordering::Relaxed);
    }

    /// Ends the client's socket (0) or the server's (1), and loses the bytes under way. The other end hears of it unless
    /// the flow is stalled.
    pub fn cut(&self, end: usize) {
        self.is_cut.store(true, Ordering::Relaxed);
        self.ends[end].shutdown(Shutdown::Both).ok();
    }

    fn carry(&self, from: usize, bytes_per_second: f64, free_at: &Mutex<Instant>) {
        let (mut from, mut to, mut buffer) = (&self.ends[from], &self.ends[1 - from], vec![0; 50_000]);
        to.set_nodelay(true).ok();
        loop {
            let len = from.read(&mut buffer).unwrap_or(0);
            while self.is_stalled.load(Ordering::Relaxed) {
                thread::sleep(ms(1));
            }
            if len == 0 || self.is_cut.load(Ordering::Relaxed) || to.write_all(&buffer[..len]).is_err() {
                break;
            }
            self.carried.fetch_add(len, Ordering::Relaxed);
            let mut free_at = free_at.lock().unwrap();
            // It makes up for a short delay, so that a busy machine does not change the rate.
            let sent_at =
                (Instant::now() - ms(4)).max(*free_at) + Duration::from_secs_f64(len as f64 / bytes_per_second);
            *free_at = sent_at;
            drop(free_at);
            thread::sleep(sent_at.saturating_duration_since(Instant::now()));
        }
        to.shutdown(Shutdown::Write).ok();
        self.open_directions.fetch_sub(1, Ordering::Relaxed);
    }
}
