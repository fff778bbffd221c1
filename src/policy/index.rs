//! Finds the policies that a path might match, so that a thousand policies cost about as much as one.

use ahash::AHashMap;
use smallvec::SmallVec;

use super::Matcher;
use super::path::{Ending, PathPattern, Segment, segments};
use super::text::fold_case;

pub(super) type Candidates = SmallVec<[usize; 8]>;

/// A tree of path segments.
#[derive(Debug, Default)]
pub(super) struct PathIndex {
    /// Policies whose pattern ends here.
    here: Vec<usize>,
    /// Policies whose pattern covers this folder and all below it.
    below: Vec<usize>,
    literal: AHashMap<Box<[u8]>, PathIndex>,
    /// The longest key of `literal`. A far longer segment is not worth folding.
    longest_literal: usize,
    wildcard: Option<Box<PathIndex>>,
}

impl PathIndex {
    pub fn insert(&mut self, policy: usize, matchers: &[Matcher]) {
        if matchers.iter().any(|matcher| matcher.paths.is_empty()) {
            return self.below.push(policy);
        }
        matchers.iter().flat_map(|matcher| &matcher.paths).for_each(|pattern| self.insert_pattern(policy, pattern));
    }

    fn insert_pattern(&mut self, policy: usize, pattern: &PathPattern) {
        let mut node = self;
        for segment in &pattern.segments {
            node = match segment {
                Segment::Text(glob) if let Some(text) = glob.literal() => {
                    node.longest_literal = node.longest_literal.max(text.len());
                    node.literal.entry(text.into()).or_default()
                }
                _ => node.wildcard.get_or_insert_default(),
            };
        }
        if pattern.ending == Ending::Anything { &mut node.below } else { &mut node.here }.push(policy);
    }

    /// In the policies' order, each once.
    pub fn candidates<'a>(&self, spellings: impl Iterator<Item = &'a [u8]>) -> Candidates {
        let mut found = Candidates::new();
        spellings.for_each(|path| self.collect(segments(path), &mut found));
        if found.len() > 1 {
            found.sort_unstable();
            found.dedup();
        }
        found
    }

    fn collect<'a>(&self, mut rest: impl Iterator<Item = &'a [u8]> + Clone, found: &mut Candidates) {
        found.extend(self.below.iter().copied());
        if !self.here.is_empty() && rest.clone().all(<[u8]>::is_empty) {
            found.extend_from_slice(&self.here);
        }
        if self.literal.is_empty() && self.wildcard.is_none() {
            return;
        }
        let Some(segment) = rest.next() else { return };
        if let Some(child) = &self.wildcard {
            child.collect(rest.clone(), found);
        }
        if segment.len() <= 3 * self.longest_literal
            && let Some(child) = self.literal.get(&*fold_case(segment))
        {
            child.collect(rest, found);
        }
    }
}
