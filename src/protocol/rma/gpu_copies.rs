//! What follows when a connection's copies to or from a GPU finish.

use crate::memory::Memory;
use crate::protocol::conn::Conn;
use crate::protocol::endpoint::Connections;
use crate::protocol::open::peer::Phase;
use crate::protocol::rma::staging::pending_writes::Released;
use crate::protocol::state::{EndpointState, enlist};

impl Connections {
    /// Has the connections whose copies have finished pumped.
    #[cold]
    pub(crate) fn look_at_copies(&mut self) {
        let mut copying = std::mem::take(&mut self.state.copying);
        copying.retain(|&token| {
            let Some(conn) = self.conns.get_mut(token as usize) else { return false };
            conn.rma.is_listed = conn.rma.awaits_copies();
            if conn.rma.ours.take_copy_news() | conn.rma.theirs.take_copy_news() {
                conn.mark_dirty(&mut self.state);
            }
            conn.rma.is_listed
        });
        self.state.copying = copying;
    }

    /// Hands the copier every byte that has arrived for `memory`, so that nothing writes it once that has drained.
    pub(crate) fn send_arrivals_for(&mut self, memory: &Memory) {
        if memory.gpu().is_none() {
            return;
        }
        for &token in self.state.copying.iter().chain(&self.state.dirty) {
            if let Some(conn) = self.conns.get_mut(token as usize) {
                conn.rma.ours.send_arrivals();
                conn.rma.theirs.send_arrivals();
            }
        }
    }
}

impl Conn {
    /// Completes and delivers what waited for the copies that have finished.
    #[cold]
    pub(crate) fn settle_copies(&mut self, state: &mut EndpointState) {
        self.rma.ours.settle_copies(&mut self.sender);
        self.retire(state);
        while let Some(released) = self.rma.theirs.release_message() {
            match released {
                Released::Deliver(message) if self.wants_events => self.deliver_now(state, message),
                Released::Deliver(message) | Released::Discard(message) => {
                    self.counters.messages_received -= 1;
                    self.counters.bytes_received -= message.len() as u64;
                    self.note_taken(state, &message);
                    state.pool.put(message);
                }
            }
        }
        let is_landing = self.rma.is_landing();
        if let Some(reason) = self.rma.untold_end.take_if(|_| !is_landing) {
            self.announce_end(state, reason);
        }
    }

    /// Frees what was fetched in vain, and has the copies that are running looked at in each round.
    #[cold]
    pub(crate) fn watch_copies(&mut self, state: &mut EndpointState) {
        self.rma.ours.drop_fetched_before(self.sender.next_number());
        self.rma.theirs.drop_fetched_before(if self.phase == Phase::Ended {
            u64::MAX
        } else {
            self.receiver.replies_sent
        });
        if self.rma.awaits_copies() {
            enlist(&mut state.copying, &mut self.rma.is_listed, self.id.token());
        }
    }
}
