//! A limiter on either store, with a clock that the test moves.

use std::sync::{Arc, Mutex};

use http::{HeaderMap, StatusCode};
use weirgate::keyspace::{Clock, Keyspace};
use weirgate::limiter::{Decision, Limiter, Rules, StoreSettings, Ticket, Verdict};
use weirgate::policy::{Bill, Charge, Name, Policies, Policy, Span};
use weirgate::zset::{Millis, Score};

use crate::common::{Redis, eventually};

/// In the year 2100, so that no key expires by the server's own clock.
pub const START: Millis = 4_102_444_800_000;

pub enum Store {
    Embedded,
    Shared(Redis),
}

impl Store {
    pub fn shared() -> Self {
        Self::Shared(Redis::start())
    }
}

pub fn policy(name: &str, limits: &str) -> Policy {
    Policy::new(name, limits.parse().unwrap())
}

pub fn span(text: &str) -> Span {
    text.parse().unwrap()
}

pub fn respond(ticket: &mut Ticket, status: u16, tokens: Option<u64>) {
    let headers: HeaderMap = tokens.map(|tokens| ("x-tokens".parse().unwrap(), tokens.into())).into_iter().collect();
    ticket.on_response(StatusCode::from_u16(status).unwrap(), &headers);
}

pub struct Bench<'s> {
    pub limiter: Arc<Limiter>,
    pub rules: Arc<Rules>,
    store: &'s Store,
    pub prefix: String,
    edited: Mutex<Vec<Name>>,
}

impl<'s> Bench<'s> {
    pub fn new(store: &'s Store, policies: impl Into<Vec<Policy>>) -> Self {
        Self::with_memory(store, policies, 256 << 20)
    }

    pub fn with_memory(store: &'s Store, policies: impl Into<Vec<Policy>>, max_memory: usize) -> Self {
        let keyspace = Arc::new(Keyspace::new(Clock::virtual_at(START), max_memory));
        let prefix = format!("{}:", fastrand::u64(..));
        let limiter = match store {
            Store::Embedded => Limiter::new(keyspace),
            Store::Shared(redis) => {
                let settings = StoreSettings::new(redis.url().parse().unwrap(), &prefix);
                let settings = StoreSettings { timeout: span("20s"), lease: span("1000d"), ..settings };
                let limiter = Limiter::sharing(keyspace, settings).unwrap();
                eventually("the store is in use", || limiter.shared().unwrap().is_up());
                limiter
            }
        };
        let mut bench = Self { rules: limiter.rules(), limiter, store, prefix, edited: Mutex::default() };
        bench.set_policies(policies);
        bench
    }

    pub fn set_policies(&mut self, policies: impl Into<Vec<Policy>>) {
        self.rules =
            self.limiter.set_policies(Arc::new(Policies::new(policies.into(), Vec::new(), Default::default())));
    }

    pub fn keyspace(&self) -> &Keyspace {
        self.limiter.local().keyspace()
    }

    /// Moves the clock to this long after [`START`].
    pub fn at(&self, millis: Millis) -> &Self {
        self.keyspace().clock().advance_to(START + millis);
        self
    }

    pub fn policy(&self, name: &str) -> &Policy {
        self.rules.policies.named(name.as_bytes()).unwrap()
    }

    pub fn charge(&self, index: usize, client: &str, tier: u16, cost: u64) -> Charge<'_> {
        let policy = &self.rules.policies.all()[index];
        Charge { policy, index, log: policy.log_name(client.as_bytes()), tier, cost, ip: None }
    }

    /// A request that every policy applies to, at its highest cost.
    pub async fn admit(&self, client: &str) -> (Verdict, Ticket) {
        let all = self.rules.policies.all().iter().enumerate();
        let charges = all.map(|(index, policy)| self.charge(index, client, 0, policy.highest_cost())).collect();
        self.limiter.admit(&self.rules, &Bill { charges, ..Bill::default() }).await
    }

    /// How many of `count` requests pass.
    pub async fn passes(&self, count: usize, client: &str) -> usize {
        let mut passed = 0;
        for _ in 0..count {
            passed += usize::from(self.admit(client).await.0.decision == Decision::Admitted);
        }
        passed
    }

    /// Returns once the store has this thread's corrections, which go ahead of its next decision.
    pub async fn flush(&self) {
        let unlimited = Arc::new(policy("flush", "unlimited"));
        let log = unlimited.log_name(b"all");
        self.limiter.decide(&[Charge { policy: &unlimited, index: 0, log, tier: 0, cost: 1, ip: None }]).await;
    }

    pub async fn used(&self, policy: &str, client: &str) -> Vec<u64> {
        self.flush().await;
        let status = self.limiter.status(self.policy(policy), client.as_bytes()).await.unwrap();
        status.usages.iter().map(|usage| usage.used).collect()
    }

    /// `ZADD score member` or `ZREMRANGEBYSCORE from to`, as the admin port does it.
    pub async fn edit(&self, log: &Name, command: &str) {
        self.flush().await;
        self.edited.lock().unwrap().push(log.clone());
        let [name, first, second] = command.split(' ').collect::<Vec<_>>()[..] else { panic!("{command}") };
        if let Some(shared) = self.limiter.shared() {
            shared.forward(&[&name.to_lowercase()], log, &[first.into(), second.into()], true).await.unwrap();
            return;
        }
        let key = self.keyspace().key(log);
        self.keyspace().lock(key.shard().into()).update(key, |record| match name {
            "ZADD" => record.set.insert(second.as_bytes(), Score::or_zero(first.parse().unwrap())),
            _ => {
                let [from, to] = [first, second].map(|time| time.parse::<i64>().unwrap());
                record.set.remove_ranks(record.set.count_through(from - 1)..record.set.count_through(to));
            }
        });
        self.limiter.local().extend_expiry(log);
    }

    pub fn has_edited(&self, log: &[u8]) -> bool {
        self.edited.lock().unwrap().iter().any(|edited| edited[..] == *log)
    }

    /// A key's members and scores, and when it expires.
    pub async fn stored(&self, key: &str) -> (Vec<(String, f64)>, Option<Millis>) {
        self.flush().await;
        if let Store::Shared(redis) = self.store {
            let expiry = redis.ask::<i64>(&format!("PEXPIRETIME {}{key}", self.prefix)).try_into().ok();
            return (redis.ask(&format!("ZRANGE {}{key} 0 -1 WITHSCORES", self.prefix)), expiry);
        }
        let key = self.keyspace().key(key.as_bytes());
        let (locked, mut entries) = (self.keyspace().lock(key.shard().into()), Vec::new());
        let Some(record) = locked.get(key) else { return (entries, None) };
        record.set.for_each(0..record.set.len(), |id, score| entries.push((String::from_utf8_lossy(id).into(), score)));
        (entries, record.expires_at())
    }
}

impl Drop for Bench<'_> {
    fn drop(&mut self) {
        let is_up = self.limiter.shared().is_none_or(|shared| shared.is_up());
        assert!(is_up || std::thread::panicking(), "the verdicts came from the fallback");
    }
}
