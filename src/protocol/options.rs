//! The calls that read and change an endpoint's or a connection's settings, and read its counters.

use std::time::Duration;

use super::counters::Counters;
use super::endpoint::Protocol;
use super::ids::ConnId;
use super::settings::{Settings, Timeouts};
use crate::error::Result;
use crate::link::Token;

impl Protocol {
    pub(crate) fn settings(&self) -> &Settings {
        &self.conns.state.settings
    }

    pub(crate) fn configure(&mut self, change: impl FnOnce(&mut Settings)) -> Result<()> {
        let mut settings = self.settings().clone();
        change(&mut settings);
        settings.check()?;
        self.conns.state.send_budget.set_max(settings.max_operations, settings.max_queued_bytes);
        self.conns.state.settings = settings;
        Ok(())
    }

    pub(crate) fn set_every_keepalive(&mut self, keepalive: Option<Duration>) -> Result<()> {
        self.configure(|settings| settings.timeouts.set_keepalive(keepalive))?;
        for (_, conn) in self.conns.table.iter_mut().filter(|(_, conn)| conn.is_open()) {
            conn.change_timeouts(&mut self.conns.state, |timeouts| timeouts.set_keepalive(keepalive));
        }
        Ok(())
    }

    pub(crate) fn timeouts(&mut self, id: ConnId) -> Result<Timeouts> {
        Ok(self.conns.find_wanted(id)?.0.deadlines.timeouts())
    }

    pub(crate) fn set_timeouts(&mut self, id: ConnId, change: impl FnOnce(&mut Timeouts)) -> Result<()> {
        let (conn, state) = self.conns.find_wanted(id)?;
        conn.change_timeouts(state, change);
        conn.mark_dirty(state);
        self.transmit_dirty();
        Ok(())
    }

    pub(crate) fn connection_counters(&mut self, id: ConnId) -> Result<Counters> {
        self.conns.find_wanted(id).map(|(conn, _)| conn.totals().with_queues(conn.sender.usage()))
    }

    /// The counters of a connection whose end has just been taken.
    pub(crate) fn last_counters(&self, token: Token) -> Counters {
        self.conns.table[token as usize].totals()
    }

    pub(crate) fn counters(&self) -> Counters {
        let state = &self.conns.state;
        let total = self.conns.table.iter().fold(state.past_totals, |total, (_, conn)| total.plus(&conn.totals()));
        total.with_queues(state.send_budget.used())
    }
}
