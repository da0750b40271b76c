//! Receiving a message into the program's own buffer.
#![allow(unsafe_code)]

use std::fmt;
use std::time::Duration;

use super::Inbox;
use crate::error::{Error, Result};
use crate::memory::PostedBuffer;
use crate::runtime::BufferRead;

impl Inbox {
    /// Waits for the next message, puts it at the start of `buffer`, and gives its length. A message over 64 KiB that
    /// arrives during the call lands straight there.
    ///
    /// The rest of the buffer may change too, and so may all of it if the call gives no message.
    ///
    /// ```
    /// # fn read(inbox: &mut fabricci::Inbox) -> fabricci::Result<()> {
    /// let mut buffer = vec![0; 4096];
    /// loop {
    ///     match inbox.recv_into(&mut buffer) {
    ///         Ok(Some(len)) => println!("{:?}", &buffer[..len]),
    ///         Ok(None) => return Ok(()),
    ///         Err(fabricci::Error::BufferTooSmall { needed, .. }) => buffer.resize(needed, 0),
    ///         Err(error) => return Err(error),
    ///     }
    /// }
    /// # }
    /// ```
    ///
    /// # Errors
    /// [`Error::BufferTooSmall`] gives the length of a message that does not fit, which stays the next one.
    pub fn recv_into(&mut self, buffer: &mut [u8]) -> Result<Option<usize>> {
        self.wait_into(buffer, None)
    }

    /// Like [`recv_into`](Self::recv_into), but gives [`Error::TimedOut`] after `timeout`. A message that has partly
    /// arrived by then is not lost.
    pub fn recv_into_timeout(&mut self, buffer: &mut [u8], timeout: Duration) -> Result<Option<usize>> {
        self.wait_into(buffer, Some(timeout))
    }

    fn wait_into(&mut self, buffer: &mut [u8], timeout: Option<Duration>) -> Result<Option<usize>> {
        if let Some(end) = self.begin() {
            return end.outcome();
        }
        // SAFETY: the result is dropped before the borrow ends.
        let received = unsafe { self.start_recv_into(buffer.as_mut_ptr(), buffer.len()) }.0.wait(timeout)?;
        self.note_end(received)
    }

    /// With the `tokio` feature: like [`recv_into`](Self::recv_into). Dropping the future loses no message.
    ///
    /// It takes a vector because the endpoint must be able to keep the buffer if the future is leaked. The vector's length
    /// is the room for the message, and does not change.
    #[cfg(feature = "tokio")]
    pub async fn recv_into_async(&mut self, buffer: &mut Vec<u8>) -> Result<Option<usize>> {
        struct Borrowed<'a>(Vec<u8>, &'a mut Vec<u8>);
        impl Drop for Borrowed<'_> {
            fn drop(&mut self) {
                std::mem::swap(&mut self.0, self.1);
            }
        }
        if let Some(end) = self.begin() {
            return end.outcome();
        }
        let mut borrowed = Borrowed(std::mem::take(buffer), buffer);
        // SAFETY: `borrowed` owns the bytes, and is dropped or leaked after `receiving`.
        let mut receiving = unsafe { self.start_recv_into(borrowed.0.as_mut_ptr(), borrowed.0.len()) };
        let received = receiving.0.next().await?;
        self.note_end(received)
    }

    /// For bindings and other event loops: begins a [`recv_into`](Self::recv_into) of the `len` bytes at `start`. Wait for
    /// the inbox's [readiness](Self::readiness) between attempts.
    ///
    /// # Safety
    /// The bytes must stay writable, and nothing else may use them, until the result is dropped. Only the caller
    /// may look at them, after an attempt that has given a message and before the next.
    pub unsafe fn start_recv_into(&self, start: *mut u8, len: usize) -> Receiving {
        // SAFETY: passed on to our caller.
        Receiving(BufferRead::new(self.connection().0.clone(), unsafe { PostedBuffer::new(start, len) }))
    }
}

/// A buffer that waits for a message, from [`Inbox::start_recv_into`]. Dropping it loses no message.
pub struct Receiving(BufferRead);

impl Receiving {
    /// Makes one attempt, and gives [`Error::Empty`] if no message is whole yet. Otherwise like [`Inbox::recv_into`].
    pub fn try_recv(&mut self) -> Result<Option<usize>> {
        self.0.attempt()?.ok_or(Error::Empty)?.outcome()
    }
}

impl fmt::Debug for Receiving {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Receiving").finish_non_exhaustive()
    }
}
