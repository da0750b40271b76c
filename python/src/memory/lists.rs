//! Reads lists of page numbers and of ranges from any iterable. An array is read with no Python object for each item.

use std::ops::Range;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyFrozenSet, PyRange, PySet};

use super::buffer::{self, View};
use crate::arguments::whole_number;
use crate::errors::invalid;
use crate::python_code;

pub fn pages(name: &str, list: &Bound<'_, PyAny>) -> PyResult<Vec<u32>> {
    if let Some(pages) = from_array(list, &[]) {
        return Ok(pages);
    }
    from_iterable(name, list, |page| whole_number(page)?.try_into().map_err(|_| "is too large"), "page number")
}

/// Reads pairs of a start and a stop.
pub fn ranges<T: Copy + TryFrom<i128>>(name: &str, list: &Bound<'_, PyAny>) -> PyResult<Vec<Range<T>>> {
    if let Some(bounds) = from_array(list, &[2]) {
        return Ok(bounds.chunks_exact(2).map(|pair| pair[0]..pair[1]).collect());
    }
    let range = |pair: &Bound<'_, PyAny>| {
        const NO_PAIR: &str = "is not a pair (start, stop)";
        let bound = |at: usize| {
            let number = whole_number(&pair.get_item(at).map_err(|_| NO_PAIR)?)?;
            T::try_from(number.into()).map_err(|_| "is too large")
        };
        // A `range` of two numbers would pass for a pair, and be read one short.
        let is_pair = pair.len().is_ok_and(|len| len == 2) && !pair.is_instance_of::<PyRange>();
        if is_pair { Ok(bound(0)?..bound(1)?) } else { Err(NO_PAIR) }
    };
    from_iterable(name, list, range, "range")
}

fn from_iterable<T>(
    name: &str,
    list: &Bound<'_, PyAny>,
    read: impl Fn(&Bound<'_, PyAny>) -> Result<T, &'static str>,
    what: &str,
) -> PyResult<Vec<T>> {
    if list.is_instance_of::<PySet>() || list.is_instance_of::<PyFrozenSet>() {
        return Err(PyTypeError::new_err(format!("{name} is a set, which has no order: give a list")));
    }
    // With one too many the library refuses the list, so an endless one is not read for ever.
    let items = python_code::call(list.py(), "first_items", (list, fabricci::Rma::MAX_PIECES + 1))?;
    let read = |(index, item): (usize, PyResult<Bound<'_, PyAny>>)| {
        let item = item?;
        read(&item).map_err(|flaw| invalid(format!("the {what} {name}[{index}] {flaw}: {item:?}")))
    };
    items.try_iter()?.enumerate().map(read).collect()
}

/// Reads a contiguous array of integers whose rows have this shape. Anything else, or any number that does not fit,
/// is left to [`from_iterable`], which says what is wrong.
fn from_array<T: TryFrom<i128>>(array: &Bound<'_, PyAny>, row: &[isize]) -> Option<Vec<T>> {
    let view = buffer::is_buffer(array).then(|| View::of_items(array))?.ok()?;
    let bytes = view.contiguous_bytes().filter(|_| view.shape().get(1..) == Some(row))?;
    macro_rules! read {
        ($type:ty) => {{
            let (items, _) = bytes.as_chunks();
            items.iter().map(|&item| T::try_from(<$type>::from_ne_bytes(item).into()).ok()).collect()
        }};
    }
    match (view.format(), view.item_size()) {
        (b"i" | b"l", 4) => read!(i32),
        (b"I" | b"L", 4) => read!(u32),
        (b"l" | b"q", 8) => read!(i64),
        (b"L" | b"Q", 8) => read!(u64),
        _ => None,
    }
}
