//! Ranges of a region, laid end to end.

use std::sync::Arc;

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
    /// The whole list, if it has several, and where in it the second is.
    list: Option<Arc<Vec<Extent>>>,
    next: usize,
    left: u64,
}

/// Drops empty ranges and merges neighbours. The lengths must add up to less than 2^64.
fn merge(extents: impl Iterator<Item = Extent>) -> Vec<Extent> {
    let mut list: Vec<Extent> = Vec::with_capacity(extents.size_hint().0);
    for extent in extents.filter(|extent| extent.len != 0) {
        match list.last_mut() {
            Some(last) if last.offset.checked_add(last.len) == Some(extent.offset) => last.len += extent.len,
            _ => list.push(extent),
        }
    }
    list.shrink_to_fit();
    list
}

impl Extents {
    pub(crate) fn one(offset: u64, len: u64) -> Self {
        Self { first: Extent { offset, len }, list: None, next: 0, left: len }
    }

    /// See [`merge`].
    pub(crate) fn merged(extents: impl Iterator<Item = Extent>) -> Self {
        let list = merge(extents);
        let (first, left) = (list.first().copied().unwrap_or_default(), list.iter().map(|extent| extent.len).sum());
        Self { first, list: (list.len() > 1).then(|| Arc::new(list)), next: 1, left }
    }

    /// The bytes that are left.
    pub(crate) fn left(&self) -> u64 {
        self.left
    }

    pub(crate) fn first(&self) -> Extent {
        self.first
    }

    pub(crate) fn is_scattered(&self) -> bool {
        self.left != self.first.len
    }

    /// How many ranges follow the first.
    pub(crate) fn count(&self) -> usize {
        self.later().len()
    }

    /// The memory that the list takes.
    pub(crate) fn footprint(&self) -> usize {
        self.list.as_ref().map_or(0, |list| size_of_val(&list[..]))
    }

    fn later(&self) -> &[Extent] {
        self.list.as_ref().map_or(&[], |list| &list[self.next..])
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = Extent> {
        [self.first].into_iter().chain(self.later().iter().copied())
    }

    /// Uses up `len` bytes, or all that is left.
    pub(crate) fn advance(&mut self, len: u64) {
        let mut len = len.min(self.left);
        self.left -= len;
        while let Some(&next) = self.later().first().filter(|_| len >= self.first.len) {
            len -= self.first.len;
            (self.first, self.next) = (next, self.next + 1);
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
    pub(crate) fn new(extents: impl Iterator<Item = Extent>) -> Self {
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
            let mut extents = Extents::merged(list());
            extents.advance(skip / 2);
            extents.advance(skip - skip / 2);
            prop_assert_eq!(extents.left(), offsets(extents.iter()).len() as u64);
            prop_assert_eq!(&offsets(up_to(extents.iter(), len)), &expected);
            prop_assert_eq!(offsets(RangeMap::new(list()).find(Extent { offset: skip, len })), expected);
        }
    }

    #[test]
    fn neighbours_are_merged() {
        let pages = [3, 4, 5].into_iter().map(|page| Extent { offset: page * 10, len: 10 });
        assert_eq!(Extents::merged(pages).iter().collect::<Vec<_>>(), [Extent { offset: 30, len: 30 }]);
    }

    #[test]
    fn a_merged_list_takes_no_more_memory_than_it_counts() {
        let pages = (0..5000).chain(6000..11000).map(|page| Extent { offset: page * 10, len: 10 });
        let extents = Extents::merged(pages);
        assert_eq!(extents.footprint(), extents.list.unwrap().capacity() * size_of::<Extent>());
    }
}
