//! The operations of the script, and how several of them become one call.

use std::sync::LazyLock;

use redis::{Cmd, Script};
use serde_json::json;
use smallvec::{SmallVec, smallvec};

use super::names::Names;
use crate::keyspace::Companion;
use crate::policy::{Charge, Limit, Limits, Name, Span};
use crate::zset::{EntryId, Millis};

static SOURCE: LazyLock<String> = LazyLock::new(|| {
    include_str!("call.lua")
        .replace("-- include rule.lua, ops.lua", concat!(include_str!("rule.lua"), include_str!("ops.lua")))
});
static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(&SOURCE));

/// A log's keys, in the order in which the script expects them.
const KEYS: [Option<Companion>; 4] = [None, Some(Companion::Ban), Some(Companion::Override), Some(Companion::Busy)];
/// Where an id's text goes on after the millisecond.
const TAIL: usize = 13;

/// The set that says which logs operators have edited, and when.
const EDITS: &[u8] = b"edits";
const MOST_EDITS: u32 = 10_000;
const EDITS_LAST: Span = Span::from_secs(24 * 3600);

#[derive(Clone)]
pub(super) struct Op {
    /// All in one slot.
    logs: SmallVec<[Name; 1]>,
    /// A [`plain_part`], then in JSON the name, the number of logs, and the arguments. Equal ones are parsed once.
    shape: Vec<u8>,
    text: SmallVec<[u8; 40]>,
    /// Whether refusals on the log are to be checked again once it has run.
    pub lifts: bool,
}

fn numbers_of(limits: &Limits) -> impl Iterator<Item = u64> {
    limits.as_slice().iter().flat_map(|limit| [limit.count().into(), limit.window().millis()])
}

/// The charge's limit, if it has one and the script's shortcut covers all else about it.
fn plain_limit(charge: &Charge<'_>) -> Option<Limit> {
    let (policy, &[limit]) = (charge.policy, charge.limits().as_slice()) else { return None };
    let is_bare = policy.patience().is_zero() && policy.concurrent.is_none() && policy.ban.is_none();
    (is_bare && limit.window() == policy.retention() && charge.cost == 1).then_some(limit)
}

/// The start of a shape, from which the script takes its shortcut without parsing the rest.
fn plain_part(limit: Option<Limit>) -> Vec<u8> {
    let mut shape = Vec::with_capacity(128);
    let numbers = limit.map_or([0.0; 2], |limit| [limit.count().into(), limit.window().millis() as f64]);
    shape.extend_from_slice(numbers.map(f64::to_le_bytes).as_flattened());
    shape
}

fn offset_of(companion: Option<Companion>) -> Option<usize> {
    KEYS.iter().position(|key| *key == companion)
}

fn texts_of(ids: impl IntoIterator<Item = EntryId>) -> Vec<u8> {
    ids.into_iter().flat_map(EntryId::text).collect()
}

impl Op {
    fn on(log: &[u8], text: &[u8], shape: serde_json::Value) -> Self {
        Self {
            logs: smallvec![Name::from_slice(log)],
            shape: [plain_part(None), shape.to_string().into_bytes()].concat(),
            text: text.into(),
            lifts: false,
        }
    }

    pub fn lifting(self) -> Self {
        Self { lifts: true, ..self }
    }

