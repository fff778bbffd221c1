//! Seeded runs over random mixes of features. `SEEDS=5000` runs more of them.

use std::collections::BTreeSet;
use std::num::NonZeroU32;
use std::sync::Arc;

use fastrand::Rng;
use jiff::tz::TimeZone;
use weirgate::keyspace::Shards;
use weirgate::limiter::{Decision, Ticket, Verdict};
use weirgate::policy::{ActualCost, Charge, Limit, Limits, Period, Policy, Span, Tier, Window};
use weirgate::take::{Answer, Take, Taken, Takes};
use weirgate::zset::{Entry, EntryId, Millis, Weight};

use crate::bench::{Bench, START, Store, policy, respond};
use crate::model::{Expected, Model, leaves_at};

on_both_stores!(
    every_mix_of_features_agrees_with_the_model,
    merging_admits_no_more_and_refuses_at_most_a_step_longer,
    a_retry_passes_at_its_time_and_not_before,
    threads_admit_exactly_the_limit
);

mod adjusted;

const HOUR: Millis = 3_600_000;
/// Daylight saving: none; by half an hour; and at midnight, so that a day starts at one o'clock or has two midnights.
const TIME_ZONES: [&str; 5] = ["UTC", "Europe/Berlin", "Australia/Lord_Howe", "America/Havana", "America/Santiago"];

/// The magnitudes of one run.
#[derive(Clone)]
struct Scale {
    /// Windows are up to 100 of these. With hours, some limits are of the calendar.
    tick: Millis,
    highest_cost: Weight,
    time_zone: TimeZone,
}

impl Scale {
    fn any(rng: &mut Rng) -> Self {
        Self {
            tick: [1, HOUR][rng.usize(..2)],
            highest_cost: [3, 20_000, 1_000_000_000_000][rng.usize(..3)],
            time_zone: TimeZone::get(TIME_ZONES[rng.usize(..TIME_ZONES.len())]).unwrap(),
        }
    }

    fn span(&self, rng: &mut Rng, most_ticks: u64) -> Span {
        Span::from_millis(rng.u64(1..most_ticks * self.tick))
    }

    fn cost(&self, rng: &mut Rng) -> Weight {
        [1, 1, rng.u64(1..=self.highest_cost), self.highest_cost][rng.usize(..4)]
    }

    /// Any day of a year, so that runs meet months of every length and both changes of the clocks.
    fn start(&self, rng: &mut Rng) -> Millis {
        START + rng.u64(..365) * 24 * HOUR
    }

    fn pause(&self, rng: &mut Rng) -> Millis {
        ([0, 0, 0, 1, 1, 2, 5, 19][rng.usize(..8)] + 120 * u64::from(rng.u8(..60) == 0)) * self.tick
    }
}

fn seeds(store: &Store) -> std::ops::Range<u64> {
    let usual = if matches!(store, Store::Embedded) { 300 } else { 40 };
    0..std::env::var("SEEDS").map_or(usual, |count| count.parse().unwrap())
}

fn some_limits(rng: &mut Rng, scale: &Scale, is_allowed: impl Fn(Window) -> bool) -> Limits {
    let sliding = [7, 20, 50, 100].map(|ticks| Window::Sliding(Span::from_millis(ticks * scale.tick)));
    let calendar = Period::ALL.map(Window::Calendar).into_iter().filter(|_| scale.tick == HOUR);
    let one_in = if scale.tick == HOUR { 4 } else { 2 };
    let limit = |window: Window| {
        let most = if window == Window::Calendar(Period::Month) { 30 } else { 4 };
        Limit::new(rng.u64(scale.highest_cost..most * scale.highest_cost), window).filter(|_| rng.u8(..one_in) == 0)
    };
    Limits::new(sliding.into_iter().chain(calendar).filter(|window| is_allowed(*window)).filter_map(limit).collect())
        .unwrap()
}

