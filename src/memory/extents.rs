//! Ranges of a region, laid end to end.

use std::sync::Arc;

/// The most neighbouring pages that are merged in a look ahead, which each frame repeats. More makes that look slower, and
/// fewer gives the first frame of a run more pieces.
const LOOKED_AHEAD: usize = 64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Extent {
    pub(crate) offset: u64,
    pub(crate) len: u64,
}

/// What is left of a list of ranges, which is used up from the front. Clones share the list.
#[derive(Clone, Default)]
pub(crate) struct Extents {
    /// Empty only if all is.
    first: Extent,
    /// The whole list, if it has several ranges, and where in it the second starts.
    list: Option<Arc<List>>,
    next: usize,
    /// How many ranges follow the first.
    count: usize,
    left: u64,
}

enum List {
    Ranges(Vec<Extent>),
    /// Page `n` starts at `base + n * len`. Numbers take a quarter of the memory of ranges, and so of the time to copy.
    Pages {
        base: u64,
        len: u64,
        numbers: Vec<u32>,
    },
}

fn are_neighbours(pair: &[u32]) -> bool {
    pair[0] < pair[1] && pair[1] - pair[0] == 1
}

impl List {
    /// The range that starts at an index, and the index of the next. Up to `most` neighbouring pages are one range.
    #[inline(always)]
    fn range_at(&self, index: usize, most: usize) -> Option<(Extent, usize)> {
        match self {
            Self::Ranges(ranges) => Some((*ranges.get(index)?, index + 1)),
            Self::Pages { base, len, numbers } => {
                let offset = base + u64::from(*numbers.get(index)?) * len;
                let pages =
                    1 + numbers[index..].windows(2).take(most - 1).take_while(|pair| are_neighbours(pair)).count();
                Some((Extent { offset, len: pages as u64 * len }, index + pages))
            }
        }
    }
}

/// Drops empty ranges and merges neighbours. The lengths must add up to less than 2^64.
fn merge(mut list: Vec<Extent>) -> Vec<Extent> {
    list.retain(|extent| extent.len != 0);
    list.dedup_by(|extent, last| {
        let follows = last.offset.checked_add(last.len) == Some(extent.offset);
        last.len += if follows { extent.len } else { 0 };
        follows
    });
    list.shrink_to_fit();
    list
}

impl Extents {
    pub(crate) fn one(offset: u64, len: u64) -> Self {
        Self { first: Extent { offset, len }, left: len, ..Self::default() }
    }

    /// See [`merge`].
    pub(crate) fn merged(ranges: Vec<Extent>) -> Self {
        let ranges = merge(ranges);
        let (count, left) = (ranges.len(), ranges.iter().map(|extent| extent.len).sum());
        Self::of_list(List::Ranges(ranges), count, left)
    }

    /// Page `n` starts at `base + n * len`. Each must end before 2^64, and so must their total length.
    pub(crate) fn of_pages(base: u64, len: u64, numbers: &[u32]) -> Self {
        let numbers = if len == 0 { &[] } else { numbers };
        let count = numbers.len() - numbers.windows(2).filter(|pair| are_neighbours(pair)).count();
        Self::of_list(List::Pages { base, len, numbers: numbers.into() }, count, numbers.len() as u64 * len)
    }

    fn of_list(list: List, count: usize, left: u64) -> Self {
        let (first, next) = list.range_at(0, usize::MAX).unwrap_or_default();
        Self { first, list: (count > 1).then(|| Arc::new(list)), next, count: count.saturating_sub(1), left }
    }

    /// The bytes that are left.
    pub(crate) fn left(&self) -> u64 {
        self.left
    }

    pub(crate) fn first(&self) -> Extent {
        self.first
    }

    /// How many ranges follow the first.
    pub(crate) fn count(&self) -> usize {
        self.count
    }

