//! Mixed traffic whose every byte and completion is checked: a node that serves its peers and drives them too.

use std::collections::{HashMap, VecDeque};
use std::thread;

use crate::support::*;

const REGION: usize = 512 * KIB;
/// How many messages of one connection may await their echo.
const WINDOW: u64 = 16;
/// Marks the contexts of the connections that a node starts.
const OURS: u64 = 1 << 63;

#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    pub connects: u64,
    pub messages: u64,
    pub rma_bytes: u64,
    pub failed_operations: u64,
}

/// A write that is being read back.
struct Transfer {
    data: Vec<u8>,
    target: Memory,
    _source: Memory,
}

/// One connection that a node drives.
struct Stream {
    peer: String,
    connected: bool,
    remote: Option<Remote>,
    /// How many more steps it takes before it disconnects.
    life: usize,
    /// The unfinished operations in order, each with the transfer that it ends.
    unfinished: VecDeque<Option<Transfer>>,
    completed: u64,
    sent: u64,
    echoed: u64,
    last_event: Instant,
}

impl Stream {
    fn step(&mut self, endpoint: &Endpoint, random: &mut Random) -> Result<(), Error> {
        let remote = self.remote.as_ref().unwrap();
        let context = self.completed + self.unfinished.len() as u64;
        let text = message(self.sent, random.length(remote.connection.max_send_size()));
        if random.below(4) > 0 || self.unfinished.iter().any(Option::is_some) {
            remote.connection.send(&text, context)?;
            self.unfinished.push_back(None);
            self.sent += 1;
            return Ok(());
        }
        let data = pattern(random.below(1 << 30) as u64, random.length(REGION));
        let [from, to, theirs] = [(); 3].map(|()| Kind::BOTH[random.below(2)]);
        let source = Memory::holding(endpoint, from, &data, Access::Local);
        let target = Memory::new(endpoint, to, data.len(), Access::Local);
        let offset = random.below(REGION - data.len() + 1) as u64;
        let rma = |local| Rma::new(local, remote.handle(theirs), data.len()).remote_offset(offset);
        remote.connection.write(rma(&source).message(&text), context)?;
        self.unfinished.push_back(None);
        self.sent += 1;
        remote.connection.read(rma(&target).fence(), context + 1)?;
        self.unfinished.push_back(Some(Transfer { data, target, _source: source }));
        Ok(())
    }
}

pub struct Node {
    pub endpoint: Endpoint,
    pub totals: Totals,
    server: Server,
    streams: HashMap<u64, Stream>,
    /// The peers that were killed. Any failure that involves another is a fault.
    dead: Vec<String>,
    random: Random,
    /// Sleeps now and then, to leave most of the processor free.
    gentle: bool,
}

impl Node {
    pub fn new(link: &str, seed: u64, gentle: bool) -> Self {
        let (endpoint, random) = (Endpoint::bind(link).unwrap(), Random::new(seed));
        // The first shared region opens a descriptor that lasts as long as the endpoint, and is no leak.
        endpoint.allocate(1, Access::ReadWrite).unwrap();
        Self {
            endpoint,
            totals: Totals::default(),
            server: Server::default(),
            streams: HashMap::new(),
            dead: Vec::new(),
            random,
            gentle,
        }
    }

    /// Starts a child process that runs [`live`](Self::live).
    pub fn spawn(link: &str, seed: u64, gentle: bool) -> Process {
        Process::spawn(&format!("{seed} {gentle} {link}"), |arguments| {
            let arguments: Vec<_> = arguments.split(' ').collect();
            Self::live(arguments[2], arguments[0].parse().unwrap(), arguments[1] == "true");
        })
    }

    /// Tells the parent a new node's URI, and drives for ever the URI that it is then told.
    pub fn live(link: &str, seed: u64, gentle: bool) {
        let mut node = Self::new(link, seed, gentle);
        Parent::tell(node.endpoint.uri());
        node.drive(&Parent::hear());
        loop {
            node.run_for(PATIENCE);
        }
    }

    /// Keeps one more connection to `peer` busy, replacing it now and then, until the peer is killed.
    pub fn drive(&mut self, peer: &str) {
        self.totals.connects += 1;
        let id = OURS | self.totals.connects;
        Remote::dial(&self.endpoint, peer, REGION, id);
        let (life, unfinished, last_event) = (self.random.length(2000), VecDeque::new(), Instant::now());
        let stream = Stream {
            peer: peer.into(),
            connected: false,
            remote: None,
            life,
            unfinished,
            completed: 0,
            sent: 0,
            echoed: 0,
            last_event,
        };
        self.streams.insert(id, stream);
    }