fn metered() -> ActualCost {
    ActualCost::Header { header: "x-tokens".parse().unwrap(), per: NonZeroU32::new(10).unwrap() }
}

fn some_policies(rng: &mut Rng, scale: &Scale) -> Vec<Policy> {
    let some_policy = |number| {
        let mut policy = Policy::new(&format!("p{number}"), some_limits(rng, scale, |_| true));
        policy.tiers =
            (0..rng.u8(..3)).map(|_| Tier { limits: some_limits(rng, scale, |_| true), ..Tier::default() }).collect();
        let [counts_status, meters, bans, is_concurrent, waits] = [(); 5].map(|()| rng.u8(..3) == 0);
        policy.count_status = counts_status.then(|| vec![401..=401]);
        policy.actual_cost = meters.then(metered);
        policy.ban = bans.then(|| scale.span(rng, 150));
        policy.concurrent = NonZeroU32::new(if is_concurrent { rng.u32(1..5) } else { 0 });
        policy.max_wait = if waits { scale.span(rng, 80) } else { Span::ZERO };
        policy.shadow = rng.u8(..5) == 0;
        policy.lease = scale.span(rng, 150);
        policy
    };
    let mut policies: Vec<Policy> = (0..3).map(some_policy).collect();
    // The shared store has a shortcut for a policy as plain as this.
    if rng.u8(..3) == 0 {
        let limit = format!("{}/{}ms", scale.highest_cost + 1, 50 * scale.tick);
        policies[0] = Policy { shadow: policies[0].shadow, ..policy("p0", &limit) };
    }
    policies.truncate(rng.usize(1..=3));
    policies.into_iter().map(|policy| Policy { time_zone: scale.time_zone.clone(), ..policy }).collect()
}

fn some_charge<'b>(rng: &mut Rng, scale: &Scale, bench: &'b Bench<'_>, index: usize) -> Charge<'b> {
    let tiers = bench.rules.policies.all()[index].tiers.len() as u16;
    bench.charge(index, ["a", "a", "b"][rng.usize(..3)], rng.u16(..=tiers), scale.cost(rng))
}

fn some_charges<'b>(rng: &mut Rng, scale: &Scale, bench: &'b Bench<'_>) -> Vec<Charge<'b>> {
    let applying: Vec<usize> = (0..bench.rules.policies.all().len()).filter(|_| rng.u8(..4) > 0).collect();
    applying.into_iter().map(|index| some_charge(rng, scale, bench, index)).collect()
}

fn observed(verdict: &Verdict) -> Expected {
    let outcome = match verdict.decision {
        Decision::Admitted => Ok(verdict.id.millis()),
        Decision::Refused { retry_at } => Err(retry_at),
        other => panic!("{other:?}"),
    };
    Expected { outcome, results: verdict.results.iter().map(|it| (it.objection, it.recorded, it.tightest)).collect() }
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
    fn advance(&mut self, rng: &mut Rng, scale: &Scale, model: &mut Model, now: Millis) -> bool {
        if self.is_waiting && now >= self.release {
            self.is_waiting = false;
            self.ticket.end_wait();
        }
        let ends = self.is_waiting || self.is_answered || rng.u8(..8) == 0;
        let (status, tokens) = ([200, 401][rng.usize(..2)], rng.bool().then(|| rng.u64(..50 * scale.highest_cost)));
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

/// An admitted take, which a worker may yet settle.
struct OpenTake<'b> {
    request: usize,
    charge: Charge<'b>,
    id: EntryId,
    reserved: Weight,
    has_lease: bool,
}

/// Takes, looks and settles, on the logs that the requests use.
struct Worker<'b> {
    takes: Takes,
    open: Vec<OpenTake<'b>>,
    seen: BTreeSet<&'static str>,
}

