//! The members of a general set: their records, and a hash index over them.
//!
//! The index is open addressing with linear probing, rather than a library's table, because `ZSCAN` must walk it
//! by hash. Each slot keeps its hash, so growing it reads no member.

use std::sync::LazyLock;

use super::allocated;
use super::records::{Place, Records, record_bytes};

/// One random key for the process, so that a scan's cursor stays good when a set is replaced.
pub(super) static HASHER: LazyLock<ahash::RandomState> = LazyLock::new(ahash::RandomState::new);

/// The hash of a member. It is never zero, which marks a free slot.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Hash(u32);

impl Hash {
    pub fn of(member: &[u8]) -> Self {
        Self((HASHER.hash_one(member) as u32).max(1))
    }
}

#[derive(Clone, Copy, Default)]
struct Slot {
    hash: Hash,
    place: Place,
}

impl Slot {
    fn is_free(self) -> bool {
        self.hash.0 == 0
    }
}

#[derive(Clone, Default)]
pub(super) struct Members {
    /// A removed record stays readable until `repack`: the tree may still use it as a separator.
    records: Records,
    removed_bytes: usize,
    slots: Box<[Slot]>,
    len: usize,
}

fn slots_for(members: usize) -> usize {
    (members + members / 3 + 1).next_power_of_two().max(4)
}

impl Members {
    pub fn with_room_for(members: usize) -> Self {
        Self { slots: vec![Slot::default(); slots_for(members)].into(), ..Self::default() }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn heap_bytes(&self) -> usize {
        self.records.heap_bytes() + allocated(size_of_val(&*self.slots))
    }

    /// About how much `heap_bytes` grows with this many more members, of this many bytes in all.
    pub fn growth(&self, members: usize, bytes: usize) -> usize {
        let slots = slots_for(self.len + members).saturating_sub(self.slots.len());
        self.records.growth(members, bytes) + slots * size_of::<Slot>()
    }

    pub fn score(&self, place: Place) -> f64 {
        self.records.score(place)
    }

    pub fn set_score(&mut self, place: Place, score: f64) {
        self.records.set_score(place, score);
    }

    pub fn member(&self, place: Place) -> &[u8] {
        self.records.member(place)
    }

    /// The slots from a hash's own up to the next free one, with their positions.
    fn probe(&self, hash: Hash) -> impl Iterator<Item = (usize, Slot)> {
        let mask = self.slots.len().wrapping_sub(1);
        (hash.0 as usize..).map_while(move |at| {
            self.slots.get(at & mask).filter(|slot| !slot.is_free()).map(|slot| (at & mask, *slot))
        })
    }

    pub fn find(&self, hash: Hash, member: &[u8]) -> Option<Place> {
        let mut candidates = self.probe(hash).filter(|(_, slot)| slot.hash == hash).map(|(_, slot)| slot.place);
        candidates.find(|place| self.member(*place) == member)
    }

    /// Adds a member that is not present.
    pub fn add(&mut self, hash: Hash, member: &[u8], score: f64) -> Place {
        self.len += 1;
        if self.len * 4 > self.slots.len() * 3 {
            self.resize_index();
        }
        let place = self.records.push(member, score);
        self.occupy(Slot { hash, place });
        place
    }

    fn occupy(&mut self, slot: Slot) {
        let at = slot.hash.0 as usize + self.probe(slot.hash).count();
        self.slots[at & (self.slots.len() - 1)] = slot;
    }

    fn resize_index(&mut self) {
        let old = std::mem::replace(&mut self.slots, vec![Slot::default(); slots_for(self.len)].into());
        old.iter().filter(|slot| !slot.is_free()).for_each(|slot| self.occupy(*slot));
    }

    pub fn remove(&mut self, hash: Hash, place: Place) {
        let Some((mut hole, _)) = self.probe(hash).find(|(_, slot)| slot.place == place) else { return };
        self.len -= 1;
        self.removed_bytes += record_bytes(self.member(place));
        // Close the gap: each later slot of the cluster moves back, unless that would put it before its own.
        let mask = self.slots.len() - 1;
        let mut next = (hole + 1) & mask;
        while !self.slots[next].is_free() {
            let displacement = next.wrapping_sub(self.slots[next].hash.0 as usize) & mask;
            if displacement >= next.wrapping_sub(hole) & mask {
                self.slots[hole] = self.slots[next];
                hole = next;
            }
            next = (next + 1) & mask;
        }
        self.slots[hole] = Slot::default();
    }

    pub fn is_mostly_removed(&self) -> bool {
        self.removed_bytes > (self.records.used_bytes() / 2).max(512)
    }

    /// Keeps only the records at `places`, laid out in that order, and updates each place.
    pub fn repack<'a>(&mut self, places: impl Iterator<Item = &'a mut Place>) {
        let mut packed = Records::default();
        for place in places {
            let moved_to = packed.push(self.member(*place), self.score(*place));
            // The old record's score now tells the index where it went.
            self.set_score(*place, f64::from(moved_to));
            *place = moved_to;
        }
        for at in 0..self.slots.len() {
            if !self.slots[at].is_free() {
                self.slots[at].place = self.score(self.slots[at].place) as Place;
            }
        }
        (self.records, self.removed_bytes) = (packed, 0);
        self.fit_index();
    }

    pub fn fit_index(&mut self) {
        if slots_for(self.len) < self.slots.len() {
            self.resize_index();
        }
    }

    /// Visits the members whose hash belongs to the cursor's slot, and gives the next cursor, or zero at the end.
    /// Cursors count with their bits reversed, so the hashes already covered are the same at every table size.
    pub fn scan_slot(&self, cursor: u32, mut visit: impl FnMut(Place)) -> u32 {
        let mask = self.slots.len().saturating_sub(1) as u32;
        let own = self.probe(Hash(cursor)).filter(|(_, slot)| (slot.hash.0 ^ cursor) & mask == 0);
        own.for_each(|(_, slot)| visit(slot.place));
        (cursor | !mask).reverse_bits().wrapping_add(1).reverse_bits()
    }
}
