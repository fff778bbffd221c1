//! Refunds and pauses, in the cases that the model test does not reach.

use weirgate::limiter::{Decision, Outcome};
use weirgate::policy::{Bill, Charge, Policy};

use crate::bench::{Bench, START, Store, policy, span};
use crate::waiting::is_held;

on_both_stores!(
    a_refund_of_many_entries_is_exact,
    a_log_is_kept_for_the_window_in_its_name,
    those_who_wait_go_after_a_pause_and_within_the_limit,
);

async fn a_refund_of_many_entries_is_exact(store: &Store) {
    let bench = Bench::new(store, [policy("api", "9000/h")]);
    assert_eq!(bench.passes(1200, "a").await, 1200);
    bench.limiter.refund(&bench.charge(0, "a", 0, 1100)).await;
    assert_eq!(bench.used("api", "a").await, [100]);
}

async fn a_log_is_kept_for_the_window_in_its_name(store: &Store) {
    let bench = Bench::with_memory(store, [policy("api", "9/s")], 256 << 10);
    let own = &bench.policy("api").with_limits("1/h".parse().unwrap()).into();
    let charges = [Charge { policy: own, ..bench.charge(0, "a#1h", 0, 1) }];
    assert_eq!(bench.limiter.decide(&charges).await.decision, Decision::Admitted);
    // Memory runs out, and one long log has to be merged.
    let flood = &bench.policy("api").with_limits("1M/s".parse().unwrap()).into();
    for number in 0..30_000 {
        bench
            .at(60_000 + number / 100)
            .limiter
            .local()
            .decide(&[Charge { policy: flood, ..bench.charge(0, "b", 0, 1) }]);
    }
    assert_eq!(bench.limiter.local().decide(&charges).decision, Decision::Refused { retry_at: START + 3_600_000 });
}

async fn those_who_wait_go_after_a_pause_and_within_the_limit(store: &Store) {
    let bench = Bench::new(store, [Policy { max_wait: span("10h"), ..policy("api", "2/min") }]);
    let bill = Bill { charges: [bench.charge(0, "a", 0, 1)].into_iter().collect(), ..Bill::default() };
    assert_eq!(bench.passes(2, "a").await, 2);
    let mut waiting = Vec::new();
    for _ in 0..3 {
        waiting.push(Box::pin(bench.limiter.admit_after_pauses(&bench.rules, &bill)));
        assert!(is_held(&bench, waiting.last_mut().unwrap().as_mut()).await);
    }
    bench.limiter.pause(&bill.charges[0], span("1h")).await;
    bench.limiter.pause(&bill.charges[0], span("1s")).await;
    while bench.used("api", "a").await != [2] {
        for request in &mut waiting {
            assert!(is_held(&bench, request.as_mut()).await);
        }
        tokio::time::sleep(std::time::Duration::from_millis(10)).await;
    }
    bench.at(3_600_000);
    let mut third = waiting.pop().unwrap();
    for request in waiting {
        assert_eq!(request.await.0.id.millis(), START + 3_600_000);
    }
    assert!(is_held(&bench, third.as_mut()).await && is_held(&bench, third.as_mut()).await);
    assert_eq!(bench.used("api", "a").await, [3]);
    assert_eq!([Outcome::Admitted, Outcome::Refused].map(|outcome| bench.rules.total(0, outcome)), [4, 0]);
}
