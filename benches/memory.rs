//! How much the resident set grows for each entry and each client. Linux only. Run: `cargo bench --bench memory`
#![allow(clippy::unwrap_used)]

use std::process::Command;
use std::sync::Arc;

use weirgate::keyspace::{Clock, Keyspace};
use weirgate::limiter::{Decision, Local};
use weirgate::policy::{Charge, Policy};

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
}
