//! Copies that fail.

use crate::driver::{fail_next_copies, on_stand_in};
use crate::*;

#[test]
fn a_failed_copy_fails_its_rma_and_the_fence_behind_it_and_sends_no_message() {
    on_stand_in(|link| {
        let pair = Pair::new(link);
        for (is_ours, is_write) in [(true, true), (true, false), (false, true), (false, false)] {
            for len in [100, 5 * MIB] {
                let (here, there) = if is_ours { (Home::Gpu, Home::Adopted) } else { (Home::Adopted, Home::Gpu) };
                let ours = Subject::new(&pair.client, here, &pattern(1, len));
                let theirs = Subject::new(&pair.server, there, &pattern(2, len));
                let start = |rma: Rma<'_>, context: u64| match is_write {
                    true => pair.to_server.write(rma, context).unwrap(),
                    false => pair.to_server.read(rma, context).unwrap(),
                };
                let rma = Rma::new(&ours, theirs.handle(), len);
                fail_next_copies();
                start(rma.message(b"never"), 0);
                start(rma.message(b"nor this").fence(), 1);
                let fault = if is_ours { RmaFault::GpuCopy } else { RmaFault::PeerGpuCopy };
                assert_eq!(pair.client.sent(), (0, Err(Error::Rma(fault))), "{is_ours} {is_write} {len}");
                assert_eq!(pair.client.sent(), (1, Err(Error::Rma(RmaFault::Fenced))));
                assert_names(&Error::Rma(fault), "GPU failed");

                // What the failed operation fetched ahead must not be taken for the next one's.
                if is_write { &ours } else { &theirs }.copy_in(0, &pattern(3, len)).unwrap();
                start(rma.message(b"again"), 2);
                assert_eq!((pair.client.sent(), pair.server.received()), ((2, Ok(())), b"again".to_vec()));
                assert!(ours.seen() == pattern(3, len) && theirs.seen() == pattern(3, len));
            }
        }
        pair.assert_works();
        let counters = pair.to_client.counters().unwrap();
        assert_eq!((counters.messages_received, counters.bytes_received), (9, 45));
    });
}

#[test]
fn a_failed_copy_in_or_out_gives_the_drivers_error() {
    on_stand_in(|link| {
        let endpoint = Endpoint::bind(link).unwrap();
        let region = on_gpu(&endpoint, b"before");
        fail_next_copies();
        assert_names(&region.copy_in(0, b"after").unwrap_err(), "CUDA_ERROR_ECC_UNCORRECTABLE");
        fail_next_copies();
        assert_names(&region.to_vec().unwrap_err(), "CUDA_ERROR_ECC_UNCORRECTABLE");
        assert_eq!(region.to_vec().unwrap(), b"before");
    });
}