    /// Decides a request, and records it under `id` with the store's millisecond in place of its own.
    pub fn decide<'a>(charges: impl ExactSizeIterator<Item = &'a Charge<'a>> + Clone, id: EntryId) -> Self {
        fn number(shape: &mut Vec<u8>, number: u64) {
            shape.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
            shape.push(b',');
        }
        fn close(shape: &mut Vec<u8>, ending: &[u8]) {
            shape.pop_if(|last| *last == b',');
            shape.extend_from_slice(ending);
        }
        let plain = charges.clone().next().filter(|_| charges.len() == 1).and_then(plain_limit);
        let (mut logs, mut shape) = (SmallVec::new(), plain_part(plain));
        shape.extend_from_slice(b"[\"decide\",");
        number(&mut shape, charges.len() as u64);
        shape.push(b'[');
        for charge in charges {
            let policy = charge.policy;
            logs.push(Name::from_slice(&charge.log));
            shape.push(b'[');
            number(&mut shape, charge.cost.into());
            number(&mut shape, policy.retention().millis());
            number(&mut shape, policy.patience().millis());
            number(&mut shape, policy.concurrent.map_or(0, |most| most.get().into()));
            number(&mut shape, policy.ban.map_or(0, Span::millis));
            for flag in [policy.settles_later(), policy.tracks_flight(), policy.shadow] {
                shape.extend_from_slice(if flag { b"true," } else { b"false," });
            }
            shape.push(b'[');
            numbers_of(charge.limits()).for_each(|each| number(&mut shape, each));
            close(&mut shape, b"]],");
        }
        close(&mut shape, b"]]");
        Self { logs, shape, text: SmallVec::from_slice(&id.text()[TAIL..]), lifts: false }
    }

    /// Adds entries, and makes the log last at least `retention` beyond its newest.
    pub fn add(log: &[u8], ids: impl IntoIterator<Item = EntryId>, retention: Span) -> Self {
        Self::on(log, &texts_of(ids), json!(["add", 1, retention.millis()]))
    }

    /// Removes the entries that are these steps after `id`, and `id` from the requests in flight if it `lands`.
    pub fn remove(log: &[u8], id: EntryId, steps: std::ops::Range<u32>, retention: Span, lands: bool) -> Self {
        Self::on(log, &id.text(), json!(["remove", 1, steps.start, steps.len(), retention.millis(), lands]))
    }

    /// Removes what an unanswered [`Self::decide`] may have recorded between two times.
    pub fn undo(log: &[u8], id: EntryId, count: u32, from: Millis, to: Millis) -> Self {
        Self::on(log, &id.text()[TAIL..], json!(["undo", 1, count, from, to]))
    }

    /// Renews the leases of requests in flight.
    pub fn hold(log: &[u8], ids: impl IntoIterator<Item = EntryId>, even_if_gone: bool) -> Self {
        Self::on(log, &texts_of(ids), json!(["hold", 1, even_if_gone]))
    }

    /// Starts a ban or an override, and makes the log last at least `window` beyond its newest entry.
    pub fn mark(log: &[u8], companion: Companion, member: &[u8], length: Span, window: Span) -> Self {
        Self::on(log, member, json!(["mark", 1, offset_of(Some(companion)), length.millis(), window.millis()]))
    }

    /// Puts back a ban or an override, unless the store has one.
    pub fn restore(log: &[u8], companion: Companion, member: &[u8], until: Millis) -> Self {
        Self::on(log, member, json!(["restore", 1, offset_of(Some(companion)), until]))
    }

    /// Answers how many of the keys there were.
    pub fn delete(log: &[u8], keys: &[Option<Companion>]) -> Self {
        Self::on(log, b"", json!(["delete", 1, keys.iter().map(|key| offset_of(*key)).collect::<Vec<_>>()]))
    }

    pub fn count(log: &[u8], window: Span) -> Self {
        Self::on(log, b"", json!(["count", 1, window.millis()]))
    }

    /// Answers the time of the oldest entry, the end of a ban, and the end and text of an override.
    pub fn inspect(log: &[u8]) -> Self {
        Self::on(log, b"", json!(["inspect", 1]))
    }

    /// Answers the time, `used` and `frees_at` for each limit in force, the requests in flight, and the ban and override.
    pub fn status(log: &[u8], limits: &Limits) -> Self {
        Self::on(log, b"", json!(["status", 1, numbers_of(limits).collect::<Vec<_>>()]))
    }

    /// Answers the time.
    pub fn note_edit(log: &[u8]) -> Self {
        Self::on(EDITS, log, json!(["note_edit", 1, MOST_EDITS, EDITS_LAST.millis()]))
    }

    /// Answers the time, and each log edited since then with the time of the edit.
    pub fn edits(since: Millis) -> Self {
        Self::on(EDITS, b"", json!(["edits", 1, since]))
    }

    pub fn first_log(&self) -> &[u8] {
        self.logs.first().map_or(&[], |log| log)
    }

    /// Roughly, in commands.
    pub fn weight(&self) -> usize {
        4 * self.logs.len() + self.text.len() / EntryId::TEXT_LEN
    }
}

/// What every call tells the script.
#[derive(Clone, Copy)]
pub(super) struct Preamble {
    /// Replaces the store's time.
    pub now: Option<Millis>,
    /// A call that the store gets to after this time does nothing.
    pub deadline: Millis,
    pub lease: Span,
}

/// `with_source` also teaches the script to a server that lacks it.
pub(super) fn command(names: &Names, preamble: Preamble, ops: &[&Op], with_source: bool) -> Cmd {
    let keys = ops.iter().map(|op| op.logs.len() * KEYS.len()).sum::<usize>();
    let mut command = Cmd::with_capacity(6 + keys + 2 * ops.len(), 128 + 48 * keys + 128 * ops.len());
    match with_source {
        true => command.arg("EVAL").arg(&*SOURCE),
        false => command.arg("EVALSHA").arg(SCRIPT.get_hash()),
    };
    command.arg(keys);
    let mut name = Vec::with_capacity(128);
    for log in ops.iter().flat_map(|op| &op.logs) {
        for companion in KEYS {
            name.clear();
            names.write(log, companion, &mut name);
            command.arg(&name[..]);
        }
    }
    match preamble.now {
        Some(now) => command.arg(now),
        None => command.arg(""),
    };
    command.arg(preamble.deadline).arg(preamble.lease.millis());
    let mut last: &[u8] = &[];
    for op in ops {
        command.arg(if op.shape == last { &[] } else { &op.shape[..] }).arg(&op.text[..]);
        last = &op.shape;
    }
    command
}
