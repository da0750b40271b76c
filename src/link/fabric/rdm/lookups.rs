//! Host names that are being looked up, each on a thread of its own, since a name server may take seconds.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use crate::host;
use crate::link::CloseCause;
use crate::link::fabric::packets::format::ChannelId;
use crate::os::process;

/// How many names are looked up at once.
const MAX_THREADS: usize = 32;

/// A name's addresses, or why it has none.
type Found = Result<Vec<SocketAddr>, CloseCause>;

/// A channel that waits for its peer's addresses.
struct Waiter {
    channel: ChannelId,
    port: u16,
    /// The end of its time.
    ends: Option<Instant>,
}

/// One thread. Nothing can interrupt it, so it is kept until it ends, even if nobody waits for it any more.
struct Lookup {
    name: String,
    found: Arc<OnceLock<Found>>,
    waiters: Vec<Waiter>,
}

#[derive(Default)]
pub(crate) struct Lookups {
    running: Vec<Lookup>,
    /// The names for which there is no thread yet.
    queued: VecDeque<(String, Waiter)>,
}

impl Lookups {
    /// Looks a name up for a channel, unless that is under way.
    pub(crate) fn start(&mut self, channel: ChannelId, ends: Option<Instant>, name: String, port: u16) {
        // An answer that nobody waited for may be old by now.
        self.running.retain(|lookup| !lookup.waiters.is_empty() || lookup.found.get().is_none());
        self.place(name, Waiter { channel, port, ends });
    }

    fn place(&mut self, name: String, waiter: Waiter) {
        if let Some(lookup) = self.running.iter_mut().find(|lookup| lookup.name == name) {
            return lookup.waiters.push(waiter);
        }
        if self.running.len() == MAX_THREADS {
            return self.queued.push_back((name, waiter));
        }
        let found = Arc::new(OnceLock::new());
        let (answer, host) = (Arc::clone(&found), name.clone());
        let look_up = move || _ = answer.set(host::look_up(&host, 0).map_err(CloseCause::Gone));
        if let Err(error) = process::spawn("fabricci-lookup", look_up) {
            _ = found.set(Err(CloseCause::Local(error)));
        }
        self.running.push(Lookup { name, found, waiters: vec![waiter] });
    }

    pub(crate) fn cancel(&mut self, channel: ChannelId) {
        self.running.iter_mut().for_each(|lookup| lookup.waiters.retain(|waiter| waiter.channel != channel));
        self.queued.retain(|(_, waiter)| waiter.channel != channel);
    }

    /// Whether a channel is waiting.
    pub(crate) fn any(&self) -> bool {
        !self.queued.is_empty() || self.running.iter().any(|lookup| !lookup.waiters.is_empty())
    }

    /// The channels that have their answer, each with the end of its time.
    pub(crate) fn take_finished(&mut self) -> Vec<(ChannelId, Option<Instant>, Found)> {
        let mut finished = Vec::new();
        self.running.retain(|lookup| {
            let Some(found) = lookup.found.get() else { return true };
            for &Waiter { channel, port, ends } in &lookup.waiters {
                let at_port = |sockets: Vec<_>| sockets.into_iter().map(|at| host::with_port(at, port)).collect();
                finished.push((channel, ends, found.clone().map(at_port)));
            }
            false
        });
        while self.running.len() < MAX_THREADS
            && let Some((name, waiter)) = self.queued.pop_front()
        {
            self.place(name, waiter);
        }
        finished
    }
}
