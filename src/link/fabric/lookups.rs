//! Host names that are being looked up, each on a thread of its own, since a name server may take seconds.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use super::packet::Id;
use crate::error::Result;
use crate::host;
use crate::os::process;

/// A name's addresses, or why it has none.
type Found = Result<Vec<SocketAddr>, String>;

/// One name, and the channels that wait for it.
struct Lookup {
    found: Arc<OnceLock<Found>>,
    /// Each with the end of its time.
    channels: Vec<(Id, Option<Instant>)>,
}

/// By host and port.
#[derive(Default)]
pub(super) struct Lookups(HashMap<(String, u16), Lookup>);

impl Lookups {
    /// Looks a name up for a channel, unless that is under way.
    pub(super) fn start(&mut self, channel: Id, ends: Option<Instant>, name: String, port: u16) -> Result<()> {
        let key = (name.clone(), port);
        if let Some(lookup) = self.0.get_mut(&key) {
            lookup.channels.push((channel, ends));
            return Ok(());
        }
        let found = Arc::new(OnceLock::new());
        let place = Arc::clone(&found);
        // Nothing can interrupt a lookup, so the thread is left to end by itself.
        process::spawn("fabricci-lookup", move || _ = place.set(host::look_up(&name, port)))?;
        self.0.insert(key, Lookup { found, channels: vec![(channel, ends)] });
        Ok(())
    }

    pub(super) fn cancel(&mut self, channel: Id) {
        self.0.retain(|_, lookup| {
            lookup.channels.retain(|&(id, _)| id != channel);
            !lookup.channels.is_empty()
        });
    }

    pub(super) fn any(&self) -> bool {
        !self.0.is_empty()
    }

    pub(super) fn take_finished(&mut self) -> Vec<(Id, Option<Instant>, Found)> {
        let mut finished = Vec::new();
        self.0.retain(|_, lookup| {
            let Some(found) = lookup.found.get() else { return true };
            finished.extend(lookup.channels.iter().map(|&(id, ends)| (id, ends, found.clone())));
            false
        });
        finished
    }
}
