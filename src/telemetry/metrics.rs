//! The Prometheus recorder, and the figures that are read only when someone scrapes. No label is a client's to choose.

use metrics::{counter, describe_counter, describe_gauge, describe_histogram, gauge};
use metrics_exporter_prometheus::{BuildError, PrometheusBuilder, PrometheusHandle};
use tracing_appender::non_blocking::ErrorCounter;

use super::Logs;
use crate::keyspace::Shards;
use crate::limiter::{Cause, Limiter, Outcome};

const LATENCY_BUCKETS: [f64; 16] =
    [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 120.0];

#[derive(Clone)]
pub struct Metrics {
    handle: PrometheusHandle,
    dropped_lines: Vec<ErrorCounter>,
}

impl Metrics {
    pub fn install(logs: &Logs) -> Result<Self, BuildError> {
        let handle = PrometheusBuilder::new().set_buckets(&LATENCY_BUCKETS)?.install_recorder()?;
        describe();
        Ok(Self { handle, dropped_lines: logs.dropped.clone() })
    }

    /// Folds recorded latencies into their buckets. Without it they pile up between scrapes.
    pub fn upkeep(&self) {
        self.handle.run_upkeep();
    }

    pub(super) fn render(&self, limiter: &Limiter) -> String {
        let rules = limiter.rules();
        for (index, policy) in rules.policies.all().iter().enumerate() {
            for outcome in Outcome::ALL {
                counter!("weirgate_decisions_total", "policy" => policy.name.clone(), "outcome" => outcome.name())
                    .absolute(rules.total(index, outcome));
            }
            for cause in Cause::ALL {
                counter!("weirgate_refusals_total", "policy" => policy.name.clone(), "reason" => cause.name())
                    .absolute(rules.refusals(index, cause));
            }
            counter!("weirgate_spent_total", "policy" => policy.name.clone()).absolute(rules.spent(index));
            if policy.actual_cost.is_some() {
                counter!("weirgate_usage_missing_total", "policy" => policy.name.clone())
                    .absolute(rules.missing_usage(index));
            }
        }
        counter!("weirgate_refusals_total", "policy" => "", "reason" => "block").absolute(rules.blocked());
        gauge!("weirgate_blocks").set(limiter.local().blocks().count() as f64);
        // Operators' sets are left out of the counts, since a long command could keep us from their lock.
        let keyspace = limiter.local().keyspace();
        let totals = keyspace.totals(Shards::LOGS);
        gauge!("weirgate_keys").set(totals.keys as f64);
        gauge!("weirgate_entries").set(totals.entries as f64);
        gauge!("weirgate_memory_bytes").set(keyspace.used_memory() as f64);
        gauge!("weirgate_memory_max_bytes").set(keyspace.max_memory() as f64);
        counter!("weirgate_log_lines_dropped_total")
            .absolute(self.dropped_lines.iter().map(|lines| lines.dropped_lines() as u64).sum());
        self.handle.render()
    }
}

