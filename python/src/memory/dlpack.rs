//! Tensors that share their memory through DLPack.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_void};
use std::ptr::NonNull;
use std::slice;

use pyo3::ffi;
use pyo3::prelude::*;

use super::layout::Layout;
use crate::errors::invalid;
use crate::python_code::with_exit_guard;

/// The device types whose memory the CPU can use: its own, and that which CUDA or ROCm has pinned.
const HOST_DEVICES: [i32; 3] = [1, 3, 11];
const READ_ONLY: u64 = 1;
const IS_COPIED: u64 = 2;

/// `DLTensor`.
#[repr(C)]
struct Description {
    data: *mut u8,
    device_type: i32,
    device_id: i32,
    dimensions: i32,
    type_code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// `DLManagedTensor`.
#[repr(C)]
struct Unversioned {
    description: Description,
    manager: *mut c_void,
    deleter: Option<unsafe extern "C-unwind" fn(*mut Self)>,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    major: u32,
    minor: u32,
    manager: *mut c_void,
    deleter: Option<unsafe extern "C-unwind" fn(*mut Self)>,
    flags: u64,
    description: Description,
}

enum Managed {
    Unversioned(NonNull<Unversioned>),
    Versioned(NonNull<Versioned>),
}

/// A tensor that its producer keeps alive until this is dropped.
pub struct Tensor(Managed);

// SAFETY: the description is only read, and DLPack lets any thread call the deleter.
unsafe impl Send for Tensor {}
// SAFETY: as above.
unsafe impl Sync for Tensor {}

impl Tensor {
    pub fn of(capsule: &Bound<'_, PyAny>) -> PyResult<Self> {
        if let Some(raw) = consume(capsule, c"dltensor", c"used_dltensor") {
            return Ok(Self(Managed::Unversioned(raw.cast())));
        }
        let raw = consume(capsule, c"dltensor_versioned", c"used_dltensor_versioned");
        let raw = raw.ok_or_else(|| invalid("__dlpack__ gave no unused DLPack capsule"))?.cast::<Versioned>();
        let tensor = Self(Managed::Versioned(raw));
        // SAFETY: every version of the struct begins with its version and its deleter.
        match unsafe { (*raw.as_ptr()).major } {
            1 => Ok(tensor),
            other => Err(invalid(format!("the tensor is of DLPack version {other}, not 1"))),
        }
    }

    fn description(&self) -> &Description {
        // SAFETY: the struct is valid until its deleter is called.
        unsafe {
            match self.0 {
                Managed::Unversioned(raw) => &raw.as_ref().description,
                Managed::Versioned(raw) => &raw.as_ref().description,
            }
        }
    }

    fn flags(&self) -> Option<u64> {
        // SAFETY: as in `description`.
        if let Managed::Versioned(raw) = self.0 { Some(unsafe { raw.as_ref() }.flags) } else { None }
    }

    /// `None` for a producer from before DLPack 1.0, which cannot say.
    pub fn is_writable(&self) -> Option<bool> {
        self.flags().map(|flags| flags & READ_ONLY == 0)
    }

    /// Whether the producer says that this is a copy, and not the memory that it was asked for.
    pub fn is_copy(&self) -> bool {
        self.flags().is_some_and(|flags| flags & IS_COPIED != 0)
    }

    /// DLPack's number for the device that holds the memory, or `None` if the CPU can use the memory.
    pub fn non_host_device(&self) -> Option<i32> {
        Some(self.description().device_type).filter(|device| !HOST_DEVICES.contains(device))
    }

    /// The first item's address, the length of all the items, and how they lie. `None` if the shape is impossible.
    pub fn items(&self) -> Option<(*mut u8, usize, Layout)> {
        let tensor = self.description();
        let list = |start: *const i64| match tensor.dimensions {
            // SAFETY: each list is null, or has a number for each dimension and lives as long as the struct.
            count @ 1.. if !start.is_null() => unsafe { slice::from_raw_parts(start, count as usize) },
            _ => &[],
        };
        let (shape, strides) = (list(tensor.shape), list(tensor.strides));
        let item_bits = usize::from(tensor.bits) * usize::from(tensor.lanes);
        let bits = shape.iter().try_fold(item_bits, |bits, &extent| bits.checked_mul(extent.try_into().ok()?))?;
        let layout = Layout::of(shape.iter().copied().zip(strides.iter().copied()), 1);
        Some((tensor.data.wrapping_add(tensor.byte_offset as usize), bits.div_ceil(8), layout))
    }
}

/// Takes the pointer from a capsule called `name`. Renaming the capsule to `used` keeps its destructor from freeing it.
fn consume(capsule: &Bound<'_, PyAny>, name: &CStr, used: &'static CStr) -> Option<NonNull<c_void>> {
    let capsule = capsule.as_ptr();
    // SAFETY: we hold the GIL. The first call takes any object, and the others cannot fail on one that passes it.
    unsafe {
        let is_valid = ffi::PyCapsule_IsValid(capsule, name.as_ptr()) != 0;
        let raw = is_valid.then(|| ffi::PyCapsule_GetPointer(capsule, name.as_ptr()))?;
        ffi::PyCapsule_SetName(capsule, used.as_ptr());
        NonNull::new(raw)
    }
}

impl Drop for Tensor {
    fn drop(&mut self) {
        // SAFETY: we took the struct over from its capsule, and this is its last use.
        unsafe {
            match self.0 {
                Managed::Unversioned(raw) => {
                    (*raw.as_ptr()).deleter.map(|delete| with_exit_guard(|| delete(raw.as_ptr())))
                }
                Managed::Versioned(raw) => {
                    (*raw.as_ptr()).deleter.map(|delete| with_exit_guard(|| delete(raw.as_ptr())))
                }
            }
        };
    }
}
