//! Redis's patterns: `*`, `?`, `[a-z]`, `[^a]` and `\x`, over bytes.

use std::cell::Cell;

use super::error::{Error, Result};
use crate::admin::limits::{GLOB_STEPS, GLOB_STEPS_PER_BYTE};

const TOO_COSTLY: Error = Error::fixed("ERR the pattern takes too long to match: use a shorter one");

/// A pattern, for the length of one command. Matching can take the pattern's length times the text's, so it has a
/// budget of steps, which grows only with the text that it is given.
pub struct Glob<'a> {
    pattern: &'a [u8],
    steps_left: Cell<usize>,
}

impl<'a> Glob<'a> {
    pub fn new(pattern: &'a [u8]) -> Self {
        Self { pattern, steps_left: Cell::new(GLOB_STEPS) }
    }

    pub fn bytes(&self) -> &[u8] {
        self.pattern
    }

    /// Only the latest `*` is ever retried.
    pub fn matches(&self, mut text: &[u8]) -> Result<bool> {
        self.steps_left.update(|left| left.saturating_add(GLOB_STEPS_PER_BYTE * (text.len() + 1)));
        let mut pattern = self.pattern;
        let mut retry: Option<(&[u8], &[u8])> = None;
        loop {
            match (pattern, text) {
                ([b'*'], _) | ([], []) => return Ok(true),
                ([b'*', rest @ ..], _) => {
                    self.spend(1)?;
                    pattern = rest;
                    retry = Some((rest, text));
                    continue;
                }
                (_, [byte, later @ ..]) => {
                    let (fits, rest) = match_one(pattern, *byte);
                    self.spend(pattern.len() - rest.len())?;
                    if fits {
                        pattern = rest;
                        text = later;
                        continue;
                    }
                }
                _ => {}
            }
            let Some((after_star, [_, later @ ..])) = retry else { return Ok(false) };
            pattern = after_star;
            text = later;
            retry = Some((after_star, later));
        }
    }

    pub fn filter(&self, names: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>> {
        names.into_iter().filter_map(|name| self.matches(&name).map(|fits| fits.then_some(name)).transpose()).collect()
    }

    fn spend(&self, steps: usize) -> Result {
        let Some(left) = self.steps_left.get().checked_sub(steps) else { return Err(TOO_COSTLY) };
        self.steps_left.set(left);
        Ok(())
    }
}

/// Whether the pattern's first element fits `byte`, and the rest of the pattern.
fn match_one(pattern: &[u8], byte: u8) -> (bool, &[u8]) {
    match pattern {
        [] => (false, pattern),
        [b'?', rest @ ..] => (true, rest),
        [b'[', b'^', class @ ..] => {
            let (is_in, rest) = in_class(class, byte);
            (!is_in, rest)
        }
        [b'[', class @ ..] => in_class(class, byte),
        [b'\\', literal, rest @ ..] | [literal, rest @ ..] => (*literal == byte, rest),
    }
}

fn in_class(mut class: &[u8], byte: u8) -> (bool, &[u8]) {
    let mut found = false;
    loop {
        let (from, to, rest) = match class {
            [b']', rest @ ..] | rest @ [] => return (found, rest),
            [b'\\', only, rest @ ..] => (only, only, rest),
            [from, b'-', to, rest @ ..] => (from, to, rest),
            [only, rest @ ..] => (only, only, rest),
        };
        found |= (from.min(to)..=from.max(to)).contains(&&byte);
        class = rest;
    }
}
