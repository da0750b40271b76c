//! The queue that operations and notices wait in.
//!
//! Unlike a `VecDeque` it numbers its items, and has a push that makes no call, which the hot path needs in order to
//! keep its values in registers.

const SMALLEST: usize = 4;

pub(crate) struct Queue<T> {
    /// Its length is a power of two. An item is at its number modulo that.
    destinations: Box<[T]>,
    first: u64,
    end: u64,
}

/// What becomes of an item in [`Queue::move_to`].
pub(crate) enum Move<T> {
    As(T),
    Drop,
    /// It stays, and so do the rest.
    Stop,
}

impl<T: Copy + Default> Default for Queue<T> {
    fn default() -> Self {
        Self { destinations: [T::default(); SMALLEST].into(), first: 0, end: 0 }
    }
}

impl<T: Copy + Default> Queue<T> {
    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        (self.end - self.first) as usize
    }

    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.first == self.end
    }

    /// The numbers of the items that it holds.
    pub(crate) fn numbers(&self) -> std::ops::Range<u64> {
        self.first..self.end
    }

    #[inline(always)]
    fn place(&self, number: u64) -> usize {
        number as usize & self.destinations.len().wrapping_sub(1)
    }

    #[inline(always)]
    pub(crate) fn front(&self) -> Option<&T> {
        if self.is_empty() { None } else { self.destinations.get(self.place(self.first)) }
    }

    pub(crate) fn back(&self) -> Option<&T> {
        self.numbers().next_back().map(|number| &self.destinations[self.place(number)])
    }

    /// Removes the last item, which must exist.
    pub(crate) fn retract(&mut self) {
        debug_assert!(!self.is_empty());
        self.end -= 1;
    }

    pub(crate) fn get_mut(&mut self, number: u64) -> Option<&mut T> {
        if self.numbers().contains(&number) { self.destinations.get_mut(self.place(number)) } else { None }
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        self.numbers().map(|number| &self.destinations[self.place(number)])
    }

    /// Removes the first item, which must exist.
    #[inline(always)]
    pub(crate) fn advance(&mut self) {
        debug_assert!(!self.is_empty());
        self.first += 1;
    }

    #[inline(always)]
    pub(crate) fn has_room(&self) -> bool {
        self.len() < self.destinations.len()
    }

    /// There must be [room](Self::has_room).
    #[inline(always)]
    pub(crate) fn push_within_room(&mut self, item: T) {
        debug_assert!(self.has_room());
        if let Some(place) = self.destinations.get_mut(self.place(self.end)) {
            *place = item;
        }
        self.end += 1;
    }

    #[inline(always)]
    pub(crate) fn make_room(&mut self) {
        if !self.has_room() {
            self.resize(2 * self.destinations.len());
        }
    }

    /// Moves items from the front to the end of `target`. Returns false, having done nothing, if they might not all fit.
    #[inline(always)]
    pub(crate) fn move_to<U: Copy + Default>(
        &mut self,
        target: &mut Queue<U>,
        mut judge: impl FnMut(&T) -> Move<U>,
    ) -> bool {
        let (from, to) = (&self.destinations[..], &mut target.destinations[..]);
        let (mut first, mut end) = (self.first, target.end);
        if from.is_empty() || to.is_empty() || (self.end - first) + (end - target.first) > to.len() as u64 {
            return false;
        }
        while first != self.end {
            match judge(&from[first as usize & (from.len() - 1)]) {
                Move::As(item) => {
                    to[end as usize & (to.len() - 1)] = item;
                    end += 1;
                }
                Move::Drop => {}
                Move::Stop => break,
            }
            first += 1;
        }
        (self.first, target.end) = (first, end);
        true
    }

    /// Makes room for this many more.
    pub(crate) fn reserve(&mut self, count: usize) {
        if self.len() + count > self.destinations.len() {
            self.resize((self.len() + count).next_power_of_two());
        }
    }

    /// Whether it has grown for a burst.
    pub(crate) fn has_grown(&self) -> bool {
        self.destinations.len() > 8 * SMALLEST
    }

    pub(crate) fn shrink(&mut self) {
        if self.has_grown() {
            self.resize(self.len().max(SMALLEST).next_power_of_two());
        }
    }

    #[cold]
    #[inline(never)]
    fn resize(&mut self, len: usize) {
        let mut destinations: Box<[T]> = vec![T::default(); len].into();
        self.numbers().zip(self.iter()).for_each(|(number, item)| destinations[number as usize % len] = *item);
        self.destinations = destinations;
    }
}
