//! Finds the policies that a descriptor might fit, so that a thousand policies cost about as much as one.

use ahash::AHashMap;

use super::index::Candidates;
use super::text::fold_case;
use super::{Descriptor, Matcher, ValueRule};

#[derive(Debug, Default)]
pub(super) struct DescriptorIndex {
    /// Policies that need some entry to have this value, which is case-folded.
    by_value: AHashMap<Box<[u8]>, Vec<usize>>,
    /// The same, for the domain.
    by_domain: AHashMap<Box<[u8]>, Vec<usize>>,
    others: Vec<usize>,
}

impl DescriptorIndex {
    pub fn insert(&mut self, policy: usize, matchers: &[Matcher]) {
        for matcher in matchers {
            let values = matcher.descriptor.iter().filter_map(|(_, rule)| match rule {
                ValueRule::AnyOf(globs) => literals(globs),
                _ => None,
            });
            let rarest = values.min_by_key(|values| {
                values.iter().map(|value| self.by_value.get(*value).map_or(0, Vec::len)).sum::<usize>()
            });
            let (table, texts) = match (rarest, literals(&matcher.domains)) {
                (Some(values), _) => (&mut self.by_value, values),
                (None, Some(domains)) => (&mut self.by_domain, domains),
                (None, None) => {
                    self.others.push(policy);
                    continue;
                }
            };
            texts.into_iter().for_each(|text| table.entry(text.into()).or_default().push(policy));
        }
    }

    /// In the policies' order, each once.
    pub fn candidates(&self, descriptor: &Descriptor<'_>) -> Candidates {
        let mut found = Candidates::from_slice(&self.others);
        let by_values = descriptor.entries.iter().map(|(_, value)| (&self.by_value, *value));
        for (table, text) in by_values.chain([(&self.by_domain, descriptor.domain)]) {
            if !table.is_empty() {
                found.extend(table.get(&*fold_case(text)).into_iter().flatten().copied());
            }
        }
        found.sort_unstable();
        found.dedup();
        found
    }
}

/// The texts that fit, if they can be listed.
fn literals(globs: &[super::Glob]) -> Option<Vec<&[u8]>> {
    globs.iter().map(super::Glob::literal).collect::<Option<Vec<_>>>().filter(|texts| !texts.is_empty())
}
