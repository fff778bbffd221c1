//! Seeded runs over random mixes of features. `SEEDS=5000` runs more of them.

use std::num::NonZeroU32;

use fastrand::Rng;
use weirgate::keyspace::Shards;
use weirgate::limiter::{Decision, Ticket, Verdict};
use weirgate::policy::{ActualCost, Charge, Limit, Limits, Policy, Span, Tier};
use weirgate::zset::{EntryId, Millis};

use crate::bench::{Bench, START, Store, policy, respond};
use crate::model::{Expected, Model};

on_both_stores!(
    every_mix_of_features_agrees_with_the_model,
    a_retry_passes_at_its_time_and_not_before,
    threads_admit_exactly_the_limit
);

const HIGHEST_COST: u32 = 3;

fn seeds(store: &Store) -> std::ops::Range<u64> {
    let usual = if matches!(store, Store::Embedded) { 300 } else { 40 };
    0..std::env::var("SEEDS").map_or(usual, |count| count.parse().unwrap())
}

fn some_limits(rng: &mut Rng, longest: Millis) -> Limits {
    let windows = [7, 20, 50, 100].into_iter().filter(|window| *window <= longest);
    let limit = |window| Limit::new(rng.u32(HIGHEST_COST..12), Span::from_millis(window)).filter(|_| rng.bool());
    Limits::new(windows.filter_map(limit).collect()).unwrap()
}

fn some_policies(rng: &mut Rng) -> Vec<Policy> {
    let some_policy = |number| {
        let mut policy = Policy::new(&format!("p{number}"), some_limits(rng, 100));
        policy.tiers = (0..rng.u8(..3)).map(|_| Tier { limits: some_limits(rng, 100), ..Tier::default() }).collect();
        let [counts_status, meters, bans, is_concurrent, waits] = [(); 5].map(|()| rng.u8(..3) == 0);
        policy.count_status = counts_status.then(|| vec![401..=401]);
        let per = NonZeroU32::new(10).unwrap();
        policy.actual_cost = meters.then(|| ActualCost { header: "x-tokens".parse().unwrap(), per });
        policy.ban = bans.then(|| Span::from_millis(rng.u64(1..150)));
        policy.concurrent = NonZeroU32::new(if is_concurrent { rng.u32(1..5) } else { 0 });
        policy.max_wait = Span::from_millis(if waits { rng.u64(1..80) } else { 0 });
        policy.shadow = rng.u8(..5) == 0;
        policy
    };
    let mut policies: Vec<Policy> = (0..3).map(some_policy).collect();
    // The shared store has a shortcut for a policy as plain as this.
    if rng.u8(..3) == 0 {
        policies[0] = Policy { shadow: policies[0].shadow, ..policy("p0", "4/50ms") };
    }
    policies.truncate(rng.usize(1..=3));
    policies
}

fn some_charge<'b>(rng: &mut Rng, bench: &'b Bench<'_>, index: usize) -> Charge<'b> {
    let tiers = bench.rules.policies.all()[index].tiers.len() as u16;
    bench.charge(index, ["a", "a", "b"][rng.usize(..3)], rng.u16(..=tiers), [1, 1, 2, HIGHEST_COST][rng.usize(..4)])
}

fn some_charges<'b>(rng: &mut Rng, bench: &'b Bench<'_>) -> Vec<Charge<'b>> {
    let applying: Vec<usize> = (0..bench.rules.policies.all().len()).filter(|_| rng.u8(..4) > 0).collect();
    applying.into_iter().map(|index| some_charge(rng, bench, index)).collect()
}

fn observed(verdict: &Verdict) -> Expected {
    let outcome = match verdict.decision {
        Decision::Admitted => Ok(verdict.id.millis()),
        Decision::Refused { retry_at } => Err(retry_at),
        other => panic!("{other:?}"),
    };
    Expected {
        outcome,
        standings: verdict.standings.iter().map(|it| (it.objection, it.recorded, it.tightest)).collect(),
    }
}

/// An admitted request that has not ended.
struct Open<'b> {
    request: usize,
    ticket: Ticket,
    release: Millis,
    is_waiting: bool,
    is_answered: bool,
    /// Each recorded charge, with the limits that applied.
    holds: Vec<(Charge<'b>, Vec<Limit>)>,
}

