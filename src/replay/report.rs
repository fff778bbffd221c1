//! What a replay found. `--json` prints these as they are.

use serde::Serialize;

#[derive(Debug, Default, Serialize)]
pub struct Report {
    /// Admitted and refused together.
    pub requests: u64,
    pub admitted: u64,
    pub refused: u64,
    /// The admitted requests that `max_wait` would have held.
    pub delayed: u64,
    pub unreadable: u64,
    pub first_unreadable: Option<Example>,
    /// Lines left out for being more than five minutes behind those before them.
    pub out_of_order: u64,
    pub first_out_of_order: Option<Example>,
    pub from: Option<String>,
    pub to: Option<String>,
    pub warnings: Vec<String>,
    /// Only with `--by-network`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub networks: Option<Networks>,
    pub policies: Vec<PolicyReport>,
}

#[derive(Debug, Serialize)]
pub struct Networks {
    /// Whether there were too many to count them all, so that a figure can be low.
    pub estimated: bool,
    pub busiest: Vec<NetworkReport>,
}

#[derive(Debug, Serialize)]
pub struct NetworkReport {
    pub network: String,
    pub requests: u64,
    pub refused: u64,
}

#[derive(Debug, Serialize)]
pub struct Example {
    pub file: String,
    pub line: u64,
    pub problem: &'static str,
    /// In printable ASCII, and cut short.
    pub text: String,
}

#[derive(Debug, Serialize)]
pub struct PolicyReport {
    pub name: String,
    pub limit: String,
    pub key: String,
    /// If so, `refused` is what it would have refused.
    pub shadow: bool,
    /// Admitted, refused, and refused by other policies alone.
    pub requests: u64,
    pub admitted: u64,
    pub refused: u64,
    pub clients: u64,
    pub clients_refused: u64,
    /// Whether the numbers of clients and the percentiles come from a sample.
    pub estimated: bool,
    pub peaks: Vec<Peaks>,
    pub hardest_hit: Vec<Hit>,
    pub refusals: Chart,
    pub warnings: Vec<String>,
}

/// Over all clients, the most that each asked for in any window of one length.
#[derive(Debug, Serialize)]
pub struct Peaks {
    pub window: String,
    pub limit: Option<u64>,
    pub p50: u64,
    pub p99: u64,
    pub p999: u64,
    pub max: u64,
}

#[derive(Debug, Serialize)]
pub struct Hit {
    pub client: String,
    pub requests: u64,
    pub refused: u64,
    /// One for each of the policy's `peaks`.
    pub peaks: Vec<u64>,
}

#[derive(Debug, Serialize)]
pub struct Chart {
    pub from: String,
    pub step: String,
    pub counts: Vec<u64>,
}
