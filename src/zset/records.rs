//! Scores and members, packed end to end in pages. Only the last page ever grows, so a large set never copies itself
//! to make room, and leaves no outgrown blocks behind.

use super::allocated;

/// Where a record starts: its page, then its offset in units of `ALIGN` bytes.
pub(super) type Place = u32;

const ALIGN: usize = 4;
const OFFSET_BITS: u32 = 14;
/// A record that is longer has a page to itself.
const PAGE: usize = ALIGN << OFFSET_BITS;
/// A record is its score, its member's length, and the member.
const HEADER: usize = 12;

#[derive(Default)]
pub(super) struct Records {
    pages: Vec<Vec<u8>>,
    page_bytes: usize,
    used_bytes: usize,
}

pub(super) fn record_bytes(member: &[u8]) -> usize {
    (HEADER + member.len()).next_multiple_of(ALIGN)
}

#[inline]
fn split(place: Place) -> (usize, usize) {
    (place as usize >> OFFSET_BITS, place as usize * ALIGN % PAGE)
}

impl Records {
    pub fn heap_bytes(&self) -> usize {
        self.page_bytes + allocated(self.pages.capacity() * size_of::<Vec<u8>>())
    }

    pub fn used_bytes(&self) -> usize {
        self.used_bytes
    }

    /// About how much `heap_bytes` grows with this many more members, of this many bytes in all.
    pub fn growth(&self, members: usize, bytes: usize) -> usize {
        let more = bytes + members * (HEADER + ALIGN);
        let spare = self.pages.last().map_or(0, |page| page.capacity() - page.len());
        if more <= spare { 0 } else { more + self.page_bytes.min(PAGE) }
    }

    #[inline]
    fn record(&self, place: Place) -> (&[u8; HEADER], &[u8]) {
        let (page, offset) = split(place);
        self.pages[page][offset..].split_first_chunk().expect("a place is the start of a record")
    }

    #[inline]
    pub fn score(&self, place: Place) -> f64 {
        let [score @ .., _, _, _, _] = *self.record(place).0;
        f64::from_ne_bytes(score)
    }

    #[inline]
    pub fn member(&self, place: Place) -> &[u8] {
        let (&[.., a, b, c, d], rest) = self.record(place);
        &rest[..u32::from_ne_bytes([a, b, c, d]) as usize]
    }

    #[inline]
    pub fn set_score(&mut self, place: Place, score: f64) {
        let (page, offset) = split(place);
        self.pages[page][offset..offset + 8].copy_from_slice(&score.to_ne_bytes());
    }

    #[inline]
    pub fn push(&mut self, member: &[u8], score: f64) -> Place {
        let size = record_bytes(member);
        if self.pages.last().is_none_or(|page| page.len() + size > page.capacity().min(PAGE)) {
            self.make_room(size);
        }
        let last = self.pages.len() - 1;
        let page = &mut self.pages[last];
        let start = page.len();
        page.extend_from_slice(&score.to_ne_bytes());
        page.extend_from_slice(&(member.len() as u32).to_ne_bytes());
        page.extend_from_slice(member);
        page.resize(start + size, 0);
        self.used_bytes += size;
        ((last << OFFSET_BITS) | (start / ALIGN)) as Place
    }

    fn make_room(&mut self, size: usize) {
        if self.pages.last().is_none_or(|page| page.len() + size > PAGE) {
            self.pages.reserve_exact(usize::from(self.pages.is_empty()));
            self.pages.push(Vec::new());
        }
        let is_large = self.pages.len() > 4;
        let Some(page) = self.pages.last_mut() else { return };
        let needed = page.len() + size;
        let wanted = if is_large { PAGE } else { (needed + needed / 4).min(PAGE) };
        self.page_bytes -= page.capacity();
        page.reserve_exact(allocated(wanted.max(needed)) - page.len());
        self.page_bytes += page.capacity();
    }
}

impl Clone for Records {
    fn clone(&self) -> Self {
        let copy = |page: &Vec<u8>| {
            let mut copy = Vec::with_capacity(page.capacity());
            copy.extend_from_slice(page);
            copy
        };
        Self { pages: self.pages.iter().map(copy).collect(), ..*self }
    }
}
