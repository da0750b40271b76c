//! A pair of rings with no socket, for tests. Only the first ring is used, and its mapping is open to scribbling.

use std::os::fd::AsFd;
use std::sync::atomic::AtomicU64;

use crate::link::Header;
use crate::link::shm::ring::Rings;
use crate::os::mapping::Mapping;

pub(crate) struct BareRing {
    writer: Rings,
    reader: Rings,
    mapping: Mapping,
}

impl BareRing {
    /// The length of the control page, which the ring follows.
    pub(crate) const START: usize = 4096;

    pub(crate) fn new(max_send_size: usize) -> Self {
        let (writer, file) = Rings::create(max_send_size).expect("memory for the rings");
        let reader = Rings::attach(file.as_fd()).expect("our own rings");
        let len = rustix::fs::fstat(&file).expect("the file's size").st_size as usize;
        Self { writer, reader, mapping: Mapping::shared(file.as_fd(), 0, len).expect("a third mapping") }
    }

    pub(crate) fn size(&self) -> usize {
        (self.mapping.len() - Self::START) / 2
    }

    pub(crate) fn word(&self, offset: usize) -> &AtomicU64 {
        self.mapping.word(offset)
    }

    /// Returns whether there was room.
    pub(crate) fn write(&mut self, header: Header, body: [&[u8]; 2]) -> bool {
        self.writer.write(header, &body.map(Into::into)).is_ok()
    }

    /// The next record, or `Err` if the ring is garbled.
    pub(crate) fn read(&mut self) -> Result<Option<(Header, Vec<u8>)>, ()> {
        let announced = self.reader.has_record();
        let record = self.reader.read().map_err(drop)?.map(|(header, body)| (header, body.to_vec()));
        assert_eq!(announced, record.is_some());
        Ok(record)
    }

    pub(crate) fn free_read(&mut self) {
        self.reader.free_read();
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::link::FRAME_OVERHEAD;
    use crate::protocol::{DEFAULT_MAX_MESSAGE, MAX_SHORT_MESSAGE};

    /// The largest message for which the rings have their smallest size.
    const TIGHTEST: usize = (128 << 10) / 3 - FRAME_OVERHEAD;

    #[derive(Clone, Debug)]
    enum Step {
        Write { len: usize, times: usize },
        Read { times: usize, free: bool },
    }

    fn step() -> impl Strategy<Value = Step> {
        prop_oneof![
            (0..40usize, 1..400usize).prop_map(|(len, times)| Step::Write { len, times }),
            (0..700usize, 1..100usize).prop_map(|(len, times)| Step::Write { len, times }),
            (0..100_000usize, 1..4usize).prop_map(|(len, times)| Step::Write { len, times }),
            (1..4usize, any::<bool>()).prop_map(|(times, free)| Step::Read { times, free }),
            (1..2000usize, any::<bool>()).prop_map(|(times, free)| Step::Read { times, free }),
        ]
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            cases: 64,
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_ring_is_a_queue_even_when_its_payloads_look_like_headers(
            max_send_size in prop::sample::select(vec![DEFAULT_MAX_MESSAGE, TIGHTEST, MAX_SHORT_MESSAGE]),
            steps in prop::collection::vec(step(), 0..120),
        ) {
            let largest = max_send_size + FRAME_OVERHEAD;
            let decoys = [Header::new(1, 0, 8, 1), Header::new(255, 0, 0, 0), Header::new(2, 1, 0, 7)];
            let decoys = decoys.map(|header| header.0.to_le_bytes()).concat().repeat(largest / 24 + 2);
            let (mut ring, mut model, mut count) = (BareRing::new(max_send_size), VecDeque::new(), 0);
            for step in steps.into_iter().chain([Step::Read { times: usize::MAX, free: true }]) {
                match step {
                    Step::Write { len, times } => {
                        for _ in 0..times {
                            count += 1;
                            let body = &decoys[count % 3 * 8..][..len.min(largest)];
                            let header = Header::new(1 + (count % 254) as u8, count as u8 % 16, body.len(), count as u32);
                            // Most go whole, as messages do.
                            let cut = if count % 4 == 0 { count % (body.len() + 1) } else { body.len() };
                            let parts = body.split_at(cut).into();
                            if !ring.write(header, parts) {
                                if !model.is_empty() {
                                    break;
                                }
                                ring.free_read();
                                prop_assert!(ring.write(header, parts), "an empty ring refused {} bytes", body.len());
                            }
                            model.push_back((header, body.to_vec()));
                        }
                    }
                    Step::Read { times, free } => {
                        for _ in 0..times.min(model.len() + 1) {
                            prop_assert_eq!(ring.read(), Ok(model.pop_front()));
                        }
                        if free {
                            ring.free_read();
                        }
                    }
                }
            }
        }
    }
}
