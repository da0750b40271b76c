//! Trying each address of a host's name until one answers.
//!
//! An address that fails is dropped. One that is silent goes to the back, and has twice as long in its next turn.

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::packet::Id;
use crate::link::{Cause, Rest};
use crate::uri::HostPort;

/// How long an address has to answer in its first turn.
const FIRST_TURN: Duration = Duration::from_millis(250);

/// One channel's progress through its peer's addresses.
pub(super) struct Attempts {
    /// The one being tried is first. Each has the length of its next turn.
    left: VecDeque<(SocketAddr, Duration)>,
    failures: Vec<String>,
    /// When the current turn ends. There is none before the first.
    deadline: Option<Instant>,
}

impl Attempts {
    pub(super) fn new(sockets: &[SocketAddr]) -> Self {
        Self {
            left: sockets.iter().map(|&socket| (socket, FIRST_TURN)).collect(),
            failures: Vec::new(),
            deadline: None,
        }
    }

    /// Ends the current turn, and gives the next address or the reason that there is none.
    pub(super) fn advance(&mut self, failed: Option<Cause>, now: Instant) -> Result<SocketAddr, Cause> {
        if let Some((socket, turn)) = self.deadline.and_then(|_| self.left.pop_front()) {
            match failed {
                None => self.left.push_back((socket, 2 * turn)),
                Some(Cause::Gone(reason)) => self.failures.push(format!("{}: {reason}", HostPort(socket))),
                Some(ours) => return Err(ours),
            }
        }
        let &(socket, turn) = self.left.front().ok_or_else(|| Cause::Gone(self.describe()))?;
        self.deadline = Some(now + turn);
        Ok(socket)
    }

    /// The last address has no rival, and keeps its turn.
    fn gives_way_at(&self) -> Option<Instant> {
        self.deadline.filter(|_| self.left.len() > 1)
    }

    pub(super) fn includes(&self, socket: SocketAddr) -> bool {
        self.left.iter().any(|&(left, _)| left == socket)
    }

    /// Every address, and what came of it.
    pub(super) fn describe(&self) -> String {
        let silent = self.left.iter().map(|&(socket, _)| format!("{}: no answer", HostPort(socket)));
        self.failures.iter().cloned().chain(silent).collect::<Vec<_>>().join("; ")
    }
}

/// The channels whose address has had its turn.
pub(super) fn overdue(all: &HashMap<Id, Attempts>, now: Instant) -> Vec<Id> {
    all.iter().filter(|(_, attempts)| attempts.gives_way_at().is_some_and(|at| at <= now)).map(|(&id, _)| id).collect()
}

/// How long a link may sleep before a turn ends.
pub(super) fn rest(all: &HashMap<Id, Attempts>) -> Rest {
    let first = all.values().filter_map(Attempts::gives_way_at).min();
    first.map_or(Rest::UntilSignalled, |at| Rest::For(at.saturating_duration_since(Instant::now())))
}