impl<'b> Worker<'b> {
    async fn take(&mut self, bench: &Bench<'_>, model: &mut Model, request: usize, charge: Charge<'b>, looks: bool) {
        let now = bench.keyspace().clock().now();
        let Charge { policy, index, tier, .. } = charge;
        let cost = if looks { 0 } else { charge.cost };
        bench.limiter.shared().inspect(|shared| shared.recheck(&charge.log));
        let take = Take {
            rules: bench.rules.clone(),
            index,
            log: charge.log.clone(),
            tier: Some(tier),
            cost,
            wait: Span::ZERO,
        };
        let mut taken = None;
        match self.takes.is_quick(&take) {
            true => self.takes.take_at_once(&[take], |answer| taken = Some(answer)),
            false => taken = Some(self.takes.take(take).await),
        }
        let Taken { answer, remaining } = taken.unwrap().unwrap();

        let ban = policy.ban.filter(|_| !looks);
        let impatient = Arc::new(Policy { max_wait: Span::ZERO, ban, ..Policy::clone(policy) });
        let as_request = [Charge { policy: &impatient, cost: cost.max(1), ..charge.clone() }];
        let expected = if looks { model.peek(&as_request[0], now) } else { model.decide(request, &as_request, now) };
        let (_, is_recorded, tightest) = expected.results[0];
        assert_eq!(remaining, tightest.map(|usage| usage.remaining()), "request {request}");
        match (answer, expected.outcome) {
            (Answer::WouldPass, Ok(_)) if looks => _ = self.seen.insert("looked"),
            (Answer::Admitted(id), Ok(time)) if !looks && id.millis() == time => {
                let reserved = tightest.map_or(0, |_| cost);
                let has_lease = cost > 1 || policy.tracks_flight() || policy.retention().has_calendar();
                self.open.extend(is_recorded.then_some(OpenTake { request, charge, id, reserved, has_lease }));
            }
            (Answer::RetryAfter(wait), Err(time)) if now + wait == time => _ = self.seen.insert("refused"),
            mismatch => panic!("request {request}: {mismatch:?}"),
        }
    }

    /// Ends the leases that are over, and settles some takes. A second settlement must change nothing.
    async fn advance(&mut self, rng: &mut Rng, scale: &Scale, model: &mut Model, now: Millis) {
        self.takes.end_expired_leases();
        for take in std::mem::take(&mut self.open) {
            let OpenTake { request, charge: Charge { policy, log, .. }, id, has_lease, .. } = &take;
            let client = model.client(log);
            let is_lease_over = id.millis() + policy.lease.millis() <= now;
            if is_lease_over {
                client.land(*request);
            }
            if rng.u8(..6) > 0 {
                self.open.push(take);
                continue;
            }
            let reserved = take.reserved;
            let cost = [0, reserved, scale.cost(rng), scale.cost(rng)][rng.usize(..4)];
            let still_counts = client.still_counts(policy, *request, now);
            let is_open = still_counts || (*has_lease && !is_lease_over);
            let may_be_merged = is_lease_over && policy.retention().has_calendar();
            let was_open = self.takes.settle(policy, log, *id, cost).await;
            assert!(was_open == is_open || (may_be_merged && !was_open), "request {request}: {was_open}");
            if was_open && reserved > 0 && cost != reserved {
                self.seen.insert(match (cost > reserved, still_counts) {
                    (true, true) => "raised",
                    (true, false) => "raised late",
                    (false, _) => "lowered",
                });
                client.settle(*request, reserved, cost, now);
            }
            client.land(*request);
            if rng.bool() {
                assert!(!self.takes.settle(policy, log, *id, scale.cost(rng)).await, "request {request}");
            }
        }
    }
}

