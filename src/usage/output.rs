//! Measuring the text in a model's stream, which is all that is known of its cost if it ends before its usage.
//!
//! The events of one stream differ in little but their text. So one that is about as long as an event that was parsed
//! need not be: the difference in their lengths is the difference in their text.

use super::report::BYTES_PER_TOKEN;

/// How much shorter than the sample an event may be. It bounds the error for a server that pads its events.
const MOST_DIFFERENCE: usize = 12;

#[derive(Default)]
pub(super) struct Output {
    events: u64,
    text_bytes: u64,
    /// The length of the last event with text that was measured, and the length of its text.
    sample: Option<(usize, usize)>,
}

impl Output {
    /// Servers send at least one token in each event.
    pub fn tokens(&self) -> u64 {
        self.events.max(self.text_bytes.div_ceil(BYTES_PER_TOKEN))
    }

    /// Counts an event of this length, unless it has to be parsed.
    pub fn add_unparsed(&mut self, length: usize) -> bool {
        let Some((sample, text)) = self.sample else { return false };
        let Some(less) = sample.checked_sub(length).filter(|less| *less <= MOST_DIFFERENCE) else { return false };
        self.events += 1;
        self.text_bytes += text.saturating_sub(less) as u64;
        true
    }

    /// It counts the same as if it had not been parsed, so that where a reply is cut into pieces changes nothing.
    pub fn add_parsed(&mut self, length: usize, text: usize, is_output: bool) {
        if !self.add_unparsed(length) && is_output {
            self.events += 1;
            self.text_bytes += text as u64;
            self.sample = (text > 0).then_some((length, text)).or(self.sample);
        }
    }

    /// For a reply that has no events.
    pub fn add_text(&mut self, length: usize) {
        self.text_bytes += length as u64;
    }
}
