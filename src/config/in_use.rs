//! Sharing what is loaded between versions of the settings.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

/// What settings in force have loaded, by where it came from. A reload shares it rather than read a million rows
/// again, or lose keys to a provider that is down just then. It keeps nothing alive.
pub(super) struct InUse<K, T>(Mutex<Vec<(K, Weak<T>)>>);

impl<K: PartialEq, T> InUse<K, T> {
    pub const fn new() -> Self {
        Self(Mutex::new(Vec::new()))
    }

    pub fn get_or_make(&self, origin: K, make: impl FnOnce() -> Result<T, String>) -> Result<Arc<T>, String> {
        if let Some(found) = self.0.lock().iter().filter(|entry| entry.0 == origin).find_map(|entry| entry.1.upgrade())
        {
            return Ok(found);
        }
        let made = Arc::new(make()?);
        let mut entries = self.0.lock();
        entries.retain(|entry| entry.1.strong_count() > 0);
        entries.push((origin, Arc::downgrade(&made)));
        Ok(made)
    }
}
