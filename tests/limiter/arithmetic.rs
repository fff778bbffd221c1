//! Sums that other limiters have got wrong.

use std::num::NonZeroU32;

use weirgate::limiter::{Cause, Decision, Verdict};
use weirgate::policy::{ActualCost, Cost, Policy};

use crate::bench::{Bench, START, Store, policy, respond, span};
use crate::common::PATIENCE;

on_both_stores!(
    a_burst_in_one_millisecond_gets_the_limit,
    refusals_spend_nothing,
    a_refusal_by_one_policy_spends_no_others_quota,
    retry_after_is_rounded_up_from_the_oldest_entry,
    a_log_expires_a_window_after_its_newest_entry,
    round_numbers_stay_whole,
    a_large_cost_is_one_member,
    parallel_correct_logins_earn_no_ban,
    wrong_passwords_earn_a_ban_that_refusals_do_not_extend,
    an_overshoot_delays_later_requests_and_is_capped,
    an_override_may_be_longer_and_outlives_a_reset,
    a_reload_keeps_the_logs_and_lengthens_them,
);

pub fn retry_after(verdict: &Verdict) -> u64 {
    let Decision::Refused { retry_at } = verdict.decision else { panic!("{verdict:?}") };
    verdict.seconds_until(retry_at)
}

fn login() -> Policy {
    Policy { count_status: Some(vec![401..=401]), ban: Some(span("1h")), ..policy("login", "5/15min") }
}

pub fn costing(cost: u64, policy: Policy) -> Policy {
    Policy { costs: vec![Cost { matchers: Vec::new(), cost }], ..policy }
}

async fn a_burst_in_one_millisecond_gets_the_limit(store: &Store) {
    assert_eq!(Bench::new(store, [policy("api", "5/s")]).passes(20, "a").await, 5);
}

async fn refusals_spend_nothing(store: &Store) {
    let (bench, mut passed) = (Bench::new(store, [policy("api", "10/s")]), [0; 3]);
    for time in (0..3000).step_by(50) {
        passed[time as usize / 1000] += bench.at(time).passes(1, "a").await;
    }
    assert_eq!(passed, [10; 3]);
}

async fn a_refusal_by_one_policy_spends_no_others_quota(store: &Store) {
    let bench = Bench::new(store, [policy("group", "20/min"), policy("route", "2/min")]);
    assert_eq!((bench.passes(6, "a").await, bench.used("group", "a").await), (2, vec![2]));
}

async fn retry_after_is_rounded_up_from_the_oldest_entry(store: &Store) {
    let bench = Bench::new(store, [policy("api", "2/30s")]);
    assert_eq!(bench.passes(1, "a").await + bench.at(5000).passes(1, "a").await, 2);
    assert_eq!(retry_after(&bench.at(12_000).admit("a").await.0), 18);
    assert_eq!(retry_after(&bench.at(29_800).admit("a").await.0), 1);
}

async fn a_log_expires_a_window_after_its_newest_entry(store: &Store) {
    let bench = Bench::new(store, [policy("api", "1/s, 2/min")]);
    for (time, newest) in [(0, 0), (500, 0), (2000, 2000), (9000, 2000)] {
        bench.at(time).admit("a").await;
        assert_eq!(bench.stored("rate:api:a").await.1, Some(START + newest + 60_000));
    }
    bench.at(62_000).limiter.local().upkeep();
    assert_eq!(bench.keyspace().totals(weirgate::keyspace::Shards::ALL).keys, 0);
}

async fn round_numbers_stay_whole(store: &Store) {
    let bench = Bench::new(store, [policy("api", "2/100000000ms, 100000000/3650d")]);
    // Both the time and the window's end are then multiples of a hundred million.
    let round = 100_000_000 - START % 100_000_000;
    assert_eq!(bench.at(round).passes(3, "a").await, 2);
    assert_eq!(retry_after(&bench.admit("a").await.0), 100_000);
    assert_eq!(bench.at(round + 100_000_000).passes(3, "a").await, 2);
}

