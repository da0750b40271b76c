//! A message to send, from one of the program's buffers or a list of them.

use fabricci::MAX_MESSAGE;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};

use super::held_bytes::HeldBytes;
use crate::errors::{blame, invalid};

pub enum Part {
    /// One or more short buffers that follow each other.
    Copied(Vec<u8>),
    Long(HeldBytes),
}

impl Part {
    pub fn can_change(&self) -> bool {
        matches!(self, Self::Long(memory) if !memory.is_constant())
    }
}

/// The items of a list or a tuple, if `object` is one.
pub fn items<'py>(object: &Bound<'py, PyAny>) -> Option<Vec<Bound<'py, PyAny>>> {
    let of_list = object.cast::<PyList>().ok().map(|list| list.iter().collect());
    of_list.or_else(|| object.cast::<PyTuple>().ok().map(|tuple| tuple.iter().collect()))
}

/// Copies the short buffers and borrows the long ones, unless they add up to more than `limit`.
pub fn gather(buffers: &[Bound<'_, PyAny>], limit: usize) -> PyResult<Vec<Part>> {
    let (mut parts, mut len) = (Vec::new(), 0);
    for (at, buffer) in buffers.iter().enumerate() {
        let memory = HeldBytes::borrow_unless_copied(buffer, MAX_MESSAGE)
            .map_err(|error| blame(buffer.py(), &format!("data[{at}]"), error))?;
        len += memory.len();
        if len > limit {
            let advice = "raise max_send_size at both ends";
            return Err(invalid(format!("the parts hold at least {len} bytes, over the limit of {limit}: {advice}")));
        }
        match parts.last_mut() {
            _ if memory.len() > MAX_MESSAGE => parts.push(Part::Long(memory)),
            Some(Part::Copied(bytes)) => bytes.extend_from_slice(memory.bytes()),
            _ => parts.push(Part::Copied(memory.bytes().into())),
        }
    }
    Ok(parts)
}
