//! What registration takes and refuses, and what it leaves behind.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::panic::catch_unwind;

use fabricci::{GpuKind, GpuMemory};

use crate::driver::{Buffer, count, in_context, on_any_gpu, on_stand_in, register, stand_in, with_library};
use crate::*;

fn refusal(endpoint: &Endpoint, address: u64, len: usize) -> Error {
    register(endpoint, GpuMemory::cuda(address, len), Access::Local).unwrap_err()
}

fn register_plainly(endpoint: &Endpoint, address: u64, len: usize) -> fabricci::Result<Region> {
    // SAFETY: each caller gives memory that outlives the region, or expects a refusal.
    unsafe { endpoint.register(address as *mut u8, len, Access::Local) }
}

#[test]
fn without_a_driver_the_error_says_so_and_the_hosts_memory_works() {
    alone(|_| {
        // SAFETY: the name is a C string.
        if unsafe { !libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY).is_null() } {
            return announce("SKIPPED: this machine has a CUDA driver");
        }
        let pair = Pair::new("sm://");
        for error in [refusal(&pair.client, 4096, 1), fabricci::gpus(GpuKind::Cuda).unwrap_err()] {
            assert_is!(error, Error::Unavailable { .. });
            assert_names(&error, "libcuda.so.1");
            assert_names(&error, "install NVIDIA's driver");
        }
        pair.assert_rma_works(100);
    });
}

#[test]
fn a_driver_with_no_gpu_gives_its_reason() {
    with_library(&stand_in(13000), &["sm://".into()], |link| {
        // SAFETY: this process has one thread.
        unsafe { std::env::set_var("STAND_IN_GPUS", "0") };
        driver::load();
        assert_names(&fabricci::gpus(GpuKind::Cuda).unwrap_err(), "CUDA_ERROR_NO_DEVICE");
        let pair = Pair::new(link);
        assert_names(&refusal(&pair.client, 4096, 1), "CUDA_ERROR_NO_DEVICE");
        pair.assert_rma_works(100);
    });
}

#[test]
fn memory_of_the_wrong_kind_or_length_is_refused_by_name() {
    on_any_gpu(|link| {
        let (endpoint, buffer, host) = (Endpoint::bind(link).unwrap(), Buffer::holding(&[0; 2 * MIB]), [0u8; 64]);
        assert_names(&refusal(&endpoint, host.as_ptr() as u64, 64), "is not in a GPU's memory");
        assert_names(&refusal(&endpoint, 0, 64), "null");
        assert_names(&refusal(&endpoint, buffer.address + 1, 2 * MIB), "past the end of their GPU allocation");
        assert_is!(refusal(&endpoint, buffer.address, usize::MAX), Error::TooLarge { .. });
        assert_names(&register_plainly(&endpoint, buffer.address + 5, 1).unwrap_err(), "cuda:0: use register_gpu");
        assert_eq!(register_plainly(&endpoint, host.as_ptr() as u64, 64).unwrap().gpu(), None);

        let tail = register(&endpoint, GpuMemory::cuda(buffer.address + 1, 2 * MIB - 1), Access::Local).unwrap();
        assert_eq!(
            (tail.as_ptr() as u64, tail.gpu()),
            (buffer.address + 1, Some(fabricci::gpus(GpuKind::Cuda).unwrap()[0]))
        );
        std::panic::set_hook(Box::new(|_| ()));
        // SAFETY: nothing writes the region.
        assert!(catch_unwind(move || unsafe { tail.as_slice() }.len()).is_err());
    });
}

#[test]
fn an_allocation_that_grows_in_place_is_taken_as_far_as_it_is_mapped() {
    on_stand_in(|link| {
        let (endpoint, mut address) = (Endpoint::bind(link).unwrap(), 0);
        in_context(0, || cuda!(c"stand_in_reserve", &mut address => *mut u64, 2 * MIB => usize, MIB => usize));
        assert_names(&refusal(&endpoint, address, MIB + 1), "past the mapped part");
        register(&endpoint, GpuMemory::cuda(address, MIB), Access::Local).unwrap().copy_in(MIB - 1, &[1]).unwrap();

        let hole = address + 512 * KIB as u64;
        in_context(0, || cuda!(c"stand_in_unmap", hole => u64));
        for (start, len) in [(address, MIB), (hole - 1, 2), (hole, 1)] {
            assert_names(&refusal(&endpoint, start, len), &format!("nothing is mapped at {hole:#x}"));
        }
        register(&endpoint, GpuMemory::cuda(address + 1, 512 * KIB - 1), Access::Local).unwrap();
    });
}

#[test]
fn regions_come_and_go_while_another_thread_captures_a_graph() {
    on_stand_in(|link| {
        let (endpoint, buffer) = (Endpoint::bind(link).unwrap(), Buffer::holding(b"graph"));
        cuda!(c"stand_in_capture", 1 => i32);
        let region = register(&endpoint, buffer.memory().after_stream(1), Access::Local).unwrap();
        assert_eq!(region.to_vec().unwrap(), b"graph");
        drop(endpoint.allocate_gpu(region.gpu().unwrap(), 100, Access::Local).unwrap());
        drop((region, endpoint));
        assert_eq!([c"pinned_bytes", c"allocations"].map(count), [0, 1]);
        cuda!(c"stand_in_capture", 0 => i32);

        const GLOBAL: u32 = 0;
        let mut mode = GLOBAL;
        cuda!(c"cuThreadExchangeStreamCaptureMode", &mut mode => *mut u32);
        assert_eq!(mode, GLOBAL, "the caller's mode has changed");
    });
}

