//! What providers expect of a thread that registers CUDA memory.
//!
//! They ask the driver for the *chunk* of memory around the address, which needs a current context, and then map only that
//! chunk. An allocator that grows in place, such as PyTorch's `expandable_segments`, makes one range of many.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_int, c_uint, c_void};
use std::ptr::null_mut;

use crate::memory::Gpu;

/// Calls a function of the driver that is already loaded, and turns a failure into a reason.
macro_rules! call {
    ($name:literal, $($argument:expr => $type:ty),*) => {
        match find($name).map(|at| std::mem::transmute::<*mut c_void, extern "C" fn($($type),*) -> c_uint>(at)($($argument),*)) {
            Some(0) => Ok(()),
            Some(code) => Err(format!("{} fails with CUDA error {code}", $name.to_string_lossy())),
            None => Err(format!("the driver lacks {}", $name.to_string_lossy())),
        }
    };
}

fn find(name: &CStr) -> Option<*mut c_void> {
    // SAFETY: both names are C strings. The driver is never unloaded, so its count need not be given back.
    unsafe {
        let driver = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
        (!driver.is_null()).then(|| libc::dlsym(driver, name.as_ptr())).filter(|function| !function.is_null())
    }
}

/// Runs `register` in the GPU's primary context, provided that the range lies in one chunk.
pub(crate) fn in_context<T>(gpu: Gpu, address: u64, len: usize, register: impl FnOnce() -> T) -> Result<T, String> {
    let (mut device, mut context, mut start, mut chunk_len) = (0, null_mut(), 0, 0);
    // SAFETY: these are the functions' types, each pointer is valid for its call, and we undo only what succeeded.
    unsafe {
        call!(c"cuDeviceGet", &mut device => *mut c_int, gpu.ordinal as c_int => c_int)?;
        call!(c"cuDevicePrimaryCtxRetain", &mut context => *mut *mut c_void, device => c_int)?;
        let outcome = call!(c"cuCtxPushCurrent_v2", context => *mut c_void).and_then(|()| {
            let found =
                call!(c"cuMemGetAddressRange_v2", &mut start => *mut u64, &mut chunk_len => *mut usize, address => u64);
            let outcome = found.and_then(|()| match address + len as u64 <= start + chunk_len as u64 {
                true => Ok(register()),
                false => Err("it spans several chunks of virtual memory, of which libfabric would map only one".into()),
            });
            let _ = call!(c"cuCtxPopCurrent_v2", &mut context => *mut *mut c_void);
            outcome
        });
        let _ = call!(c"cuDevicePrimaryCtxRelease_v2", device => c_int);
        outcome
    }
}
