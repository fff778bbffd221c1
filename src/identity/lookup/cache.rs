//! The application's answers, by the key's digest, and how long each is believed. It reads no clock.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ahash::AHashSet;
use parking_lot::Mutex;
use quick_cache::Weighter;
use quick_cache::sync::{Cache, DefaultLifecycle};

use crate::identity::answer::{Answer, Owner, SentAnswer};
use crate::identity::fingerprint::Fingerprint;
use crate::zset::Millis;

const KNOWN_BYTES: u64 = 128 << 20;
const BYTES_PER_ENTRY: usize = 160;
/// Keys without an owner have a cache of their own, so that invented ones push no customer out.
const MOST_MISSES: usize = 10_000;
/// A key may be created just after it was tried, so a first miss stands only this long. Each further one stands twice as long.
const FIRST_MISS_STANDS: Millis = 1000;
/// How soon a key is asked about again after a failure.
const RETRY_UNKNOWN: Millis = 1000;
const RETRY_KNOWN: Millis = 5000;

#[derive(Clone)]
struct Known {
    owner: Arc<Owner>,
    refresh_at: Millis,
    /// From then on, a request waits for a new answer.
    expires_at: Millis,
}

impl Known {
    fn to_sent(&self, now: Millis) -> SentAnswer {
        SentAnswer {
            account: self.owner.account.clone(),
            plan: self.owner.plan.clone(),
            refresh_in: self.refresh_at.saturating_sub(now),
            expires_in: self.expires_at.saturating_sub(now),
        }
    }
}

#[derive(Clone)]
struct Miss {
    answer: Answer,
    stands: Millis,
    expires_at: Millis,
}

#[derive(Clone)]
struct ByBytes;