    pub fn run_for(&mut self, time: Duration) {
        let start = Instant::now();
        while let Some(left) = time.checked_sub(start.elapsed()) {
            if let Some(event) = self.endpoint.wait_event_timeout(left) {
                self.handle(event);
            }
            if self.gentle && self.random.below(16) == 0 {
                thread::sleep(ms(5));
            }
        }
        for stream in self.streams.values() {
            assert!(stream.last_event.elapsed() < PATIENCE, "the connection to {} has stalled", stream.peer);
        }
    }

    /// Kills a peer, and returns how long it took until every connection and operation with it had ended.
    pub fn kill(&mut self, victim: &mut Echo) -> Duration {
        victim.assert_alive();
        self.dead = vec![victim.uri.clone()];
        let start = Instant::now();
        victim.signal(rustix::process::Signal::KILL);
        self.run_until_rid_of(&victim.uri);
        let took = start.elapsed();
        victim.kill();
        took
    }

    fn run_until_rid_of(&mut self, peer: &str) {
        let start = Instant::now();
        while self.server.knows(peer) || self.streams.values().any(|stream| stream.peer == peer) {
            assert!(start.elapsed() < PATIENCE, "the death of {peer} was not reported");
            self.handle(self.endpoint.event());
        }
    }

    /// Lets the connections that it drives finish, and takes the remaining events.
    pub fn wind_down(&mut self) {
        self.gentle = false;
        self.streams.values_mut().for_each(|stream| stream.life = 0);
        let start = Instant::now();
        while let Some(event) = self.endpoint.wait_event_timeout(if self.streams.is_empty() { QUIET } else { PATIENCE })
        {
            assert!(start.elapsed() < PATIENCE, "the traffic did not end");
            self.dispatch(event);
        }
        assert!(self.streams.is_empty(), "a connection has stalled");
    }

    fn handle(&mut self, event: OwnedEvent) {
        if let Some(peer) = self.dispatch(event).filter(|peer| !self.dead.contains(peer)) {
            self.drive(&peer);
        }
    }

    /// Returns the peer of a driven connection that this event has ended.
    fn dispatch(&mut self, event: OwnedEvent) -> Option<String> {
        let id = match &event {
            OwnedEvent::Connect { context, .. } => *context,
            other => other.connection().map_or(0, Connection::context),
        };
        if id & OURS == 0 {
            self.server.handle(&self.endpoint, event);
            return None;
        }
        let Some(stream) = self.streams.get_mut(&id) else { panic!("{event:?} came after the end") };
        let may_fail = self.dead.contains(&stream.peer);
        let is_connect = matches!(event, OwnedEvent::Connect { .. });
        assert_ne!(std::mem::replace(&mut stream.connected, true), is_connect, "Connect must come first, and once");
        stream.last_event = Instant::now();
        match event {
            OwnedEvent::Connect { result: Ok(_), .. } => {}
            OwnedEvent::Recv { connection, data, .. } if stream.remote.is_none() => {
                stream.remote = Some(Remote::new(connection, &data))
            }
            OwnedEvent::Recv { data, .. } => {
                assert_eq!(number_of(&data), stream.echoed);
                stream.echoed += 1;
                self.totals.messages += 1;
            }
            OwnedEvent::Send { context, result, .. } if result.is_ok() || may_fail => {
                assert_eq!(context, stream.completed);
                stream.completed += 1;
                self.totals.failed_operations += u64::from(result.is_err());
                let transfer = stream.unfinished.pop_front().expect("an operation completed twice");
                if let (Some(transfer), Ok(())) = (transfer, result) {
                    assert!(transfer.target.contents() == transfer.data, "RMA damaged the data");
                    self.totals.rma_bytes += 2 * transfer.data.len() as u64;
                }
            }
            OwnedEvent::Connect { .. } | OwnedEvent::Disconnected { .. } if may_fail => {
                assert_eq!(stream.unfinished.len(), 0, "operations were left without a completion");
                return self.streams.remove(&id).map(|stream| stream.peer);
            }
            other => panic!("unexpected {other:?}"),
        }
        while stream.remote.is_some() && stream.life > 0 && stream.sent - stream.echoed < WINDOW {
            match stream.step(&self.endpoint, &mut self.random) {
                Err(Error::Disconnected) if may_fail => return None,
                other => other.unwrap(),
            }
            stream.life -= 1;
        }
        let remote = stream.remote.as_ref()?;
        if stream.life > 0 || stream.echoed < stream.sent || !stream.unfinished.is_empty() {
            return None;
        }
        remote.connection.disconnect();
        self.streams.remove(&id).map(|stream| stream.peer)
    }
}
