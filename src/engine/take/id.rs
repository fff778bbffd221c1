//! What a worker is given for a take, and shows to settle it.

use smallvec::SmallVec;

use crate::zset::{EntryId, MAX_WEIGHT, Weight};

/// It carries what the take reserved, because work can outlast its entry. A worker that alters that number gains
/// nothing that it could not by stating another cost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TakeId {
    pub entry: EntryId,
    /// 0 for a client without limits.
    pub reserved: Weight,
}

impl TakeId {
    /// `None` for any id but a take's.
    pub fn parse(text: &[u8]) -> Option<Self> {
        let (entry, suffix) = text.split_at_checked(EntryId::TEXT_LEN)?;
        let reserved = match suffix {
            [] => 1,
            [b':', digits @ ..] => str::from_utf8(digits).ok()?.parse().ok().filter(|weight| *weight <= MAX_WEIGHT)?,
            _ => return None,
        };
        Some(Self { entry: EntryId::parse(entry).filter(|id| id.is_take())?, reserved })
    }

    /// As the log spells the entry.
    pub fn text(self) -> SmallVec<[u8; 56]> {
        let mut text = SmallVec::from_slice(&self.entry.text());
        if self.reserved != 1 {
            text.push(b':');
            text.extend_from_slice(itoa::Buffer::new().format(self.reserved).as_bytes());
        }
        text
    }
}
