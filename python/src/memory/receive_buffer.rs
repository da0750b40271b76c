//! The program's buffer while a `recv_into` waits for a message.
#![allow(unsafe_code)]

use fabricci::{Inbox, Receiving};
use pyo3::prelude::*;

use super::held_bytes::HeldBytes;
use super::purpose::Purpose;
use crate::errors::invalid;

pub struct ReceiveBuffer {
    /// First, so that the library lets go of the bytes before we do.
    receiving: Option<Receiving>,
    memory: HeldBytes,
}

impl ReceiveBuffer {
    pub fn borrow(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let memory = HeldBytes::borrow_for(object, Purpose::ReceiveInto)?;
        if !memory.is_writable() {
            return Err(invalid("cannot receive into a read-only buffer: use a bytearray or a writable array"));
        }
        Ok(Self { receiving: None, memory })
    }

    /// See [`Receiving::try_recv`]. Every call must be given the same inbox.
    pub fn try_recv(&mut self, inbox: &Inbox) -> fabricci::Result<Option<usize>> {
        // SAFETY: `memory` holds these writable bytes in place until `receiving` has been dropped. Python code reads and
        // writes them only as plain bytes, as it does a region's.
        let start = || unsafe { inbox.start_recv_into(self.memory.start(), self.memory.len()) };
        self.receiving.get_or_insert_with(start).try_recv()
    }
}