#[test]
fn managed_memory_is_taken_as_either_kind() {
    on_any_gpu(|link| {
        let (endpoint, mut address) = (Endpoint::bind(link).unwrap(), 0);
        in_context(0, || cuda!(c"cuMemAllocManaged", &mut address => *mut u64, 4 => usize, 1 => u32));
        register(&endpoint, GpuMemory::cuda(address, 4), Access::Local).unwrap().copy_in(0, b"both").unwrap();
        assert_eq!(register_plainly(&endpoint, address, 4).unwrap().to_vec().unwrap(), b"both");
    });
}

#[test]
fn registration_waits_for_the_stream_that_it_is_given_and_makes_copies_synchronous() {
    on_any_gpu(|link| {
        let (endpoint, buffer, mut own) = (Endpoint::bind(link).unwrap(), Buffer::holding(&vec![0; MIB]), 0);
        in_context(0, || cuda!(c"cuStreamCreate", &mut own => *mut usize, 1 => u32));
        for (value, stream) in [(1, own), (2, 1), (3, 2)] {
            in_context(
                0,
                || cuda!(c"cuMemsetD8Async", buffer.address => u64, value => u8, MIB => usize, stream => usize),
            );
            let region = register(&endpoint, buffer.memory().after_stream(stream), Access::Local).unwrap();
            assert!(region.to_vec().unwrap() == vec![value; MIB]);
        }
        const SYNC_MEMOPS: u32 = 6;
        let mut is_set = 0u32;
        let mut value = (&raw mut is_set).cast::<c_void>();
        cuda!(c"cuPointerGetAttributes", 1 => u32, &SYNC_MEMOPS => *const u32, &mut value => *mut *mut c_void, buffer.address => u64);
        assert_eq!(is_set, 1);
    });
}

#[test]
fn an_allocated_region_is_zeroed_and_too_large_a_one_is_refused() {
    on_any_gpu(|link| {
        driver::load();
        let (endpoint, gpu) = (Endpoint::bind(link).unwrap(), fabricci::gpus(GpuKind::Cuda).unwrap()[0]);
        assert!(!gpu.name().unwrap().is_empty());
        for len in [0, 1, MIB] {
            assert!(endpoint.allocate_gpu(gpu, len, Access::Local).unwrap().into_vec().unwrap() == vec![0; len]);
        }
        let error = endpoint.allocate_gpu(gpu, 1 << 50, Access::Local).unwrap_err();
        assert_is!(error, Error::Exhausted { .. });
        assert_names(&error, "CUDA_ERROR_OUT_OF_MEMORY");
    });
}

#[test]
fn the_callers_context_stays_current_and_nothing_is_left_in_the_driver() {
    on_stand_in(|link| {
        let use_first_gpu = || {
            let endpoint = Endpoint::bind(link).unwrap();
            let region = endpoint.allocate_gpu(fabricci::gpus(GpuKind::Cuda).unwrap()[0], 100, Access::Local).unwrap();
            region.copy_in(0, b"used").unwrap();
            drop((endpoint, region));
            let mut current = 1;
            cuda!(c"cuCtxGetCurrent", &mut current => *mut usize);
            current
        };
        assert_eq!(in_context(1, use_first_gpu), driver::context(1));
        assert_eq!(use_first_gpu(), 0);
        assert_eq!([c"streams", c"pinned_bytes", c"allocations", c"context_counts"].map(count), [0, 0, 0, 1]);
    });
}

#[test]
fn a_forked_child_gets_errors_and_leaves_the_parents_gpu_alone() {
    on_any_gpu(|link| {
        let (pair, buffer) = (Pair::new(link), Buffer::holding(b"parent"));
        let gpu = fabricci::gpus(GpuKind::Cuda).unwrap()[0];
        let ours = register(&pair.client, buffer.memory(), Access::Local).unwrap();
        let theirs = pair.server.allocate_gpu(gpu, 6, Access::Local).unwrap();
        let window = theirs.window(&pair.to_client, Access::Write, Some(0..6)).unwrap();
        // SAFETY: the child uses only this library and the allocator, and ends by `exit`.
        let child = unsafe { libc::fork() };
        if child == 0 {
            assert_eq!((ours.copy_in(0, b"child"), ours.to_vec()), (Err(Error::Forked), Err(Error::Forked)));
            let own = Endpoint::bind("sm://").unwrap();
            assert_names(&refusal(&own, buffer.address, 6), "forked");
            assert_eq!(register_plainly(&own, b"host".as_ptr() as u64, 4).unwrap().to_vec().unwrap(), b"host");
            drop((window, ours, theirs, pair));
            std::process::exit(0);
        }
        let mut status = -1;
        // SAFETY: the pointer is valid for the call.
        assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
        pair.to_server.write(Rma::new(&ours, window.handle(), 6), Completion::Blocking).unwrap();
        assert_eq!(theirs.to_vec().unwrap(), b"parent");
    });
}

#[test]
fn a_process_may_exit_in_the_middle_of_a_transfer() {
    on_any_gpu(|link| {
        let pair = Pair::new(link);
        let (ours, theirs) = (on_gpu(&pair.client, &vec![1; 8 * MIB]), on_gpu(&pair.server, &vec![0; 8 * MIB]));
        pair.to_server.write(Rma::new(&ours, theirs.handle(), 8 * MIB), 0).unwrap();
        assert_is!(pair.server.get_event(), None);
        std::process::exit(0);
    });
}
