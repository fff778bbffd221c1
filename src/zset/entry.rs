//! One request in a log, and how it is spelled as a member: `<id>` if it weighs 1, and `<id>:<weight>` otherwise.

use smallvec::SmallVec;

use super::EntryId;

/// How much of a limit something uses.
pub type Weight = u64;

/// Every whole number up to this is exact in a double, which is what a shared store counts in.
pub const MAX_WEIGHT: Weight = 1 << 53;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    id: EntryId,
    weight: Weight,
}

impl Entry {
    /// The weight is brought into `1..=MAX_WEIGHT`.
    pub fn new(id: EntryId, weight: Weight) -> Self {
        Self { id, weight: weight.clamp(1, MAX_WEIGHT) }
    }

    /// Accepts only what [`Self::member`] writes: any other spelling is a different member.
    pub fn parse(member: &[u8]) -> Option<Self> {
        let (id, suffix) = member.split_at_checked(EntryId::TEXT_LEN)?;
        let weight = match suffix {
            [] => 1,
            [b':', b'1'..=b'9', ..] => {
                str::from_utf8(&suffix[1..]).ok()?.parse().ok().filter(|weight| (2..=MAX_WEIGHT).contains(weight))?
            }
            _ => return None,
        };
        Some(Self { id: EntryId::parse(id)?, weight })
    }

    pub fn id(self) -> EntryId {
        self.id
    }

    pub fn weight(self) -> Weight {
        self.weight
    }

    pub fn member(self) -> SmallVec<[u8; 56]> {
        let mut member = SmallVec::from_slice(&self.id.text());
        if self.weight > 1 {
            member.push(b':');
            member.extend_from_slice(itoa::Buffer::new().format(self.weight).as_bytes());
        }
        member
    }
}

impl From<EntryId> for Entry {
    fn from(id: EntryId) -> Self {
        Self { id, weight: 1 }
    }
}
