//! The operations of the script.

use std::sync::Arc;

use serde::Serialize;
use serde_json::json;
use smallvec::{SmallVec, smallvec};

use crate::keyspace::Companion;
use crate::limiter::{Correction, Intent};
use crate::policy::{Charge, Limit, Limits, Name, Policy, Retention, Span, Window, window_in_name};
use crate::zset::{Entry, EntryId, Millis, Weight};

/// Where an id's text goes on after the millisecond.
const ID_TAIL: usize = 13;
/// Entries that may yet be given back through another slot of a Cluster are not merged until they are this old.
const MERGE_AGE_ACROSS_SLOTS: Millis = 2000;

/// The set that says which logs operators have edited, and when.
const EDITS: &[u8] = b"edits";
const MOST_EDITS: u32 = 10_000;
const EDITS_LAST: Span = Span::from_secs(24 * 3600);
/// The set in which replicas agree on the time.
const CLOCK: &[u8] = b"clock";

#[derive(Clone)]
pub(super) struct Op {
    /// All in one slot.
    pub logs: SmallVec<[Name; 1]>,
    pub shape: Shape,
    pub data: SmallVec<[u8; 40]>,
    /// A plain decision needs neither the calendar nor the requests in flight, unless it turns out to meet an override.
    pub is_plain: bool,
    pub kind: Kind,
}

/// What many operations have in common, and a call parses once: the count and window of a plain decision or else zeros,
/// then the operation in JSON.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Shape(Arc<[u8]>);

/// What the batcher does about a correction, besides sending it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Other,
    /// Refusals on the log are checked again once it has run.
    GivesBack,
    /// If it fails, a resync from this time on makes up for it.
    Adds(Millis),
}

/// What an operator has changed.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Edit {
    /// Its expiry, or whether it exists.
    Key,
    /// Its ban or its override.
    Companion,
    Entries,
    /// Its entries, with a member that may weigh more than 1.
    Weights,
}

/// An entry to add.
#[derive(Clone, Copy)]
pub(super) struct Addition {
    pub entry: Entry,
    /// In a resync, this replica's weight on that day up to and including the entry. Otherwise 0.
    pub day_total: Weight,
}

/// How the script keeps a log.
#[derive(Clone, Copy)]
pub(super) struct Terms<'a> {
    pub policy: &'a Policy,
    pub retention: Retention,
}

impl<'a> Terms<'a> {
    pub fn of(policy: &'a Policy) -> Self {
        Self { policy, retention: policy.retention() }
    }

    fn for_log(self, log: &[u8]) -> Self {
        Self {
            retention: window_in_name(log).map_or(self.retention, |limits| limits.retention(self.retention)),
            ..self
        }
    }
}

/// Whether the store keeps the policy's requests in flight: to count them, or because a ban or a merge waits for them.
pub(super) fn holds_slot(policy: &Policy) -> bool {
    policy.concurrent.is_some()
        || policy.awaits_settlement
        || (policy.settles_later() && (policy.ban.is_some() || policy.retention().has_calendar()))
}

#[derive(Serialize)]
struct Rule {
    retention: Vec<i64>,
    limits: Vec<ScriptLimit>,
    #[serde(skip_serializing_if = "Option::is_none")]
    max_wait: Option<Millis>,
    #[serde(skip_serializing_if = "Option::is_none")]
    concurrent: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ban: Option<Millis>,
    /// For a take, whose lease outlasts its replica.
    #[serde(skip_serializing_if = "Option::is_none")]
    lease: Option<Millis>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    has_weights: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    settles_later: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    holds_slot: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    shadow: bool,
}

#[derive(Serialize)]
struct ScriptLimit {
    count: Weight,
    window: i64,
}

#[derive(Serialize)]
struct Decide {
    op: &'static str,
    rules: Vec<Rule>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    peek: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    merge_age: Option<Millis>,
}

/// As `window.lua` has it.
fn window_number(window: Window) -> i64 {
    match window {
        Window::Sliding(span) => span.millis() as i64,
        Window::Calendar(period) => -1 - period as i64,
    }
}

impl Rule {
    fn new(Terms { policy, retention }: Terms<'_>, limits: &[Limit]) -> Self {
        let limit = |limit: &Limit| ScriptLimit { count: limit.count(), window: window_number(limit.window()) };
        Self {
            retention: retention.windows().map(window_number).collect(),
            limits: limits.iter().map(limit).collect(),
            max_wait: Some(policy.longest_wait().millis()).filter(|wait| *wait > 0),
            concurrent: policy.concurrent.map(u32::from),
            ban: policy.ban.map(Span::millis),
            lease: policy.awaits_settlement.then(|| policy.lease.millis()),
            has_weights: policy.has_weights(),
            settles_later: policy.settles_later(),
            holds_slot: holds_slot(policy),
            shadow: policy.shadow,
        }
    }
}