async fn operate(rng: &mut Rng, scale: &Scale, bench: &Bench<'_>, model: &mut Model, takes: &[usize], now: Millis) {
    let index = rng.usize(..bench.rules.policies.all().len());
    let (charge, length) = (some_charge(rng, scale, bench, index), scale.span(rng, 200));
    let (policy, name, client) = (charge.policy, charge.client().as_bytes(), model.client(&charge.log));
    bench.flush().await;
    match rng.u8(..8) {
        0 => {
            // The reason is the ban's one member. As an id it is a log's entry, like that of a policy's own ban.
            let reason = weirgate::limiter::fresh_id(now + length.millis()).to_string();
            bench.limiter.ban(policy, name, length, &reason).await.unwrap();
            client.banned_until = now + length.millis();
        }
        1 => {
            bench.limiter.reset(policy, name).await.unwrap();
            (client.entries, client.banned_until) = (Vec::new(), 0);
        }
        2 | 3 => {
            // A window longer than the policy's would see only what has not been trimmed or merged yet.
            let limits = Some(some_limits(rng, scale, |window| policy.retention().with(window) == policy.retention()))
                .filter(|_| rng.u8(..4) > 0);
            bench.limiter.set_override(policy, name, limits.as_ref().map(|limits| (limits, length))).await.unwrap();
            client.overridden = limits.map(|limits| (limits, now + length.millis()));
        }
        4 | 5 if !policy.retention().is_none() => {
            let id = weirgate::limiter::fresh_id(now);
            let (member, weight) = match rng.u8(..3) {
                0 => (format!("by-hand-{id}"), 1),
                1 => (id.to_string(), 1),
                _ => (format!("{id}:{}", charge.cost + 1), charge.cost + 1),
            };
            bench.edit(&charge.log, &format!("ZADD {now} {member}")).await;
            client.spend(usize::MAX, weight, now);
        }
        // Which member holds a request's weight is known only where nothing merges.
        6 if !policy.retention().has_calendar() => {
            let from = now - rng.u64(..20 * scale.tick);
            let to = from + rng.u64(..5 * scale.tick);
            bench.edit(&charge.log, &format!("ZREMRANGEBYSCORE {from} {to}")).await;
            client.entries.retain(|entry| !(from..=to).contains(&entry.time));
        }
        _ => {
            let status = bench.limiter.status(policy, name).await.unwrap();
            let limits = client.limits(policy.limits_of(status.tier), now);
            assert_eq!(status.usages, limits.iter().map(|&limit| client.usage(policy, limit, now)).collect::<Vec<_>>());
            assert_eq!(status.companions.banned_until, Some(client.banned_until).filter(|until| *until > now));
            assert_eq!(status.companions.overridden_until, client.overridden.clone().filter(|(_, until)| *until > now));
            // A shared store lists the requests that wait to be settled only where it needs to.
            let needs_to = policy.concurrent.is_some() || policy.ban.is_some() || policy.retention().has_calendar();
            let is_listed = policy.tracks_flight() && (needs_to || bench.limiter.shared().is_none());
            // Takes with a lease are always listed.
            let takes = client.in_flight.iter().filter(|(_, request)| takes.contains(request)).count();
            assert_eq!(status.in_flight, if is_listed { client.in_flight.len() } else { takes });
        }
    }
}

