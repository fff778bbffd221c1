//! Limits by the day, the week and the month.

use jiff::ZonedDateTime;
use weirgate::limiter::Decision;
use weirgate::policy::Policy;

use crate::bench::{Bench, START, Store, policy, respond};

on_both_stores!(
    a_period_ends_at_local_midnight,
    a_month_of_requests_is_an_entry_a_day,
    an_entry_is_settled_before_it_is_merged,
    an_override_may_be_of_the_calendar,
);

const DAY: u64 = 86_400_000;

fn since_start(time: &str) -> u64 {
    time.parse::<ZonedDateTime>().unwrap().timestamp().as_millisecond() as u64 - START
}

async fn a_period_ends_at_local_midnight(store: &Store) {
    for (limit, first, ends, hours) in [
        ("2/month", "2100-02-01T00:00[UTC]", "2100-03-01T00:00[UTC]", 28 * 24),
        ("2/month", "2104-02-01T00:00[Asia/Kathmandu]", "2104-03-01T00:00[Asia/Kathmandu]", 29 * 24),
        ("2/month", "2100-10-01T00:00[Europe/Berlin]", "2100-11-01T00:00[Europe/Berlin]", 31 * 24 + 1),
        ("2/calendar day", "2100-03-14T00:00[America/New_York]", "2100-03-15T00:00[America/New_York]", 23),
        ("2/calendar day", "2100-03-14T01:00[America/Havana]", "2100-03-15T00:00[America/Havana]", 23),
        ("2/calendar week", "2100-12-27T00:00[Pacific/Auckland]", "2101-01-03T00:00[Pacific/Auckland]", 7 * 24),
    ] {
        let time_zone = first.parse::<ZonedDateTime>().unwrap().time_zone().clone();
        let bench = Bench::new(store, [Policy { time_zone, ..policy("api", limit) }]);
        let (first, ends) = (since_start(first), since_start(ends));
        assert_eq!(ends - first, hours * 3_600_000);
        assert_eq!((bench.at(first - 1).passes(3, "a").await, bench.at(first).passes(3, "a").await), (2, 2), "{limit}");
        assert_eq!(bench.at(ends - 1).admit("a").await.0.decision, Decision::Refused { retry_at: START + ends });
        assert_eq!(bench.at(ends).passes(3, "a").await, 2, "{limit}");
    }
}

async fn a_month_of_requests_is_an_entry_a_day(store: &Store) {
    for limits in ["1M/month", "50k/s, 1M/month"] {
        let bench = Bench::new(store, [policy("api", limits)]);
        let charge = [bench.charge(0, "a", 0, 1000)];
        let mut admitted = 0;
        for request in 0..1023 {
            let verdict = bench.at(request * DAY / 33 + 1).limiter.decide(&charge).await;
            admitted += u64::from(verdict.decision == Decision::Admitted);
            assert!(request % 40 > 0 || bench.stored("rate:api:a").await.0.len() <= 32);
        }
        let members = bench.stored("rate:api:a").await.0;
        let weights: Vec<&str> = members.iter().map(|(member, _)| &member[37..]).collect();
        assert_eq!((admitted, &weights[..30], &weights[30..]), (1000, &["33000"; 30][..], &["10000"][..]));
        let key = bench.keyspace().key(b"rate:api:a");
        assert!(bench.keyspace().lock(key.shard().into()).get(key).unwrap().bytes() <= 2048);
    }
}

async fn an_entry_is_settled_before_it_is_merged(store: &Store) {
    let bench = Bench::new(store, [Policy { count_status: Some(vec![200..=200]), ..policy("api", "9/month") }]);
    let (_, mut slow) = bench.admit("a").await;
    for time in 1..=3 {
        respond(&mut bench.at(time).admit("a").await.1, 200, None);
    }
    bench.at(DAY / 2);
    respond(&mut slow, 500, None);
    assert_eq!((bench.used("api", "a").await, bench.stored("rate:api:a").await.0.len()), (vec![3], 1));
}

async fn an_override_may_be_of_the_calendar(store: &Store) {
    let bench = Bench::new(store, [policy("api", "1/s")]);
    let limits = "3/calendar day, 5/month".parse().unwrap();
    bench.limiter.set_override(bench.policy("api"), b"a", Some((&limits, crate::bench::span("90d")))).await.unwrap();
    let mut passed = Vec::new();
    for day in [0, 1, 2, 31] {
        passed.push(bench.at(day * DAY + 1).passes(9, "a").await);
    }
    assert_eq!(passed, [3, 2, 0, 3]);
}
