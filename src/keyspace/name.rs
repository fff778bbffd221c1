//! A stored key's name. The usual ones, such as a policy and an address or a digest, need no allocation.

use super::Key;
use crate::zset::allocated;

const INLINE: usize = 30;

#[derive(Clone)]
pub(super) enum Name {
    Inline { len: u8, bytes: [u8; INLINE] },
    Heap(Box<[u8]>),
}

impl Name {
    pub fn of(key: Key<'_>) -> Self {
        let stem = key.stem;
        let suffix = key.suffix();
        let len = stem.len() + suffix.len();
        if len > INLINE {
            return Self::Heap([stem, suffix].concat().into());
        }
        let mut bytes = [0; INLINE];
        bytes[..stem.len()].copy_from_slice(stem);
        bytes[stem.len()..len].copy_from_slice(suffix);
        Self::Inline { len: len as u8, bytes }
    }

    pub fn as_bytes(&self) -> &[u8] {
        match self {
            Self::Inline { len, bytes } => &bytes[..usize::from(*len)],
            Self::Heap(bytes) => bytes,
        }
    }

    pub fn heap_bytes(&self) -> usize {
        match self {
            Self::Inline { .. } => 0,
            Self::Heap(bytes) => allocated(bytes.len()),
        }
    }
}
