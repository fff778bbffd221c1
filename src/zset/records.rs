//! Scores and members, packed end to end in pages. Only the last page ever grows, so a large set never copies itself
//! to make room, and leaves no outgrown blocks behind. Copies of a set share a page until one writes to it.

use std::sync::Arc;

use super::allocated;
use super::footprint::ARC_BYTES;

/// Where a record starts: its page, then its offset in units of `ALIGN` bytes.
pub(super) type Place = u32;

const ALIGN: usize = 4;
const OFFSET_BITS: u32 = 14;
/// A record that is longer has a page to itself.
const PAGE: usize = (ALIGN << OFFSET_BITS) - ARC_BYTES;
/// A record is its score, its member's length, and the member.
const HEADER: usize = 12;

#[derive(Clone, Default)]
pub(super) struct Records {
    pages: Vec<Arc<[u8]>>,
    /// How much of the last page is used.
    end: usize,
    page_bytes: usize,
    used_bytes: usize,
}

pub(super) fn record_bytes(member: &[u8]) -> usize {
    (HEADER + member.len()).next_multiple_of(ALIGN)
}

fn split(place: Place) -> (usize, usize) {
    (place as usize >> OFFSET_BITS, place as usize % (1 << OFFSET_BITS) * ALIGN)
}

impl Records {
    pub fn heap_bytes(&self) -> usize {
        self.page_bytes + allocated(self.pages.capacity() * size_of::<Arc<[u8]>>())
    }

    pub fn used_bytes(&self) -> usize {
        self.used_bytes
    }

    /// About how much `heap_bytes` grows with this many more members, of this many bytes in all.
    pub fn growth(&self, members: usize, bytes: usize) -> usize {
        let more = bytes + members * (HEADER + ALIGN);
        let spare = self.pages.last().map_or(0, |page| page.len() - self.end);
        if more <= spare { 0 } else { more + self.page_bytes.min(PAGE) }
    }

    fn record(&self, place: Place) -> (&[u8; HEADER], &[u8]) {
        let (page, offset) = split(place);
        self.pages[page][offset..].split_first_chunk().expect("a place is the start of a record")
    }

    pub fn score(&self, place: Place) -> f64 {
        let [score @ .., _, _, _, _] = *self.record(place).0;
        f64::from_ne_bytes(score)
    }

    pub fn member(&self, place: Place) -> &[u8] {
        let (&[.., a, b, c, d], rest) = self.record(place);
        &rest[..u32::from_ne_bytes([a, b, c, d]) as usize]
    }

    pub fn set_score(&mut self, place: Place, score: f64) {
        let (page, offset) = split(place);
        Arc::make_mut(&mut self.pages[page])[offset..offset + 8].copy_from_slice(&score.to_ne_bytes());
    }

    pub fn push(&mut self, member: &[u8], score: f64) -> Place {
        let size = record_bytes(member);
        if self.pages.last().is_none_or(|page| self.end + size > page.len().min(PAGE)) {
            self.make_room(size);
        }
        let last = self.pages.len() - 1;
        let start = self.end;
        let record = &mut Arc::make_mut(&mut self.pages[last])[start..start + HEADER + member.len()];
        record[..8].copy_from_slice(&score.to_ne_bytes());
        record[8..HEADER].copy_from_slice(&(member.len() as u32).to_ne_bytes());
        record[HEADER..].copy_from_slice(member);
        self.end += size;
        self.used_bytes += size;
        ((last << OFFSET_BITS) | (start / ALIGN)) as Place
    }

    /// Replaces the last page with a larger one, or else starts the next.
    fn make_room(&mut self, size: usize) {
        let outgrown = self.pages.pop_if(|_| self.end + size <= PAGE);
        let kept = outgrown.as_ref().map_or(&[][..], |page| &page[..self.end]);
        let needed = kept.len() + size;
        let wanted = if self.pages.len() >= 4 { PAGE } else { (needed + needed / 2).min(PAGE) };
        let block = allocated(ARC_BYTES + wanted.max(needed));
        let mut page: Arc<[u8]> = std::iter::repeat_n(0, block - ARC_BYTES).collect();
        Arc::make_mut(&mut page)[..kept.len()].copy_from_slice(kept);
        self.end = kept.len();
        self.page_bytes += block - outgrown.map_or(0, |page| ARC_BYTES + page.len());
        self.pages.reserve_exact(usize::from(self.pages.is_empty()));
        self.pages.push(page);
    }
}