impl Open<'_> {
    /// Takes the request one step on, and says whether it has ended.
    fn advance(&mut self, rng: &mut Rng, model: &mut Model, now: Millis) -> bool {
        if self.is_waiting && now >= self.release {
            self.is_waiting = false;
            self.ticket.depart();
        }
        let ends = self.is_waiting || self.is_answered || rng.u8(..8) == 0;
        let (status, tokens) = ([200, 401][rng.usize(..2)], rng.bool().then(|| rng.u32(..150)));
        for (charge, limits) in &self.holds {
            let (client, policy) = (model.client(&charge.log), charge.policy);
            let reserved = if limits.is_empty() { 0 } else { charge.cost };
            let spent = match tokens.filter(|_| policy.actual_cost.is_some()) {
                _ if self.is_waiting => 0,
                _ if ends => reserved,
                _ if policy.count_status.is_some() && status != 401 => 0,
                Some(tokens) => tokens.div_ceil(10).min(limits.iter().map(|limit| limit.count()).max().unwrap_or(0)),
                None => reserved,
            };
            client.settle(self.request, reserved, spent, now);
            let cost_may_follow =
                policy.actual_cost.is_some() && tokens.is_none() && policy.counts(status.try_into().unwrap());
            if ends || (policy.concurrent.is_none() && !cost_may_follow) {
                client.land(self.request);
            }
        }
        if !ends {
            respond(&mut self.ticket, status, tokens);
            self.is_answered = true;
        }
        ends
    }
}

async fn operate(rng: &mut Rng, bench: &Bench<'_>, model: &mut Model, now: Millis) {
    let index = rng.usize(..bench.rules.policies.all().len());
    let (charge, length) = (some_charge(rng, bench, index), Span::from_millis(rng.u64(1..200)));
    let (policy, name, client) = (charge.policy, charge.client().as_bytes(), model.client(&charge.log));
    bench.flush().await;
    match rng.u8(..5) {
        0 => {
            bench.limiter.ban(policy, name, length).await.unwrap();
            client.banned_until = now + length.millis();
        }
        1 => {
            bench.limiter.reset(policy, name).await.unwrap();
            (client.entries, client.banned_until) = (Vec::new(), 0);
        }
        2 | 3 => {
            // A window longer than the policy's would see only what has not been trimmed yet.
            let limits = Some(some_limits(rng, policy.retention().millis())).filter(|_| rng.u8(..4) > 0);
            bench.limiter.set_override(policy, name, limits.as_ref().map(|limits| (limits, length))).await.unwrap();
            client.overridden = limits.map(|limits| (limits, now + length.millis()));
        }
        _ => {
            let status = bench.limiter.status(policy, name).await.unwrap();
            let limits = client.limits(policy.limits_of(status.tier), now);
            assert_eq!(status.usages, limits.iter().map(|&limit| client.usage(limit, now)).collect::<Vec<_>>());
            assert_eq!(status.banned_until, Some(client.banned_until).filter(|until| *until > now));
            assert_eq!(status.overridden_until, client.overridden.clone().filter(|(_, until)| *until > now));
            assert_eq!(status.in_flight, if policy.tracks_flight() { client.in_flight.len() } else { 0 });
        }
    }
}