fn describe() {
    describe_counter!("weirgate_decisions_total", "Requests by policy and outcome");
    describe_counter!("weirgate_refusals_total", "Refused requests by policy and reason");
    describe_gauge!("weirgate_blocks", "Blocks of networks that are in force");
    describe_counter!(
        "weirgate_account_lookups_total",
        "Keys that lookup_url was or would have been asked about, by outcome"
    );
    describe_counter!("weirgate_spent_total", "Quota spent, in each policy's own unit");
    describe_counter!("weirgate_usage_missing_total", "Replies that should have reported their usage and did not");
    describe_counter!("weirgate_upstream_responses_total", "The upstream's responses by status");
    describe_counter!("weirgate_upstream_errors_total", "Exchanges with the upstream that failed, by kind");
    describe_gauge!("weirgate_upstream_connections", "Connections to the upstream, in use or idle");
    describe_counter!("weirgate_upstream_waits_total", "Requests that had to wait for a connection to the upstream");
    describe_histogram!("weirgate_upstream_duration_seconds", "From admission to the head of the upstream's response");
    describe_gauge!("weirgate_keys", "Logs, bans, overrides and in-flight sets in this process");
    describe_gauge!("weirgate_entries", "Entries in those keys");
    describe_gauge!("weirgate_memory_bytes", "Memory allocated for all sorted sets");
    describe_gauge!("weirgate_memory_max_bytes", "The max_memory setting");
    describe_counter!("weirgate_evictions_total", "Logs forgotten to stay within max_memory");
    describe_counter!("weirgate_merged_entries_total", "Entries merged into others to stay within max_memory");
    describe_counter!(
        "weirgate_memory_share_refusals_total",
        "New keys refused to an address that has its share of the memory"
    );
    describe_gauge!("weirgate_waiting", "Requests and takes that wait for quota or for a slot");
    describe_histogram!("weirgate_wait_duration_seconds", "How long each of those waited");
    describe_counter!("weirgate_waiters_refused_total", "Requests refused because too many were waiting");
    describe_gauge!("weirgate_connections", "Open connections from clients");
    describe_counter!(
        "weirgate_connections_refused_total",
        "Connections closed at once, by the bound that was reached"
    );
    describe_counter!("weirgate_descriptors_refused_total", "Sockets closed to keep file descriptors in reserve");
    describe_gauge!("weirgate_held_body_bytes", "Request bodies in memory because a policy reads them");
    describe_counter!("weirgate_held_bodies_refused_total", "Bodies that there was no room to hold, by bound");
    describe_counter!("weirgate_malformed_requests_total", "Requests whose head could not be parsed, by kind");
    describe_gauge!("weirgate_admin_input_bytes", "What admin connections have sent that has not run yet");
    describe_counter!("weirgate_admin_input_refused_total", "Admin connections closed for lack of room for input");
    describe_gauge!("weirgate_admin_unread_bytes", "Replies that admin connections have not read yet");
    describe_counter!("weirgate_admin_replies_refused_total", "Admin replies refused because too much was unread");
    describe_counter!("weirgate_unreadable_addresses_total", "Requests whose forwarded address could not be read");
    describe_counter!("weirgate_reloads_total", "Attempts to reload the settings, by outcome");
    describe_counter!("weirgate_upgrade_failures_total", "Upgrades after which this process served on");
    describe_gauge!("weirgate_settings_stale", "1 while the last reload failed and older settings serve");
    describe_counter!("weirgate_state_saves_total", "Attempts to save the state file, by outcome");
    describe_counter!("weirgate_log_lines_dropped_total", "Messages and access log lines dropped by a slow output");
    describe_counter!("weirgate_jwt_checks_total", "Tokens checked because no result was cached, by outcome");
    describe_counter!("weirgate_jwks_fetches_total", "Attempts to fetch jwt.jwks_url, by outcome");
    describe_gauge!("weirgate_store_up", "1 while decisions come from the shared store");
    describe_counter!("weirgate_store_outages_total", "Times that this replica lost the shared store");
    describe_counter!("weirgate_store_restarts_total", "Restarts and failovers of the shared store that were noticed");
    describe_counter!("weirgate_store_fallback_decisions_total", "Requests decided without the shared store");
    describe_counter!("weirgate_store_operations_total", "Decisions and corrections sent to the shared store");
    describe_counter!("weirgate_store_dropped_corrections_total", "Corrections for which an outage left no room");
    describe_histogram!("weirgate_store_call_duration_seconds", "Round trips to the shared store");
    describe_gauge!("weirgate_build_info", "Always 1, with the version as a label");
    gauge!("weirgate_build_info", "version" => env!("CARGO_PKG_VERSION")).set(1);
    // An alert on an increase misses a series that first appears at 1.
    gauge!("weirgate_settings_stale").set(0);
    gauge!("weirgate_waiting").set(0);
    counter!("weirgate_evictions_total").absolute(0);
    counter!("weirgate_merged_entries_total").absolute(0);
    counter!("weirgate_memory_share_refusals_total").absolute(0);
    counter!("weirgate_waiters_refused_total").absolute(0);
    counter!("weirgate_upstream_waits_total").absolute(0);
    counter!("weirgate_unreadable_addresses_total").absolute(0);
    counter!("weirgate_admin_input_refused_total").absolute(0);
    counter!("weirgate_admin_replies_refused_total").absolute(0);
    counter!("weirgate_upgrade_failures_total").absolute(0);
    for outcome in ["ok", "failed"] {
        counter!("weirgate_reloads_total", "outcome" => outcome).absolute(0);
        counter!("weirgate_state_saves_total", "outcome" => outcome).absolute(0);
    }
    for kind in ["connect", "timeout", "closed", "invalid", "busy"] {
        counter!("weirgate_upstream_errors_total", "kind" => kind).absolute(0);
    }
    counter!("weirgate_descriptors_refused_total").absolute(0);
    for bound in ["total", "address"] {
        counter!("weirgate_held_bodies_refused_total", "bound" => bound).absolute(0);
    }
    for kind in ["syntax", "too_large"] {
        counter!("weirgate_malformed_requests_total", "kind" => kind).absolute(0);
    }
    for bound in ["connections", "connections_per_address"] {
        counter!("weirgate_connections_refused_total", "bound" => bound).absolute(0);
    }
}
