//! The part of the CUDA driver's ABI that we use. `scripts/cuda-bindings` checks this file against NVIDIA's headers.
//!
//! The crates that bind the driver fix a CUDA version at build time, which the program's own use of them would have
//! to match, and panic on a missing library or function.
#![allow(unsafe_code, non_camel_case_types, non_snake_case, clippy::upper_case_acronyms)]

use std::ffi::{c_char, c_int, c_uchar, c_uint, c_void};

use libloading::Library;

pub(super) type CUresult = c_uint;
pub(super) type CUdevice = c_int;
pub(super) type CUdeviceptr = u64;
pub(super) type CUcontext = *mut c_void;
pub(super) type CUstream = *mut c_void;
pub(super) type CUpointer_attribute = c_uint;
pub(super) type CUstreamCaptureMode = c_uint;

pub(super) const CUDA_SUCCESS: c_uint = 0;
pub(super) const CUDA_ERROR_OUT_OF_MEMORY: c_uint = 2;
pub(super) const CU_MEMORYTYPE_DEVICE: c_uint = 2;
pub(super) const CU_POINTER_ATTRIBUTE_MEMORY_TYPE: c_uint = 2;
pub(super) const CU_POINTER_ATTRIBUTE_SYNC_MEMOPS: c_uint = 6;
pub(super) const CU_POINTER_ATTRIBUTE_IS_MANAGED: c_uint = 8;
pub(super) const CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: c_uint = 9;
pub(super) const CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: c_uint = 11;
pub(super) const CU_POINTER_ATTRIBUTE_RANGE_SIZE: c_uint = 12;
pub(super) const CU_POINTER_ATTRIBUTE_MAPPED: c_uint = 13;
pub(super) const CU_STREAM_NON_BLOCKING: c_uint = 1;
pub(super) const CU_STREAM_CAPTURE_MODE_RELAXED: c_uint = 2;
pub(super) const CU_MEMCPY_SRC_ACCESS_ORDER_STREAM: c_uint = 1;

#[derive(Default)]
#[repr(C)]
pub(super) struct CUmemLocation {
    r#type: c_uint,
    id: c_int,
}

#[derive(Default)]
#[repr(C)]
pub(super) struct CUmemcpyAttributes {
    pub(super) srcAccessOrder: c_uint,
    pub(super) srcLocHint: CUmemLocation,
    pub(super) dstLocHint: CUmemLocation,
    pub(super) flags: c_uint,
}

const FILE: &str = "libcuda.so.1";

impl DriverApi {
    /// Whether anybody in this process has loaded it.
    pub(super) fn is_loaded() -> bool {
        // SAFETY: with this flag nothing is loaded, and so none of its code runs.
        unsafe { libloading::os::unix::Library::open(Some(FILE), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }.is_ok()
    }
}

macro_rules! driver {
    (required { $($name:ident($($argument:ty),*);)* } optional { $($newer:ident($($its:ty),*);)* }) => {
        /// The driver's functions, under the names that it exports.
        pub(super) struct DriverApi {
            $(pub(super) $name: unsafe extern "C" fn($($argument),*) -> CUresult,)*
            $(pub(super) $newer: Option<unsafe extern "C" fn($($its),*) -> CUresult>,)*
            _library: Library,
        }

        impl DriverApi {
            pub(super) fn open() -> Result<Self, libloading::Error> {
                // SAFETY: the driver's constructors need nothing of us, each field has the type of its symbol, and
                // the library is kept beside them.
                unsafe {
                    let library = Library::new(FILE)?;
                    Ok(Self {
                        $($name: *library.get(stringify!($name).as_bytes())?,)*
                        $($newer: library.get(stringify!($newer).as_bytes()).ok().map(|symbol| *symbol),)*
                        _library: library,
                    })
                }
            }
        }
    };
}

driver! {
    required {
        cuInit(c_uint);
        cuGetErrorName(CUresult, *mut *const c_char);
        cuGetErrorString(CUresult, *mut *const c_char);
        cuDeviceGetCount(*mut c_int);
        cuDeviceGet(*mut CUdevice, c_int);
        cuDeviceGetName(*mut c_char, c_int, CUdevice);
        cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
        cuDevicePrimaryCtxRelease_v2(CUdevice);
        cuCtxPushCurrent_v2(CUcontext);
        cuCtxPopCurrent_v2(*mut CUcontext);
        cuThreadExchangeStreamCaptureMode(*mut CUstreamCaptureMode);
        cuPointerGetAttributes(c_uint, *mut CUpointer_attribute, *mut *mut c_void, CUdeviceptr);
        cuPointerSetAttribute(*const c_void, CUpointer_attribute, CUdeviceptr);
        cuMemAlloc_v2(*mut CUdeviceptr, usize);
        cuMemFree_v2(CUdeviceptr);
        cuMemsetD8Async(CUdeviceptr, c_uchar, usize, CUstream);
        cuMemGetAddressRange_v2(*mut CUdeviceptr, *mut usize, CUdeviceptr);
        cuMemHostAlloc(*mut *mut c_void, usize, c_uint);
        cuMemFreeHost(*mut c_void);
        cuStreamCreate(*mut CUstream, c_uint);
        cuStreamDestroy_v2(CUstream);
        cuStreamSynchronize(CUstream);
        cuMemcpyAsync(CUdeviceptr, CUdeviceptr, usize, CUstream);
    }
    optional {
        cuMemcpyBatchAsync(*mut CUdeviceptr, *mut CUdeviceptr, *mut usize, usize, *mut CUmemcpyAttributes, *mut usize, usize, *mut usize, CUstream);
        cuMemcpyBatchAsync_v2(*mut CUdeviceptr, *mut CUdeviceptr, *mut usize, usize, *mut CUmemcpyAttributes, *mut usize, usize, CUstream);
    }
}
