//! Whatever an old process's limiter is asked, the new one's logs answer and change.

use std::sync::Arc;

use parking_lot::Mutex;
use weirgate::keyspace::{Clock, Keyspace};
use weirgate::limiter::{Answer, Call, CallError, Decision, Limiter, Predecessor, Slots, Successor};
use weirgate::policy::{Charge, OWN_TIER, Policies, Policy, Tier};

struct InProcess(Mutex<Predecessor>);

impl Successor for InProcess {
    fn call(&self, call: Call) -> Result<Answer, CallError> {
        let call = serde_json::from_slice(&serde_json::to_vec(&call).unwrap()).unwrap();
        Ok(now(self.0.lock().answer(call)))
    }
}

/// Nothing waits without a shared store.
fn now<T>(future: impl Future<Output = T>) -> T {
    futures_util::FutureExt::now_or_never(future).unwrap()
}

fn policy(name: &str, limit: &str) -> Policy {
    Policy::new(name, limit.parse().unwrap())
}

fn charge(policy: &Arc<Policy>, tier: u16) -> Charge<'_> {
    Charge { policy, index: 0, log: policy.log_name(b"client"), tier, cost: 1, ip: None }
}

/// The old limiter, and the new one, which has this policy.
fn upgraded(policy: Policy) -> [Arc<Limiter>; 2] {
    let [old, new] = [(); 2].map(|()| Limiter::new(Keyspace::new(Clock::virtual_at(1000), 1 << 20).into()));
    new.set_policies(Policies::new(vec![policy], Vec::new(), Default::default()).into());
    old.local().set_successor(Some(Arc::new(InProcess(Predecessor::new(new.clone(), Slots::new()).into()))));
    [old, new]
}

fn passes(limiter: &Limiter, charges: &[Charge<'_>]) -> usize {
    (0..10).filter(|_| now(limiter.decide(charges)).decision == Decision::Admitted).count()
}

#[test]
fn tiers_go_by_name_and_a_policy_that_has_gone_has_no_say() {
    let tier = |name: &str, limit: &str| Tier { name: name.into(), limits: limit.parse().unwrap(), ..Tier::default() };
    let [old, _] = upgraded(Policy { tiers: vec![tier("free", "2/h"), tier("pro", "4/h")], ..policy("api", "1/h") });
    let api = Arc::new(Policy { tiers: vec![tier("pro", "3/h")], ..policy("api", "1/h") });
    assert_eq!(passes(&old, &[charge(&policy("gone", "1/h").into(), 0), charge(&api, 1)]), 4);
}

#[test]
fn a_limit_or_a_wait_that_came_with_the_call_holds() {
    let [old, _] = upgraded(policy("api", "1/h"));
    assert_eq!(passes(&old, &[charge(&policy("api", "3/h").into(), OWN_TIER)]), 3);
    let patient = Arc::new(Policy { max_wait: "2h".parse().unwrap(), ..policy("api", "1/h") });
    assert_eq!(now(old.decide(&[charge(&patient, 0)])).delay(), 3_600_000);
}

#[test]
fn a_slot_that_only_the_new_settings_count_is_not_held() {
    let [old, _] = upgraded(Policy { concurrent: 1.try_into().ok(), ..policy("api", "5/h") });
    assert_eq!(passes(&old, &[charge(&policy("api", "5/h").into(), 0)]), 5);
}

#[test]
fn refunds_and_pauses_reach_the_new_process() {
    let api = Arc::new(policy("api", "2/h"));
    let charges = [charge(&api, 0)];
    let [old, new] = upgraded(policy("api", "2/h"));
    assert_eq!(passes(&new, &charges), 2);
    now(old.refund(&charges[0]));
    assert_eq!(passes(&new, &charges), 1);
    now(old.refund(&charges[0]));
    now(old.pause(&charges[0], "1min".parse().unwrap()));
    assert_eq!(passes(&new, &charges), 0);
}
