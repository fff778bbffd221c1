//! Puts requests, in order, through the engine on a virtual clock, and counts what each policy decides.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use http::{HeaderMap, StatusCode};

use super::client_stats::ClientStats;
use super::networks::NetworkStats;
use super::report::{Chart, PolicyReport, Report};
use super::timeline::Timeline;
use crate::engine::Snapshot;
use crate::limiter::{Decision, Ticket};
use crate::policy::{ActualCost, Charge, Policies, Policy, Prefixes};
use crate::zset::Millis;

/// Upkeep visits every client, so it waits for at least as many requests.
const FEWEST_BETWEEN_UPKEEPS: usize = 250_000;

pub(super) struct Arrival {
    pub time: Millis,
    pub ip: IpAddr,
    /// In milliseconds.
    pub duration: u32,
    pub status: Option<StatusCode>,
    pub bytes: Option<u64>,
    /// Whether it is turned away before the limiter sees it.
    pub is_rejected: bool,
    /// How many policies turn it away, or would if they were not shadows.
    pub rejections: u8,
    pub response: Option<Box<HeaderMap>>,
}

struct PolicyStats {
    requests: u64,
    admitted: u64,
    refused: u64,
    clients: ClientStats,
    refusals: Timeline,
}

pub(super) struct Simulator {
    engine: Arc<Snapshot>,
    policy_stats: Vec<PolicyStats>,
    networks: Option<NetworkStats>,
    /// Admitted requests by when they end, and their number.
    in_flight: BTreeMap<(Millis, u64), (Ticket, Arrival)>,
    first: Option<Millis>,
    now: Millis,
    until_upkeep: usize,
    admitted: u64,
    refused: u64,
    delayed: u64,
}

impl Simulator {
    pub fn new(engine: &Arc<Snapshot>, by_network: Option<Prefixes>) -> Self {
        let stats = |policy: &Arc<Policy>| PolicyStats {
            requests: 0,
            admitted: 0,
            refused: 0,
            clients: ClientStats::new(policy),
            refusals: Timeline::default(),
        };
        Self {
            engine: engine.clone(),
            policy_stats: engine.config.policies.all().iter().map(stats).collect(),
            networks: by_network.map(NetworkStats::new),
            in_flight: BTreeMap::new(),
            first: None,
            now: 0,
            until_upkeep: FEWEST_BETWEEN_UPKEEPS,
            admitted: 0,
            refused: 0,
            delayed: 0,
        }
    }

    pub fn now(&self) -> Millis {
        self.now
    }

    /// The last `arrival.rejections` charges only name who was turned away, and by which policy.
    pub fn decide(&mut self, arrival: Arrival, charges: &[Charge<'_>]) {
        self.advance_to(arrival.time);
        let now = self.now;
        let first = *self.first.get_or_insert(now);
        let (charges, rejections) = charges.split_at(charges.len() - usize::from(arrival.rejections));
        let mut record = |charge: &Charge<'_>, admitted: bool, refused: bool| {
            let stats = &mut self.policy_stats[charge.index];
            let counts = arrival.status.is_none_or(|status| charge.policy.counts(status));
            let cost = match (&charge.policy.actual_cost, arrival.bytes) {
                (Some(ActualCost::Bytes { per }), Some(bytes)) => bytes.div_ceil(per.get().into()),
                _ => charge.cost,
            };
            stats.clients.record(charge.client_bytes(), now, if counts { cost } else { 0 }, refused);
            stats.requests += 1;
            stats.admitted += u64::from(admitted && !refused);
            if refused {
                stats.refused += 1;
                stats.refusals.add(first, now);
            }
        };
        rejections.iter().for_each(|rejection| record(rejection, false, true));
        if arrival.is_rejected {
            return self.count(arrival.ip, false);
        }
        let (verdict, ticket) = self.engine.simulate(charges);
        let admitted = verdict.decision == Decision::Admitted;
        for (charge, result) in charges.iter().zip(&verdict.results) {
            record(charge, admitted, result.objection.is_some() || verdict.decision == Decision::NoRoom);
        }
        self.count(arrival.ip, admitted);
        self.delayed += u64::from(verdict.delay() > 0);
        if ticket.is_open() {
            let end = now + verdict.delay() + Millis::from(arrival.duration);
            self.in_flight.insert((end, self.admitted), (ticket, arrival));
        }
    }

    fn count(&mut self, ip: IpAddr, admitted: bool) {
        *if admitted { &mut self.admitted } else { &mut self.refused } += 1;
        self.networks.iter_mut().for_each(|networks| networks.record(ip, !admitted));
    }

    fn advance_to(&mut self, time: Millis) {
        self.now = self.now.max(time);
        let local = self.engine.limiter.local();
        while let Some(first) = self.in_flight.first_entry().filter(|first| first.key().0 <= self.now) {
            local.keyspace().clock().advance_to(first.key().0);
            let (mut ticket, arrival) = first.remove();
            if let Some(status) = arrival.status {
                ticket.on_response(status, arrival.response.as_deref().unwrap_or(&HeaderMap::new()));
            }
            if let Some(bytes) = arrival.bytes {
                ticket.on_bytes(bytes);
            }
        }
        local.keyspace().clock().advance_to(self.now);
        self.until_upkeep -= 1;
        if self.until_upkeep == 0 {
            local.upkeep();
            self.policy_stats.iter_mut().for_each(|stats| stats.clients.forget_idle(self.now));
            let clients: usize = self.policy_stats.iter().map(|stats| stats.clients.len()).sum();
            self.until_upkeep = clients.max(FEWEST_BETWEEN_UPKEEPS);
        }
    }

    pub fn finish(self, policies: &Policies, report: &mut Report) {
        report.admitted = self.admitted;
        report.refused = self.refused;
        report.delayed = self.delayed;
        report.networks = self.networks.map(NetworkStats::finish);
        report.requests = self.admitted + self.refused;
        report.from = self.first.map(date);
        report.to = self.first.map(|_| date(self.now));
        for (policy, stats) in policies.all().iter().zip(self.policy_stats) {
            let (from, step, counts) = stats.refusals.finish(self.first.unwrap_or(0), self.now);
            report.policies.push(PolicyReport {
                name: policy.name.clone(),
                limit: if policy.deny { "deny".into() } else { policy.limits.to_string() },
                key: policy.key.describe(" and "),
                shadow: policy.shadow,
                requests: stats.requests,
                admitted: stats.admitted,
                refused: stats.refused,
                clients: stats.clients.count(),
                clients_refused: stats.clients.count_refused(),
                estimated: stats.clients.is_sampled(),
                peaks: stats.clients.peaks(policy.limits.as_slice()),
                hardest_hit: stats.clients.hardest_hit(),
                refusals: Chart { from: date(from), step: step.to_string(), counts },
                warnings: Vec::new(),
            });
        }
    }
}

fn date(time: Millis) -> String {
    jiff::Timestamp::from_millisecond(time as i64).map_or_else(|_| time.to_string(), |time| format!("{time:.0}"))
}
