//! The words of a [ready bitmap](super::ready_bitmap), and the rules by which no mark is missed.
//!
//! Each ring has a bit in a leaf, and each leaf a bit in the summary. The reader leaves a summary bit set for as long
//! as its leaf is in use, so that a mark usually moves one cache line and not two.
//!
//! A writer may be killed or frozen at any point, so none relies on another: each checks the summary for itself, and
//! none clears the word that says that the reader sleeps.

use crate::os::sync::{self, AtomicU64, Ordering};

/// `LEAVES` is at most 64.
#[repr(C)]
pub(super) struct ReadyBits<const LEAVES: usize> {
    pub(super) summary: AtomicU64,
    /// Zero, or a number that is new for each of the reader's sleeps.
    pub(super) sleep: AtomicU64,
    /// Keeps the leaves, which change all the time, off the cache lines of the words above.
    pub(super) gap: [u64; 14],
    pub(super) leaves: [AtomicU64; LEAVES],
}

/// The positions of the bits that are set in a word.
#[inline(always)]
pub(super) fn set_bits(mut word: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (word != 0).then(|| word.trailing_zeros() as usize);
        word &= word.wrapping_sub(1);
        lowest
    })
}

impl<const LEAVES: usize> ReadyBits<LEAVES> {
    /// Rings beyond this many share their bits.
    pub(super) const BITS: usize = 64 * LEAVES;

    /// The writer calls this after it has published a record. Returns the number of the reader's sleep, or zero.
    pub(super) fn mark(&self, bit: usize) -> u64 {
        let leaf = bit / 64 % LEAVES;
        // Release: pairs with the acquire in `take`.
        self.leaves[leaf].fetch_or(1 << (bit % 64), Ordering::SeqCst);
        sync::fence_after_update();
        if self.summary.load(Ordering::SeqCst) & 1 << leaf == 0 {
            self.summary.fetch_or(1 << leaf, Ordering::SeqCst);
            sync::fence_after_update();
        }
        self.sleep.load(Ordering::SeqCst)
    }

    /// A bit for each leaf that may have marks.
    #[inline(always)]
    pub(super) fn leaves_in_use(&self) -> u64 {
        self.summary.load(Ordering::Relaxed)
    }

    #[inline(always)]
    pub(super) fn is_marked(&self, leaf: usize) -> bool {
        self.leaves[leaf % LEAVES].load(Ordering::Relaxed) != 0
    }

    #[inline(always)]
    pub(super) fn has_marks(&self) -> bool {
        set_bits(self.leaves_in_use()).any(|leaf| self.is_marked(leaf))
    }

    /// The bits that are marked in a leaf.
    pub(super) fn peek(&self, leaf: usize) -> impl Iterator<Item = usize> + use<LEAVES> {
        Self::bits_of(leaf, self.leaves[leaf % LEAVES].load(Ordering::Relaxed))
    }

    /// Clears a leaf, and gives the bits that were marked in it.
    pub(super) fn take(&self, leaf: usize) -> impl Iterator<Item = usize> + use<LEAVES> {
        Self::bits_of(leaf, self.leaves[leaf % LEAVES].swap(0, Ordering::Acquire))
    }

    fn bits_of(leaf: usize, marks: u64) -> impl Iterator<Item = usize> + use<LEAVES> {
        set_bits(marks).map(move |bit| leaf % LEAVES * 64 + bit)
    }

    /// Clears the summary bits of these leaves, unless they have marks.
    pub(super) fn retire(&self, leaves: u64) {
        self.summary.fetch_and(!leaves, Ordering::SeqCst);
        sync::fence(Ordering::SeqCst);
        for leaf in set_bits(leaves).filter(|&leaf| self.is_marked(leaf)) {
            self.summary.fetch_or(1 << leaf, Ordering::SeqCst);
        }
    }

    /// Gives the number of a sleep, or zero on waking. Before it sleeps, the reader must fence and look for marks.
    pub(super) fn announce_sleep(&self, number: u64) {
        self.sleep.store(number, Ordering::Relaxed);
    }
}