impl Serialize for Terms<'_> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Rule::new(*self, &[]).serialize(serializer)
    }
}

/// The charge's count and window, if the script's shortcut covers all about it but its cost.
fn plain_limit(charge: &Charge<'_>) -> Option<[u64; 2]> {
    let policy = charge.policy;
    let &[limit] = charge.limits().as_slice() else { return None };
    let Window::Sliding(span) = limit.window() else { return None };
    let is_bare = policy.longest_wait().is_zero() && !holds_slot(policy) && policy.ban.is_none();
    let keeps_no_more = policy.retention() == Retention::default().with(limit.window());
    (is_bare && keeps_no_more && !policy.has_weights()).then_some([limit.count(), span.millis()])
}

impl Shape {
    fn new(plain: [u64; 2], op: &impl Serialize) -> Self {
        Self(doubles(plain).chain(serde_json::to_vec(op).unwrap_or_default()).collect())
    }

    /// `is_whole` says that these are all of the request's charges.
    pub fn of_decision(intent: Intent, charges: &[&Charge<'_>], is_whole: bool) -> Self {
        let plain = match charges {
            [only] if intent == Intent::Spend => plain_limit(only),
            _ => None,
        };
        let rule = |charge: &&Charge<'_>| Rule::new(Terms::of(charge.policy), charge.limits().as_slice());
        let op = Decide {
            op: "decide",
            rules: charges.iter().map(rule).collect(),
            peek: intent == Intent::Peek,
            merge_age: (!is_whole).then_some(MERGE_AGE_ACROSS_SLOTS),
        };
        Self::new(plain.unwrap_or_default(), &op)
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    fn is_plain(&self) -> bool {
        !self.0.starts_with(&0f64.to_le_bytes())
    }
}

pub(super) fn doubles(numbers: impl IntoIterator<Item = u64>) -> impl Iterator<Item = u8> {
    numbers.into_iter().flat_map(|number| (number as f64).to_le_bytes())
}

impl Op {
    fn on(log: &[u8], data: impl IntoIterator<Item = u8>, op: serde_json::Value) -> Self {
        Self {
            logs: smallvec![Name::from_slice(log)],
            shape: Shape::new([0; 2], &op),
            data: data.into_iter().collect(),
            is_plain: false,
            kind: Kind::Other,
        }
    }

    /// Decides a request, and records it under `id` with the store's millisecond in place of its own.
    pub fn decide(shape: Shape, charges: &[&Charge<'_>], id: EntryId) -> Self {
        let mut data = SmallVec::from_slice(&id.text()[ID_TAIL..]);
        if charges.iter().any(|charge| charge.cost != 1) {
            data.extend(doubles(charges.iter().map(|charge| charge.cost)));
        }
        Self {
            logs: charges.iter().map(|charge| Name::from_slice(&charge.log)).collect(),
            is_plain: shape.is_plain(),
            shape,
            data,
            kind: Kind::Other,
        }
    }

    /// Adds the entries that the log lacks, and makes it last as long as they count.
    pub fn add(log: &[u8], terms: Terms<'_>, additions: &[Addition]) -> Self {
        let data = additions.iter().flat_map(|Addition { entry, day_total }| {
            entry.id().text().into_iter().chain(doubles([entry.weight(), *day_total]))
        });
        let kind = additions.first().map_or(Kind::Other, |first| Kind::Adds(first.entry.id().millis()));
        Self { kind, ..Self::on(log, data, json!({ "op": "add", "terms": terms.for_log(log) })) }
    }

    /// Lowers the weight of `id` from `reserved` to `spent`, and may take it from the requests in flight.
    pub fn settle(
        log: &[u8],
        terms: Terms<'_>,
        id: EntryId,
        [reserved, spent]: [Weight; 2],
        releases_slot: bool,
    ) -> Self {
        let data = id.text().into_iter().chain(doubles([reserved, spent]));
        let op = json!({ "op": "settle", "terms": terms, "releases_slot": releases_slot });
        Self { kind: Kind::GivesBack, ..Self::on(log, data, op) }
    }

    /// Gives back `weight` or a step's worth of it, and answers how much is left to do. It must not be sent twice.
    pub fn refund(charge: &Charge<'_>, weight: Weight) -> Self {
        let terms = Rule::new(Terms::of(charge.policy), charge.limits().as_slice());
        Self::on(&charge.log, doubles([weight]), json!({ "op": "refund", "terms": terms }))
    }

    /// Starts a ban, unless the client's lasts longer.
    pub fn extend_ban(log: &[u8], length: Span) -> Self {
        Self::on(log, [], json!({ "op": "extend_ban", "length": length.millis() }))
    }

    /// Settles a take by its id, and answers 1 if it was still open. Sending it again changes nothing.
    pub fn correct(Correction { policy, log, id, reserved, cost }: Correction<'_>, excess_id: EntryId) -> Self {
        let ids = [id, excess_id].into_iter().flat_map(EntryId::text);
        let data = ids.chain(doubles([reserved, cost, policy.largest_count()]));
        let op = json!({ "op": "correct", "terms": Terms::of(policy) });
        Self { kind: Kind::GivesBack, ..Self::on(log, data, op) }
    }

    /// Removes what an unanswered [`Self::decide`] may have recorded between two times.
    pub fn undo(charge: &Charge<'_>, id: EntryId, from: Millis, to: Millis) -> Self {
        let op =
            json!({ "op": "undo", "terms": Terms::of(charge.policy), "cost": charge.cost, "from": from, "to": to });
        Self::on(&charge.log, id.text()[ID_TAIL..].iter().copied(), op)
    }

    /// Renews the leases of requests in flight.
    pub fn hold(log: &[u8], ids: impl IntoIterator<Item = EntryId>, even_if_gone: bool) -> Self {
        Self::on(log, ids.into_iter().flat_map(EntryId::text), json!({ "op": "hold", "even_if_gone": even_if_gone }))
    }

    /// Starts a ban or an override.
    pub fn set_companion(log: &[u8], companion: Companion, member: &[u8], length: Span) -> Self {
        let op = json!({ "op": "set_companion", "companion": companion.suffix(), "length": length.millis() });
        Self::on(log, member.iter().copied(), op)
    }

    /// Puts back a ban or an override, unless the store has one.
    pub fn restore_companion(log: &[u8], companion: Companion, member: &[u8], ends: Millis) -> Self {
        let op = json!({ "op": "restore_companion", "companion": companion.suffix(), "ends": ends });
        Self::on(log, member.iter().copied(), op)
    }

    /// `None` is the log itself. Answers how many of the keys there were.
    pub fn delete(log: &[u8], keys: &[Option<Companion>]) -> Self {
        let keys: Vec<_> = keys.iter().map(|key| key.map_or("log", Companion::suffix)).collect();
        Self::on(log, [], json!({ "op": "delete", "keys": keys }))
    }

    /// Brings a log's sums and expiry up to date with an edit.
    pub fn edited(log: &[u8], terms: Terms<'_>, edit: Edit) -> Self {
        Self::on(log, [], json!({ "op": "edited", "terms": terms, "edit": edit }))
    }

    /// Removes some of the entries that no longer count, and answers how many the log still has.
    pub fn trim(log: &[u8], terms: Terms<'_>) -> Self {
        Self::on(log, [], json!({ "op": "trim", "terms": terms.for_log(log) }))
    }

    /// Answers about how much the log has used, and never less.
    pub fn count(log: &[u8], terms: Terms<'_>) -> Self {
        Self::on(log, [], json!({ "op": "count", "terms": terms }))
    }

    /// Answers the time of the oldest entry, this replica's share of today, the end of a ban, and the end and text of an
    /// override.
    pub fn inspect(log: &[u8], terms: Terms<'_>) -> Self {
        Self::on(log, [], json!({ "op": "inspect", "terms": terms }))
    }

    /// Answers the time, `used` and `frees_at` for each limit in force, the requests in flight, and the ban and override.
    pub fn status(log: &[u8], policy: &Policy, limits: &Limits) -> Self {
        Self::on(log, [], json!({ "op": "status", "terms": Rule::new(Terms::of(policy), limits.as_slice()) }))
    }

    /// Answers the time.
    pub fn note_edit(log: &[u8]) -> Self {
        Self::on(
            EDITS,
            log.iter().copied(),
            json!({ "op": "note_edit", "most": MOST_EDITS, "lasts": EDITS_LAST.millis() }),
        )
    }

    /// Answers the time, and each log edited since then with the time of the edit.
    pub fn edits(since: Millis) -> Self {
        Self::on(EDITS, [], json!({ "op": "edits", "since": since }))
    }

    /// Notes a time at which the clock was `seen` to be right, and may set its offset. Answers the time, the offset, and
    /// the last such time of any replica.
    pub fn clock(seen: Millis, new_offset: Option<i64>) -> Self {
        let mut op = json!({ "op": "clock", "seen": seen });
        if let Some(offset) = new_offset {
            op["new_offset"] = offset.into();
        }
        Self::on(CLOCK, [], op)
    }

    pub fn first_log(&self) -> &[u8] {
        self.logs.first().map_or(&[], |log| log)
    }

    /// Roughly, in commands.
    pub fn work(&self) -> usize {
        4 * self.logs.len() + self.data.len() / (EntryId::TEXT_LEN / 2)
    }
}
