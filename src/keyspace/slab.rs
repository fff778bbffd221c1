//! A dense array in small chunks: it grows without copying or doubling, and gives memory back as it shrinks.

use std::ops::{Index, IndexMut};

use crate::zset::allocated;

const CHUNK: usize = 16;

pub(super) struct Slab<T> {
    chunks: Vec<Vec<T>>,
    len: usize,
}

impl<T> Default for Slab<T> {
    fn default() -> Self {
        Self { chunks: Vec::new(), len: 0 }
    }
}

impl<T> Slab<T> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn push(&mut self, item: T) {
        if self.len == self.chunks.len() * CHUNK {
            self.chunks.push(Vec::with_capacity(CHUNK));
        }
        self.chunks[self.len / CHUNK].push(item);
        self.len += 1;
    }

    /// Moves the last item into the gap.
    pub fn swap_remove(&mut self, index: usize) -> Option<T> {
        let last = self.chunks.last_mut()?.pop()?;
        self.len -= 1;
        if self.len.is_multiple_of(CHUNK) {
            self.chunks.pop();
            if self.chunks.len() <= self.chunks.capacity() / 4 {
                self.chunks.shrink_to_fit();
            }
        }
        Some(if index == self.len { last } else { std::mem::replace(&mut self[index], last) })
    }

    pub fn heap_bytes(&self) -> usize {
        self.chunks.len() * allocated(CHUNK * size_of::<T>()) + allocated(self.chunks.capacity() * size_of::<Vec<T>>())
    }
}

impl<T> Index<usize> for Slab<T> {
    type Output = T;

    fn index(&self, index: usize) -> &T {
        &self.chunks[index / CHUNK][index % CHUNK]
    }
}

impl<T> IndexMut<usize> for Slab<T> {
    fn index_mut(&mut self, index: usize) -> &mut T {
        &mut self.chunks[index / CHUNK][index % CHUNK]
    }
}
