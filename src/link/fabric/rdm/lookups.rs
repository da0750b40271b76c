//! Host names that are being looked up, each on a thread of its own, since a name server may take seconds.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use crate::host;
use crate::link::CloseCause;
use crate::link::fabric::packets::ChannelId;
use crate::os::process;

/// How many names are looked up at once. More cost threads, and fewer let slow names hold up the others.
const MAX_THREADS: usize = 32;

/// A name's addresses, or why it has none.
type LookupResult = Result<Vec<SocketAddr>, CloseCause>;

/// A channel that waits for its peer's addresses.
pub(super) struct LookupRequest {
    pub(super) channel: ChannelId,
    pub(super) name: String,
    pub(super) port: u16,
    /// When its connect times out.
    pub(super) ends: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Lookups {
    pub(super) waiting: Vec<LookupRequest>,
    /// Where each name's thread puts its result. Nothing can interrupt one, so it counts even if nobody waits any more.
    running: HashMap<String, Arc<OnceLock<LookupResult>>>,
}

impl Lookups {
    pub(super) fn start(&mut self, request: LookupRequest) {
        // A result that nobody waited for may be old by now.
        self.running.retain(|name, result| result.get().is_none() || self.waiting.iter().any(|it| it.name == *name));
        self.waiting.push(request);
        self.start_threads(self.waiting.len() - 1);
    }

    /// Looks up the names of the requests from this index on, unless that is under way or there are too many threads.
    fn start_threads(&mut self, first: usize) {
        for LookupRequest { name, .. } in &self.waiting[first..] {
            if self.running.len() < MAX_THREADS && !self.running.contains_key(name) {
                let result = self.running.entry(name.clone()).or_default();
                let (shared, name) = (Arc::clone(result), name.clone());
                let look_up = move || _ = shared.set(host::look_up(&name, 0).map_err(CloseCause::Gone));
                if let Err(error) = process::spawn("fabricci-lookup", look_up) {
                    _ = result.set(Err(CloseCause::Local(error)));
                }
            }
        }
    }

    /// The requests that have their result.
    pub(super) fn take_finished(&mut self) -> Vec<(LookupRequest, LookupResult)> {
        let mut finished = Vec::new();
        for (name, result) in self.running.extract_if(|_, result| result.get().is_some()) {
            for request in self.waiting.extract_if(.., |request| request.name == name) {
                let at_port =
                    |sockets: Vec<_>| sockets.into_iter().map(|at| host::with_port(at, request.port)).collect();
                let result = result.wait().clone().map(at_port);
                finished.push((request, result));
            }
        }
        self.start_threads(0);
        finished
    }
}
