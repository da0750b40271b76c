//! Reading one connection by itself, and taking requests to connect by themselves.

use std::time::Duration;

use super::handle::{Handle, OwnedMessage};
use super::pace::Caller;
use super::shared::{Engine, Shared, Stage};
use crate::error::{DisconnectReason, Error, Result};
use crate::protocol::{PeerRequest, Read, Want};

pub(crate) enum Received {
    Message(OwnedMessage),
    /// With no reason if it was our own `disconnect`.
    End(Option<DisconnectReason>),
    /// The endpoint is closing.
    Closed,
}

impl Engine {
    /// Takes what has arrived. After each turn, a round of progress lets other connections in.
    #[inline]
    fn read(&mut self, reader: &Handle) -> Option<Received> {
        if self.stage != Stage::Open {
            return Some(Received::Closed);
        }
        if self.protocol.reading_turn_is_over() {
            self.round_between_events();
        }
        let id = reader.id();
        if let Some(reason) = reader.kept_end_reason() {
            return Some(Received::End(Some(reason)));
        }
        Some(match self.protocol.read(id)? {
            Read::Message(slot) => Received::Message(OwnedMessage::new(self.stock(id.token()).hand_out(), slot)),
            Read::End(None) => Received::End(None),
            Read::End(reason) => {
                reader.keep_end(reason, self.protocol.last_counters(id.token()));
                if !self.protocol.wants_events(id) {
                    self.forget_handle(&reader.shared().desk_sign, id.token());
                }
                Received::End(reason)
            }
        })
    }
}

impl Shared {
    /// One attempt.
    pub(crate) fn try_read(&self, reader: &Handle) -> Result<Option<Received>> {
        let mut engine = self.enter()?;
        engine.watch.note_call();
        if let Some(received) = engine.read(reader) {
            return Ok(Some(received));
        }
        let round = engine.look_for_news_out_of_line(Caller::Attempting);
        let received = engine.read(reader);
        engine.watch.note_attempt(received.is_some());
        drop(engine);
        if received.is_none() {
            self.stand_back(Caller::Attempting, round);
        }
        Ok(received)
    }

    /// Takes a request that has arrived.
    pub(crate) fn try_request(&self) -> Result<Option<Box<PeerRequest>>> {
        self.enter()?.protocol.take_request().transpose()
    }

    pub(crate) fn read(&self, reader: &Handle, timeout: Option<Duration>) -> Result<Received> {
        self.check_process()?;
        self.wait(Want::Message(reader.id()), timeout, |engine| engine.read(reader)).ok_or(Error::TimedOut)
    }
}

#[cfg(feature = "tokio")]
impl Shared {
    pub(crate) async fn read_async(self: &std::sync::Arc<Self>, reader: &Handle) -> Result<Received> {
        self.begin_await().await?;
        self.until(Want::Message(reader.id()), |engine| engine.read(reader)).await
    }

    pub(crate) async fn next_request(self: &std::sync::Arc<Self>) -> Result<Box<PeerRequest>> {
        self.begin_await().await?;
        self.until(Want::Request, |engine| engine.protocol.take_request()).await?
    }
}
