//! The pool of free slots, which keeps a message from costing an allocation.

use std::alloc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::queue::Chain;
use super::{CLASSES, MOST_ON_HEAP, SMALLEST, Slot, class};
use crate::memory::Span;
use crate::os::mapping;

/// The most that the pool keeps for good. More costs an idle endpoint memory, and less makes bursts allocate.
const POOL_BYTES: usize = 8 << 20;
/// The most that it keeps during a flood. The allocator has a heap for each thread, so slots that the background
/// thread made would stay resident if freed, while the program's thread made as many again.
const FLOOD_BYTES: usize = 40 << 20;
/// What the pool has beyond `POOL_BYTES` is freed once it has lain unused for a whole period of this length. A shorter period
/// makes repeated floods allocate again.
const TRIM_PERIOD: Duration = Duration::from_millis(2500);
/// Spare slots up to this many bytes stay although a long message needs a fresh one. With less, messages of mixed lengths
/// would keep freeing each other's slots.
const SPARE_BESIDE_FRESH: usize = 64 << 20;
/// The most slots that wait in [`Returns`]. More keep memory from the system, and fewer make the endpoint allocate.
const MAX_RETURNS: usize = 256;
/// No frame needs a slot this large.
const LONG_SLOT: usize = 80 << 10;

/// Where a thread that cannot reach the pool leaves a slot for it.
#[derive(Clone)]
pub(crate) struct Returns(Arc<Mutex<Returned>>);

struct Returned {
    slots: Vec<Slot>,
    /// How many more bytes of long slots may be left. It is zero unless the pool is sure to come and look.
    room: usize,
}

impl Returns {
    /// Never waits: if the slot cannot be left at once, it is freed.
    pub(crate) fn leave(&self, slot: Slot) {
        let weight = if slot.capacity() >= LONG_SLOT { slot.capacity() } else { 0 };
        if let Some(mut left) = self.0.try_lock().filter(|left| left.slots.len() < MAX_RETURNS && weight <= left.room) {
            left.room -= weight;
            left.slots.push(slot);
        }
    }
}

/// Free slots by class.
pub(crate) struct Pool {
    free: [Chain; CLASSES],
    bytes: usize,
    /// The most that it keeps: `FLOOD_BYTES`, or more while long messages keep coming.
    limit: usize,
    /// Long slots may be coming back, and one has been asked for in this period.
    has_long: bool,
    uses_long: bool,
    /// When this period ends, and the least that the pool has been seen to hold in it.
    period: Option<(Instant, usize)>,
    /// The bytes taken from the heap or given to it since it was last trimmed, and how many that was a period ago.
    heap_turnover: usize,
    earlier_turnover: usize,
    returns: Returns,
}

impl Default for Pool {
    fn default() -> Self {
        let returns = Returns(Arc::new(Mutex::new(Returned { slots: Vec::with_capacity(MAX_RETURNS), room: 0 })));
        let free = std::array::from_fn(|_| Chain::default());
        Self {
            free,
            bytes: 0,
            limit: FLOOD_BYTES,
            has_long: false,
            uses_long: false,
            period: None,
            heap_turnover: 0,
            earlier_turnover: 0,
            returns,
        }
    }
}

impl Pool {
    pub(crate) fn returns(&self) -> Returns {
        self.returns.clone()
    }

