//! Reading any part of a peer's arena file, through large mappings that are made as they are needed.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use crate::memory::{Extent, Span};
use crate::os::mapping::{self, Mapping};

/// Longer views take more address space, and shorter ones more mappings.
const VIEW_LEN: u64 = 64 << 20;
/// A peer never reuses an offset, so a view goes once it has been unused for this long and another is made. A longer time
/// keeps the page tables of freed regions, and a shorter one faults the pages of a quiet region in again.
const UNUSED_FOR: Duration = Duration::from_secs(10);
/// The most views of one file. With more, a peer could use up our mappings. With fewer, a large pool is mapped again and again.
const MAX_VIEWS: usize = 4096;

#[derive(Default)]
pub(super) struct ArenaViews {
    /// By their numbers in the file, and with whether each has been used since the last sweep.
    views: HashMap<u64, (Mapping, bool)>,
    swept_at: Option<Instant>,
    /// The file is sure to be this long for good.
    file_len: u64,
}

impl ArenaViews {
    /// The first bytes of a range: at least one, if the range is in the file and can be mapped.
    pub(super) fn start_of(&mut self, file: BorrowedFd<'_>, range: Extent) -> Option<Span<'_>> {
        let end = range.offset.checked_add(range.len)?;
        if end > self.file_len {
            self.file_len = mapping::sealed_len(file).ok().filter(|&len| end <= len)?;
        }
        let (number, at) = (range.offset / VIEW_LEN, range.offset % VIEW_LEN);
        if !self.views.contains_key(&number) {
            self.make_room();
            self.views.insert(number, (Mapping::view(file, number * VIEW_LEN, VIEW_LEN as usize).ok()?, true));
        }
        let (view, is_used) = self.views.get_mut(&number)?;
        *is_used = true;
        // SAFETY: the bytes are within the view, and within the file, which cannot shrink.
        Some(unsafe { Span::from_raw(view.start().as_ptr().add(at as usize), range.len.min(VIEW_LEN - at) as usize) })
    }

    fn make_room(&mut self) {
        if self.swept_at.is_none_or(|at| at.elapsed() > UNUSED_FOR) {
            self.swept_at = Some(Instant::now());
            self.views.retain(|_, (_, is_used)| std::mem::take(is_used));
        }
        if self.views.len() == MAX_VIEWS {
            self.views.extract_if(|_, _| true).next();
        }
    }
}
