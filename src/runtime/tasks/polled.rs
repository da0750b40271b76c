//! Reading and feeding for types that are polled and not awaited, such as streams. Neither allocates.

use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tokio::task::coop::poll_proceed;

use super::wait::TaskWait;
use crate::error::{Error, Result};
use crate::memory::Span;
use crate::protocol::{NewOperation, Protocol, Report, Want};
use crate::runtime::handle::Handle;
use crate::runtime::inbox::InboxRead;
use crate::runtime::operations::LinePlace;
use crate::runtime::shared::{Engine, Shared};

/// The waits of one inbox's reader.
pub(crate) struct PolledRead {
    wait: TaskWait<Arc<Shared>>,
    /// Another message had arrived behind the latest that it gave.
    pub(crate) has_more: bool,
}

impl PolledRead {
    pub(crate) fn new(reader: &Handle) -> Self {
        Self { wait: TaskWait::new(Arc::clone(reader.shared()), Want::Message(reader.id())), has_more: false }
    }

    pub(crate) fn poll(&mut self, cx: &mut Context<'_>, reader: &Handle) -> Poll<Result<InboxRead>> {
        let budget = ready!(poll_proceed(cx));
        reader.shared().join_runtime_if_manual()?;
        let read = |engine: &mut Engine| {
            engine.read(reader).inspect(|_| self.has_more = engine.protocol.inbox_has_message(reader.id()))
        };
        let received = ready!(self.wait.poll(cx, read));
        budget.made_progress();
        Poll::Ready(received)
    }
}

impl Shared {
    /// For a call that comes with most reads or writes, and changes nothing that a sleeper waits for. So the unlock has
    /// nothing to do.
    pub(crate) fn without_waking<T>(&self, call: impl FnOnce(&mut Protocol) -> T) -> Option<T> {
        self.check_process().ok()?;
        Some(call(&mut self.engine.lock_without_earning_bias().protocol))
    }
}

/// One writer's place in its connection's line, and its wait, while the connection is full.
#[derive(Default)]
pub(crate) struct PolledFeed(Option<WaitForRoom>);

struct WaitForRoom {
    wait: TaskWait<Arc<Shared>>,
    in_line: LinePlace<Arc<Shared>>,
    len: usize,
}

impl PolledFeed {
    /// The length of the message that it waits for room for. Until that is over, no poll may offer a longer one.
    pub(crate) fn awaited_len(&self) -> Option<usize> {
        self.0.as_ref().map(|waiting| waiting.len)
    }

    /// Like [`Shared::feed`]. Nothing has been sent while it is pending.
    pub(crate) fn poll(
        &mut self,
        cx: &mut Context<'_>,
        writer: &Handle,
        message: &NewOperation<'_>,
    ) -> Poll<Result<()>> {
        let budget = ready!(poll_proceed(cx));
        let fed = ready!(self.poll_within_budget(cx, writer, message));
        self.0 = None;
        budget.made_progress();
        Poll::Ready(fed)
    }

    fn poll_within_budget(
        &mut self,
        cx: &mut Context<'_>,
        writer: &Handle,
        message: &NewOperation<'_>,
    ) -> Poll<Result<()>> {
        let (shared, id, len) = (writer.shared(), writer.id(), message.queued_bytes());
        let start = |engine: &mut Engine, when_full| engine.start(id, message, Report::NONE, when_full);
        let WaitForRoom { wait, in_line, .. } = match &mut self.0 {
            Some(waiting) => waiting,
            None => {
                if let (NewOperation::Message(parts), true) = (message, shared.signals.has_background)
                    && shared.send_beside_tasks(id, Span::from_io_slices(parts), Report::NONE)
                {
                    return Poll::Ready(Ok(()));
                }
                shared.join_runtime_if_manual()?;
                let mut in_line = LinePlace::new(Arc::clone(shared), id);
                in_line.may_be_absent = true;
                match in_line.attempt(&mut *shared.enter()?, len, start) {
                    Err(Error::Full) => {}
                    started => return Poll::Ready(started),
                }
                self.0.insert(WaitForRoom { wait: TaskWait::new(Arc::clone(shared), in_line.want()), in_line, len })
            }
        };
        wait.poll(cx, |engine| in_line.attempt_in_turn(engine, len, start))?
    }
}
