//! What `top` asks of the admin port.

use std::collections::{HashMap, HashSet};

use ipnet::IpNet;
use redis::{FromRedisValue, Value};

use super::screen::{Action, BanRow, ClientId, ClientRow, NetworkRow, Page, Quota, Rows, Subject, Timeline, Totals};
use crate::admin::client::Client;
use crate::admin::format::as_text;
use crate::keyspace::LOG_PREFIX;
use crate::net::Address;
use crate::policy::Span;

const MOST_ROWS: usize = 1000;
const MOST_NETWORKS: usize = 200;
const MOST_NETWORKS_ABOVE_CLIENTS: usize = 3;
/// A wider terminal draws each step several columns wide.
const MOST_STEPS: usize = 120;

type Connect = Box<dyn Fn() -> Result<Client, String>>;

/// Connects again after any failure.
pub struct Port {
    address: Address,
    connect: Connect,
    client: Option<Client>,
}

/// One row of an `RL.` command's reply.
struct Fields(HashMap<String, Value>);

impl FromRedisValue for Fields {
    fn from_redis_value(value: Value) -> Result<Self, redis::ParsingError> {
        redis::from_redis_value(value).map(Self)
    }
}

impl Fields {
    fn get<T: FromRedisValue>(&self, name: &str) -> Option<T> {
        redis::from_redis_value_ref(self.0.get(name).filter(|value| **value != Value::Nil)?).ok()
    }

    fn number(&self, name: &str) -> u64 {
        self.get(name).unwrap_or(0)
    }

    /// `u64::MAX` if it has no end.
    fn time_left(&self, name: &str) -> Option<u64> {
        self.get::<i64>(name).map(|left| left.try_into().unwrap_or(u64::MAX))
    }

    fn text(&self, name: &str) -> String {
        self.get(name).unwrap_or_default()
    }

    fn network(&self) -> Option<IpNet> {
        self.text("network").parse().ok()
    }

    fn id(&self) -> ClientId {
        ClientId { policy: self.text("policy"), client: self.get("client").unwrap_or_default() }
    }
}

impl Port {
    pub fn new(address: Address, connect: Connect) -> Self {
        Self { address, connect, client: None }
    }

    pub(super) fn address(&self) -> &Address {
        &self.address
    }

    fn call(&mut self, args: &[&[u8]]) -> Result<Value, String> {
        let mut client = self.client.take().map_or_else(&self.connect, Ok)?;
        let reply = client.call(args).map_err(|error| format!("no answer from {}: {error}", self.address))?;
        self.client = Some(client);
        Ok(reply)
    }

    fn ask<T: FromRedisValue>(&mut self, args: &[&[u8]]) -> Result<T, String> {
        match self.call(args)? {
            error @ Value::ServerError(_) => Err(as_text(&error)),
            reply => {
                redis::from_redis_value(reply).map_err(|_| format!("{} is not weirgate's admin port", self.address))
            }
        }
    }

    pub(super) fn totals(&mut self) -> Result<Vec<Totals>, String> {
        let totals = |row: Fields| Totals {
            name: row.text("policy"),
            limits: row.text(if row.text("mode") == "deny" { "mode" } else { "limit" }),
            shadow: row.text("mode") == "shadow",
            admitted: row.number("admitted"),
            refused: ["refused", "rejected", "shadow_refused", "unavailable"].map(|name| row.number(name)).iter().sum(),
        };
        Ok(self.ask::<Vec<Fields>>(&[b"RL.POLICIES"])?.into_iter().map(totals).collect())
    }

    pub(super) fn rows(
        &mut self,
        page: Page,
        only: Option<&str>,
        chosen: Option<&Subject>,
        count: usize,
    ) -> Result<Rows, String> {
        let mut rows = Rows::default();
        match page {
            Page::Clients => {
                let networks = self.networks(only)?.into_iter().filter(NetworkRow::stands_out);
                rows.networks = networks.take(MOST_NETWORKS_ABOVE_CLIENTS).collect();
                let chosen = if let Some(Subject::Client(id)) = chosen { Some(id) } else { None };
                rows.clients = self.clients(only, chosen, count)?;
            }
            Page::Networks => rows.networks = self.networks(only)?,
            Page::Bans => rows.bans = self.bans()?,
        }
        Ok(rows)
    }

    /// `RL.TOP` or `RL.REFUSED`.
    fn ranking(&mut self, command: &str, only: Option<&str>, count: usize, by: &[&str]) -> Result<Vec<Fields>, String> {
        let count = count.max(1).to_string();
        let words = [Some(command), only, Some(&count)].into_iter().flatten().chain(by.iter().copied());
        self.ask(&words.map(str::as_bytes).collect::<Vec<_>>())
    }

    /// Each network once, under the policy in which it shows most. Those that stand out come first.
    fn networks(&mut self, only: Option<&str>) -> Result<Vec<NetworkRow>, String> {
        let busiest = self.ranking("RL.TOP", only, MOST_NETWORKS, &["BY", "NETWORK"])?;
        let mut refused = HashMap::<_, u64>::new();
        for row in self.ranking("RL.REFUSED", only, MOST_ROWS, &["BY", "NETWORK"])? {
            *refused.entry(row.network()).or_default() += row.number("refused");
        }
        let row = |row: &Fields| {
            Some(NetworkRow {
                network: row.network()?,
                policy: row.text("policy"),
                clients: row.number("clients"),
                used: row.number("used"),
                percent: row.number("percent"),
                refused: refused.get(&row.network()).copied().unwrap_or(0),
                blocked_for: row.time_left("block_left_ms"),
            })
        };
        let mut rows: Vec<NetworkRow> = busiest.iter().filter_map(row).collect();
        rows.sort_by_key(|row| !row.stands_out());
        let mut seen = HashSet::new();
        rows.retain(|row| seen.insert(row.network));
        Ok(rows)
    }

