//! Commands on a range by rank, score or member. Each resolves its range to ranks, then reads, counts or removes.

use std::ops::Range;

use super::entries::Layout;
use crate::admin::db::Value;
use crate::admin::protocol::{Args, Error, Result, integer, is, number, one_of};
use crate::admin::state::Run::OnKeys;
use crate::admin::state::{Call, Command, Flags, Keys, row};
use crate::zset::Order::{self, Ascending, Descending};
use crate::zset::{Builder, Score, ZSet};

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    row("zcount", 4, Keys::One, Flags::READ,
        ["key min max", "Counts the members in a range of scores."],
        OnKeys(|call, args| count(call, args, By::Score))),
    row("zlexcount", 4, Keys::One, Flags::READ,
        ["key min max", "Counts the members in a range of names."],
        OnKeys(|call, args| count(call, args, By::Lex))),
    row("zrange", -4, Keys::One, Flags::READ,
        ["key start stop [BYSCORE | BYLEX] [REV] [LIMIT offset count] [WITHSCORES]", "Lists a range."],
        OnKeys(|call, args| read(call, args, None))),
    row("zrangestore", -5, Keys::Two, Flags::GROW,
        ["destination source min max [BYSCORE | BYLEX] [REV] [LIMIT offset count]", "Stores a range under a key."],
        OnKeys(store)),
    row("zrevrange", -4, Keys::One, Flags::READ,
        ["key start stop [WITHSCORES]", "Lists a range of places, highest first."],
        OnKeys(|call, args| read(call, args, Some((By::Rank, Descending))))),
    row("zrangebyscore", -4, Keys::One, Flags::READ,
        ["key min max [WITHSCORES] [LIMIT offset count]", "Lists a range of scores."],
        OnKeys(|call, args| read(call, args, Some((By::Score, Ascending))))),
    row("zrevrangebyscore", -4, Keys::One, Flags::READ,
        ["key max min [WITHSCORES] [LIMIT offset count]", "Lists a range of scores, highest first."],
        OnKeys(|call, args| read(call, args, Some((By::Score, Descending))))),
    row("zrangebylex", -4, Keys::One, Flags::READ,
        ["key min max [LIMIT offset count]", "Lists a range of names."],
        OnKeys(|call, args| read(call, args, Some((By::Lex, Ascending))))),
    row("zrevrangebylex", -4, Keys::One, Flags::READ,
        ["key max min [LIMIT offset count]", "Lists a range of names, last first."],
        OnKeys(|call, args| read(call, args, Some((By::Lex, Descending))))),
    row("zremrangebyrank", 4, Keys::One, Flags::WRITE,
        ["key start stop", "Removes a range of places."],
        OnKeys(|call, args| remove(call, args, By::Rank))),
    row("zremrangebyscore", 4, Keys::One, Flags::WRITE,
        ["key min max", "Removes a range of scores."],
        OnKeys(|call, args| remove(call, args, By::Score))),
    row("zremrangebylex", 4, Keys::One, Flags::WRITE,
        ["key min max", "Removes a range of names."],
        OnKeys(|call, args| remove(call, args, By::Lex))),
];

#[derive(Clone, Copy, PartialEq, Eq)]
enum By {
    Rank,
    Score,
    Lex,
}

/// Which end of a range a bound is.
#[derive(Clone, Copy, PartialEq, Eq)]
enum End {
    Low,
    High,
}

impl By {
    /// The ascending ranks from `start` to `stop`, which are given in `order`.
    fn resolve(self, set: &ZSet, start: &[u8], stop: &[u8], order: Order) -> Result<Range<usize>> {
        let (low, high) = if order == Ascending { (start, stop) } else { (stop, start) };
        let ranks = match self {
            Self::Score => score_rank(set, low, End::Low)?..score_rank(set, high, End::High)?,
            Self::Lex => member_rank(set, low, End::Low)?..member_rank(set, high, End::High)?,
            Self::Rank => {
                let len = set.len() as i64;
                let absolute = |index: i64| if index < 0 { index + len } else { index };
                let start = absolute(integer(start)?).max(0);
                let stop = absolute(integer(stop)?);
                let count = stop.saturating_sub(start).saturating_add(1).max(0);
                window(0..set.len(), start as usize, count as usize, order)
            }
        };
        Ok(ranks.start..ranks.end.max(ranks.start))
    }
}

fn score_rank(set: &ZSet, bound: &[u8], end: End) -> Result<usize> {
    let exclusive = bound.starts_with(b"(");
    let bound = number::bound(&bound[usize::from(exclusive)..]).ok_or("ERR min or max is not a float")?;
    Ok(match exclusive == (end == End::Low) {
        true if bound == f64::INFINITY => set.len(),
        false if bound == f64::NEG_INFINITY => 0,
        true => set.count_scores(|score| score <= bound),
        false => set.count_scores(|score| score < bound),
    })
}