    /// A slot that holds the parts joined.
    #[inline(always)]
    pub(crate) fn fill(&mut self, parts: &[Span<'_>]) -> Slot {
        let len = Span::total(parts);
        let mut slot = match self.reuse(len) {
            Some(slot) => slot,
            None => self.obtain_short(len),
        };
        // SAFETY: the slot's class holds this length and a zero, and being ours alone it overlaps no span.
        unsafe {
            slot.set_len(len);
            Span::join(parts, slot.start());
        }
        slot
    }

    #[inline(always)]
    fn reuse(&mut self, len: usize) -> Option<Slot> {
        let (class, capacity) = class(len);
        let slot = self.free.get_mut(class)?.pop_front()?;
        self.bytes -= capacity;
        Some(slot)
    }

    #[cold]
    #[inline(never)]
    fn obtain_short(&mut self, len: usize) -> Slot {
        self.collect_returns(None);
        let slot = self.reuse(len).or_else(|| {
            // A surplus of other sizes would only add to the peak.
            if !self.has_long {
                self.shrink_to(POOL_BYTES);
            }
            self.heap_turnover += len.max(SMALLEST);
            Slot::allocate(len)
        });
        slot.unwrap_or_else(|| alloc::handle_alloc_error(Slot::layout(len)))
    }

    /// A used slot for a long message that is yet to come. If there is none, the pool frees as much as a fresh one will
    /// take, and keeps `spare` bytes at most. It is to hold at most `budget` at any time.
    pub(crate) fn reuse_long(&mut self, len: usize, spare: usize, budget: usize) -> Option<Slot> {
        (self.limit, self.has_long, self.uses_long) = (budget.max(POOL_BYTES), true, true);
        self.collect_returns(Some(budget));
        let Some(mut slot) = self.reuse(len) else {
            self.shrink_to(spare.min(SPARE_BESIDE_FRESH.max(self.bytes.saturating_sub(len))));
            return None;
        };
        self.note_level();
        if slot.len() > len + MOST_ON_HEAP {
            slot.free_pages_from(len);
        }
        // SAFETY: the slot's class holds this length.
        unsafe { slot.set_len(len) };
        Some(slot)
    }

    /// Also sets the room for long ones, if that is given. Returns whether it could.
    fn collect_returns(&mut self, room: Option<usize>) -> bool {
        let returns = self.returns();
        // Waiting could be for ever: a signal handler may have interrupted this very thread there.
        let Some(mut left) = returns.0.try_lock() else { return false };
        left.room = room.unwrap_or(left.room);
        left.slots.drain(..).for_each(|slot| self.put(slot));
        true
    }

    /// Frees every slot, and takes no more long ones back.
    pub(crate) fn clear(&mut self) {
        self.end_flood(0);
    }

    fn end_flood(&mut self, kept: usize) {
        (self.limit, self.has_long) = (FLOOD_BYTES, !self.collect_returns(Some(0)));
        // What is kept for good is for short messages.
        for slots in &mut self.free[class(MOST_ON_HEAP + 1).0..] {
            while let Some(slot) = slots.pop_front() {
                self.bytes -= slot.capacity();
            }
        }
        self.shrink_to(kept);
    }

    #[inline(always)]
    pub(crate) fn put(&mut self, slot: Slot) {
        if self.bytes + slot.capacity() <= self.limit {
            self.keep(slot);
        }
    }

    /// Like `put`, but it makes no call, and leaves any excess to [`trim`](Self::trim).
    #[inline(always)]
    pub(crate) fn keep(&mut self, slot: Slot) {
        self.bytes += slot.capacity();
        self.free[slot.class()].push_front(slot);
    }

    fn shrink_to(&mut self, bytes: usize) {
        for slots in self.free.iter_mut().rev() {
            while self.bytes > bytes
                && let Some(slot) = slots.pop_front()
            {
                self.bytes -= slot.capacity();
                self.heap_turnover += if slot.capacity() <= MOST_ON_HEAP { slot.capacity() } else { 0 };
            }
        }
        self.note_level();
    }

    /// Frees what a past flood left. Returns when to call again, if it is too early for that.
    pub(crate) fn trim(&mut self, now: Instant) -> Option<Instant> {
        if self.bytes > self.limit {
            self.shrink_to(self.limit);
        }
        self.note_level();
        if let Some((_, unused)) = self.period.take_if(|(ends, _)| *ends <= now) {
            let is_quiet = self.heap_turnover < self.earlier_turnover + POOL_BYTES;
            match !std::mem::take(&mut self.uses_long) && self.has_long {
                true => self.end_flood(POOL_BYTES),
                false => self.shrink_to(POOL_BYTES.max(self.bytes - unused)),
            }
            if is_quiet && self.heap_turnover > POOL_BYTES {
                mapping::trim_heap();
                self.heap_turnover = 0;
            }
            self.earlier_turnover = self.heap_turnover;
        }
        let has_surplus = self.bytes > POOL_BYTES || self.has_long || self.heap_turnover > POOL_BYTES;
        self.period = has_surplus.then(|| self.period.unwrap_or((now + TRIM_PERIOD, self.bytes)));
        self.period.map(|(ends, _)| ends)
    }

    fn note_level(&mut self) {
        self.period.iter_mut().for_each(|(_, least)| *least = self.bytes.min(*least));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reused_slot_holds_its_parts_and_then_a_zero() {
        let mut pool = Pool::default();
        for len in (0..300).rev() {
            let bytes = vec![len as u8 | 1; len];
            let (front, back) = bytes.split_at(len / 3);
            let slot = pool.fill(&[front.into(), back.into()]);
            // SAFETY: every slot has room for the zero.
            assert_eq!((slot.bytes(), unsafe { slot.start().add(len).read() }), (&bytes[..], 0));
            pool.put(slot);
        }
    }

    #[test]
    fn the_slots_of_a_burst_are_freed_although_shorter_long_messages_go_on() {
        let (mut pool, now, budget) = (Pool::default(), Instant::now(), 256 << 20);
        let obtain =
            |pool: &mut Pool, len| pool.reuse_long(len, budget, budget).or_else(|| Slot::untouched(len)).unwrap();
        let burst: Vec<_> = (0..14).map(|_| obtain(&mut pool, 16 << 20)).collect();
        burst.into_iter().for_each(|slot| pool.put(slot));
        for second in 0..6 {
            let slot = obtain(&mut pool, 70_000);
            pool.put(slot);
            pool.trim(now + Duration::from_secs(second));
        }
        assert!(pool.bytes <= POOL_BYTES, "{} bytes", pool.bytes);
    }

    #[test]
    fn spare_slots_are_freed_before_a_longer_one_is_mapped() {
        let (mut pool, budget) = (Pool::default(), 4 << 30);
        for len in (1..=200).map(|mebibytes| mebibytes << 20) {
            let slot = pool.reuse_long(len, budget, budget).or_else(|| Slot::untouched(len)).unwrap();
            assert!(pool.bytes <= SPARE_BESIDE_FRESH, "{} spare bytes beside {len}", pool.bytes);
            pool.put(slot);
        }
    }

    #[test]
    fn the_slots_of_a_flood_are_kept_until_it_is_over() {
        let (mut pool, now) = (Pool::default(), Instant::now());
        let flood: Vec<_> = (0..2000).map(|_| pool.fill(&[[0; 16 << 10][..].into()])).collect();
        flood.into_iter().for_each(|slot| pool.put(slot));
        assert_eq!((pool.trim(now), pool.bytes), (Some(now + TRIM_PERIOD), 2000 * (16 << 10)));
        assert_eq!((pool.trim(now + TRIM_PERIOD), pool.bytes), (Some(now + 2 * TRIM_PERIOD), POOL_BYTES));
        assert_eq!(pool.trim(now + 2 * TRIM_PERIOD), None);
    }
}
