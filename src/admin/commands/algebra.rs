//! Union, intersection and difference.

use super::entries::Layout;
use super::range::store_result;
use crate::admin::protocol::{Args, Error, Result, at_least, integer, is, number, one_of};
use crate::admin::state::Run::OnKeys;
use crate::admin::state::{Call, Command, Flags, Keys, row};
use crate::zset::{Builder, Order, Score, ZSet};
use Operation::{Difference, Intersection, Union};

const COMBINE: &str = "numkeys key... [WEIGHTS weight...] [AGGREGATE (SUM | MIN | MAX | COUNT)] [WITHSCORES]";
const COMBINE_INTO: &str = "destination numkeys key... [WEIGHTS weight...] [AGGREGATE (SUM | MIN | MAX | COUNT)]";

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    row("zunion", -3, Keys::Counted(0), Flags::READ,
        [COMBINE, "Lists the members of any of the sets."],
        OnKeys(|call, args| read(call, args, Union))),
    row("zinter", -3, Keys::Counted(0), Flags::READ,
        [COMBINE, "Lists the members of all of the sets."],
        OnKeys(|call, args| read(call, args, Intersection))),
    row("zdiff", -3, Keys::Counted(0), Flags::READ,
        ["numkeys key... [WITHSCORES]", "Lists the members of the first set alone."],
        OnKeys(|call, args| read(call, args, Difference))),
    row("zunionstore", -4, Keys::OneThenCounted, Flags::GROW,
        [COMBINE_INTO, "Stores a union."],
        OnKeys(|call, args| store(call, args, Union))),
    row("zinterstore", -4, Keys::OneThenCounted, Flags::GROW,
        [COMBINE_INTO, "Stores an intersection."],
        OnKeys(|call, args| store(call, args, Intersection))),
    row("zdiffstore", -4, Keys::OneThenCounted, Flags::GROW,
        ["destination numkeys key...", "Stores a difference."],
        OnKeys(|call, args| store(call, args, Difference))),
    row("zintercard", -3, Keys::Counted(0), Flags::READ,
        ["numkeys key... [LIMIT limit]", "Counts an intersection."],
        OnKeys(intersection_size)),
];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Operation {
    Union,
    Intersection,
    Difference,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Output {
    Entries,
    Stored,
    Size,
}

#[derive(Clone, Copy)]
enum Aggregate {
    Sum,
    Min,
    Max,
    Count,
}

impl Aggregate {
    const NAMES: [(&str, Self); 4] =
        [("sum", Self::Sum), ("min", Self::Min), ("max", Self::Max), ("count", Self::Count)];

    fn weigh(self, score: f64, weight: f64) -> f64 {
        if matches!(self, Self::Count) { weight } else { score * weight }
    }

    fn combine(self, total: f64, next: f64) -> Score {
        Score::or_zero(match self {
            Self::Sum | Self::Count => total + next,
            Self::Min => total.min(next),
            Self::Max => total.max(next),
        })
    }
}

struct Request<'a> {
    keys: Args<'a>,
    weights: Vec<f64>,
    aggregate: Aggregate,
    with_scores: bool,
    limit: usize,
}

struct Source<'a> {
    set: &'a ZSet,
    weight: f64,
}

impl<'a> Request<'a> {
    /// Reads `numkeys key... [options]`.
    fn read(command: &str, args: Args<'a>, operation: Operation, output: Output) -> Result<Self> {
        let count = integer(args[0])?;
        if count < 1 {
            return Err(format!("ERR at least 1 input key is needed for '{command}' command").into());
        }
        let (keys, mut options) = args[1..].split_at_checked(count as usize).ok_or(Error::SYNTAX)?;
        let weights = vec![1.0; keys.len()];
        let mut request = Self { keys, weights, aggregate: Aggregate::Sum, with_scores: false, limit: 0 };
        let combines_scores = operation != Difference && output != Output::Size;
        while let [option, rest @ ..] = options {
            options = match rest {
                _ if combines_scores && rest.len() >= keys.len() && is(option, "weights") => {
                    for (weight, text) in request.weights.iter_mut().zip(rest) {
                        *weight = number::double(text).ok_or("ERR weight value is not a float")?;
                    }
                    &rest[keys.len()..]
                }
                [name, rest @ ..] if combines_scores && is(option, "aggregate") => {
                    request.aggregate = one_of(name, &Aggregate::NAMES).ok_or(Error::SYNTAX)?;
                    rest
                }
                _ if output == Output::Entries && is(option, "withscores") => {
                    request.with_scores = true;
                    rest
                }
                [limit, rest @ ..] if output == Output::Size && is(option, "limit") => {
                    request.limit = at_least(0, limit, "ERR LIMIT can't be negative")?;
                    rest
                }
                _ => return Err(Error::SYNTAX),
            };
        }
        Ok(request)
    }

