//! Taking the lowest or highest entries, at once or after a wait.

use std::ops::Range;
use std::time::Duration;

use super::entries::Layout;
use super::range::window;
use crate::admin::db::Db;
use crate::admin::protocol::{Args, Error, Reply, Result, at_least, is, number, one_of};
use crate::admin::state::Run::OnKeys;
use crate::admin::state::{Call, Command, Flags, Keys, Wait, row};
use crate::zset::Order::{self, Ascending, Descending};
use crate::zset::ZSet;

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    row("zpopmin", -2, Keys::One, Flags::WRITE,
        ["key [count]", "Takes the lowest members."],
        OnKeys(|call, args| pop(call, args, Ascending))),
    row("zpopmax", -2, Keys::One, Flags::WRITE,
        ["key [count]", "Takes the highest members."],
        OnKeys(|call, args| pop(call, args, Descending))),
    row("zmpop", -4, Keys::Counted(0), Flags::WRITE,
        ["numkeys key... (MIN | MAX) [COUNT count]", "Takes members from the first set that has any."],
        OnKeys(multi_pop)),
    row("bzpopmin", -3, Keys::AllButLast, Flags::BLOCK,
        ["key... timeout", "Takes the lowest member, waiting for one if need be."],
        OnKeys(|call, args| blocking_pop(call, args, Ascending))),
    row("bzpopmax", -3, Keys::AllButLast, Flags::BLOCK,
        ["key... timeout", "Takes the highest member, waiting for one if need be."],
        OnKeys(|call, args| blocking_pop(call, args, Descending))),
    row("bzmpop", -5, Keys::Counted(1), Flags::BLOCK,
        ["timeout numkeys key... (MIN | MAX) [COUNT count]", "As ZMPOP, waiting for a member if need be."],
        OnKeys(blocking_multi_pop)),
];

#[derive(Clone, Copy)]
struct Pop {
    order: Order,
    count: usize,
    shape: Shape,
}

#[derive(Clone, Copy)]
enum Shape {
    /// `ZPOPMIN`
    Entries(Layout),
    /// `BZPOPMIN`
    KeyMemberScore,
    /// `ZMPOP`
    KeyAndPairs,
}

impl Pop {
    /// Writes the reply first, so that entries which it cannot carry stay in the set.
    fn run(self, db: &mut Db, key: &[u8], reply: &mut Reply) -> Result {
        if db.holds_logs() {
            db.before_work(self.count.min(db.set(key).len()))?;
        }
        db.edit(key, |set, _| {
            let ranks = window(0..set.len(), 0, self.count, self.order);
            self.write(key, set, ranks.clone(), reply);
            reply.check_size(0).is_ok() && set.remove_ranks(ranks) > 0
        });
        Ok(())
    }

    fn write(self, key: &[u8], set: &ZSet, ranks: Range<usize>, reply: &mut Reply) {
        match self.shape {
            Shape::Entries(layout) => layout.write(reply, set, ranks, self.order),
            Shape::KeyMemberScore => {
                reply.array(3);
                reply.bulk(key);
                set.for_each(ranks, |member, score| Layout::Flat.entry(reply, member, score));
            }
            Shape::KeyAndPairs => {
                reply.array(2);
                reply.bulk(key);
                Layout::Pairs.write(reply, set, ranks, self.order);
            }
        }
    }

    /// Pops from the first of the keys that exists. With none, it waits if it is given a timeout and the call may.
    fn run_on_first(self, call: &mut Call, keys: Args, timeout: Option<Duration>) -> Result {
        match (keys.iter().find(|key| call.db.exists(key)), timeout, &mut call.wait) {
            (Some(key), _, _) => self.run(call.db, key, call.reply)?,
            (None, Some(timeout), Some(wait)) => {
                let serve = Box::new(move |db: &mut Db, key: &[u8], reply: &mut Reply| self.run(db, key, reply));
                **wait = Some(Wait { serve, keys: keys.iter().map(|key| (*key).into()).collect(), timeout });
            }
            (None, _, _) => call.reply.null_array(),
        }
        Ok(())
    }
}

fn pop(call: &mut Call, args: Args, order: Order) -> Result {
    let (count, layout) = match args[1..] {
        [] => (1, Layout::Flat),
        [count] => (at_least(0, count, "ERR value is out of range, must be positive")?, Layout::of(true, call.reply)),
        _ => return Err(Error::SYNTAX),
    };
    Pop { order, count, shape: Shape::Entries(layout) }.run(call.db, args[0], call.reply)
}

fn blocking_pop(call: &mut Call, args: Args, order: Order) -> Result {
    let (keys, last) = args.split_at(args.len() - 1);
    let timeout = timeout(call, last[0])?;
    Pop { order, count: 1, shape: Shape::KeyMemberScore }.run_on_first(call, keys, Some(timeout))
}

fn multi_pop(call: &mut Call, args: Args) -> Result {
    let (pop, keys) = read_multi_pop(args)?;
    pop.run_on_first(call, keys, None)
}

fn blocking_multi_pop(call: &mut Call, args: Args) -> Result {
    let (pop, keys) = read_multi_pop(&args[1..])?;
    let timeout = timeout(call, args[0])?;
    pop.run_on_first(call, keys, Some(timeout))
}

fn read_multi_pop(args: Args<'_>) -> Result<(Pop, Args<'_>)> {
    let key_count = at_least(1, args[0], "ERR numkeys should be greater than 0")?;
    let Some((keys, [end, options @ ..])) = args[1..].split_at_checked(key_count) else { return Err(Error::SYNTAX) };
    let order = one_of(end, &[("min", Ascending), ("max", Descending)]).ok_or(Error::SYNTAX)?;
    let (count, extra) = match options {
        [option, count, rest @ ..] if is(option, "count") => {
            (at_least(1, count, "ERR count should be greater than 0")?, rest)
        }
        rest => (1, rest),
    };
    if extra.is_empty() { Ok((Pop { order, count, shape: Shape::KeyAndPairs }, keys)) } else { Err(Error::SYNTAX) }
}

/// Seconds, rounded up to a millisecond. Zero is for ever.
fn timeout(call: &Call, seconds: &[u8]) -> Result<Duration> {
    // Redis reads a long double, so what is too large for a double is still a number.
    let seconds = number::double(seconds).or_else(|| number::bound(seconds).filter(|huge| huge.is_infinite()));
    let millis = (seconds.ok_or("ERR timeout is not a float or out of range")? * 1000.0).ceil();
    if millis < 0.0 {
        Err("ERR timeout is negative".into())
    } else if millis + call.db.now() as f64 >= i64::MAX as f64 {
        Err("ERR timeout is out of range".into())
    } else {
        Ok(if millis == 0.0 { Duration::MAX } else { Duration::from_millis(millis as u64) })
    }
}
