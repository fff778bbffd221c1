//! How several operations become one call of the script.

use std::sync::{Arc, LazyLock};

use redis::{Cmd, Script, Value};

use super::names::{Names, StoreKey};
use super::op::{Op, doubles};
use crate::keyspace::Companion;
use crate::policy::{Calendar, Period, Span};
use crate::zset::Millis;

pub(super) static SOURCE: LazyLock<String> = LazyLock::new(|| {
    let included = concat!(
        include_str!("lua/window.lua"),
        include_str!("lua/log.lua"),
        include_str!("lua/rule.lua"),
        include_str!("lua/ops.lua")
    );
    include_str!("lua/call.lua").replace("-- include window.lua, log.lua, rule.lua, ops.lua", included)
});

/// What the logs of one call have in common.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Scope {
    /// Every key is declared, as any store accepts.
    Slot,
    /// A primary of a Cluster. Declared keys must share a slot, so the keys go as arguments.
    Primary,
}

impl Scope {
    /// The script's source and its hash.
    fn script(self) -> &'static (String, String) {
        fn with_first_line(line: &str) -> (String, String) {
            let source = SOURCE.replacen("#!lua", line, 1);
            let hash = Script::new(&source).get_hash().into();
            (source, hash)
        }
        static IN_SLOT: LazyLock<(String, String)> = LazyLock::new(|| with_first_line("#!lua"));
        static ACROSS_SLOTS: LazyLock<(String, String)> =
            LazyLock::new(|| with_first_line("#!lua flags=allow-cross-slot-keys"));
        match self {
            Self::Slot => &IN_SLOT,
            Self::Primary => &ACROSS_SLOTS,
        }
    }
}

/// A log's keys, in the order in which the script expects them.
const KEYS: [StoreKey; 5] = [
    StoreKey::Log,
    StoreKey::Companion(Companion::Ban),
    StoreKey::Companion(Companion::Override),
    StoreKey::Sums,
    StoreKey::Companion(Companion::Busy),
];

/// What every call tells the script.
#[derive(Clone)]
pub(super) struct Preamble {
    /// Replaces the store's time.
    pub now: Option<Millis>,
    /// What to add to the store's clock.
    pub clock_offset: i64,
    /// A call that the store gets to outside these times does nothing.
    pub valid: std::ops::RangeInclusive<Millis>,
    pub lease: Span,
    pub replica: u32,
    pub days: Arc<Days>,
}

/// The days around today, packed as `window.lua` reads them. The script has no time zones of its own.
#[derive(Default)]
pub(super) struct Days {
    packed: Vec<u8>,
    today: std::ops::Range<Millis>,
    made_for: Option<(jiff::tz::TimeZone, i64)>,
}

impl Days {
    const BEFORE: usize = 34;
    const AFTER: usize = 40;

    pub fn around(now: Millis, calendar: Calendar<'_>) -> Self {
        let day_at = |time| calendar.period_at(Period::Day, time);
        let first = (0..Self::BEFORE).fold(day_at(now).start, |start, _| day_at(start.saturating_sub(1)).start);
        let starts = std::iter::successors(Some(first), |start| Some(day_at(*start).end));
        let days = starts.take(Self::BEFORE + Self::AFTER).map(|start| {
            let begins = |period| u64::from(calendar.period_at(period, start).start == start);
            4 * start + begins(Period::Week) + 2 * begins(Period::Month)
        });
        Self {
            packed: doubles([calendar.day_number(first) as u64].into_iter().chain(days)).collect(),
            today: day_at(now),
            made_for: Some((calendar.time_zone.clone(), calendar.offset)),
        }
    }

    pub fn are_for(&self, now: Millis, calendar: Calendar<'_>) -> bool {
        let is_same = |(time_zone, offset): &(_, i64)| time_zone == calendar.time_zone && *offset == calendar.offset;
        self.today.contains(&now) && self.made_for.as_ref().is_some_and(is_same)
    }
}

/// Whether the operation has only done a step of its work, and must be sent again.
pub(super) fn is_unfinished(answer: &Value) -> bool {
    matches!(answer, Value::SimpleString(status) if status == "AGAIN")
}

/// Whether the operation did not run, because the node does not have its slot for certain.
pub(super) fn is_elsewhere(answer: &Value) -> bool {
    matches!(answer, Value::SimpleString(status) if status == "ELSEWHERE")
}

/// `with_source` also teaches the script to a server that lacks it.
pub(super) fn command(names: &Names, preamble: &Preamble, ops: &[&Op], scope: Scope, with_source: bool) -> Cmd {
    let is_plain = ops.iter().all(|op| op.is_plain);
    let keys = &KEYS[..KEYS.len() - usize::from(is_plain)];
    let logs = ops.iter().map(|op| op.logs.len()).sum::<usize>();
    let mut command = Cmd::with_capacity(6 + 5 * logs + 2 * ops.len(), 1024 + 256 * logs + 64 * ops.len());
    let (source, hash) = scope.script();
    match with_source {
        true => command.arg("EVAL").arg(source),
        false => command.arg("EVALSHA").arg(hash),
    };
    let add_keys = |command: &mut Cmd| {
        let mut name = Vec::with_capacity(128);
        for key in keys {
            for log in ops.iter().flat_map(|op| &op.logs) {
                name.clear();
                names.write(log, *key, &mut name);
                command.arg(&name[..]);
            }
        }
    };
    match (scope, ops.first()) {
        // With one declared key, a node that has lost its slots redirects the call.
        (Scope::Primary, Some(first)) => _ = command.arg(1).arg(&names.of_log(first.first_log())[..]),
        _ => add_keys(command.arg(logs * keys.len())),
    }
    let numbers = [
        preamble.now.unwrap_or(0) as f64,
        preamble.clock_offset as f64,
        *preamble.valid.start() as f64,
        *preamble.valid.end() as f64,
        preamble.lease.millis() as f64,
        preamble.replica.into(),
        logs as f64,
        ops.len() as f64,
        if scope == Scope::Primary { (logs * keys.len()) as f64 } else { 0.0 },
    ];
    command.arg(numbers.map(f64::to_le_bytes).as_flattened());
    command.arg(if is_plain { &[] } else { &preamble.days.packed[..] });
    for run in ops.chunk_by(|a, b| a.shape == b.shape) {
        command.arg(run[0].shape.as_bytes()).arg(run.len());
        run.iter().for_each(|op| _ = command.arg(&op.data[..]));
    }
    if scope == Scope::Primary {
        add_keys(&mut command);
    }
    command
}
