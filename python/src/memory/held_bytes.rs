//! A range of bytes, with whatever keeps it valid. Every buffer that is sent, registered or given out is one.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::slice;
use std::sync::Arc;

use fabricci::GpuMemory;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use pyo3::{PyTraverseError, PyVisit};

use super::buffer::{self, View};
use super::dlpack::Tensor;
use super::purpose::Purpose;
use crate::errors::invalid;
use crate::python_code;

const HOLDS_OBJECTS: &str = "the array holds Python objects, whose bytes are addresses in this process";

/// `fabricci._gpu.GpuArray`.
#[derive(FromPyObject)]
struct GpuArray<'py> {
    owner: Py<PyAny>,
    stream: Option<usize>,
    is_writable: bool,
    capsule: Option<Bound<'py, PyAny>>,
    address: u64,
    length: usize,
}

/// Python knows it as `Memory`. It is a Python object so that any thread may drop a reference to it:
/// PyO3 frees it once the GIL is held.
#[pyclass(frozen, name = "Memory", module = "fabricci._native")]
pub struct HeldBytes {
    start: *mut u8,
    len: usize,
    mutability: Mutability,
    /// Stops the bytes' owner from moving them, where `backing` alone would not. It is dropped first, so that any
    /// finalizer runs in the drop of `backing`, which has an [exit guard](python_code::with_exit_guard).
    owner: Option<Py<PyAny>>,
    backing: Backing,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mutability {
    Writable,
    /// We may not write it, but something else may.
    ReadOnly,
    Constant,
}

/// What keeps the bytes valid.
#[expect(dead_code, reason = "they are only kept")]
enum Backing {
    View(View),
    Tensor(Tensor),
    /// `HeldBytes::owner` is enough.
    Nothing,
    Message(fabricci::Message),
    Region(Arc<fabricci::Region>),
}

// SAFETY: the pointer is to plain bytes, which `backing` holds in place whichever thread uses them.
unsafe impl Send for HeldBytes {}
// SAFETY: as above.
unsafe impl Sync for HeldBytes {}

impl HeldBytes {
    /// Borrows the bytes of any of the program's objects, to read them.
    pub fn borrow(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        Self::borrow_unless_copied(object, 0)
    }

    /// As `borrow`, but quicker for a caller that copies up to `copied_len` bytes before it lets go of the GIL.
    pub fn borrow_unless_copied(object: &Bound<'_, PyAny>, copied_len: usize) -> PyResult<Self> {
        Self::of_object(object, Purpose::Read, copied_len)
    }

    pub fn borrow_for(object: &Bound<'_, PyAny>, purpose: Purpose) -> PyResult<Self> {
        Self::of_object(object, purpose, 0)
    }

    fn of_object(object: &Bound<'_, PyAny>, purpose: Purpose, copied_len: usize) -> PyResult<Self> {
        if !buffer::is_buffer(object) {
            return Self::of_tensor(object, purpose, copied_len);
        }
        let mut memory = Self::of_buffer(object, purpose)?;
        if memory.len > copied_len && !memory.is_constant() {
            memory.owner = Some(python_code::call(object.py(), "hold_owner", (object,))?.unbind());
        }
        Ok(memory)
    }

    fn of_buffer(object: &Bound<'_, PyAny>, purpose: Purpose) -> PyResult<Self> {
        let view = View::of_items(object).or_else(|error| {
            match object.getattr("dtype").and_then(|dtype| dtype.getattr("hasobject")?.is_truthy()) {
                Ok(false) => View::of_bytes(object),
                Ok(true) => Err(invalid(HOLDS_OBJECTS)),
                Err(_) => Err(error),
            }
        })?;
        // `O` is the type of an object. The names of fields, which are between colons, are skipped.
        if view.format().split(|&letter| letter == b':').step_by(2).any(|types| types.contains(&b'O')) {
            return Err(invalid(HOLDS_OBJECTS));
        }
        purpose.check(view.layout())?;
        let is_constant = |exporter: Bound<'_, PyAny>| {
            exporter.is_exact_instance_of::<PyBytes>() || exporter.cast::<Self>().is_ok_and(|it| it.get().is_constant())
        };
        let mutability = match view.is_writable() {
            true => Mutability::Writable,
            false if view.exporter(object.py()).is_some_and(is_constant) => Mutability::Constant,
            false => Mutability::ReadOnly,
        };
        Ok(Self::new(view.start(), view.len(), mutability, Backing::View(view)))
    }

