//! Tensors that share their memory through DLPack.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_void};
use std::ptr::NonNull;
use std::slice;

use pyo3::ffi;
use pyo3::prelude::*;

use crate::errors::invalid;
use crate::python_code::with_exit_guard;

/// The device types whose memory the CPU can use: its own, and that which CUDA or ROCm has pinned.
const HOST_DEVICES: [i32; 3] = [1, 3, 11];
const READ_ONLY: u64 = 1;

/// `DLTensor`.
#[repr(C)]
struct Layout {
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
    layout: Layout,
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
    layout: Layout,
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

    fn layout(&self) -> &Layout {
        // SAFETY: the struct is valid until its deleter is called.
        unsafe {
            match self.0 {
                Managed::Unversioned(raw) => &raw.as_ref().layout,
                Managed::Versioned(raw) => &raw.as_ref().layout,
            }
        }
    }

    pub fn is_writable(&self) -> bool {
        // SAFETY: as in `layout`.
        !matches!(self.0, Managed::Versioned(raw) if unsafe { raw.as_ref() }.flags & READ_ONLY != 0)
    }

    /// DLPack's number for the device that holds the memory, or `None` if the CPU can use the memory.
    pub fn non_host_device(&self) -> Option<i32> {
        Some(self.layout().device_type).filter(|device| !HOST_DEVICES.contains(device))
    }

    /// The first byte and the length, if the items lie end to end in row-major order.
    pub fn contiguous_range(&self) -> Option<(*mut u8, usize)> {
        let layout = self.layout();
        let list = |start: *const i64| match layout.dimensions {
            // SAFETY: each list is null, or has a number for each dimension and lives as long as the struct.
            count @ 1.. if !start.is_null() => unsafe { slice::from_raw_parts(start, count as usize) },
            _ => &[],
        };
        let (shape, strides, mut items) = (list(layout.shape), list(layout.strides), 1i64);
        for (axis, &extent) in shape.iter().enumerate().rev() {
            if extent != 1 && strides.get(axis).is_some_and(|&stride| stride != items) && !shape.contains(&0) {
                return None;
            }
            items = items.checked_mul(extent)?;
        }
        let bits = usize::try_from(items).ok()?.checked_mul(usize::from(layout.bits) * usize::from(layout.lanes))?;
        Some((layout.data.wrapping_add(layout.byte_offset as usize), bits.div_ceil(8)))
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
