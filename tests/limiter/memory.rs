//! `max_memory` under large limits, large costs and floods.

use std::net::IpAddr;

use weirgate::keyspace::Shards;
use weirgate::limiter::Decision;
use weirgate::policy::{Charge, Cost, Policy};

use crate::arithmetic::costing;
use crate::bench::{Bench, Store, policy, span};

fn decide(bench: &Bench<'_>, client: &str, cost: u64, ip: Option<IpAddr>) -> Decision {
    bench.limiter.local().decide(&[Charge { ip, ..bench.charge(0, client, 0, cost) }]).decision
}

fn passes(bench: &Bench<'_>, count: usize, client: &str, cost: u64) -> usize {
    (0..count).filter(|_| decide(bench, client, cost, None) == Decision::Admitted).count()
}

#[track_caller]
fn assert_within_bound(bench: &Bench<'_>) {
    let (used, most) = (bench.keyspace().used_memory(), bench.keyspace().max_memory());
    assert!(used <= most + most / 50, "{used} of {most} bytes");
}

#[test]
fn large_customers_get_their_limit_and_refill_nobody() {
    let bench = Bench::new(&Store::Embedded, [costing(100_000, policy("api", "10000000/day"))]);
    (0..50).for_each(|client| _ = passes(&bench, 1, &client.to_string(), 10_000_000));
    assert_eq!(["a", "b"].map(|customer| passes(&bench, 400, customer, 100_000)), [100, 100]);
    assert!((0..50).all(|client| passes(&bench, 1, &client.to_string(), 1) == 0));
    assert!(bench.keyspace().used_memory() < 200_000);
}

#[test]
fn a_log_larger_than_the_memory_is_merged_and_admits_its_limit() {
    let bench = Bench::with_memory(&Store::Embedded, [policy("api", "60000/30d")], 512 << 10);
    assert_eq!(passes(&bench, 7, "bystander", 1), 7);
    let mut admitted = 0;
    for request in 0..90_000 {
        admitted += passes(bench.at(request / 30), 1, "large", 1);
        assert_within_bound(&bench);
    }
    assert_eq!(admitted, 60_000);
    assert_eq!(bench.limiter.local().status(bench.policy("api"), b"bystander").usages[0].used, 7);
}

/// The default memory and `1M/30d`, both divided by 250: `cargo bench --bench memory` runs it whole.
#[test]
fn a_hundred_clients_at_their_limit_fit_by_merging() {
    let bench = Bench::with_memory(&Store::Embedded, [policy("api", "4000/30d")], (256 << 20) / 250);
    let mut admitted = [0; 100];
    for round in 0..4100 {
        bench.at(round * 600_000);
        admitted.iter_mut().enumerate().for_each(|(client, count)| *count += passes(&bench, 1, &client.to_string(), 1));
        assert_within_bound(&bench);
    }
    assert_eq!((admitted, bench.keyspace().totals(Shards::LOGS).keys), ([4000; 100], 100));
}

#[test]
fn a_weighted_entry_takes_at_most_36_bytes_as_its_log_grows_and_shrinks() {
    let bench = Bench::new(&Store::Embedded, [policy("api", "1000T/5s")]);
    let key = bench.keyspace().key(b"rate:api:a");
    let times = (0..5000).chain((5000..10_000).step_by(20));
    for time in times {
        passes(bench.at(time), 1, "a", 20_000);
        let locked = bench.keyspace().lock(key.shard().into());
        let log = &locked.get(key).unwrap().set;
        assert!(log.len() < 100 || log.heap_bytes() <= 36 * log.len(), "{} for {}", log.heap_bytes(), log.len());
    }
}

#[test]
fn invented_keys_with_large_costs_or_bans_stay_within_the_bound() {
    let bench =
        Bench::with_memory(&Store::Embedded, [Policy { ban: Some(span("1h")), ..policy("api", "1900/h") }], 1 << 20);
    for key in 0..30_000 {
        [1000, 900, 900].into_iter().for_each(|cost| _ = passes(&bench, 1, &key.to_string(), cost));
        assert_within_bound(&bench);
    }
}

#[test]
fn one_address_or_one_ipv6_site_cannot_fill_the_memory() {
    let honest = |number: u32| Some(IpAddr::from((0x0a00_0000 + number).to_be_bytes()));
    let one_address = |_: u32| IpAddr::from([203, 0, 113, 7]);
    let one_site = |key: u32| IpAddr::from([0x2001, 0xdb8, 1, key as u16, 0, 0, 0, 1]);
    for flooder in [one_address, one_site] {
        let bench =
            Bench::with_memory(&Store::Embedded, [Policy { ban: Some(span("1h")), ..policy("api", "2/day") }], 2 << 20);
        let ask = |client: u32| decide(&bench, &format!("honest{client}"), 1, honest(client)) == Decision::Admitted;
        assert!((0..200).all(ask));
        let spend = |key: u32| [(); 3].map(|()| decide(&bench, &format!("{key:032}"), 1, Some(flooder(key))))[0];
        let started = (0..50_000).filter(|key| spend(*key) == Decision::Admitted).count();
        assert!((3000..10_000).contains(&started), "{started}");
        assert!((0..200).all(|client| ask(client) && !ask(client)), "a known client lost its count");
        assert!((200..700).all(ask), "a new client was refused");
        assert_within_bound(&bench);
    }
}

#[test]
fn a_costly_route_that_is_never_called_pins_no_log() {
    let costs = vec![Cost { matchers: Vec::new(), cost: 100 }];
    let bench = Bench::with_memory(&Store::Embedded, [Policy { costs, ..policy("api", "100/day") }], 256 << 10);
    assert!((0..10_000).all(|client| passes(&bench, 1, &client.to_string(), 1) == 1));
}
