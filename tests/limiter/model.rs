//! The rule, as naively as it can be put: lists that are never trimmed or merged, and times that are tried one by one.

use std::collections::HashMap;

use jiff::{Timestamp, ToSpan};
use weirgate::limiter::{Cause, Objection, Usage};
use weirgate::policy::{Charge, Limit, Limits, Name, Period, Policy, Window};
use weirgate::zset::{Millis, Weight};

#[derive(Clone, Copy)]
pub struct Spent {
    pub time: Millis,
    pub request: usize,
    pub weight: Weight,
}

#[derive(Default)]
pub struct Client {
    pub entries: Vec<Spent>,
    /// Each one's time and request.
    pub in_flight: Vec<(Millis, usize)>,
    pub banned_until: Millis,
    pub overridden: Option<(Limits, Millis)>,
}

/// When an entry of this time stops counting.
pub fn leaves_at(policy: &Policy, window: Window, time: Millis) -> Millis {
    let period = match window {
        Window::Sliding(span) => return time + span.millis(),
        Window::Calendar(period) => period,
    };
    let date = Timestamp::from_millisecond(time as i64).unwrap().to_zoned_datetime(policy.time_zone.clone()).date();
    let next = match period {
        Period::Day => date + 1.day(),
        Period::Week => date.nth_weekday(1, jiff::civil::Weekday::Monday).unwrap(),
        Period::Month => date.last_of_month() + 1.day(),
    };
    next.to_zoned_datetime(policy.time_zone.clone()).unwrap().timestamp().as_millisecond() as Millis
}

/// Each entry's weight, and when it leaves a limit's window.
struct Departures(Vec<(Millis, Weight)>);

impl Departures {
    fn used(&self, time: Millis) -> Weight {
        self.0.iter().filter(|(leaves_at, _)| *leaves_at > time).map(|(_, weight)| weight).sum()
    }

    /// The first time from `from` on at which what is used is `enough`.
    fn first_time(&self, from: Millis, enough: impl Fn(Weight) -> bool) -> Millis {
        let times = self.0.iter().map(|(leaves_at, _)| from.max(*leaves_at)).chain([from]);
        times.filter(|time| enough(self.used(*time))).min().unwrap()
    }
}

impl Client {
    pub fn limits(&self, own: &Limits, now: Millis) -> Vec<Limit> {
        self.overridden.as_ref().filter(|(_, until)| *until > now).map_or(own, |(limits, _)| limits).as_slice().to_vec()
    }

    fn departures(&self, policy: &Policy, limit: Limit, after: Millis) -> Departures {
        let all = self.entries.iter().map(|entry| (leaves_at(policy, limit.window(), entry.time), entry.weight));
        Departures(all.filter(|(leaves_at, _)| *leaves_at > after).collect())
    }

    pub fn usage(&self, policy: &Policy, limit: Limit, time: Millis) -> Usage {
        let departures = self.departures(policy, limit, time);
        let used = departures.used(time);
        Usage { limit, used, frees_at: departures.first_time(time, |then| used == 0 || then < used.min(limit.count())) }
    }

    /// Of the limits in force `now`, the one with the least slack at `time`.
    fn tightest(&self, charge: &Charge<'_>, now: Millis, time: Millis) -> Option<Usage> {
        let limits = self.limits(charge.limits(), now).into_iter();
        limits.map(|limit| self.usage(charge.policy, limit, time)).min_by_key(Usage::slack)
    }

    pub fn fits_at(&self, policy: &Policy, limit: Limit, cost: Weight, now: Millis) -> Millis {
        self.departures(policy, limit, now).first_time(now, |used| used + cost <= limit.count())
    }

