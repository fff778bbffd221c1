//! One limit over several replicas, while the store is well.

use std::sync::Arc;

use rustix::process::Signal;
use weirgate::keyspace::{Clock, Keyspace};
use weirgate::limiter::{Decision, Limiter, StoreSettings};
use weirgate::policy::{Charge, Policy, Span};

use crate::common::{Origin, Redis, eventually};
use crate::fleet::{API, Fleet, LIMIT, passes, replica};

#[test]
#[ignore = "needs redis-server"]
fn replicas_admit_exactly_the_limit_into_one_log() {
    let redis = Redis::start();
    let fleet = Fleet::on(&redis, API);
    assert!((0..5).all(|client| fleet.race(&client.to_string()) == LIMIT));
    let seen = fleet.origin.seen();
    let own = seen.iter().filter(|request| request.header("x-key") == Some("0"));
    let mut ids: Vec<&str> = own.map(|request| request.header("x-request-id").unwrap()).collect();
    ids.sort_unstable();
    assert_eq!(redis.ask::<Vec<String>>("ZRANGE t:rate:api:0 0 -1"), ids);
    assert!((1..=3_600_000).contains(&redis.ask::<i64>("PTTL t:rate:api:0")));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_limit_holds_with_clocks_ten_seconds_apart() {
    let (redis, policy) = (Redis::start(), Arc::new(Policy::new("api", "5/9s".parse().unwrap())));
    let settings =
        StoreSettings { timeout: Span::from_secs(20), ..StoreSettings::new(redis.url().parse().unwrap(), "t:") };
    let replicas = [0, 10_000].map(|ahead| {
        let clock = Clock::system();
        clock.advance_to(clock.now() + ahead);
        Limiter::sharing(Arc::new(Keyspace::new(clock, 1 << 20)), settings.clone()).unwrap()
    });
    let (charges, mut admitted) =
        ([Charge { policy: &policy, index: 0, log: policy.log_name(b"a"), tier: 0, cost: 1, ip: None }], 0);
    for replica in replicas.iter().cycle().take(12) {
        admitted += usize::from(replica.decide(&charges).await.decision == Decision::Admitted);
    }
    // The mirror keeps the store's time too, or it would have forgotten these at once.
    assert_eq!((admitted, replicas[1].local().status(&policy, b"a").usages[0].used), (5, 2));
}

#[test]
#[ignore = "needs redis-server"]
fn flushed_scripts_cost_no_request_and_count_none_twice() {
    let redis = Redis::start();
    let gate = replica(&(API.to_owned() + &redis.section()), &Origin::echo());
    for count in 1..=5 {
        redis.ask::<()>("SCRIPT FLUSH");
        assert_eq!((passes(&gate, 1, "a"), redis.ask("ZCARD t:rate:api:a")), (1, count));
    }
    assert_eq!(gate.metric("weirgate_store_outages_total"), 0.0);
}

#[test]
#[ignore = "needs redis-server"]
fn a_refused_client_costs_the_store_a_call_a_second_and_sees_a_reset() {
    let redis = Redis::start();
    let gate = replica(&(API.to_owned() + &redis.section()), &Origin::echo());
    let started = std::time::Instant::now();
    assert_eq!(passes(&gate, 1000, "a"), LIMIT);
    assert!(gate.metric("weirgate_store_operations_total") <= LIMIT as f64 + 1.0 + started.elapsed().as_secs_f64());
    redis.ask::<()>("DEL t:rate:api:a");
    eventually("the reset takes effect", || passes(&gate, 1, "a") == 1);
}

#[test]
#[ignore = "needs redis-server"]
fn a_slot_is_held_while_its_replica_lives_and_expires_when_it_dies() {
    let redis = Redis::start();
    let fleet = Fleet::start(&format!("{API}concurrent = 1\n{}lease = \"5s\"", redis.section()));
    let mut held = fleet.gates[0].connect();
    held.send("GET /", &["X-Key: a", "X-Hold: 1"], b"");
    fleet.origin.wait_for(1);
    let lease = || redis.ask::<Vec<(String, u64)>>("ZRANGE t:rate:api:a:busy 0 -1 WITHSCORES");
    let first = lease();
    eventually("the lease is renewed", || lease() > first);
    assert_eq!(passes(&fleet.gates[1], 1, "a"), 0);
    fleet.gates[0].signal(Signal::KILL);
    eventually("the slot is free", || passes(&fleet.gates[1], 1, "a") == 1);
}

#[test]
#[ignore = "needs redis-server"]
fn a_replica_that_stops_frees_its_slots_first() {
    let (redis, origin) = (Redis::start(), Origin::echo());
    let mut gate = replica(&format!("{API}concurrent = 1\n{}lease = \"1h\"", redis.section()), &origin);
    let mut held = gate.connect();
    held.send("GET /", &["X-Key: a", "X-Hold: 1"], b"");
    origin.wait_for(1);
    gate.signal(Signal::TERM);
    gate.wait_for_log("shutting down");
    origin.release();
    assert_eq!(held.read().unwrap().status(), 200);
    drop(held);
    assert!(gate.wait().success());
    assert_eq!(redis.ask::<usize>("ZCARD t:rate:api:a:busy"), 0);
}

#[test]
#[ignore = "needs redis-server"]
fn a_key_of_another_type_spoils_only_its_own_client() {
    let redis = Redis::start();
    redis.ask::<()>("SET t:rate:api:odd text");
    let fleet = Fleet::on(&redis, API);
    assert_eq!((passes(&fleet.gates[0], 30, "odd"), fleet.race("a")), (LIMIT, LIMIT));
    assert_eq!(fleet.gates[0].metric("weirgate_store_outages_total"), 0.0);
}

#[test]
#[ignore = "needs redis-server"]
fn a_server_that_may_evict_is_warned_of() {
    let redis = Redis::with("maxmemory 100mb\nmaxmemory-policy volatile-lru", &[]);
    replica(&(API.to_owned() + &redis.section()), &Origin::echo()).wait_for_log("may evict logs");
}
