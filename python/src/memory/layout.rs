//! How an array's items lie in memory.

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Layout {
    /// End to end, with the last index changing fastest.
    RowMajor,
    /// End to end, but with the axes in another order, as after a transposition.
    Permuted,
    /// With gaps or overlaps, or backwards.
    Strided,
}

impl Layout {
    /// Each axis is an extent and a stride. Items that follow each other have a stride of `unit`.
    pub fn of(axes: impl Iterator<Item = (i64, i64)>, unit: i64) -> Self {
        let mut axes: Vec<_> = axes.filter(|&(extent, _)| extent != 1).collect();
        let is_dense = |axes: &[(i64, i64)]| {
            let next = |len: i64, &(extent, stride): &(i64, i64)| len.checked_mul(extent).filter(|_| stride == len);
            axes.iter().rev().try_fold(unit, next).is_some()
        };
        if axes.iter().any(|&(extent, _)| extent == 0) || is_dense(&axes) {
            return Self::RowMajor;
        }
        axes.sort_unstable_by_key(|&(_, stride)| std::cmp::Reverse(stride));
        if is_dense(&axes) { Self::Permuted } else { Self::Strided }
    }
}
