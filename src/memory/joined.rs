//! Buffers laid end to end, and finding the one that holds an offset.

use super::extents::Extent;

pub(crate) struct Joined<T> {
    /// Each part, with the range of the whole that it holds. There is at least one.
    parts: Vec<(Extent, T)>,
    /// The address and the index of each part that is not empty, in the order of the addresses.
    by_address: Vec<(usize, usize)>,
}

impl<T> Joined<T> {
    /// Takes each part with its length, and a way to its address. `None` if there is none, or the lengths add up to more than any memory.
    pub(crate) fn new(parts: impl IntoIterator<Item = (usize, T)>, address: impl Fn(&T) -> usize) -> Option<Self> {
        let mut end = 0usize;
        let place = |(len, part): (usize, T)| {
            let offset = end as u64;
            end = end.checked_add(len)?;
            Some((Extent { offset, len: len as u64 }, part))
        };
        let parts: Vec<_> = parts.into_iter().map(place).collect::<Option<_>>()?;
        let filled = parts.iter().enumerate().filter(|(_, (range, _))| range.len != 0);
        let mut by_address: Vec<_> = filled.map(|(index, (_, part))| (address(part), index)).collect();
        by_address.sort_unstable();
        (!parts.is_empty()).then_some(Self { parts, by_address })
    }

    pub(crate) fn len(&self) -> usize {
        self.parts.last().map_or(0, |(last, _)| (last.offset + last.len) as usize)
    }

    pub(crate) fn first(&self) -> &T {
        &self.parts[0].1
    }

    pub(crate) fn parts(&self) -> impl Iterator<Item = &T> {
        self.parts.iter().map(|(_, part)| part)
    }

    /// The part that starts last at or before an address. Unless parts overlap, no other can hold that address.
    pub(crate) fn at_address(&self, address: usize) -> Option<&T> {
        let at = self.by_address.partition_point(|&(start, _)| start <= address).checked_sub(1)?;
        Some(&self.parts[self.by_address[at].1].1)
    }

    /// The part in which a range starts, and as much of the range as that part holds, counted from the part's start.
    /// `None` if the range starts at or past the end.
    #[inline]
    pub(crate) fn find(&self, range: Extent) -> Option<(&T, Extent)> {
        let at = self.parts.partition_point(|(held, _)| held.offset + held.len <= range.offset);
        let (held, part) = self.parts.get(at)?;
        let offset = range.offset - held.offset;
        Some((part, Extent { offset, len: range.len.min(held.len - offset) }))
    }
}