async fn a_large_cost_is_one_member(store: &Store) {
    let bench = Bench::new(store, [costing(10_000, policy("api", "25000/h"))]);
    let first = bench.admit("a").await.0.id;
    let members: Vec<String> = bench.stored("rate:api:a").await.0.into_iter().map(|entry| entry.0).collect();
    assert_eq!(members, [format!("{first}:10000")]);
    assert_eq!(bench.passes(3, "a").await, 1);
}

async fn parallel_correct_logins_earn_no_ban(store: &Store) {
    let (bench, mut logins) = (Bench::new(store, [login()]), Vec::new());
    for _ in 0..6 {
        logins.push(bench.admit("a").await);
    }
    assert_eq!(logins[5].0.results[0].objection.unwrap().cause, Cause::Limit);
    logins.iter_mut().for_each(|(_, ticket)| respond(ticket, 200, None));
    assert_eq!((bench.used("login", "a").await, bench.passes(1, "a").await), (vec![0], 1));
}

async fn wrong_passwords_earn_a_ban_that_refusals_do_not_extend(store: &Store) {
    let bench = Bench::new(store, [login()]);
    for _ in 0..4 {
        respond(&mut bench.admit("a").await.1, 401, None);
    }
    // This client leaves before the answer, and keeps its entry.
    drop(bench.admit("a").await);
    assert_eq!(retry_after(&bench.admit("a").await.0), 3600);
    assert_eq!(retry_after(&bench.at(3_000_000).admit("a").await.0), 600);
    assert_eq!(bench.at(3_600_000).passes(1, "a").await, 1);
}

async fn an_overshoot_delays_later_requests_and_is_capped(store: &Store) {
    let actual_cost =
        Some(ActualCost::Header { header: "x-tokens".parse().unwrap(), per: NonZeroU32::new(100).unwrap() });
    let bench = Bench::new(store, [costing(10, Policy { actual_cost, ..policy("llm", "50/min") })]);
    respond(&mut bench.admit("a").await.1, 200, Some(201));
    assert_eq!(bench.used("llm", "a").await, [3]);
    let (_, mut ticket) = bench.admit("a").await;
    bench.at(20_000);
    respond(&mut ticket, 200, Some(u64::MAX));
    assert_eq!((bench.used("llm", "a").await, bench.stored("rate:llm:a").await.0.len()), (vec![53], 3));
    assert_eq!(retry_after(&bench.admit("a").await.0), 40);
}

async fn an_override_may_be_longer_and_outlives_a_reset(store: &Store) {
    let bench = Bench::new(store, [policy("api", "1/s")]);
    let (api, limits) = (bench.policy("api"), "3/90s, 5/d".parse().unwrap());
    assert_eq!(bench.passes(2, "a").await, 1);
    bench.limiter.set_override(api, b"a", Some((&limits, span("1h")))).await.unwrap();
    assert_eq!((bench.at(30_000).passes(9, "a").await, bench.at(200_000).passes(9, "a").await), (2, 2));
    assert_eq!(bench.limiter.reset(api, b"a").await, Ok(1));
    assert_eq!(bench.passes(9, "a").await, 3);
    assert_eq!(bench.at(3_600_000).passes(9, "a").await, 1);
}

async fn a_reload_keeps_the_logs_and_lengthens_them(store: &Store) {
    let mut bench = Bench::new(store, [policy("api", "2/s")]);
    assert_eq!(bench.passes(3, "a").await, 2);
    bench.set_policies([policy("api", "2/h"), policy("other", "9/s")]);
    let started = std::time::Instant::now();
    while bench.stored("rate:api:a").await.1 != Some(START + 3_600_000) {
        assert!(started.elapsed() < PATIENCE, "the log still expires as before");
    }
    assert_eq!(bench.at(60_000).passes(1, "a").await, 0);
}
