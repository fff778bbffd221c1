//! What one decision costs, beside the `governor` crate's approximate one. Run: `cargo bench --bench decision`
#![allow(clippy::unwrap_used)]

use std::hint::black_box;
use std::net::{IpAddr, Ipv4Addr};
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Instant;

use criterion::{Criterion, criterion_group, criterion_main};
use weirgate::RateLimiter;
use weirgate::keyspace::{Clock, Keyspace};
use weirgate::limiter::{Decision, Local};
use weirgate::policy::{Charge, Policy};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const CLIENTS: usize = 10_000;

fn client(number: usize) -> String {
    format!("{:016x}", (number as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15))
}

/// Each log starts with `entries`. The clock is the real one.
fn weirgate(
    criterion: &mut Criterion,
    name: &str,
    limits: &str,
    clients: usize,
    entries: u32,
    cost: u64,
    admits: bool,
) {
    let policy = &Arc::new(Policy::new("api", limits.parse().unwrap()));
    let local = Local::new(Arc::new(Keyspace::new(Clock::system(), usize::MAX)));
    let charge =
        |number| Charge { policy, index: 0, log: policy.log_name(client(number).as_bytes()), tier: 0, cost, ip: None };
    let charges: Vec<_> = (0..clients).map(|number| [charge(number)]).collect();
    (0..entries).for_each(|_| charges.iter().for_each(|charge| _ = local.decide(charge)));
    let mut next = charges.iter().cycle();
    criterion.bench_function(name, |bencher| {
        bencher
            .iter(|| assert_eq!(black_box(&local.decide(next.next().unwrap())).decision == Decision::Admitted, admits));
    });
}

fn decisions(criterion: &mut Criterion) {
    // With a window this short each decision also trims, as it does in a steady state.
    weirgate(criterion, "admit, 10,000 clients", "1000000/100ms", CLIENTS, 1, 1, true);
    weirgate(criterion, "refuse, 10,000 clients", "100/h", CLIENTS, 100, 1, false);
    weirgate(criterion, "admit, one log of a million or more", "100000000/s", 1, 1_000_000, 1, true);
    weirgate(criterion, "refuse, one log of a million", "1000000/h", 1, 1_000_000, 1, false);
    weirgate(criterion, "admit at a cost of 20,000, 10,000 clients", "20G/100ms", CLIENTS, 1, 20_000, true);
    weirgate(criterion, "admit under a month, 10,000 clients", "1G/month", CLIENTS, 1, 1, true);

    let governor = governor::RateLimiter::keyed(governor::Quota::per_second(NonZeroU32::new(1_000_000).unwrap()));
    let keys: Vec<String> = (0..CLIENTS).map(client).collect();
    let mut next = keys.iter().cycle();
    criterion.bench_function("governor, 10,000 clients", |bencher| {
        bencher.iter(|| assert!(governor.check_key(next.next().unwrap()).is_ok()));
    });
}

/// The same through the library, which also names the client and, for a request, writes the quota headers.
fn library(criterion: &mut Criterion) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let limiter = RateLimiter::builder().limit("api", "1000000/100ms").build().unwrap();
    let addresses: Vec<IpAddr> = (0..CLIENTS as u32).map(|number| Ipv4Addr::from(number << 8).into()).collect();
    let names: Vec<String> = addresses.iter().map(IpAddr::to_string).collect();
    let (head, ()) = http::Request::get("/").body(()).unwrap().into_parts();
    let mut time = |name: &str, call: &dyn Fn(u64)| {
        criterion.bench_function(name, |bencher| {
            bencher.iter_custom(|calls| {
                let started = Instant::now();
                call(calls);
                started.elapsed()
            });
        });
    };
    time("library, take", &|calls| {
        runtime.block_on(async {
            for name in names.iter().cycle().take(calls as usize) {
                assert!(limiter.take("api", name, 1).await.is_ok());
            }
        });
    });
    time("library, check a request", &|calls| {
        runtime.block_on(async {
            for address in addresses.iter().cycle().take(calls as usize) {
                assert!(limiter.check(&head, *address, None).await.is_ok());
            }
        });
    });
}

criterion_group!(benches, decisions, library);
criterion_main!(benches);
