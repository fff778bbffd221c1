//! What the allocator really hands out, so that `max_memory` counts real bytes and growth wastes none.

/// The size of the block behind an allocation of `bytes`: there are four size classes to each doubling.
pub fn allocated(bytes: usize) -> usize {
    match bytes {
        0 => 0,
        1..=8 => 8,
        9..=128 => bytes.next_multiple_of(16),
        _ => bytes.next_multiple_of(1 << (bytes.ilog2() - 2)),
    }
}

/// The two counts that an `Arc` keeps before its value.
pub(super) const ARC_BYTES: usize = 2 * size_of::<usize>();
