//! How much the resident set grows for each entry and each client. Linux only. Run: `cargo bench --bench memory`
#![allow(clippy::unwrap_used)]

use std::process::Command;
use std::sync::Arc;

use weirgate::keyspace::{Clock, Keyspace, Shards};
use weirgate::limiter::{Decision, Local};
use weirgate::policy::{Charge, Policies, Policy};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Clients, and entries for each. Just past a power of two is the worst case for a buffer that doubles.
const CASES: [(usize, usize); 10] = [
    (100_000, 1),
    (460_000, 1),
    (1_000_000, 1),
    (20_000, 100),
    (20_000, 129),
    (4000, 1000),
    (4000, 1025),
    (500, 8193),
    (60, 65_537),
    (4, 1_048_577),
];

const COSTS: [u64; 2] = [1, 20_000];

fn resident_bytes() -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let kib = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap().trim_end_matches("kB");
    kib.trim().parse::<f64>().unwrap() * 1024.0
}

/// All logs grow together, one request at a time, which leaves the most freed blocks behind.
fn measure(clients: usize, entries: usize, cost: u64) {
    let policy = &Arc::new(Policy::new("default", "1000T/d".parse().unwrap()));
    let keyspace = Arc::new(Keyspace::new(Clock::system(), usize::MAX));
    let local = Local::new(keyspace.clone());
    let before = resident_bytes();
    for number in (0..entries).flat_map(|_| 0..clients) {
        let log = policy.log_name(format!("{number:016x}").as_bytes());
        assert_eq!(
            local.decide(&[Charge { policy, index: 0, log, tier: 0, cost, ip: None }]).decision,
            Decision::Admitted
        );
    }
    // The server does this once a second.
    mimalloc::collect(true);
    let each = |bytes: f64| bytes / (clients * entries) as f64;
    println!(
        "| {clients} | {entries} | {cost} | {:.1} | {:.1} |",
        each(resident_bytes() - before),
        each(keyspace.used_memory() as f64)
    );
}

/// 100 clients each send all of `1M/30d` and a hundredth more, over 23 days of a virtual clock, in the default memory.
fn fill_a_month() {
    let policy = Policy::new("default", "1M/30d".parse().unwrap());
    let keyspace = Arc::new(Keyspace::new(Clock::virtual_at(0), 256 << 20));
    let local = Local::new(keyspace.clone());
    let policies = Arc::new(Policies::new(vec![policy], Vec::new(), Default::default()));
    local.set_policies(policies.clone());
    let policy = &policies.all()[0];
    let charge =
        |number| Charge { policy, index: 0, log: policy.log_name(&[b'a', number]), tier: 0, cost: 1, ip: None };
    let charges: Vec<_> = (128..228).map(|number| [charge(number)]).collect();
    let mut admitted = 0;
    let mut most_resident: f64 = 0.0;
    for round in 0..1_010_000 {
        keyspace.clock().advance_to(round * 2000);
        admitted += charges.iter().filter(|charge| local.decide(*charge).decision == Decision::Admitted).count();
        if round % 1000 == 0 {
            most_resident = most_resident.max(resident_bytes());
            local.upkeep();
            mimalloc::collect(true);
        }
    }
    let logs = keyspace.totals(Shards::LOGS).keys;
    println!(
        "\n1M/30d: {admitted} admitted, {logs} logs, at most {:.0} MiB resident",
        most_resident / f64::from(1 << 20)
    );
}

fn main() {
    if let Some(case) = std::env::args().nth(1).and_then(|argument| argument.parse::<usize>().ok()) {
        return measure(CASES[case % CASES.len()].0, CASES[case % CASES.len()].1, COSTS[case / CASES.len()]);
    }
    println!(
        "| clients | entries each | cost | resident bytes an entry | counted for max_memory |\n|--:|--:|--:|--:|--:|"
    );
    for case in 0..CASES.len() * COSTS.len() {
        // A process for each, so that none reuses what another freed.
        assert!(Command::new(std::env::current_exe().unwrap()).arg(case.to_string()).status().unwrap().success());
    }
    fill_a_month();
}