    /// Smallest first, but for a difference. Redis adds scores in that order too, which decides the last digit.
    fn sources<'c>(&self, call: &'c mut Call, operation: Operation) -> Result<Vec<Source<'c>>> {
        if call.db.holds_logs() {
            call.db.before_work(self.keys.iter().map(|key| call.db.set(key).len()).sum())?;
        }
        let source = |(key, &weight): (&&[u8], _)| Source { set: call.db.set(key), weight };
        let mut sources: Vec<_> = self.keys.iter().zip(&self.weights).map(source).collect();
        if operation != Difference {
            sources.sort_by_key(|source| source.set.len());
        }
        Ok(sources)
    }

    fn compute(&self, call: &mut Call, operation: Operation) -> Result<ZSet> {
        let sources = self.sources(call, operation)?;
        Ok(match operation {
            Union => union(&sources, self.aggregate),
            Intersection => intersection(&sources, self.aggregate),
            Difference => difference(&sources),
        })
    }
}

fn union(sources: &[Source], aggregate: Aggregate) -> ZSet {
    let mut result = Builder::with_room_for(sources.last().map_or(0, |largest| largest.set.len()));
    for Source { set, weight } in sources {
        set.for_each(0..set.len(), |member, score| {
            let score = Score::or_zero(aggregate.weigh(score, *weight));
            result.merge(member, score, |total| aggregate.combine(total, score.get()));
        });
    }
    result.finish()
}

fn intersection(sources: &[Source], aggregate: Aggregate) -> ZSet {
    let Source { set: smallest, weight } = sources[0];
    let mut result = Builder::with_room_for(smallest.len());
    smallest.for_each(0..smallest.len(), |member, score| {
        let total = sources[1..].iter().try_fold(Score::or_zero(aggregate.weigh(score, weight)), |total, other| {
            Some(aggregate.combine(total.get(), aggregate.weigh(other.set.score(member)?, other.weight)))
        });
        if let Some(total) = total {
            result.insert(member, total);
        }
    });
    result.finish()
}

fn difference(sources: &[Source]) -> ZSet {
    let first = sources[0].set;
    let others = &sources[1..];
    // Either look every member up in every other set, or take the others' members out of a copy: whichever is less.
    if others.iter().map(|other| other.set.len()).sum::<usize>() * 4 < first.len() * others.len() && !first.is_log() {
        let mut result = first.clone();
        others.iter().for_each(|Source { set, .. }| set.for_each(0..set.len(), |member, _| _ = result.remove(member)));
        return result;
    }
    let mut result = Builder::with_room_for(first.len());
    first.for_each(0..first.len(), |member, score| {
        if others.iter().all(|other| other.set.score(member).is_none()) {
            result.insert(member, Score::or_zero(score));
        }
    });
    result.finish()
}

fn read(call: &mut Call, args: Args, operation: Operation) -> Result {
    let request = Request::read(call.command.name, args, operation, Output::Entries)?;
    let result = request.compute(call, operation)?;
    Layout::of(request.with_scores, call.reply).write(call.reply, &result, 0..result.len(), Order::Ascending);
    Ok(())
}

fn store(call: &mut Call, args: Args, operation: Operation) -> Result {
    let result = Request::read(call.command.name, &args[1..], operation, Output::Stored)?.compute(call, operation)?;
    store_result(call, args[0], result)
}

fn intersection_size(call: &mut Call, args: Args) -> Result {
    let request = Request::read(call.command.name, args, Intersection, Output::Size)?;
    let limit = if request.limit == 0 { usize::MAX } else { request.limit };
    let sources = request.sources(call, Intersection)?;
    let smallest = sources[0].set;
    let mut found = 0;
    let mut seen = 0;
    while found < limit && seen < smallest.len() {
        let step = (limit - found).clamp(16, 4096);
        smallest.for_each(seen..seen + step, |member, _| {
            found += usize::from(found < limit && sources[1..].iter().all(|other| other.set.score(member).is_some()));
        });
        seen += step;
    }
    call.reply.count(found);
    Ok(())
}
