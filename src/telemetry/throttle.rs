//! Keeping a warning that every request could cause from filling the log.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

const BETWEEN_WARNINGS: Duration = Duration::from_secs(5);

/// One for each kind of warning, so that a frequent kind does not hide a rare one.
#[derive(Default)]
pub struct Throttle(Mutex<Option<Instant>>);

impl Throttle {
    /// Whether to log the warning this time.
    pub fn is_due(&self) -> bool {
        let mut last = self.0.lock();
        let due = last.is_none_or(|at| at.elapsed() >= BETWEEN_WARNINGS);
        if due {
            *last = Some(Instant::now());
        }
        due
    }
}
