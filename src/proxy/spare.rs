//! Buffers for bytes that are kept only for a moment.
//!
//! The last one given back is the next taken, so it is still in the processor's cache. The allocator would go through
//! a whole page of blocks first.

use std::cell::RefCell;

const MOST: usize = 128;
const LARGEST: usize = 16 * 1024;

thread_local! {
    static SPARE: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

pub(super) fn append(buffer: &mut Vec<u8>, bytes: &[u8]) {
    if buffer.capacity() == 0 && !bytes.is_empty() {
        *buffer = SPARE.with_borrow_mut(Vec::pop).unwrap_or_default();
    }
    buffer.extend_from_slice(bytes);
}

/// Drops the first `count` bytes, and gives the buffer back if that empties it.
pub(super) fn consume(buffer: &mut Vec<u8>, count: usize) {
    if count < buffer.len() {
        return drop(buffer.drain(..count));
    }
    let mut emptied = std::mem::take(buffer);
    emptied.clear();
    SPARE.with_borrow_mut(|spare| {
        if (1..=LARGEST).contains(&emptied.capacity()) && spare.len() < MOST {
            spare.push(emptied);
        }
    });
}