async fn every_mix_of_features_agrees_with_the_model(store: &Store) {
    let mut seen = BTreeSet::new();
    for seed in seeds(store) {
        let mut rng = Rng::with_seed(seed);
        let scale = &Scale::any(&mut rng);
        let bench = Bench::new(store, some_policies(&mut rng, scale));
        let (mut model, mut open, mut now) = (Model::default(), Vec::<Open<'_>>::new(), scale.start(&mut rng));
        let mut worker = Worker { takes: Takes::new(bench.limiter.clone()), open: Vec::new(), seen: BTreeSet::new() };
        for request in 0..250 {
            now += scale.pause(&mut rng);
            bench.at(now - START);
            open.retain_mut(|open| !(rng.u8(..3) == 0 && open.advance(&mut rng, scale, &mut model, now)));
            worker.advance(&mut rng, scale, &mut model, now).await;
            if rng.u8(..8) == 0 {
                let takes: Vec<usize> =
                    worker.open.iter().filter(|take| take.has_lease).map(|take| take.request).collect();
                operate(&mut rng, scale, &bench, &mut model, &takes, now).await;
            }
            if rng.u8(..4) == 0 {
                let index = rng.usize(..bench.rules.policies.all().len());
                let charge = some_charge(&mut rng, scale, &bench, index);
                worker.take(&bench, &mut model, request, charge, rng.u8(..5) == 0).await;
                continue;
            }
            let charges = some_charges(&mut rng, scale, &bench);
            // A remembered refusal keeps its figures for up to a second; here they must be fresh.
            bench.limiter.shared().iter().for_each(|shared| charges.iter().for_each(|it| shared.recheck(&it.log)));
            let (verdict, expected) = (bench.limiter.decide(&charges).await, model.decide(request, &charges, now));
            assert_eq!(observed(&verdict), expected, "seed {seed}, request {request}, at {now}: {charges:?}");

            seen.extend(
                verdict.results.iter().map(|it| format!("{:?}", it.objection.map(|objection| objection.cause))),
            );
            seen.insert(format!("waits: {}", verdict.delay() > 0));
            let recorded = charges.iter().zip(&verdict.results).filter(|(_, result)| result.recorded);
            let holds = recorded.map(|(it, _)| (it.clone(), model.client(&it.log).limits(it.limits(), now))).collect();
            let (ticket, release) = (Ticket::new(&bench.limiter, &charges, &verdict), verdict.id.millis());
            open.push(Open { request, ticket, release, is_waiting: release > now, is_answered: false, holds });
        }
        check_logs(&bench, &mut model, now, seed).await;
        seen.extend(worker.seen.iter().map(|outcome| outcome.to_string()));
    }
    assert_eq!(seen.len(), 11, "some outcome never came up: {seen:?}");
}

/// Logs hold the model's entries, or each day's weight, and last as long as their newest.
async fn check_logs(bench: &Bench<'_>, model: &mut Model, now: Millis, seed: u64) {
    for (policy, client) in bench.rules.policies.all().iter().flat_map(|policy| [(policy, "a"), (policy, "b")]) {
        let log = policy.log_name(client.as_bytes());
        let retention = policy.retention();
        let ends = |time| retention.windows().map(|window| leaves_at(policy, window, time)).max().unwrap();
        let summary = |entries: Vec<(Millis, Weight)>| {
            let mut live: Vec<_> = entries.into_iter().filter(|(time, _)| ends(*time) > now).collect();
            live.sort_unstable();
            let day = |time| leaves_at(policy, Window::Calendar(Period::Day), time);
            let merges = |a: &(Millis, _), b: &(Millis, _)| retention.has_calendar() && day(a.0) == day(b.0);
            live.chunk_by(merges)
                .map(|run| (run[run.len() - 1].0, run.iter().map(|entry| entry.1).sum()))
                .collect::<Vec<(_, Weight)>>()
        };
        let (members, expiry) = bench.stored(str::from_utf8(&log).unwrap()).await;
        let stored = members.iter().map(|(member, score)| match Entry::parse(member.as_bytes()) {
            Some(entry) => (Some(entry.id().millis()).filter(|time| *time as f64 == *score).unwrap(), entry.weight()),
            None => (Some(*score as Millis).filter(|_| member.starts_with("by-hand")).unwrap(), 1),
        });
        let expected = summary(model.client(&log).entries.iter().map(|entry| (entry.time, entry.weight)).collect());
        assert_eq!(summary(stored.collect()), expected, "seed {seed}");
        let needed = expected.last().map(|(newest, _)| ends(*newest));
        match bench.has_edited(&log) {
            true => assert!(expiry.is_none_or(|expiry| Some(expiry) >= needed), "seed {seed}"),
            false => assert_eq!(expiry.filter(|at| *at > now), needed, "seed {seed}"),
        }
    }
    bench.keyspace().for_each(Shards::LOGS, |record, _| {
        let may_be_general = record.name().ends_with(b":override") || bench.has_edited(record.name());
        assert!(record.set.is_log() || may_be_general, "seed {seed}: it left the log encoding");
    });
}

async fn merging_admits_no_more_and_refuses_at_most_a_step_longer(store: &Store) {
    let (mut merged, mut late) = (0, 0);
    for seed in seeds(store).take(40) {
        let mut rng = Rng::with_seed(seed);
        let scale = Scale { tick: HOUR, ..Scale::any(&mut rng) };
        let limits = ["9/20h", "9/7h, 40/100h", "9/20h, 70/calendar week"][rng.usize(..3)].parse::<Limits>().unwrap();
        let scaled = |limit: &Limit| Limit::new(limit.count() * scale.highest_cost, limit.window()).unwrap();
        let limits = Limits::new(limits.as_slice().iter().map(scaled).collect()).unwrap();
        let policy =
            Policy { actual_cost: Some(metered()), time_zone: scale.time_zone.clone(), ..Policy::new("p", limits) };
        let bench = Bench::new(store, [policy.clone()]);
        let (mut model, mut open, mut now) =
            (Model::default(), Vec::<(usize, Weight, Ticket)>::new(), scale.start(&mut rng));
        for request in 0..300 {
            now += [0, 1, 1000, 60_000, 60_000, 2 * HOUR][rng.usize(..6)];
            let charge = bench.at(now - START).charge(0, "a", 0, scale.cost(&mut rng));
            let client = model.client(&charge.log);
            for (request, reserved, mut ticket) in open.extract_if(.., |_| rng.u8(..4) == 0).collect::<Vec<_>>() {
                let spent = rng.u64(..=reserved + 1);
                respond(&mut ticket, 200, Some(10 * spent));
                client.settle(request, reserved, spent, now);
            }
            if rng.u8(..10) == 0 {
                merged += bench.limiter.local().merge_all();
            }
            bench.limiter.shared().iter().for_each(|shared| shared.recheck(&charge.log));
            let fits =
                policy.limits.as_slice().iter().map(|&limit| (limit, client.fits_at(&policy, limit, charge.cost, now)));
            let fits_at = fits.clone().map(|(_, time)| time).max().unwrap();
            let step = |window| if let Window::Sliding(span) = window { span.millis() / 100 } else { 0 };
            let at_latest = fits.map(|(limit, time)| time + step(limit.window())).max().unwrap();
            let charges = [charge];
            let verdict = bench.limiter.decide(&charges).await;
            if let Decision::Refused { retry_at } = verdict.decision {
                assert!((fits_at..=at_latest).contains(&retry_at), "seed {seed}, request {request}");
                late += usize::from(retry_at > fits_at);
            } else {
                assert_eq!((verdict.decision, fits_at), (Decision::Admitted, now), "seed {seed}, request {request}");
                client.spend(request, charges[0].cost, now);
                open.push((request, charges[0].cost, Ticket::new(&bench.limiter, &charges, &verdict)));
            }
        }
    }
    // With a shared store only the mirror is merged, and the store decides.
    assert!(merged > 500 && (late > 0) == matches!(store, Store::Embedded), "{merged} merged, {late} late");
}

async fn a_retry_passes_at_its_time_and_not_before(store: &Store) {
    let mut retries = 0;
    for seed in seeds(store) {
        let mut rng = Rng::with_seed(seed);
        // A probe would earn a ban, and the retry time for a slot is only a hint.
        let scale = &Scale::any(&mut rng);
        let plain =
            some_policies(&mut rng, scale).into_iter().map(|policy| Policy { ban: None, concurrent: None, ..policy });
        let bench = Bench::new(store, plain.collect::<Vec<_>>());
        for _ in 0..60 {
            let charges = some_charges(&mut rng, scale, &bench);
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
            assert!(own <= 100 && bench.used("each", client).await == [own as u64]);
        }
    }
}