impl Weighter<Fingerprint, Known> for ByBytes {
    fn weight(&self, _: &Fingerprint, known: &Known) -> u64 {
        (BYTES_PER_ENTRY + known.owner.account.len() + known.owner.plan.as_deref().map_or(0, str::len)) as u64
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Cached {
    Fresh(Answer),
    /// Good for this request, and due to be asked again.
    Aging(Arc<Owner>),
    /// Good only if the application cannot be asked.
    Expired(Answer),
    Absent,
}

pub(super) struct AnswerCache {
    known: Cache<Fingerprint, Known, ByBytes, ahash::RandomState>,
    misses: Cache<Fingerprint, Miss>,
    /// Rises whenever a key gets an owner, or another, or loses it.
    version: AtomicU64,
    /// During an upgrade, the keys whose answers the new process has yet to be sent.
    changed: Mutex<Option<AHashSet<Fingerprint>>>,
}

impl Default for AnswerCache {
    fn default() -> Self {
        let usual_count = KNOWN_BYTES as usize / BYTES_PER_ENTRY;
        let hasher = ahash::RandomState::new();
        Self {
            known: Cache::with(usual_count, KNOWN_BYTES, ByBytes, hasher, DefaultLifecycle::default()),
            misses: Cache::new(MOST_MISSES),
            version: AtomicU64::new(0),
            changed: Mutex::default(),
        }
    }
}

impl AnswerCache {
    pub fn get(&self, key: Fingerprint, now: Millis) -> Cached {
        match self.known.get(&key) {
            Some(known) if now < known.refresh_at => Cached::Fresh(Answer::Known(known.owner)),
            Some(known) if now < known.expires_at => Cached::Aging(known.owner),
            Some(known) => Cached::Expired(Answer::Known(known.owner)),
            None => match self.misses.get(&key) {
                Some(miss) if now < miss.expires_at => Cached::Fresh(miss.answer),
                Some(miss) => Cached::Expired(miss.answer),
                None => Cached::Absent,
            },
        }
    }

    /// The key's answer, however old.
    pub fn last(&self, key: Fingerprint) -> Option<Answer> {
        let known = self.known.peek(&key).map(|known| Answer::Known(known.owner));
        known.or_else(|| Some(self.misses.peek(&key)?.answer))
    }

    pub fn set_known(&self, key: Fingerprint, owner: Arc<Owner>, asked_at: Millis, ttl: Millis) {
        self.insert(key, Known { owner, refresh_at: asked_at + ttl / 2, expires_at: asked_at + ttl });
    }

    pub fn set_unknown(&self, key: Fingerprint, asked_at: Millis, ttl: Millis) {
        let earlier = self.misses.peek(&key).filter(|miss| miss.answer == Answer::Unknown);
        let stands = earlier.map_or(FIRST_MISS_STANDS, |miss| miss.stands * 2).min(ttl);
        self.misses.insert(key, Miss { answer: Answer::Unknown, stands, expires_at: asked_at + stands });
        self.remove(key);
    }

    /// Lets the last answer stand, with no request waiting for the next try, and returns it.
    pub fn set_failed(&self, key: Fingerprint, now: Millis, ttl: Millis) -> Answer {
        if let Some(Known { owner, .. }) = self.known.peek(&key) {
            let refresh_at = now + RETRY_KNOWN.min(ttl / 2);
            self.replace(key, Known { owner: owner.clone(), refresh_at, expires_at: now + ttl });
            return Answer::Known(owner);
        }
        let (answer, stands) = self.misses.peek(&key).map_or((Answer::Failed, 0), |miss| (miss.answer, miss.stands));
        self.misses.insert(key, Miss { answer: answer.clone(), stands, expires_at: now + RETRY_UNKNOWN });
        answer
    }

    /// Makes the key's next request wait for a new answer.
    pub fn expire(&self, key: Fingerprint) {
        if let Some(known) = self.known.peek(&key) {
            self.replace(key, Known { refresh_at: 0, expires_at: 0, ..known });
        }
    }

    /// Returns how many keys it dropped.
    pub fn forget(&self, is_meant: impl Fn(&str) -> bool) -> usize {
        self.known.iter().filter(|(key, known)| is_meant(&known.owner.account) && self.remove(*key)).count()
    }

    pub fn version(&self) -> u64 {
        self.version.load(Relaxed)
    }

    pub fn export(&self, key: Fingerprint, now: Millis) -> Option<SentAnswer> {
        Some(self.known.peek(&key)?.to_sent(now))
    }

    /// Every key that has an owner throughout.
    pub fn keys(&self) -> impl Iterator<Item = Fingerprint> {
        self.known.iter().map(|(key, _)| key)
    }

    /// `None` drops the key's answer.
    pub fn import(&self, key: Fingerprint, sent: Option<SentAnswer>, now: Millis) {
        let Some(SentAnswer { account, plan, refresh_in, expires_in }) = sent else {
            self.remove(key);
            return;
        };
        let [refresh_at, expires_at] = [refresh_in, expires_in].map(|left| now.saturating_add(left));
        self.insert(key, Known { owner: Arc::new(Owner { account, plan }), refresh_at, expires_at });
    }

    pub fn track_changes(&self, is_on: bool) {
        *self.changed.lock() = is_on.then(AHashSet::new);
    }

    pub fn take_changes(&self) -> AHashSet<Fingerprint> {
        self.changed.lock().as_mut().map(std::mem::take).unwrap_or_default()
    }

    fn insert(&self, key: Fingerprint, known: Known) {
        let has_new_owner = self.known.peek(&key).is_none_or(|earlier| earlier.owner != known.owner);
        self.known.insert(key, known);
        self.misses.remove(&key);
        self.note_change(key, has_new_owner);
    }

    /// Does nothing to a key that has been forgotten meanwhile.
    fn replace(&self, key: Fingerprint, known: Known) {
        _ = self.known.replace(key, known, true);
        self.note_change(key, false);
    }

    fn remove(&self, key: Fingerprint) -> bool {
        self.known.remove(&key).inspect(|_| self.note_change(key, true)).is_some()
    }

    fn note_change(&self, key: Fingerprint, has_new_owner: bool) {
        self.version.fetch_add(has_new_owner.into(), Relaxed);
        self.changed.lock().iter_mut().for_each(|changed| _ = changed.insert(key));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TTL: Millis = 60_000;

    fn owner() -> Arc<Owner> {
        Arc::new(Owner { account: "acme".into(), plan: None })
    }

    #[test]
    fn an_answer_ages_expires_and_outlasts_any_number_of_failures() {
        let cache = AnswerCache::default();
        let key = Fingerprint::of_key(b"k");
        let known = || Answer::Known(owner());
        cache.set_known(key, owner(), 0, TTL);
        assert_eq!(cache.get(key, 29_999), Cached::Fresh(known()));
        assert_eq!(cache.get(key, 59_999), Cached::Aging(owner()));
        assert_eq!(cache.get(key, 60_000), Cached::Expired(known()));
        for day in 1..10 {
            let now = day * 86_400_000;
            assert_eq!(cache.set_failed(key, now, TTL), known());
            assert_eq!(cache.get(key, now + RETRY_KNOWN), Cached::Aging(owner()));
        }
    }

    #[test]
    fn a_revoked_key_is_asked_about_ever_less_often_and_stays_unknown_in_an_outage() {
        let cache = AnswerCache::default();
        let key = Fingerprint::of_key(b"k");
        cache.set_known(key, owner(), 0, TTL);
        let mut now = 0;
        for seconds in [1, 2, 4, 8, 16, 32, 60, 60] {
            cache.set_unknown(key, now, TTL);
            now += seconds * 1000;
            assert_eq!(cache.get(key, now - 1), Cached::Fresh(Answer::Unknown));
            assert_eq!(cache.get(key, now), Cached::Expired(Answer::Unknown));
        }
        assert_eq!(cache.set_failed(key, now, TTL), Answer::Unknown);
    }

    #[test]
    fn a_copy_that_is_sent_the_changes_ends_equal() {
        let [old, new] = [(); 2].map(|()| AnswerCache::default());
        let keys = [0, 1, 2, 3, 4].map(|number| Fingerprint::of_key(&[number]));
        keys[..3].iter().for_each(|key| old.set_known(*key, owner(), 0, TTL));
        old.set_known(keys[3], Arc::new(Owner { account: "gone".into(), plan: None }), 0, TTL);
        old.track_changes(true);
        old.keys().for_each(|key| new.import(key, old.export(key, 10), 10));
        old.set_unknown(keys[1], 20, TTL);
        old.expire(keys[2]);
        assert_eq!(old.forget(|account| account == "gone"), 1);
        old.set_known(keys[4], owner(), 20, TTL);
        old.take_changes().into_iter().for_each(|key| new.import(key, old.export(key, 30), 30));
        let expired = Cached::Expired(Answer::Known(owner()));
        assert_eq!(
            keys.map(|key| new.get(key, 30_010)),
            [Cached::Aging(owner()), Cached::Absent, expired, Cached::Absent, Cached::Fresh(Answer::Known(owner()))]
        );
    }

    #[test]
    fn misses_are_bounded_and_push_no_customer_out() {
        let cache = AnswerCache::default();
        let key = Fingerprint::of_key(b"k");
        cache.set_known(key, owner(), 0, TTL);
        (0..3 * MOST_MISSES).for_each(|number| cache.set_unknown(Fingerprint::of_key(&number.to_le_bytes()), 0, TTL));
        assert!(cache.misses.len() <= MOST_MISSES + cache.misses.num_shards());
        assert_eq!(cache.get(key, 0), Cached::Fresh(Answer::Known(owner())));
    }
}
