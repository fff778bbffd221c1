//! Union, intersection and difference.

use smallvec::SmallVec;

use super::entries::Layout;
use super::range::store_result;
use crate::admin::args::{Args, at_least, integer, is, one_of};
use crate::admin::dispatch::Call;
use crate::admin::error::{Error, Result};
use crate::admin::resp::number;
use crate::zset::{Builder, Order, Score, ZSet};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Operation {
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
    weights: SmallVec<[f64; 4]>,
    aggregate: Aggregate,
    with_scores: bool,
    limit: usize,
}

/// A set and its weight.
type Source<'a> = (&'a ZSet, f64);

impl<'a> Request<'a> {
    /// Reads `numkeys key... [options]`.
    fn read(command: &str, args: Args<'a>, operation: Operation, output: Output) -> Result<Self> {
        let count = integer(args[0])?;
        if count < 1 {
            return Err(format!("ERR at least 1 input key is needed for '{command}' command").into());
        }
        let (keys, mut options) = args[1..].split_at_checked(count as usize).ok_or(Error::SYNTAX)?;
        let weights = smallvec::smallvec![1.0; keys.len()];
        let mut request = Self { keys, weights, aggregate: Aggregate::Sum, with_scores: false, limit: 0 };
        let combines_scores = operation != Operation::Difference && output != Output::Size;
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
    fn sources<'c>(&self, call: &'c mut Call, operation: Operation) -> Result<SmallVec<[Source<'c>; 4]>> {
        if call.db.holds_logs() {
            call.db.afford(self.keys.iter().map(|key| call.db.set(key).len()).sum())?;
        }
        let sets = self.keys.iter().map(|key| call.db.set(key));
        let mut sources: SmallVec<_> = sets.zip(self.weights.iter().copied()).collect();
        if operation != Operation::Difference {
            sources.sort_by_key(|(set, _): &Source| set.len());
        }
        Ok(sources)
    }

    fn compute(&self, call: &mut Call, operation: Operation) -> Result<ZSet> {
        let sources = self.sources(call, operation)?;
        Ok(match operation {
            Operation::Union => union(&sources, self.aggregate),
            Operation::Intersection => intersection(&sources, self.aggregate),
            Operation::Difference => difference(&sources),
        })
    }
}

fn union(sources: &[Source], aggregate: Aggregate) -> ZSet {
    let mut result = Builder::with_room_for(sources.last().map_or(0, |(largest, _)| largest.len()));
    for (set, weight) in sources {
        set.for_each(0..set.len(), |member, score| {
            let score = Score::or_zero(aggregate.weigh(score, *weight));
            result.merge(member, score, |total| aggregate.combine(total, score.get()));
        });
    }
    result.finish()
}

fn intersection(sources: &[Source], aggregate: Aggregate) -> ZSet {
    let ((smallest, weight), others) = (sources[0], &sources[1..]);
    let mut result = Builder::with_room_for(smallest.len());
    smallest.for_each(0..smallest.len(), |member, score| {
        let total = others.iter().try_fold(Score::or_zero(aggregate.weigh(score, weight)), |total, (set, weight)| {
            Some(aggregate.combine(total.get(), aggregate.weigh(set.score(member)?, *weight)))
        });
        if let Some(total) = total {
            result.insert(member, total);
        }
    });
    result.finish()
}

fn difference(sources: &[Source]) -> ZSet {
    let (first, others) = (sources[0].0, &sources[1..]);
    // Either look every member up in every other set, or take the others' members out of a copy: whichever is less.
    if others.iter().map(|(set, _)| set.len()).sum::<usize>() * 4 < first.len() * others.len() && !first.is_log() {
        let mut result = first.clone();
        others.iter().for_each(|(set, _)| set.for_each(0..set.len(), |member, _| _ = result.remove(member)));
        return result;
    }
    let mut result = Builder::with_room_for(first.len());
    first.for_each(0..first.len(), |member, score| {
        if others.iter().all(|(set, _)| set.score(member).is_none()) {
            result.insert(member, Score::or_zero(score));
        }
    });
    result.finish()
}

pub fn read(call: &mut Call, args: Args, operation: Operation) -> Result {
    let request = Request::read(call.command.name, args, operation, Output::Entries)?;
    let result = request.compute(call, operation)?;
    Layout::of(request.with_scores, call.reply).write(call.reply, &result, 0..result.len(), Order::Ascending);
    Ok(())
}

pub fn store(call: &mut Call, args: Args, operation: Operation) -> Result {
    let result = Request::read(call.command.name, &args[1..], operation, Output::Stored)?.compute(call, operation)?;
    store_result(call, args[0], result)
}

pub fn intersection_size(call: &mut Call, args: Args) -> Result {
    let request = Request::read(call.command.name, args, Operation::Intersection, Output::Size)?;
    let limit = if request.limit == 0 { usize::MAX } else { request.limit };
    let sources = request.sources(call, Operation::Intersection)?;
    let (smallest, mut found, mut seen) = (sources[0].0, 0, 0);
    while found < limit && seen < smallest.len() {
        let step = (limit - found).clamp(16, 4096);
        smallest.for_each(seen..seen + step, |member, _| {
            found += usize::from(found < limit && sources[1..].iter().all(|(set, _)| set.score(member).is_some()));
        });
        seen += step;
    }
    drop(sources);
    call.reply.count(found);
    Ok(())
}
