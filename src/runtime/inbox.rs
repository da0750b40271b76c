//! Reading an inbox, and taking requests to connect separately from events.

use std::time::Duration;

use super::backoff::Caller;
use super::handle::{Handle, OwnedMessage};
use super::shared::{Engine, Shared, Stage};
use crate::error::{DisconnectReason, Error, Result};
use crate::protocol::{InboxItem, PeerRequest, Protocol, Want};

pub(crate) enum InboxRead<M = OwnedMessage> {
    Message(M),
    /// With no reason if it was our own `disconnect`.
    End(Option<DisconnectReason>),
    /// The endpoint is closing.
    Closed,
}

impl<M> InboxRead<M> {
    #[inline]
    pub(crate) fn map<N>(self, convert: impl FnOnce(M) -> N) -> InboxRead<N> {
        match self {
            Self::Message(message) => InboxRead::Message(convert(message)),
            Self::End(reason) => InboxRead::End(reason),
            Self::Closed => InboxRead::Closed,
        }
    }

    /// What the program is told.
    #[inline]
    pub(crate) fn outcome(self) -> Result<Option<M>> {
        match self {
            Self::Message(message) => Ok(Some(message)),
            Self::End(None | Some(DisconnectReason::Closed)) => Ok(None),
            Self::End(_) => Err(Error::Disconnected),
            Self::Closed => Err(Error::Closed),
        }
    }
}

impl Engine {
    #[inline]
    pub(super) fn read(&mut self, reader: &Handle) -> Option<InboxRead> {
        self.read_by(reader, |protocol| protocol.read_inbox(reader.id()))
    }

    /// Takes what has arrived. After each turn, a round of progress lets other connections in.
    #[inline]
    pub(super) fn read_by(
        &mut self,
        reader: &Handle,
        take: impl FnOnce(&mut Protocol) -> Option<InboxItem>,
    ) -> Option<InboxRead> {
        if self.stage != Stage::Open {
            return Some(InboxRead::Closed);
        }
        if self.protocol.inbox_turn_is_over() {
            self.round_between_events();
        }
        let id = reader.id();
        if let Some(reason) = reader.kept_end_reason() {
            return Some(InboxRead::End(Some(reason)));
        }
        Some(match take(&mut self.protocol)? {
            InboxItem::Message(slot) => {
                InboxRead::Message(OwnedMessage::new(Handle::from_spares(self.refs_of(id.token())), slot))
            }
            InboxItem::End(None) => InboxRead::End(None),
            InboxItem::End(reason) => {
                reader.keep_end(reason, self.protocol.last_counters(id.token()));
                if !self.protocol.is_wanted(id) {
                    self.refs.remove(id.token());
                }
                InboxRead::End(reason)
            }
        })
    }
}

impl Shared {
    /// One attempt.
    pub(crate) fn try_read(&self, reader: &Handle) -> Result<Option<InboxRead>> {
        self.attempt_read(|engine| engine.read(reader))
    }

    /// Calls `read`, and if that finds nothing, calls it again after a round of progress.
    #[inline]
    pub(super) fn attempt_read<T>(&self, mut read: impl FnMut(&mut Engine) -> Option<T>) -> Result<Option<T>> {
        let mut engine = self.enter()?;
        engine.watch.note_call();
        if let Some(received) = read(&mut engine) {
            return Ok(Some(received));
        }
        let round = engine.poll_links(Caller::Attempting);
        let received = read(&mut engine);
        engine.watch.note_attempt(received.is_some());
        drop(engine);
        if received.is_none() {
            self.yield_if_contended(Caller::Attempting, round);
        }
        Ok(received)
    }

    /// Takes a request that has arrived.
    pub(crate) fn try_request(&self) -> Result<Option<Box<PeerRequest>>> {
        self.enter()?.protocol.take_request().transpose()
    }

    pub(crate) fn read(&self, reader: &Handle, timeout: Option<Duration>) -> Result<InboxRead> {
        self.check_process()?;
        self.wait(Want::Message(reader.id()), timeout, |engine| engine.read(reader)).ok_or(Error::TimedOut)
    }
}

#[cfg(feature = "tokio")]
impl Shared {
    pub(crate) async fn read_async(self: &std::sync::Arc<Self>, reader: &Handle) -> Result<InboxRead> {
        self.begin_await().await?;
        self.until(Want::Message(reader.id()), |engine| engine.read(reader)).await
    }

    pub(crate) async fn next_request(self: &std::sync::Arc<Self>) -> Result<Box<PeerRequest>> {
        self.begin_await().await?;
        self.until(Want::Request, |engine| engine.protocol.take_request()).await?
    }
}
