//! The border with C: panics stop here, and pointers are checked here.

use std::ffi::{CStr, c_char, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;
use std::slice;

use crate::status::Status;

pub type Result<T = (), E = Status> = std::result::Result<T, E>;

/// Runs the body of an exported function.
#[inline(always)]
pub fn guard(body: impl FnOnce() -> Result) -> Status {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => Status::SUCCESS,
        Ok(Err(status)) => status,
        Err(_) => Status::ERROR,
    }
}

#[inline(always)]
pub fn non_null<T>(pointer: *const T) -> Result<NonNull<T>> {
    NonNull::new(pointer.cast_mut()).ok_or(Status::EINVAL)
}

/// Tells an endpoint from a connection, since the option calls take either as a `void *`. Both keep it just
/// after a public part of the same size.
pub type Tag = u64;

/// An object that C holds by pointer.
pub trait Object {
    const TAG: Tag;
}

/// The start of every [`Object`].
#[repr(C)]
pub struct ObjectHeader {
    public: crate::abi::PublicConnection,
    tag: Tag,
}

/// # Safety
/// `pointer` is NULL, or a live endpoint or connection.
#[inline(always)]
pub unsafe fn object<'a, T: Object>(pointer: *const c_void) -> Result<&'a T> {
    let head = non_null(pointer.cast::<ObjectHeader>())?;
    // SAFETY: both kinds of object start like a `ObjectHeader`, and the tag says which this is.
    unsafe { if (*head.as_ptr()).tag == T::TAG { Ok(head.cast().as_ref()) } else { Err(Status::EINVAL) } }
}

/// An empty array may be NULL.
///
/// # Safety
/// `start` is NULL, or points to `len` items that stay unchanged during the call.
#[inline(always)]
pub unsafe fn array<'a, T>(start: *const T, len: usize) -> Result<&'a [T]> {
    if len == 0 {
        return Ok(&[]);
    }
    // SAFETY: the caller vouches for the range.
    Ok(unsafe { slice::from_raw_parts(non_null(start)?.as_ptr(), len) })
}

/// # Safety
/// `start` is NULL, or a C string that stays unchanged during the call.
pub unsafe fn text<'a>(start: *const c_char) -> Result<std::borrow::Cow<'a, str>> {
    // SAFETY: the caller vouches for the string.
    Ok(unsafe { CStr::from_ptr(non_null(start)?.as_ptr()) }.to_string_lossy())
}

/// # Safety
/// `pointer` is NULL, or points to a `T` at any alignment.
pub unsafe fn read<T: Copy>(pointer: *const T) -> Result<T> {
    // SAFETY: the caller vouches for the value.
    Ok(unsafe { non_null(pointer)?.read_unaligned() })
}

/// A place for a result, checked before the work starts.
pub struct Out<T>(NonNull<T>);

impl<T> Out<T> {
    /// # Safety
    /// `pointer` is NULL, or has room for a `T` at any alignment.
    #[inline(always)]
    pub unsafe fn new(pointer: *mut T) -> Result<Self> {
        non_null(pointer).map(Self)
    }

    #[inline(always)]
    pub fn set(self, value: T) {
        // SAFETY: vouched for in `new`.
        unsafe { self.0.write_unaligned(value) }
    }
}
