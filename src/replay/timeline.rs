//! Counts over time, in a bounded number of round steps.

use crate::policy::Span;
use crate::zset::Millis;

const MOST_STEPS: u64 = 72;
/// Each divides the next, so steps can be merged. After the last, they double.
const STEP_SECONDS: [u64; 14] = [1, 5, 10, 30, 60, 300, 600, 1800, 3600, 7200, 14_400, 43_200, 86_400, 604_800];

pub(super) struct Timeline {
    step: Millis,
    /// The start of each step that has any, and its count.
    counts: Vec<(Millis, u64)>,
}

impl Default for Timeline {
    fn default() -> Self {
        Self { step: 1000, counts: Vec::new() }
    }
}

impl Timeline {
    /// Times must not fall. `first` is the replay's.
    pub fn add(&mut self, first: Millis, time: Millis) {
        match self.counts.last_mut() {
            Some((start, count)) if time < *start + self.step => *count += 1,
            _ => {
                self.counts.push((time - time % self.step, 1));
                self.fit(first, time);
            }
        }
    }

    fn fit(&mut self, first: Millis, last: Millis) {
        while last / self.step - first / self.step >= MOST_STEPS {
            let wider = STEP_SECONDS.iter().map(|seconds| seconds * 1000).find(|&step| step > self.step);
            self.step = wider.unwrap_or(2 * self.step);
            self.counts.iter_mut().for_each(|(start, _)| *start -= *start % self.step);
            self.counts.dedup_by(|later, earlier| {
                earlier.1 += if later.0 == earlier.0 { later.1 } else { 0 };
                later.0 == earlier.0
            });
        }
    }

    /// The start, the step, and a count for every step up to `last`.
    pub fn finish(mut self, first: Millis, last: Millis) -> (Millis, Span, Vec<u64>) {
        self.fit(first, last);
        let start = first - first % self.step;
        let mut counts = vec![0; ((last - start) / self.step + 1) as usize];
        self.counts.iter().for_each(|(time, count)| counts[((time - start) / self.step) as usize] = *count);
        (start, Span::from_millis(self.step), counts)
    }
}