    fn bans(&mut self) -> Result<Vec<BanRow>, String> {
        let row = |row: Fields| BanRow {
            subject: row.network().map_or_else(|| Subject::Client(row.id()), Subject::Network),
            left: row.time_left("left_ms").unwrap_or(0),
            reason: row.text("reason"),
        };
        Ok(self.ask::<Vec<Fields>>(&[b"RL.BANS", MOST_ROWS.to_string().as_bytes()])?.into_iter().map(row).collect())
    }

    /// Those with the longest logs and the most refusals, and the chosen one wherever it stands. Fullest quota first.
    fn clients(
        &mut self,
        only: Option<&str>,
        chosen: Option<&ClientId>,
        count: usize,
    ) -> Result<Vec<ClientRow>, String> {
        let busiest = self.ranking("RL.TOP", only, count, &[])?;
        let refused = self.ranking("RL.REFUSED", only, MOST_ROWS, &[])?;
        let refused: Vec<_> = refused.iter().map(|row| (row.id(), row.number("refused"))).collect();
        let most_refused = refused.iter().take(count).map(|(id, _)| id.clone());
        let mut rows = Vec::<ClientRow>::new();
        for id in busiest.iter().map(Fields::id).chain(most_refused).chain(chosen.cloned()) {
            if rows.iter().any(|row| row.id == id) {
                continue;
            }
            // A key that an operator made, or one of a policy that has just gone, has no status.
            let reply = self.call(&[b"RL.STATUS", id.policy.as_bytes(), &id.client])?;
            let Ok(status) = Fields::from_redis_value(reply) else { continue };
            let quota = |row: &Fields| Some(Quota { limit: row.text("limit").parse().ok()?, used: row.number("used") });
            rows.push(ClientRow {
                quotas: status.get::<Vec<Fields>>("limits").iter().flatten().filter_map(quota).collect(),
                refused: refused.iter().find(|(other, _)| *other == id).map_or(0, |(_, count)| *count),
                tier: status.get("tier"),
                banned_for: status.time_left("ban_left_ms"),
                overridden: status.get::<String>("override").is_some(),
                id,
            });
        }
        let fullness = |row: &ClientRow| row.tightest().filter(|_| row.banned_for.is_none()).map_or(1.0, Quota::share);
        rows.sort_by(|a, b| {
            fullness(b).total_cmp(&fullness(a)).then(b.refused.cmp(&a.refused)).then(a.id.client.cmp(&b.id.client))
        });
        Ok(rows)
    }

    /// Counted by the server, so a log of any length costs the same.
    pub(super) fn timeline(&mut self, row: &ClientRow, columns: usize) -> Result<Timeline, String> {
        let window = row.quotas.iter().map(|quota| quota.limit.window().longest()).max().unwrap_or(Span::from_secs(60));
        let log = [LOG_PREFIX.as_bytes(), row.id.policy.as_bytes(), b":", &row.id.client].concat();
        let (seconds, micros): (u64, u64) = self.ask(&[b"TIME"])?;
        let start = (seconds * 1000 + micros / 1000).saturating_sub(window.millis());
        let steps = columns.div_ceil(columns.div_ceil(MOST_STEPS).max(1));
        let edge = |step: usize| start + window.millis() * step as u64 / steps as u64;
        let mut counts = Vec::with_capacity(steps);
        for step in 0..steps {
            let end = if step + 1 == steps { "+inf".into() } else { edge(step + 1).to_string() };
            counts.push(self.ask(&[b"ZCOUNT", &log, format!("({}", edge(step)).as_bytes(), end.as_bytes()])?);
        }
        let counts = (0..columns).map(|column| counts[column * steps / columns]).collect();
        Ok(Timeline { id: row.id.clone(), window, counts })
    }

    pub(super) fn run(&mut self, action: &Action) -> Result<String, String> {
        match action {
            Action::Reset(id) => {
                self.ask::<Value>(&[b"RL.RESET", id.policy.as_bytes(), &id.client])?;
                Ok(format!("reset {} in {}", id.printable(), id.policy))
            }
            Action::Ban(Subject::Client(id), length) => {
                self.ask::<Value>(&[b"RL.BAN", id.policy.as_bytes(), &id.client, length.as_bytes()])?;
                Ok(format!("banned {} from {} for {length}", id.printable(), id.policy))
            }
            Action::Ban(Subject::Network(network), length) => {
                self.ask::<Value>(&[b"RL.BLOCK", network.to_string().as_bytes(), length.as_bytes(), b"from top"])?;
                Ok(format!("blocked {network} for {length}"))
            }
            Action::Unban(Subject::Client(id)) => match self.ask(&[b"RL.UNBAN", id.policy.as_bytes(), &id.client])? {
                true => Ok(format!("unbanned {} in {}", id.printable(), id.policy)),
                false => Ok(format!("{} has no ban in {}", id.printable(), id.policy)),
            },
            Action::Unban(Subject::Network(network)) => {
                match self.ask(&[b"RL.UNBLOCK", network.to_string().as_bytes()])? {
                    true => Ok(format!("unblocked {network}")),
                    false => Ok(format!("{network} has no block of its own")),
                }
            }
        }
    }
}
