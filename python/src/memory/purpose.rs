//! What a buffer is borrowed for, which decides the layouts that will do.

use pyo3::PyResult;

use super::layout::Layout;
use crate::errors::invalid;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// Only for this would a copy do as well, so no other's error may advise one.
    Read,
    ReceiveInto,
    Register {
        /// The program has said so, which counts where the buffer cannot say.
        is_writable: bool,
    },
}

impl Purpose {
    pub(super) fn check(self, layout: Layout) -> PyResult<()> {
        Err(invalid(match (layout, self) {
            (Layout::RowMajor, _) | (Layout::Permuted, Self::Register { .. }) => return Ok(()),
            (Layout::Strided, Self::Read) => {
                "the array is strided, not contiguous: use numpy.ascontiguousarray or tensor.contiguous()"
            }
            (Layout::Strided, Self::ReceiveInto) => {
                "the array is strided, not contiguous: receive into one with no gaps"
            }
            (Layout::Strided, Self::Register { .. }) => {
                "the array is strided, not dense: register the array that it is a view of, and use ranges or pages"
            }
            (Layout::Permuted, Self::Read) => {
                "the array is column-major or permuted: transpose it back for its bytes as they lie, \
                or use numpy.ascontiguousarray or tensor.contiguous()"
            }
            (Layout::Permuted, Self::ReceiveInto) => {
                "the array is column-major or permuted: transpose it back to receive into its bytes as they lie"
            }
        }))
    }
}
