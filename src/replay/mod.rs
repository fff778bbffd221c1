//! Runs access logs through the real policies and limiter, on the logs' own clock.
//!
//! A line is parsed and billed as it is read, waits in the [`queue`] for lines that may be earlier, and then goes to
//! the [`simulator`].

mod client_stats;
mod input;
mod needs;
mod networks;
mod parse;
mod queue;
mod report;
mod simulator;
mod text;
mod timeline;

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;

pub use input::Input;
pub use report::Report;

use crate::config::Config;
use crate::engine::{Request, Snapshot};
use crate::policy::{Bill, Body, Charge, OnMissingKey, Policies, Policy, Prefixes};
use crate::zset::Millis;
use needs::{Field, Need, Purpose};
use parse::{Columns, LogEntry, ParseError, Parser};
use queue::{MAX_DISORDER, Queue};
use report::Example;
use simulator::{Arrival, Simulator};

const LONGEST_EXAMPLE: usize = 200;
const TOO_LATE: ParseError = "is over five minutes older than lines before it (give files separately, not joined)";

pub fn run(mut config: Config, mut inputs: Vec<Input<'_>>, by_network: Option<Prefixes>) -> io::Result<Report> {
    config.policies = Arc::new(without_rejection_for_missing_keys(&config.policies));
    let engine = Arc::new(Snapshot::offline(config.into()));
    let mut replay = Replay::new(&engine, by_network);
    let mut columns: Vec<_> = inputs.iter().map(|_| Columns::default()).collect();
    // Each input by how far it has been read, and the time of its last line.
    let mut reached: BinaryHeap<_> = (0..inputs.len()).map(|index| Reverse((0, index, 0))).collect();
    while let Some(mut least) = reached.peek_mut() {
        let Reverse((time, index, last)) = *least;
        replay.decide_before(Millis::saturating_sub(time, MAX_DISORDER));
        let input = &mut inputs[index];
        match input.next_line(|text| replay.read(text, &mut columns[index]))? {
            // It takes two lines to move on, so one with a wild date holds nothing up.
            Some(Ok(Some(time))) => *least = Reverse((time.min(last), index, time)),
            Some(Ok(None) | Err(None)) => {}
            Some(Err(Some((problem, text)))) => {
                let example = Example { file: input.name.clone(), line: input.line_number, problem, text };
                *replay.left_out(problem).1 = Some(example);
            }
            None => _ = PeekMut::pop(least),
        }
    }
    Ok(replay.finish())
}

/// An access log that lacks a credential cannot be told from requests that lacked it, and a 401 for each would hide all else.
fn without_rejection_for_missing_keys(policies: &Policies) -> Policies {
    let mut all: Vec<Policy> = policies.all().iter().map(|policy| Policy::clone(policy)).collect();
    let rejecting = all.iter_mut().filter(|policy| policy.key.on_missing == OnMissingKey::Reject);
    rejecting.for_each(|policy| policy.key.on_missing = OnMissingKey::Address);
    Policies::new(all, policies.exempt().into(), policies.credentials().clone())
}

#[derive(Clone, Copy)]
struct Billed {
    ip: IpAddr,
    is_rejected: bool,
    rejections: u8,
}

struct Replay<'p> {
    engine: &'p Snapshot,
    policies: &'p Policies,
    /// For each policy.
    needs: Vec<Vec<Need>>,
    /// For each policy, whether a line of weirgate's own log has named its client.
    named_in_log: Vec<bool>,
    counts_flights: bool,
    parser: Parser,
    /// The last line's, and what came of it if the next line may share it.
    bill: Bill<'p>,
    billed: Option<Billed>,
    queue: Queue<'p>,
    simulator: Simulator,
    report: Report,
}

impl<'p> Replay<'p> {
    fn new(engine: &'p Arc<Snapshot>, by_network: Option<Prefixes>) -> Self {
        let config = &engine.config;
        let policies = &config.policies;
        let all = policies.all();
        let needs: Vec<_> = all.iter().map(|policy| needs::of_policy(policy, policies.credentials())).collect();
        let mut parser = Parser::default();
        needs.iter().flatten().chain(&needs::of_matchers(policies.exempt())).for_each(|need| parser.want(&need.0));
        if !config.forwarding.trusted_proxies.is_empty() {
            parser.want(&Field::Header(config.forwarding.header.clone()));
        }
        Self {
            engine,
            policies,
            needs,
            named_in_log: vec![false; all.len()],
            counts_flights: all.iter().any(|policy| policy.concurrent.is_some()),
            parser,
            bill: Bill::default(),
            billed: None,
            queue: Queue::default(),
            simulator: Simulator::new(engine, by_network),
            report: Report::default(),
        }
    }

    fn decide_before(&mut self, time: Millis) {
        self.queue.release_before(time, &mut self.simulator);
    }

