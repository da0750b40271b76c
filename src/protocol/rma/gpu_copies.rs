//! Noticing that a connection's copies to or from a GPU have finished, and releasing what waited for them.

use super::staging::Released;
use super::state::RmaState;
use crate::memory::Memory;
use crate::protocol::conn::Conn;
use crate::protocol::endpoint::Connections;
use crate::protocol::open::Phase;
use crate::protocol::state::{EndpointState, enlist};

impl RmaState {
    #[inline]
    fn uses_gpu(&self) -> bool {
        self.initiator.staging.is_used() || self.responder.staging.is_used()
    }

    fn awaits_copies(&self) -> bool {
        self.initiator.staging.awaits_copies() || self.responder.staging.awaits_copies()
    }
}

impl Connections {
    /// Marks the connections whose copies have finished dirty.
    #[cold]
    pub(crate) fn poll_gpu_copies(&mut self) {
        let mut copying = std::mem::take(&mut self.state.copying);
        copying.retain(|&token| {
            let Some((conn, state)) = self.at(token) else { return false };
            conn.rma.is_listed = conn.rma.awaits_copies();
            if conn.rma.initiator.staging.take_news() | conn.rma.responder.staging.take_news() {
                conn.mark_dirty(state);
            }
            conn.rma.is_listed
        });
        self.state.copying = copying;
    }

    /// Hands the copier every byte that has arrived for `memory`, so that nothing writes it once the copier has drained.
    pub(super) fn flush_gpu_arrivals(&mut self, memory: &Memory) {
        for &token in self.state.copying.iter().chain(&self.state.dirty).take_while(|_| memory.gpu().is_some()) {
            if let Some(conn) = self.table.get_mut(token as usize) {
                conn.rma.initiator.staging.flush_arrivals();
                conn.rma.responder.staging.flush_arrivals();
            }
        }
    }
}

impl Conn {
    /// Completes and delivers what waited for the copies that have finished.
    pub(crate) fn finish_gpu_copies(&mut self, state: &mut EndpointState) {
        if !self.rma.uses_gpu() {
            return;
        }
        self.rma.initiator.fail_lost_reads(&mut self.sender);
        self.complete_finished(state);
        while let Some(released) = self.rma.responder.staging.release_message() {
            match released {
                Released::Deliver(message) if self.events.is_wanted() => self.queue_message(state, message),
                Released::Deliver(message) | Released::Discard(message) => {
                    self.counters.messages_received -= 1;
                    self.counters.bytes_received -= message.len() as u64;
                    self.note_taken(state, &message);
                    state.pool.put(message);
                }
            }
        }
        self.update_receive_gates();
        if let Some(reason) = self.rma.held_end.and_then(|reason| self.rma.hold_end_behind_gpu_writes(reason)) {
            self.queue_end(state, reason);
        }
    }

    /// Frees what was fetched from a GPU in vain, and has the copies that are running polled in each round.
    pub(crate) fn watch_gpu_copies(&mut self, state: &mut EndpointState) {
        if !self.rma.uses_gpu() {
            return;
        }
        let next_response =
            if self.phase() == Phase::Ended { u64::MAX } else { self.receiver.response_numbers().start };
        self.rma.initiator.staging.drop_fetched_before(self.sender.head_number());
        self.rma.responder.staging.drop_fetched_before(next_response);
        if self.rma.awaits_copies() {
            enlist(&mut state.copying, &mut self.rma.is_listed, self.id.token());
        }
    }
}