async fn every_mix_of_features_agrees_with_the_model(store: &Store) {
    let mut seen = std::collections::BTreeSet::new();
    for seed in seeds(store) {
        let mut rng = Rng::with_seed(seed);
        let bench = Bench::new(store, some_policies(&mut rng));
        let (mut model, mut open, mut now) = (Model::default(), Vec::<Open<'_>>::new(), START);
        for request in 0..250 {
            now += [0, 0, 0, 1, 1, 2, 5, 19][rng.usize(..8)] + 120 * u64::from(rng.u8(..60) == 0);
            bench.at(now - START);
            open.retain_mut(|open| !(rng.u8(..3) == 0 && open.advance(&mut rng, &mut model, now)));
            if rng.u8(..12) == 0 {
                operate(&mut rng, &bench, &mut model, now).await;
            }
            let charges = some_charges(&mut rng, &bench);
            // A remembered refusal keeps its figures for up to a second; here they must be fresh.
            bench.limiter.shared().iter().for_each(|shared| charges.iter().for_each(|it| shared.recheck(&it.log)));
            let (verdict, expected) = (bench.limiter.decide(&charges).await, model.decide(request, &charges, now));
            assert_eq!(observed(&verdict), expected, "seed {seed}, request {request}, at {now}: {charges:#?}");

            seen.extend(
                verdict.standings.iter().map(|it| format!("{:?}", it.objection.map(|objection| objection.cause))),
            );
            seen.insert(format!("waits: {}", verdict.delay() > 0));
            let recorded = charges.iter().zip(&verdict.standings).filter(|(_, standing)| standing.recorded);
            let holds = recorded.map(|(it, _)| (it.clone(), model.client(&it.log).limits(it.limits(), now))).collect();
            let (ticket, release) = (Ticket::new(&bench.limiter, &charges, &verdict), verdict.id.millis());
            open.push(Open { request, ticket, release, is_waiting: release > now, is_answered: false, holds });
        }
        check_logs(&bench, &mut model, now, seed).await;
    }
    assert_eq!(seen.len(), 6, "some outcome never came up: {seen:?}");
}

/// Logs hold the model's entries, each an id of its own time, and expire with their newest.
async fn check_logs(bench: &Bench<'_>, model: &mut Model, now: Millis, seed: u64) {
    for (policy, client) in bench.rules.policies.all().iter().flat_map(|policy| [(policy, "a"), (policy, "b")]) {
        let (log, retention) = (policy.log_name(client.as_bytes()), policy.retention().millis());
        let (entries, expiry) = bench.stored(str::from_utf8(&log).unwrap()).await;
        assert!(entries.iter().all(|(id, score)| EntryId::parse(id.as_bytes()).unwrap().millis() as f64 == *score));
        let live = |times: Vec<Millis>| times.into_iter().filter(|time| time + retention > now).collect::<Vec<_>>();
        let mut expected = live(model.client(&log).entries.iter().map(|entry| entry.0).collect());
        expected.sort_unstable();
        assert_eq!(live(entries.iter().map(|entry| entry.1 as Millis).collect()), expected, "seed {seed}");
        assert_eq!(expiry.filter(|at| *at > now), expected.last().map(|newest| newest + retention), "seed {seed}");
    }
    bench.keyspace().for_each(Shards::LOGS, |record, _| {
        assert!(record.set.is_log() || record.name().ends_with(b":override"), "seed {seed}: it left the log encoding");
    });
}

async fn a_retry_passes_at_its_time_and_not_before(store: &Store) {
    let mut retries = 0;
    for seed in seeds(store) {
        let mut rng = Rng::with_seed(seed);
        // A probe would earn a ban, and the retry time for a slot is only a hint.
        let plain = some_policies(&mut rng).into_iter().map(|policy| Policy { ban: None, concurrent: None, ..policy });
        let bench = Bench::new(store, plain.collect::<Vec<_>>());
        for _ in 0..60 {
            let charges = some_charges(&mut rng, &bench);
            let Decision::Refused { retry_at } = bench.limiter.decide(&charges).await.decision else { continue };
            let too_soon = bench.at(retry_at - 1 - START).limiter.decide(&charges).await;
            assert_eq!(
                (too_soon.decision, too_soon.now),
                (Decision::Refused { retry_at }, retry_at - 1),
                "seed {seed}"
            );
            let in_time = bench.at(retry_at - START).limiter.decide(&charges).await;
            assert_eq!(in_time.decision, Decision::Admitted, "seed {seed}");
            retries += 1;
        }
    }
    assert!(retries > 100);
}

async fn threads_admit_exactly_the_limit(store: &Store) {
    let bench = Bench::new(store, [policy("all", "300/s"), policy("each", "100/s")]);
    for window in 0..3 {
        bench.at(window * 1000);
        let hammer = |thread: usize| {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            let mut charges = [bench.charge(0, "all", 0, 1), bench.charge(1, ["a", "b", "c", "d"][thread % 4], 0, 1)];
            // Logs named in either order must not deadlock.
            charges.rotate_left(thread / 4);
            (0..150).filter(|_| runtime.block_on(bench.limiter.decide(&charges)).decision == Decision::Admitted).count()
        };
        let admitted: Vec<usize> = std::thread::scope(|scope| {
            let threads: Vec<_> = (0..8).map(|thread| scope.spawn(move || hammer(thread))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        });
        assert_eq!(admitted.iter().sum::<usize>(), 300);
        for (number, client) in ["a", "b", "c", "d"].into_iter().enumerate() {
            let own = admitted[number] + admitted[number + 4];
            assert!(own <= 100 && bench.used("each", client).await == [own as u32]);
        }
    }
}
