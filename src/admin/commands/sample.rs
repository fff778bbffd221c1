//! Parts of a set in no particular order: `ZRANDMEMBER` and `ZSCAN`.

use ahash::AHashSet;

use super::entries::Layout;
use crate::admin::protocol::args::within;
use crate::admin::protocol::{Args, Error, Glob, Reply, Result, integer, is, number};
use crate::admin::state::Run::OnKeys;
use crate::admin::state::{Call, Command, Flags, Keys, row};
use crate::zset::Order;

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    row("zrandmember", -2, Keys::One, Flags::READ,
        ["key [count [WITHSCORES]]", "Picks members at random."],
        OnKeys(random)),
    row("zscan", -3, Keys::One, Flags::READ,
        ["key cursor [MATCH pattern] [COUNT count]", "Lists a set, a step at a time."],
        OnKeys(scan)),
];

/// Redis sends a set of up to this size in one step, in order, and people have come to rely on it.
const SCANNED_AT_ONCE: usize = 128;

fn random(call: &mut Call, args: Args) -> Result {
    let key = args[0];
    let len = call.db.set(args[0]).len();
    let Some(count) = args.get(1) else {
        let rank = fastrand::usize(..len.max(1));
        call.db.set(key).for_each(rank..rank + 1, |member, _| call.reply.bulk(member));
        if len == 0 {
            call.reply.null();
        }
        return Ok(());
    };
    let count = within(-i64::MAX, i64::MAX, count)?;
    let layout = match args[2..] {
        [] => Layout::Members,
        [option] if !is(option, "withscores") => return Err(Error::SYNTAX),
        [_] if count.abs() > i64::MAX / 2 => return Err("ERR value is out of range".into()),
        [_] => Layout::of(true, call.reply),
        _ => return Err(Error::SYNTAX),
    };
    let may_repeat = count < 0 && len > 0;
    let count = if may_repeat { count.unsigned_abs() as usize } else { len.min(count.unsigned_abs() as usize) };
    call.reply.check_size(count.saturating_mul(b"$0\r\n\r\n".len()))?;
    call.db.before_work(count)?;
    let set = call.db.set(key);
    let reply = &mut *call.reply;
    if !may_repeat && count == len {
        layout.write(reply, set, 0..len, Order::Descending);
        return Ok(());
    }
    layout.begin(reply, count);
    let mut send = |rank: usize| {
        set.for_each(rank..rank + 1, |member, score| layout.entry(reply, member, score));
        reply.check_size(0)
    };
    if may_repeat {
        (0..count).try_for_each(|_| send(fastrand::usize(..len)))
    } else {
        distinct_ranks(len, count).into_iter().try_for_each(send)
    }
}

/// Floyd's sampling, then a shuffle.
fn distinct_ranks(len: usize, count: usize) -> Vec<usize> {
    let mut taken = AHashSet::with_capacity(count);
    let pick = |newest| {
        let rank = fastrand::usize(..=newest);
        let rank = if taken.contains(&rank) { newest } else { rank };
        taken.insert(rank);
        rank
    };
    let mut ranks: Vec<_> = (len - count..len).map(pick).collect();
    fastrand::shuffle(&mut ranks);
    ranks
}

/// The options of `SCAN` and `ZSCAN`.
pub struct ScanOptions<'a> {
    pub count: usize,
    pattern: Glob<'a>,
    wants_sorted_sets: bool,
}

impl<'a> ScanOptions<'a> {
    pub fn read(args: Args<'a>, may_have_type: bool) -> Result<Self> {
        let mut options = Self { count: 10, pattern: Glob::new(b"*"), wants_sorted_sets: true };
        for option in args.chunks(2) {
            match *option {
                [name, pattern] if is(name, "match") => options.pattern = Glob::new(pattern),
                [name, count] if is(name, "count") && integer(count)? > 0 => options.count = integer(count)? as usize,
                [name, kind] if may_have_type && is(name, "type") => options.wants_sorted_sets = is(kind, "zset"),
                [name, ..] if is(name, "novalues") => {
                    return Err("ERR NOVALUES option can only be used in HSCAN".into());
                }
                _ => return Err(Error::SYNTAX),
            }
        }
        Ok(options)
    }

    /// Those of the keys that are asked for.
    pub fn filter(&self, names: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>> {
        if self.wants_sorted_sets { self.pattern.filter(names) } else { Ok(Vec::new()) }
    }
}

/// Starts the reply to one step of a scan. An array of what was found must follow.
pub fn begin_step(reply: &mut Reply, next_cursor: u64) {
    reply.array(2);
    reply.bulk(next_cursor.to_string());
}

pub fn cursor(argument: &[u8]) -> Result<u64> {
    str::from_utf8(argument).ok().and_then(|text| text.parse().ok()).ok_or("ERR invalid cursor".into())
}

fn scan(call: &mut Call, args: Args) -> Result {
    let cursor = cursor(args[1])?;
    let len = call.db.set(args[0]).len();
    // Redis does not read the options for a key that does not exist.
    let options = ScanOptions::read(if len == 0 { &[] } else { &args[2..] }, false)?;
    let step = call.db.set(args[0]).scan_size(cursor, options.count.max(SCANNED_AT_ONCE));
    call.db.before_work(step.saturating_mul(1 + options.pattern.bytes().len() / 8))?;
    let set = call.db.set(args[0]);
    let mut items = Reply::new(call.reply.protocol);
    let mut length = 0;
    let mut matched = Ok(false);
    let visit = |member: &[u8], score| {
        if matched.is_ok() {
            matched = options.pattern.matches(member);
        }
        if matched == Ok(true) {
            items.bulk(member);
            number::with_text(score, |text| items.bulk(text));
            length += 2;
        }
    };
    let next = if len <= SCANNED_AT_ONCE {
        set.for_each(0..len, visit);
        0
    } else {
        set.scan(cursor, options.count, visit)
    };
    matched?;
    items.check_size(0)?;
    call.reply.check_size(items.bytes().len())?;
    begin_step(call.reply, next);
    call.reply.array(length);
    call.reply.append(&items);
    Ok(())
}
