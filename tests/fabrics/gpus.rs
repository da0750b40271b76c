//! When an adapter may be given a GPU's memory, and that a region says which way its bytes go.
#![allow(unsafe_code)]

use std::env;

use fabricci::{GpuMemory, RmaMethod};

use crate::cuda;
use crate::driver::{self, Buffer, on_stand_in};
use crate::support::*;

const LEN: usize = 32 * KIB;

/// Part of the reason for which docs/gpu.md says that the link stages every region.
fn reason_to_stage(link: &str) -> Option<&'static str> {
    let profile = env::var("STRICT_PROVIDER_PROFILE").unwrap_or_default();
    match provider(link) {
        None if link.starts_with("sock:") => Some("in software"),
        None => Some("no RDMA adapter"),
        _ if !profile.contains("+hmem") => Some(""),
        _ if profile.contains("+cuda-failed") => Some("could not start CUDA"),
        Some("verbs") if env::var_os("FI_MR_CACHE_MAX_COUNT").is_none() => Some("FI_MR_CACHE_MAX_COUNT=0"),
        _ => None,
    }
}

/// Writes from a region and reads back into it, by the path that it names.
fn assert_moves(pair: &Pair, region: &Region, reason_to_stage: Option<&str>) {
    let (bytes, blank) = (pattern(1, region.len()), vec![0; region.len()]);
    let theirs = Memory::new(&pair.server, Kind::Allocated, bytes.len(), Access::ReadWrite);
    region.copy_in(0, &bytes).unwrap();
    for len in [1, 256, bytes.len()] {
        pair.to_server.write(Rma::new(region, theirs.handle(), len), Completion::Blocking).unwrap();
    }
    region.copy_in(0, &blank).unwrap();
    pair.to_server.read(Rma::new(region, theirs.handle(), bytes.len()), Completion::Blocking).unwrap();
    assert!(region.to_vec().unwrap() == bytes);
    assert_eq!(pair.to_server.rma_method() == Some(RmaMethod::Native), reason_to_stage.is_none());
    match reason_to_stage {
        Some(reason) => assert_names(&region.gpu_direct().unwrap_err(), reason),
        None => region.gpu_direct().unwrap(),
    }
}

/// Memory from the virtual memory functions, as PyTorch's `expandable_segments` has it.
fn virtual_memory(len: usize) -> GpuMemory {
    let mut address = 0;
    driver::in_context(0, || cuda!(c"stand_in_reserve", &mut address => *mut u64, 2 * len => usize, len => usize));
    GpuMemory::cuda(address, len)
}

#[test]
fn short_and_long_rma_take_the_path_that_the_region_names() {
    on_stand_in(|link| {
        let pair = Pair::new(link);
        assert_moves(&pair, &Buffer::holding(&[0; LEN]).register(&pair.client, Access::Local), reason_to_stage(link));
        assert_names(&pair.client.allocate(1, Access::Local).unwrap().gpu_direct().unwrap_err(), "host's memory");
    });
}

#[test]
fn virtual_memory_takes_the_same_path_unless_it_spans_chunks() {
    on_stand_in(|link| {
        let pair = Pair::new(link);
        let region = driver::register(&pair.client, virtual_memory(LEN), Access::Local).unwrap();
        assert_moves(&pair, &region, reason_to_stage(link));
        let region = driver::register(&pair.client, virtual_memory(MIB), Access::Local).unwrap();
        // Its chunks are looked at before libfabric can say that it has no CUDA.
        let reason = reason_to_stage(link).filter(|reason| !reason.contains("start CUDA"));
        assert_moves(&pair, &region, reason.or(Some("several chunks")));
    });
}
