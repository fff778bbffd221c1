//! Requests waiting, in order of arrival, for one of a client's requests in flight to end.

use std::sync::Arc;
use std::time::Duration;

use ahash::AHashMap;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::policy::Name;

/// More than this for one client are refused at once.
const LONGEST: usize = 1000;
/// A slot that an operator or another replica frees wakes nobody here.
const RECHECK: Duration = Duration::from_millis(50);

#[derive(Default)]
struct Line {
    /// Fair, so that holding it means being first.
    front: tokio::sync::Mutex<()>,
    freed: Notify,
}

#[derive(Default)]
pub(super) struct Lines(Mutex<AHashMap<Name, (Arc<Line>, usize)>>);

pub(super) struct Place<'a> {
    lines: &'a Lines,
    log: &'a Name,
    line: Arc<Line>,
}

impl Lines {
    pub fn has_waiters(&self, log: &Name) -> bool {
        self.0.lock().contains_key(log)
    }

    pub fn join<'a>(&'a self, log: &'a Name) -> Option<Place<'a>> {
        let mut lines = self.0.lock();
        let (line, length) = lines.entry(log.clone()).or_default();
        (*length < LONGEST).then(|| {
            *length += 1;
            Place { lines: self, log, line: line.clone() }
        })
    }

    pub fn slot_freed(&self, log: &Name) {
        if let Some((line, _)) = self.0.lock().get(log) {
            line.freed.notify_one();
        }
    }
}

impl Place<'_> {
    /// The caller is first for as long as it keeps the result.
    pub async fn reach_front(&self) -> impl Sized {
        self.line.front.lock().await
    }

    pub async fn slot_may_be_free(&self) {
        let _ = tokio::time::timeout(RECHECK, self.line.freed.notified()).await;
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let mut lines = self.lines.0.lock();
        match lines.get_mut(self.log) {
            Some((_, length)) if *length > 1 => *length -= 1,
            _ => _ = lines.remove(self.log),
        }
    }
}
