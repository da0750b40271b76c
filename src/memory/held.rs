//! Bytes of a region that a link goes on reading after the call that gave them.
#![allow(unsafe_code)]

use std::sync::Arc;

use smallvec::SmallVec;

use super::{Memory, Span};

/// The holder must copy or drop them when it is [told to stop](crate::link::Link::stop_sending_from) sending from their
/// memory. Until then the protocol keeps them valid.
pub(crate) struct HeldSpans {
    memory: Arc<Memory>,
    spans: SmallVec<[Span<'static>; 2]>,
}

// SAFETY: the spans are in `memory`, which any thread may read.
unsafe impl Send for HeldSpans {}

impl HeldSpans {
    /// The spans must be in `memory`, as those of a [`ZeroCopyBody`](crate::link::ZeroCopyBody) are.
    pub(crate) fn new(memory: &Arc<Memory>, spans: &[Span<'_>]) -> Self {
        // SAFETY: we keep memory that the endpoint owns alive. The program's own is valid until it is deregistered, and
        // that first tells every link to stop.
        let spans = spans.iter().map(|span| unsafe { Span::from_raw(span.start(), span.len()) }).collect();
        Self { memory: Arc::clone(memory), spans }
    }

    pub(crate) fn is_in(&self, memory: &Memory) -> bool {
        std::ptr::eq(&*self.memory, memory)
    }

    pub(crate) fn spans(&self) -> &[Span<'_>] {
        &self.spans
    }

    /// Whether the processor can copy them with no `SIGBUS`. The kernel needs no such check.
    pub(crate) fn are_readable(&self) -> bool {
        self.spans.iter().all(|&span| self.memory.can_still_read(span))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.spans.is_empty()
    }

    /// Forgets the first `len` bytes, or all that there are.
    pub(crate) fn advance(&mut self, mut len: usize) {
        self.spans.retain(|span| {
            let skipped = len.min(span.len());
            len -= skipped;
            *span = span.split(skipped).expect("within the span").1;
            span.len() != 0
        });
    }
}