    /// The line's time, unless it is blank or a heading. If it is the first of its kind to be left out, why, and its text.
    fn read(&mut self, text: &[u8], columns: &mut Columns) -> Result<Option<Millis>, Option<(ParseError, String)>> {
        if text.is_empty() || columns.read_directive(text) {
            return Ok(None);
        }
        let problem = match self.parser.parse(text, columns) {
            Ok(line) if line.time + MAX_DISORDER < self.simulator.now() => TOO_LATE,
            Ok(line) => {
                self.enqueue(&line);
                return Ok(Some(line.time));
            }
            Err(problem) => problem,
        };
        let (count, first) = self.left_out(problem);
        *count += 1;
        let excerpt = || text[..text.len().min(LONGEST_EXAMPLE)].escape_ascii().to_string().replace("\\\"", "\"");
        Err(first.is_none().then(|| (problem, excerpt())))
    }

    fn left_out(&mut self, problem: ParseError) -> (&mut u64, &mut Option<Example>) {
        match problem {
            TOO_LATE => (&mut self.report.out_of_order, &mut self.report.first_out_of_order),
            _ => (&mut self.report.unreadable, &mut self.report.first_unreadable),
        }
    }

    fn make_bill(&mut self, ip: IpAddr) -> Billed {
        let parser = &self.parser;
        let request = Request { method: &parser.method, uri: &parser.uri, headers: &parser.request.values, ip };
        let bill = &mut self.bill;
        let rejection = self.engine.bill(request, Body::Whole(b""), bill).err();
        let (policy, client) = &self.parser.client;
        if !policy.is_empty()
            && let Some(charge) = bill.charges.iter_mut().find(|charge| charge.policy.name == *policy)
            && charge.client().contains('@')
            && !client.contains('@')
        {
            // The credential is not in weirgate's own log, but the name that it led to is.
            charge.log = charge.policy.log_name(client.as_bytes());
            charge.tier = charge.policy.tier_of_name(client.as_bytes(), None);
            self.named_in_log[charge.index] = true;
        }
        if let Some(rejection) = rejection {
            bill.charges.clear();
            bill.shadow_rejections.extend(rejection.policy.map(|(index, _)| index));
        }
        let rejections = u8::try_from(bill.shadow_rejections.len()).unwrap_or(u8::MAX);
        for &index in &bill.shadow_rejections[..rejections.into()] {
            let policy = &self.policies.all()[index];
            bill.charges.push(Charge {
                policy,
                index,
                log: policy.log_name(ip.to_string().as_bytes()),
                tier: 0,
                cost: 0,
                ip: None,
            });
        }
        Billed { ip, is_rejected: rejection.is_some(), rejections }
    }

    fn enqueue(&mut self, line: &LogEntry) {
        let ip = self.engine.identify(line.peer, false, &self.parser.request.values).ip;
        // A client's lines come in bursts, and where only the address is read they have the same bill.
        let only_address = self.parser.gave_only_an_address();
        let billed = self.billed.filter(|last| last.ip == ip && only_address).unwrap_or_else(|| self.make_bill(ip));
        self.billed = only_address.then_some(billed);

        let duration = line.duration.unwrap_or(0);
        let since_start = if self.counts_flights && !line.time_is_start { duration.min(MAX_DISORDER) } else { 0 };
        let response = &self.parser.response.values;
        let arrival = Arrival {
            time: line.time.saturating_sub(since_start),
            ip,
            duration: if line.time_is_start { duration } else { since_start }.try_into().unwrap_or(u32::MAX),
            // With these, the application's own answer is unknown, and a request without one counts.
            status: line.status.filter(|status| !matches!(status.as_u16(), 429 | 499)),
            bytes: line.bytes,
            is_rejected: billed.is_rejected,
            rejections: billed.rejections,
            response: (!response.is_empty()).then(|| Box::new(response.clone())),
        };
        self.queue.push(arrival, &self.bill.charges);
    }

    fn finish(mut self) -> Report {
        self.decide_before(Millis::MAX);
        let mut report = self.report;
        self.simulator.finish(self.policies, &mut report);
        if report.requests == 0 {
            return report;
        }
        let lacking = |needs: &[Need], skips: bool| {
            let mut warnings: Vec<String> = needs
                .iter()
                .filter(|need| !self.parser.has_seen(&need.0))
                .map(|need| needs::warning(need, skips))
                .collect();
            warnings.sort();
            warnings.dedup();
            warnings
        };
        for (index, (policy, found)) in self.policies.all().iter().zip(&mut report.policies).enumerate() {
            self.needs[index].retain(|need| need.1 != Purpose::Key || !self.named_in_log[index]);
            found.warnings = lacking(&self.needs[index], policy.key.on_missing == OnMissingKey::Skip);
            if policy.concurrent.is_some() && !policy.longest_wait().is_zero() {
                found.warnings.push("lets requests wait for one in flight to end; those count as refused here".into());
            }
        }
        let exempt = lacking(&needs::of_matchers(self.policies.exempt()), false);
        report.warnings.extend(exempt.iter().map(|warning| format!("`exempt` {warning}")));
        if self.parser.seen_host_names {
            report
                .warnings
                .push("the access log gives some clients by host name; each is shown as a network in fd00::/8".into());
        }
        report
    }
}