    /// The policy's objection, and when it would let the request go.
    fn check(&mut self, charge: &Charge<'_>, now: Millis) -> (Option<Objection>, Millis) {
        let (policy, limits) = (charge.policy, self.limits(charge.limits(), now));
        let max_wait = if policy.shadow { 0 } else { policy.max_wait.millis() };
        let release = limits.iter().map(|&limit| self.fits_at(policy, limit, charge.cost, now)).max().unwrap_or(now);
        let passes_at = now.max(release - max_wait);

        let counts = |time| limits.iter().any(|limit| leaves_at(policy, limit.window(), time) > now);
        let unsettled = policy.settles_later() && self.in_flight.iter().any(|(time, _)| counts(*time));
        if let Some(ban) = policy.ban.filter(|_| passes_at > now && self.banned_until <= now && !unsettled) {
            self.banned_until = now + ban.millis();
        }
        let objection = if self.banned_until > now {
            Some((Cause::Ban, passes_at.max(self.banned_until)))
        } else if passes_at > now {
            Some((Cause::Limit, passes_at))
        } else {
            policy
                .concurrent
                .filter(|most| self.in_flight.len() >= most.get() as usize)
                .map(|_| (Cause::Busy, now + 1000))
        };
        (objection.map(|(cause, retry_at)| Objection { cause, retry_at }), release)
    }

    pub fn spend(&mut self, request: usize, weight: Weight, time: Millis) {
        self.entries.extend((weight > 0).then_some(Spent { time, request, weight }));
    }

    pub fn settle(&mut self, request: usize, reserved: Weight, spent: Weight, now: Millis) {
        if spent >= reserved {
            return self.spend(usize::MAX, spent - reserved, now);
        }
        self.entries.iter_mut().filter(|entry| entry.request == request).for_each(|entry| entry.weight = spent);
        self.entries.retain(|entry| entry.weight > 0);
    }

    /// Whether a take can still be given back: its entry is there, and some limit of the policy counts it.
    pub fn still_counts(&self, policy: &Policy, request: usize, now: Millis) -> bool {
        let counts = |time| policy.retention().windows().any(|window| leaves_at(policy, window, time) > now);
        self.entries.iter().any(|entry| entry.request == request && counts(entry.time))
    }

    pub fn land(&mut self, request: usize) {
        self.in_flight.retain(|flight| flight.1 != request);
    }
}

#[derive(Debug, PartialEq)]
pub struct Expected {
    /// The release, or the time to retry.
    pub outcome: Result<Millis, Millis>,
    /// For each charge: the objection, whether it was recorded, and its tightest limit.
    pub results: Vec<(Option<Objection>, bool, Option<Usage>)>,
}

#[derive(Default)]
pub struct Model(HashMap<Name, Client>);

impl Model {
    pub fn client(&mut self, log: &Name) -> &mut Client {
        self.0.entry(log.clone()).or_default()
    }

    /// As [`Self::decide`] for a policy without a ban, but nothing is spent.
    pub fn peek(&mut self, charge: &Charge<'_>, now: Millis) -> Expected {
        let client = self.client(&charge.log);
        let (objection, _) = client.check(charge, now);
        let outcome = objection.filter(|_| !charge.policy.shadow).map_or(Ok(now), |objection| Err(objection.retry_at));
        Expected { outcome, results: vec![(objection, false, client.tightest(charge, now, now))] }
    }

    pub fn decide(&mut self, request: usize, charges: &[Charge<'_>], now: Millis) -> Expected {
        let checks: Vec<_> = charges.iter().map(|charge| self.client(&charge.log).check(charge, now)).collect();
        let enforced = || charges.iter().zip(&checks).filter(|(charge, _)| !charge.policy.shadow).map(|pair| pair.1);
        let outcome = match enforced().filter_map(|check| check.0).map(|objection| objection.retry_at).max() {
            Some(retry_at) => Err(retry_at),
            None => Ok(enforced().map(|check| check.1).max().unwrap_or(now)),
        };
        let time = outcome.unwrap_or(now);
        let results = charges.iter().zip(&checks).map(|(charge, &(objection, _))| {
            let (client, recorded) = (self.client(&charge.log), outcome.is_ok() && objection.is_none());
            let limits = client.limits(charge.limits(), now);
            if recorded {
                client.spend(request, if limits.is_empty() { 0 } else { charge.cost }, time);
                client.in_flight.push((time, request));
            }
            (objection, recorded, client.tightest(charge, now, time))
        });
        Expected { outcome, results: results.collect() }
    }
}