fn member_rank(set: &ZSet, bound: &[u8], end: End) -> Result<usize> {
    match (bound, end) {
        ([b'(', bound @ ..], End::Low) | ([b'[', bound @ ..], End::High) => Ok(set.count_members(|m| m <= bound)),
        ([b'(' | b'[', bound @ ..], _) => Ok(set.count_members(|member| member < bound)),
        ([b'-'] | [b'-', 0, ..], _) => Ok(0),
        ([b'+'] | [b'+', 0, ..], _) => Ok(set.len()),
        _ => Err("ERR min or max not valid string range item".into()),
    }
}

/// At most `count` of the ranks, after skipping some, both counted in `order`.
pub fn window(ranks: Range<usize>, skip: usize, count: usize, order: Order) -> Range<usize> {
    let skip = skip.min(ranks.len());
    let count = count.min(ranks.len() - skip);
    match order {
        Ascending => ranks.start + skip..ranks.start + skip + count,
        Descending => ranks.end - skip - count..ranks.end - skip,
    }
}

struct Selection {
    ranks: Range<usize>,
    order: Order,
    with_scores: bool,
}

/// Reads `start stop [options]`. `fixed` is given by commands such as `ZREVRANGEBYSCORE`, whose name says both.
fn select(set: &ZSet, args: Args, fixed: Option<(By, Order)>, may_have_scores: bool) -> Result<Selection> {
    let (mut by, mut order) = fixed.unzip();
    let mut with_scores = false;
    let mut offset = 0;
    let mut count = -1;
    let mut options = &args[2..];
    while let [option, rest @ ..] = options {
        options = rest;
        match rest {
            _ if may_have_scores && is(option, "withscores") => with_scores = true,
            [first, second, rest @ ..] if is(option, "limit") => {
                offset = integer(first)?;
                count = integer(second)?;
                options = rest;
            }
            _ if order.is_none() && is(option, "rev") => order = Some(Descending),
            _ if by.is_none() => {
                by = Some(one_of(option, &[("byscore", By::Score), ("bylex", By::Lex)]).ok_or(Error::SYNTAX)?);
            }
            _ => return Err(Error::SYNTAX),
        }
    }
    let by = by.unwrap_or(By::Rank);
    let order = order.unwrap_or(Ascending);
    if by == By::Rank && count != -1 {
        return Err("ERR syntax error, LIMIT is only supported in combination with either BYSCORE or BYLEX".into());
    }
    if by == By::Lex && with_scores {
        return Err("ERR syntax error, WITHSCORES not supported in combination with BYLEX".into());
    }
    let mut ranks = by.resolve(set, args[0], args[1], order)?;
    if by != By::Rank {
        // A negative offset skips everything, and a negative count takes everything.
        let or_all = |number: i64| number.try_into().unwrap_or(usize::MAX);
        ranks = window(ranks, or_all(offset), or_all(count), order);
    }
    Ok(Selection { ranks, order, with_scores })
}

fn read(call: &mut Call, args: Args, fixed: Option<(By, Order)>) -> Result {
    let Selection { ranks, order, with_scores } = select(call.db.set(args[0]), &args[1..], fixed, true)?;
    call.db.before_work(ranks.len())?;
    Layout::of(with_scores, call.reply).write(call.reply, call.db.set(args[0]), ranks, order);
    Ok(())
}

fn store(call: &mut Call, args: Args) -> Result {
    let ranks = select(call.db.set(args[1]), &args[2..], None, false)?.ranks;
    call.db.before_work(ranks.len())?;
    let mut selected = Builder::with_room_for(ranks.len());
    call.db.set(args[1]).for_each(ranks, |member, score| selected.insert(member, Score::or_zero(score)));
    store_result(call, args[0], selected.finish())
}

/// Replaces the destination, expiry and all, and replies with its size.
pub fn store_result(call: &mut Call, destination: &[u8], set: ZSet) -> Result {
    call.db.check_room_for(destination, set.heap_bytes())?;
    call.reply.count(set.len());
    call.db.overwrite(destination, Value { set, expires_at: None });
    Ok(())
}

fn count(call: &mut Call, args: Args, by: By) -> Result {
    call.reply.count(by.resolve(call.db.set(args[0]), args[1], args[2], Ascending)?.len());
    Ok(())
}

fn remove(call: &mut Call, args: Args, by: By) -> Result {
    let set = call.db.set(args[0]);
    let ranks = by.resolve(set, args[1], args[2], Ascending)?;
    call.reply.count(ranks.len());
    if !ranks.is_empty() {
        call.db.before_work(set.cost_to_remove(ranks.clone()))?;
        call.db.edit(args[0], |set, _| set.remove_ranks(ranks) > 0);
    }
    Ok(())
}