    /// The memory that the list takes.
    pub(crate) fn footprint(&self) -> usize {
        match self.list.as_deref() {
            None => 0,
            Some(List::Ranges(ranges)) => ranges.capacity() * size_of::<Extent>(),
            Some(List::Pages { numbers, .. }) => numbers.capacity() * size_of::<u32>(),
        }
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = Extent> {
        let mut next = self.next;
        let later = std::iter::from_fn(
            #[inline(always)]
            move || {
                let range;
                (range, next) = self.list.as_ref()?.range_at(next, LOOKED_AHEAD)?;
                Some(range)
            },
        );
        [self.first].into_iter().chain(later)
    }

    /// Uses up `len` bytes, or all that is left.
    pub(crate) fn advance(&mut self, len: u64) {
        let mut len = len.min(self.left);
        self.left -= len;
        while len >= self.first.len
            && let Some(second) = self.list.as_ref().and_then(|list| list.range_at(self.next, usize::MAX))
        {
            len -= self.first.len;
            (self.first, self.next) = second;
            self.count -= 1;
        }
        self.first = Extent { offset: self.first.offset.wrapping_add(len), len: self.first.len - len };
    }
}

/// The ranges as far as they hold `limit` bytes, without the empty ones.
pub(crate) fn up_to(extents: impl Iterator<Item = Extent>, mut limit: u64) -> impl Iterator<Item = Extent> {
    extents.filter(|extent| extent.len != 0).map_while(move |Extent { offset, len }| {
        let len = len.min(limit);
        limit -= len;
        (len != 0).then_some(Extent { offset, len })
    })
}

/// Ranges laid end to end, in which any part can be found.
pub(crate) struct RangeMap {
    /// Each range, with where it starts in the whole.
    ranges: Vec<(u64, Extent)>,
    len: u64,
}

impl RangeMap {
    /// See [`merge`].
    pub(crate) fn new(extents: Vec<Extent>) -> Self {
        let mut len = 0;
        let with_start = |extent: Extent| {
            len += extent.len;
            (len - extent.len, extent)
        };
        Self { ranges: merge(extents).into_iter().map(with_start).collect(), len }
    }

    pub(crate) fn len(&self) -> u64 {
        self.len
    }

    /// The ranges that make up a part of the whole.
    pub(crate) fn find(&self, part: Extent) -> impl Iterator<Item = Extent> {
        let first = self.ranges.partition_point(|(start, range)| start + range.len <= part.offset);
        let from_part = self.ranges[first..].iter().map(move |&(start, range)| {
            let skipped = part.offset.saturating_sub(start);
            Extent { offset: range.offset + skipped, len: range.len - skipped }
        });
        up_to(from_part, part.len)
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn offsets(extents: impl Iterator<Item = Extent>) -> Vec<u64> {
        extents.flat_map(|extent| extent.offset..extent.offset + extent.len).collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_part_has_the_offsets_of_a_plain_list(list in vec((0..12u64, 0..5u64), 0..12), skip in 0..30u64, len in 0..30u64) {
            let list = || list.iter().map(|&(offset, len)| Extent { offset, len });
            let expected: Vec<_> = offsets(list()).into_iter().skip(skip as usize).take(len as usize).collect();
            let mut extents = Extents::merged(list().collect());
            extents.advance(skip / 2);
            extents.advance(skip - skip / 2);
            prop_assert_eq!(extents.left(), offsets(extents.iter()).len() as u64);
            prop_assert_eq!(&offsets(up_to(extents.iter(), len)), &expected);
            prop_assert_eq!(offsets(RangeMap::new(list().collect()).find(Extent { offset: skip, len })), expected);
        }

        #[test]
        fn pages_make_the_same_ranges_as_a_merged_list(numbers in vec(0..5u32, 0..12), len in 0..4u64, skip in 0..30u64) {
            let ranges = numbers.iter().map(|&page| Extent { offset: 7 + u64::from(page) * len, len }).collect();
            let [pages, ranges] = [Extents::of_pages(7, len, &numbers), Extents::merged(ranges)].map(|mut extents| {
                extents.advance(skip);
                (extents.iter().collect::<Vec<_>>(), extents.count(), extents.left())
            });
            prop_assert_eq!(pages, ranges);
        }
    }

    #[test]
    fn neighbours_are_merged() {
        let pages = [3, 4, 5].into_iter().map(|page| Extent { offset: page * 10, len: 10 });
        assert_eq!(Extents::merged(pages.collect()).iter().collect::<Vec<_>>(), [Extent { offset: 30, len: 30 }]);
    }

    #[test]
    fn a_merged_list_keeps_no_memory_for_the_ranges_that_were_merged() {
        let pages = (0..5000).chain(6000..11000).map(|page| Extent { offset: page * 10, len: 10 });
        assert_eq!(Extents::merged(pages.collect()).footprint(), 2 * size_of::<Extent>());
    }
}