    fn of_tensor(object: &Bound<'_, PyAny>, purpose: Purpose, copied_len: usize) -> PyResult<Self> {
        let arguments = (object, purpose == Purpose::Read, copied_len);
        let (capsule, owner, is_mutable) = python_code::call(object.py(), "borrow_tensor", arguments)?.extract()?;
        let tensor = Tensor::of(&capsule)?;
        if let Some(device) = tensor.non_host_device() {
            let advice = "move it to the CPU. Only register takes a GPU's memory, and only CUDA's";
            return Err(invalid(format!("the tensor is on a device of DLPack type {device}: {advice}")));
        }
        let (start, len, is_writable) = range_of(&tensor, is_mutable, purpose)?;
        if start.is_null() && len != 0 {
            return Err(invalid("the tensor has no memory"));
        }
        let mutability = if is_writable { Mutability::Writable } else { Mutability::ReadOnly };
        Ok(Self { owner: Some(owner), ..Self::new(start, len, mutability, Backing::Tensor(tensor)) })
    }

    /// Borrows an array that is on a GPU, if it is one. Gives a holder of length zero that keeps the array in place,
    /// and the array's location unless it is empty.
    pub fn borrow_on_gpu(object: &Bound<'_, PyAny>, purpose: Purpose) -> PyResult<Option<(Self, Option<GpuMemory>)>> {
        let found = python_code::call(object.py(), "find_gpu_array", (object,))?.extract::<Option<GpuArray<'_>>>()?;
        let Some(GpuArray { owner, stream, is_writable, capsule, address, length }) = found else { return Ok(None) };
        let (address, len, is_writable, backing) = match capsule.as_ref().map(Tensor::of).transpose()? {
            Some(tensor) => {
                let (start, len, is_writable) = range_of(&tensor, is_writable, purpose)?;
                (start.addr() as u64, len, is_writable, Backing::Tensor(tensor))
            }
            None => (address, length, is_writable, Backing::Nothing),
        };
        let mutability = if is_writable { Mutability::Writable } else { Mutability::ReadOnly };
        let mut memory = GpuMemory::cuda(address, len);
        if let Some(stream) = stream {
            memory = memory.after_stream(stream);
        }
        let held = Self { owner: Some(owner), ..Self::new(std::ptr::null_mut(), 0, mutability, backing) };
        Ok(Some((held, (len != 0).then_some(memory))))
    }

    pub fn of_message(message: fabricci::Message) -> Self {
        Self::new(message.as_ptr().cast_mut(), message.len(), Mutability::Constant, Backing::Message(message))
    }

    /// # Safety
    /// The region must be an allocated one, whose memory lives as long as it does.
    pub unsafe fn of_allocated(region: Arc<fabricci::Region>) -> Self {
        Self::new(region.as_ptr(), region.len(), Mutability::Writable, Backing::Region(region))
    }

    fn new(start: *mut u8, len: usize, mutability: Mutability, backing: Backing) -> Self {
        let start = if len == 0 { NonNull::<u64>::dangling().as_ptr().cast() } else { start };
        Self { start, len, mutability, owner: None, backing }
    }

    pub fn start(&self) -> *mut u8 {
        self.start
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_writable(&self) -> bool {
        self.mutability == Mutability::Writable
    }

    /// Whether nothing can change the bytes.
    pub fn is_constant(&self) -> bool {
        self.mutability == Mutability::Constant
    }

    /// The bytes, which must only be copied: another thread or a peer may be changing them.
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: `backing` holds this range in place for as long as we live.
        unsafe { slice::from_raw_parts(self.start, self.len) }
    }
}

/// A tensor's first byte and length, and whether we may write it. Its kind of array may be known to be mutable.
fn range_of(tensor: &Tensor, is_mutable: bool, purpose: Purpose) -> PyResult<(*mut u8, usize, bool)> {
    if tensor.is_copy() && purpose != Purpose::Read {
        return Err(invalid("the tensor lends only a copy of its memory, so what is written would never reach it"));
    }
    let (start, len, layout) = tensor.items().ok_or_else(|| invalid("the tensor's shape is out of range"))?;
    purpose.check(layout)?;
    let is_vouched_for = purpose == Purpose::Register { is_writable: true };
    Ok((start, len, tensor.is_writable().unwrap_or(is_mutable || is_vouched_for)))
}

#[pymethods]
impl HeldBytes {
    /// For a message that has been unpickled.
    #[staticmethod]
    fn of_bytes(bytes: &Bound<'_, PyBytes>) -> PyResult<Self> {
        Self::borrow(bytes)
    }

    fn __len__(&self) -> usize {
        self.len
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        if let Backing::View(view) = &self.backing {
            view.traverse(&visit)?;
        }
        visit.call(&self.owner)
    }
}
