//! Reading an inbox's next message into a buffer of the program's.

use std::ops::Range;
use std::time::Duration;

use super::handle::Handle;
use super::inbox::InboxRead;
use super::shared::Engine;
use crate::error::{Error, Result};
use crate::memory::{Caching, Destination, PostedBuffer};
use crate::protocol::Want;

/// The endpoint may write the buffer from the first attempt, until this has given a message or is dropped.
pub(crate) struct BufferRead {
    reader: Handle,
    buffer: PostedBuffer,
    may_be_posted: bool,
}

/// What was read, and which of a message's bytes are in the buffer already.
type Taken = Result<(InboxRead, Range<usize>)>;

impl Engine {
    fn read_into(&mut self, reader: &Handle, buffer: PostedBuffer) -> Option<Taken> {
        let mut landed = Ok(0..0);
        let read = self.read_by(reader, |protocol| {
            landed = protocol.offer_buffer(reader.id(), buffer);
            landed.is_ok().then(|| protocol.read_inbox(reader.id()))?
        });
        landed.map(|landed| Some((read?, landed))).transpose()
    }
}

impl BufferRead {
    pub(crate) fn new(reader: Handle, buffer: PostedBuffer) -> Self {
        Self { reader, buffer, may_be_posted: false }
    }

    pub(crate) fn attempt(&mut self) -> Result<Option<InboxRead<usize>>> {
        self.may_be_posted = true;
        let taken = self.reader.shared().attempt_read(|engine| engine.read_into(&self.reader, self.buffer))?;
        taken.map(|taken| self.copy_rest(taken)).transpose()
    }

    pub(crate) fn wait(&mut self, timeout: Option<Duration>) -> Result<InboxRead<usize>> {
        self.may_be_posted = true;
        let (shared, want) = (self.reader.shared(), Want::Message(self.reader.id()));
        shared.check_process()?;
        let taken = shared.wait(want, timeout, |engine| engine.read_into(&self.reader, self.buffer));
        self.copy_rest(taken.ok_or(Error::TimedOut)?)
    }

    #[cfg(feature = "tokio")]
    pub(crate) async fn next(&mut self) -> Result<InboxRead<usize>> {
        self.may_be_posted = true;
        let (shared, want) = (self.reader.shared(), Want::Message(self.reader.id()));
        shared.begin_await().await?;
        let taken = shared.until(want, |engine| engine.read_into(&self.reader, self.buffer)).await?;
        self.copy_rest(taken)
    }

    /// Copies the bytes that did not land in the buffer, which is too slow to do under the lock.
    fn copy_rest(&mut self, taken: Taken) -> Result<InboxRead<usize>> {
        let (read, landed) = taken?;
        Ok(read.map(|message| {
            self.may_be_posted = false;
            let bytes = message.bytes();
            for range in [0..landed.start, landed.end..bytes.len()] {
                Destination::fill([self.buffer.destination(range.clone())], bytes[range].into(), Caching::Usual);
            }
            bytes.len()
        }))
    }
}

impl Drop for BufferRead {
    fn drop(&mut self) {
        while self.may_be_posted
            && let Some(mut engine) = self.reader.shared().try_enter()
        {
            self.may_be_posted = !engine.protocol.withdraw_buffer(self.reader.id(), self.buffer);
        }
    }
}
