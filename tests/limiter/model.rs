//! The rule, as naively as it can be put: lists that are never trimmed, and times that are tried one by one.

use std::collections::HashMap;

use weirgate::limiter::{Cause, Objection, Usage};
use weirgate::policy::{Charge, Limit, Limits, Name};
use weirgate::zset::Millis;

#[derive(Default)]
pub struct Client {
    /// Each entry's time and request.
    pub entries: Vec<(Millis, usize)>,
    pub in_flight: Vec<(Millis, usize)>,
    pub banned_until: Millis,
    pub overridden: Option<(Limits, Millis)>,
}

impl Client {
    pub fn limits(&self, own: &Limits, now: Millis) -> Vec<Limit> {
        self.overridden.as_ref().filter(|(_, until)| *until > now).map_or(own, |(limits, _)| limits).as_slice().to_vec()
    }

    fn used(&self, limit: Limit, time: Millis) -> u32 {
        self.entries.iter().filter(|(score, _)| score + limit.window().millis() > time).count() as u32
    }

    pub fn usage(&self, limit: Limit, time: Millis) -> Usage {
        let remaining = |time| limit.count().saturating_sub(self.used(limit, time));
        let used = self.used(limit, time);
        Usage { limit, used, frees_at: (time..).find(|&then| used == 0 || remaining(then) > remaining(time)).unwrap() }
    }

    /// The policy's objection, and when it would let the request go.
    fn check(&mut self, charge: &Charge<'_>, now: Millis) -> (Option<Objection>, Millis) {
        let (policy, limits) = (charge.policy, self.limits(charge.limits(), now));
        let patience = if policy.shadow { 0 } else { policy.max_wait.millis() };
        let fits = |time| limits.iter().all(|&limit| self.used(limit, time) + charge.cost <= limit.count());
        let passes_at = (now..).find(|time| fits(time + patience)).unwrap();
        let newest = self.entries.iter().map(|entry| entry.0).filter(|_| !limits.is_empty()).max().unwrap_or(0);
        let release = (newest.clamp(now, now + patience)..).find(|&time| fits(time)).unwrap();

        let window = limits.last().map_or(0, |limit| limit.window().millis());
        let unsettled = policy.settles_later() && self.in_flight.iter().any(|(time, _)| time + window > now);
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

    /// Makes a request's entries number `spent`.
    pub fn settle(&mut self, request: usize, reserved: u32, spent: u32, now: Millis) {
        for _ in spent..reserved {
            if let Some(at) = self.entries.iter().position(|entry| entry.1 == request) {
                self.entries.remove(at);
            }
        }
        self.entries.extend((reserved..spent).map(|_| (now, request)));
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
    pub standings: Vec<(Option<Objection>, bool, Option<Usage>)>,
}

#[derive(Default)]
pub struct Model(HashMap<Name, Client>);

impl Model {
    pub fn client(&mut self, log: &Name) -> &mut Client {
        self.0.entry(log.clone()).or_default()
    }

    pub fn decide(&mut self, request: usize, charges: &[Charge<'_>], now: Millis) -> Expected {
        let checks: Vec<_> = charges.iter().map(|charge| self.client(&charge.log).check(charge, now)).collect();
        let enforced = || charges.iter().zip(&checks).filter(|(charge, _)| !charge.policy.shadow).map(|pair| pair.1);
        let outcome = match enforced().filter_map(|check| check.0).map(|objection| objection.retry_at).max() {
            Some(retry_at) => Err(retry_at),
            None => Ok(enforced().map(|check| check.1).max().unwrap_or(now)),
        };
        let time = outcome.unwrap_or(now);
        let standings = charges.iter().zip(&checks).map(|(charge, &(objection, _))| {
            let (client, recorded) = (self.client(&charge.log), outcome.is_ok() && objection.is_none());
            let limits = client.limits(charge.limits(), now);
            if recorded {
                client.entries.extend((0..charge.cost).filter(|_| !limits.is_empty()).map(|_| (time, request)));
                client.in_flight.push((time, request));
            }
            (objection, recorded, limits.iter().map(|&limit| client.usage(limit, time)).min_by_key(Usage::slack))
        });
        Expected { outcome, standings: standings.collect() }
    }
}
