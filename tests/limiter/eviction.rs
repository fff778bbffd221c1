//! The embedded store at `max_memory`.

use std::num::NonZeroU32;

use weirgate::limiter::Decision;
use weirgate::policy::Policy;

use crate::bench::{Bench, Store, policy, span};

const MEMORY: usize = 512 << 10;

fn passes(bench: &Bench<'_>, count: usize, index: usize, client: &str) -> usize {
    let decide = || bench.limiter.local().decide(&[bench.charge(index, client, 0, 1)]);
    (0..count).filter(|_| decide().decision == Decision::Admitted).count()
}

/// Ten times more clients than fit, each with this many requests.
fn flood(bench: &Bench<'_>, requests: usize) {
    for client in 0..MEMORY / 10 {
        assert_eq!(passes(bench, requests, 0, &format!("flood{client}")), requests);
        assert!(bench.keyspace().used_memory() < MEMORY + MEMORY / 10);
    }
}

#[tokio::test]
async fn the_logs_with_least_to_lose_go_first() {
    let policies = [policy("api", "10/h"), policy("removed", "1/h"), Policy { shadow: true, ..policy("trial", "1/h") }];
    let mut bench = Bench::with_memory(&Store::Embedded, policies.clone(), MEMORY);
    for (index, client, requests) in [(0, "light", 1), (0, "heavy", 5), (1, "full", 1), (2, "full", 1)] {
        passes(&bench, requests, index, client);
    }
    bench.set_policies([policies[0].clone(), policies[2].clone()]);
    flood(&bench, 2);
    for (log, entries) in [("api:light", 0), ("api:heavy", 5), ("removed:full", 0), ("trial:full", 0)] {
        assert_eq!(bench.stored(&format!("rate:{log}")).await.0.len(), entries, "{log}");
    }
}

#[tokio::test]
async fn what_refuses_a_client_is_never_forgotten() {
    let export = Policy { concurrent: NonZeroU32::new(1), ..policy("export", "unlimited") };
    let bench = Bench::with_memory(&Store::Embedded, [policy("api", "10/h"), export], MEMORY);
    let (api, limits) = (bench.policy("api"), "3/h".parse().unwrap());
    bench.limiter.set_override(api, b"overridden", Some((&limits, span("1h")))).await.unwrap();
    for (client, requests) in [("full", 10), ("banned", 1), ("overridden", 1)] {
        passes(&bench, requests, 0, client);
    }
    bench.limiter.ban(api, b"banned", span("1h"), "abuse").await.unwrap();
    passes(&bench, 1, 1, "busy");
    let own = bench.keyspace().key(b"leaderboard");
    bench
        .keyspace()
        .lock(own.shard().into())
        .update(own, |record| record.set.record(weirgate::limiter::fresh_id(1).into()));

    flood(&bench, 4);
    let passed =
        [(0, "full"), (0, "banned"), (0, "overridden"), (1, "busy")].map(|(at, name)| passes(&bench, 9, at, name));
    assert_eq!(passed, [0, 0, 2, 0]);
    assert_eq!((bench.used("api", "banned").await, bench.stored("leaderboard").await.0.len()), (vec![1], 1));
}

#[test]
fn when_nothing_can_go_new_clients_are_turned_away_until_logs_expire() {
    let bench = Bench::with_memory(&Store::Embedded, [policy("api", "1/h")], MEMORY);
    let decide = |client: usize| bench.limiter.local().decide(&[bench.charge(0, &client.to_string(), 0, 1)]).decision;
    let fitted = (0..MEMORY).find(|&client| decide(client) == Decision::NoRoom).unwrap();
    assert!(fitted > 1000 && (0..fitted).all(|client| matches!(decide(client), Decision::Refused { .. })));
    bench.at(3_600_000);
    assert_eq!(decide(fitted), Decision::Admitted);
}

#[test]
fn memory_follows_the_requests_and_not_the_limit() {
    let bench = Bench::new(&Store::Embedded, [policy("api", "1000000/h")]);
    assert!((0..10_000).all(|client| passes(&bench, 1, 0, &client.to_string()) == 1));
    assert!(bench.keyspace().used_memory() < 10_000 * 250);
}
