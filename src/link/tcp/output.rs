//! What a socket has yet to send: copied bytes, and between them the bodies that are read from their regions.

use smallvec::SmallVec;

use crate::link::ZeroCopyBody;
use crate::memory::{HeldSpans, Memory, Span};

/// The most parts that the kernel takes in one write.
const MAX_WRITE_PARTS: usize = 1024;

/// The parts of one write. Those of a few contiguous frames need no allocation.
pub(super) type WriteParts<'a> = SmallVec<[Span<'a>; 16]>;

#[derive(Default)]
pub(super) struct Output {
    /// Appending to these adds to the end of the output.
    pub(super) bytes: Vec<u8>,
    bodies: Vec<HeldBody>,
}

/// What is left of a [`ZeroCopyBody`].
struct HeldBody {
    /// How many of the copied bytes go before it.
    position: usize,
    parts: HeldSpans,
    len: usize,
}

impl Output {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.bytes.is_empty() && self.bodies.is_empty()
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.bodies.iter().fold(self.bytes.len(), |len, body| len + body.len)
    }

    pub(super) fn holds_bodies(&self) -> bool {
        !self.bodies.is_empty()
    }

    pub(super) fn add_body(&mut self, body: ZeroCopyBody<'_>) {
        let (position, parts) = (self.bytes.len(), HeldSpans::new(body.memory, body.parts));
        self.bodies.push(HeldBody { position, parts, len: Span::total(body.parts) });
    }

    /// The start of the output followed by `tail`, in as many parts as one write takes.
    #[inline]
    pub(super) fn first_parts<'a>(&'a self, tail: &[Span<'a>]) -> WriteParts<'a> {
        let (mut parts, mut start) = (WriteParts::new(), 0);
        let mut add =
            |more: &[Span<'a>]| parts.extend_from_slice(&more[..more.len().min(MAX_WRITE_PARTS - parts.len())]);
        for body in &self.bodies {
            add(&[self.bytes[start..body.position].into()]);
            add(body.parts.spans());
            start = body.position;
        }
        add(&[self.bytes[start..].into()]);
        add(tail);
        parts
    }

    /// Drops the first `len` bytes, which it must have.
    #[inline]
    pub(super) fn advance(&mut self, mut len: usize) {
        let mut of_bytes = 0;
        self.bodies.retain_mut(|body| {
            let before = len.min(body.position - of_bytes);
            let of_body = body.len.min(len - before);
            (len, of_bytes) = (len - before - of_body, of_bytes + before);
            // Nothing more is dropped once a body is left, so `of_bytes` is final for those that stay.
            body.position -= of_bytes;
            body.len -= of_body;
            body.parts.advance(of_body);
            !body.parts.is_empty()
        });
        self.bytes.drain(..of_bytes + len);
    }

    /// Whether the processor can read what has yet to go of `memory`, or with `None` of any memory.
    pub(super) fn is_readable(&self, memory: Option<&Memory>) -> bool {
        let mut bodies = self.bodies.iter().filter(|body| memory.is_none_or(|memory| body.parts.is_in(memory)));
        bodies.all(|body| body.parts.are_readable())
    }

    /// Copies what has yet to go of `memory`, which is valid during this call, and does not touch it again.
    pub(super) fn stop_sending_from(&mut self, memory: &Memory) {
        let mut copied = 0;
        self.bodies.retain_mut(|body| {
            body.position += copied;
            if !body.parts.is_in(memory) {
                return true;
            }
            let later = self.bytes.split_off(body.position);
            Span::append(body.parts.spans(), &mut self.bytes);
            self.bytes.extend_from_slice(&later);
            copied += body.len;
            false
        });
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn it_has_the_bytes_of_a_plain_queue(steps in vec((0..4, 0..2usize, 0..40usize), 0..40)) {
            let memories = [0..100u8, 100..200].map(|bytes| Memory::keeping(bytes.collect()));
            let (mut output, mut expected) = (Output::default(), Vec::new());
            for (step, which, len) in steps {
                let memory = &memories[which];
                match step {
                    0 => [&mut output.bytes, &mut expected].into_iter().for_each(|to| to.extend(200..200 + len as u8)),
                    1 => {
                        let parts = [memory.span(len, len).unwrap(), memory.span(3, 5).unwrap()];
                        output.add_body(ZeroCopyBody { memory, parts: &parts, until_arrival: false });
                        Span::append(&parts, &mut expected);
                    }
                    2 => output.advance(expected.drain(..expected.len().min(2 * len)).len()),
                    _ => {
                        output.stop_sending_from(memory);
                        prop_assert_eq!(Arc::strong_count(memory), 1);
                    }
                }
                prop_assert_eq!(output.len(), expected.len());
                prop_assert_eq!(&Span::concat(&output.first_parts(&[])).unwrap(), &expected);
            }
        }
    }
}
