//! Requests that `Limiter::admit` holds. The limiter's clock stands still here, so a wait is ended only by the test.

use std::num::NonZeroU32;
use std::pin::{Pin, pin};
use std::task::Poll;

use weirgate::limiter::{Cause, Decision, Outcome};
use weirgate::policy::{Bill, Charge, Policy};

use crate::bench::{Bench, START, Store, policy, span};

on_both_stores!(
    a_request_is_held_until_its_slot,
    a_client_that_leaves_while_it_waits_gives_its_slot_back,
    those_who_still_wait_move_up_when_others_leave,
    a_ban_refuses_those_who_wait,
    a_client_that_leaves_before_the_verdict_holds_nothing,
    slots_in_flight_are_given_in_order_of_arrival,
    a_wait_for_a_slot_in_flight_is_bounded,
    a_shadow_counts_what_it_would_have_refused,
);

fn one_at_a_time(max_wait: &str) -> Policy {
    Policy { concurrent: NonZeroU32::new(1), max_wait: span(max_wait), ..policy("export", "unlimited") }
}

async fn poll<F: Future>(mut future: Pin<&mut F>) -> Poll<F::Output> {
    std::future::poll_fn(|context| Poll::Ready(future.as_mut().poll(context))).await
}

/// Lets a request get its verdict, and checks that it is then still held.
pub async fn is_held(bench: &Bench<'_>, mut request: Pin<&mut impl Future>) -> bool {
    let asked = poll(request.as_mut()).await;
    bench.flush().await;
    asked.is_pending() && poll(request).await.is_pending()
}

async fn a_request_is_held_until_its_slot(store: &Store) {
    let bench = Bench::new(store, [Policy { max_wait: span("50ms"), ..policy("api", "1/20ms") }]);
    let started = std::time::Instant::now();
    for release in [0, 20, 40] {
        let (verdict, _) = bench.admit("a").await;
        assert_eq!((verdict.decision, verdict.id.millis()), (Decision::Admitted, START + release));
    }
    assert!(started.elapsed().as_millis() >= 60);
    assert_eq!(bench.admit("a").await.0.decision, Decision::Refused { retry_at: START + 10 });
}

async fn a_client_that_leaves_while_it_waits_gives_its_slot_back(store: &Store) {
    let bench = Bench::new(store, [Policy { max_wait: span("1h"), ..policy("api", "1/h") }, policy("day", "9/d")]);
    assert_eq!(bench.passes(1, "a").await, 1);
    let mut waiting = Box::pin(bench.admit("a"));
    assert!(is_held(&bench, waiting.as_mut()).await);
    assert_eq!(bench.used("day", "a").await, [2]);
    drop(waiting);
    assert_eq!((bench.used("api", "a").await, bench.used("day", "a").await), (vec![1], vec![1]));
}

async fn those_who_still_wait_move_up_when_others_leave(store: &Store) {
    let bench = Bench::new(store, [Policy { max_wait: span("100h"), ..policy("api", "1/h") }]);
    assert_eq!(bench.passes(1, "a").await, 1);
    let mut waiting = Vec::new();
    for _ in 0..80 {
        waiting.push(Box::pin(bench.admit("a")));
        assert!(is_held(&bench, waiting.last_mut().unwrap().as_mut()).await);
    }
    waiting.drain(..79);
    bench.flush().await;
    let newcomer = bench.limiter.peek(&[bench.charge(0, "a", 0, 1)]).await;
    assert_eq!((newcomer.delay(), bench.used("api", "a").await), (2 * 3_600_000, vec![2]));
    tokio::time::pause();
    assert_eq!(waiting.remove(0).await.0.delay(), 3_600_000);
}

async fn a_ban_refuses_those_who_wait(store: &Store) {
    let bench = Bench::new(store, [Policy { max_wait: span("500h"), ..policy("api", "1/h") }]);
    assert_eq!(bench.passes(1, "a").await, 1);
    let mut waiting = Vec::new();
    for _ in 0..500 {
        waiting.push(Box::pin(bench.admit("a")));
        assert!(is_held(&bench, waiting.last_mut().unwrap().as_mut()).await);
    }
    bench.limiter.ban(bench.policy("api"), b"a", span("1h"), "abuse").await.unwrap();
    for request in waiting {
        assert_eq!(request.await.0.results[0].objection.unwrap().cause, Cause::Ban);
    }
    assert_eq!(bench.used("api", "a").await, [1]);
}

#[tokio::test]
async fn one_address_holds_only_its_share_of_the_waiting_requests() {
    let bench = Bench::new(&Store::Embedded, [Policy { max_wait: span("3650d"), ..policy("api", "1/h") }]);
    let from = |address: u8| {
        let charge = Charge { ip: Some([10, 0, 0, address].into()), ..bench.charge(0, "a", 0, 1) };
        Bill { charges: [charge].into_iter().collect(), ..Bill::default() }
    };
    let (first, second) = (from(1), from(2));
    assert_eq!(bench.passes(1, "a").await, 1);
    let mut waiting = Vec::new();
    for bill in std::iter::repeat_n(&first, 10_000).chain([&second]) {
        waiting.push(Box::pin(tokio::task::unconstrained(bench.limiter.admit(&bench.rules, bill))));
        assert!(poll(waiting.last_mut().unwrap().as_mut()).await.is_pending());
    }
    assert!(matches!(bench.limiter.admit(&bench.rules, &first).await.0.decision, Decision::Refused { .. }));
    assert_eq!(bench.used("api", "a").await, [10_002]);
}

async fn a_client_that_leaves_before_the_verdict_holds_nothing(store: &Store) {
    let bench = Bench::new(store, [one_at_a_time("1h")]);
    drop(poll(pin!(bench.admit("a"))).await);
    bench.flush().await;
    let next = tokio::time::timeout(crate::common::PATIENCE, bench.admit("a")).await;
    assert_eq!(next.unwrap().0.decision, Decision::Admitted);
}

async fn slots_in_flight_are_given_in_order_of_arrival(store: &Store) {
    let bench = Bench::new(store, [one_at_a_time("1h")]);
    let (_, mut slot) = bench.admit("a").await;
    let mut line = std::collections::VecDeque::new();
    for _ in 0..4 {
        line.push_back(Box::pin(bench.admit("a")));
        assert!(is_held(&bench, line.back_mut().unwrap().as_mut()).await);
    }
    while let Some(first) = line.pop_front() {
        drop(slot);
        for later in line.iter_mut().rev() {
            assert!(is_held(&bench, later.as_mut()).await);
        }
        let verdict;
        (verdict, slot) = first.await;
        assert_eq!(verdict.decision, Decision::Admitted);
    }
}

async fn a_wait_for_a_slot_in_flight_is_bounded(store: &Store) {
    let bench = Bench::new(store, [one_at_a_time("20ms")]);
    let _slot = bench.admit("a").await;
    assert_eq!(bench.admit("a").await.0.results[0].objection.unwrap().cause, Cause::Busy);
}

async fn a_shadow_counts_what_it_would_have_refused(store: &Store) {
    let bench = Bench::new(
        store,
        [policy("api", "4/s"), Policy { shadow: true, max_wait: span("1h"), ..policy("trial", "1/s") }],
    );
    assert_eq!((bench.passes(6, "a").await, bench.used("trial", "a").await), (4, vec![1]));
    let totals = |policy| Outcome::ALL.map(|outcome| bench.rules.total(policy, outcome));
    assert_eq!((totals(0), totals(1)), ([4, 2, 0, 0, 0], [1, 0, 0, 5, 0]));
}
