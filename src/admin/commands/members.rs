//! Commands on members that are named one by one.

use smallvec::SmallVec;

use crate::admin::protocol::{Args, Error, Reply, Result, is, number};
use crate::admin::state::Run::OnKeys;
use crate::admin::state::{Call, Command, Flags, Keys, row};
use crate::zset::Order::{self, Ascending, Descending};
use crate::zset::Score;

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    row("zadd", -4, Keys::One, Flags::GROW,
        ["key [NX | XX] [GT | LT] [CH] [INCR] (score member)...", "Adds members, or changes their scores."],
        OnKeys(|call, args| add(call, args, false))),
    row("zincrby", 4, Keys::One, Flags::GROW,
        ["key increment member", "Adds to a member's score."],
        OnKeys(|call, args| add(call, args, true))),
    row("zrem", -3, Keys::One, Flags::WRITE, ["key member...", "Removes members."], OnKeys(remove)),
    row("zcard", 2, Keys::One, Flags::READ, ["key", "Counts the members."], OnKeys(card)),
    row("zscore", 3, Keys::One, Flags::READ, ["key member", "Gives a member's score."], OnKeys(score)),
    row("zmscore", -3, Keys::One, Flags::READ, ["key member...", "Gives several scores."], OnKeys(scores)),
    row("zrank", -3, Keys::One, Flags::READ,
        ["key member [WITHSCORE]", "Gives a member's place, from the lowest score."],
        OnKeys(|call, args| rank(call, args, Ascending))),
    row("zrevrank", -3, Keys::One, Flags::READ,
        ["key member [WITHSCORE]", "Gives a member's place, from the highest score."],
        OnKeys(|call, args| rank(call, args, Descending))),
];

#[derive(Clone, Copy, Default)]
struct AddOptions {
    only_new: bool,
    only_existing: bool,
    only_greater: bool,
    only_less: bool,
    count_changed: bool,
    increment: bool,
}

impl AddOptions {
    /// Reads the leading options, and gives the pairs of score and member after them.
    fn read<'a>(&mut self, mut args: Args<'a>) -> Result<Args<'a>> {
        while let [option @ [b'A'..=b'z', ..], rest @ ..] = args {
            *match option {
                _ if is(option, "nx") => &mut self.only_new,
                _ if is(option, "xx") => &mut self.only_existing,
                _ if is(option, "gt") => &mut self.only_greater,
                _ if is(option, "lt") => &mut self.only_less,
                _ if is(option, "ch") => &mut self.count_changed,
                _ if is(option, "incr") => &mut self.increment,
                _ => break,
            } = true;
            args = rest;
        }
        if args.is_empty() || args.len() % 2 == 1 {
            Err(Error::SYNTAX)
        } else if self.only_new && self.only_existing {
            Err("ERR XX and NX options at the same time are not compatible".into())
        } else if u8::from(self.only_new) + u8::from(self.only_greater) + u8::from(self.only_less) > 1 {
            Err("ERR GT, LT, and/or NX options at the same time are not compatible".into())
        } else if self.increment && args.len() > 2 {
            Err("ERR INCR option supports a single increment-element pair".into())
        } else {
            Ok(args)
        }
    }

    /// The member's new score, if the options allow one. It is NaN if infinities cancel.
    fn new_score(self, old: Option<f64>, given: f64) -> Option<f64> {
        let Some(old) = old else { return (!self.only_existing).then_some(given) };
        let new = if self.increment { old + given } else { given };
        let refused = self.only_new || (self.only_greater && new <= old) || (self.only_less && new >= old);
        (!refused).then_some(new)
    }
}

fn add(call: &mut Call, args: Args, increment: bool) -> Result {
    let key = args[0];
    let mut options = AddOptions { increment, ..AddOptions::default() };
    let mut entries = SmallVec::<[(&[u8], f64); 2]>::new();
    for pair in options.read(&args[1..])?.chunks_exact(2) {
        entries.push((pair[1], number::double(pair[0]).ok_or("ERR value is not a valid float")?));
    }
    // An increment's result is not known yet.
    let unknown = [(entries[0].0, f64::NAN)];
    let expected = if options.increment { &unknown } else { &entries[..] };
    call.db.check_room_to_add(key, expected)?;
    if call.db.holds_logs() {
        call.db.before_work(call.db.set(key).cost_to_insert(expected))?;
    }
    let mut added = 0;
    let mut updated = 0;
    let mut last = None;
    call.db.edit(key, |set, _| {
        for (member, given) in &entries {
            set.upsert(member, |old| {
                last = options.new_score(old, *given);
                let new = Score::new(last?).filter(|new| old != Some(new.get()))?;
                *(if old.is_some() { &mut updated } else { &mut added }) += 1;
                Some(new)
            });
        }
        added + updated > 0
    });
    match last {
        Some(score) if score.is_nan() => return Err("ERR resulting score is not a number (NaN)".into()),
        score if options.increment => call.reply.optional_double(score),
        _ => call.reply.count(if options.count_changed { added + updated } else { added }),
    }
    Ok(())
}

fn remove(call: &mut Call, args: Args) -> Result {
    let key = args[0];
    let members = &args[1..];
    if call.db.holds_logs() {
        let set = call.db.set(key);
        let cost = |member: &&[u8]| set.rank(member).map_or(0, |(rank, _)| set.cost_to_remove(rank..rank + 1));
        call.db.before_work(members.iter().map(cost).sum())?;
    }
    let mut removed = 0;
    call.db.edit(key, |set, _| {
        removed = members.iter().filter(|member| set.remove(member)).count();
        removed > 0
    });
    call.reply.count(removed);
    Ok(())
}

fn card(call: &mut Call, args: Args) -> Result {
    call.reply.count(call.db.set(args[0]).len());
    Ok(())
}

fn score(call: &mut Call, args: Args) -> Result {
    call.reply.optional_double(call.db.set(args[0]).score(args[1]));
    Ok(())
}

fn scores(call: &mut Call, args: Args) -> Result {
    let set = call.db.set(args[0]);
    call.reply.array(args.len() - 1);
    args[1..].iter().for_each(|member| call.reply.optional_double(set.score(member)));
    Ok(())
}

fn rank(call: &mut Call, args: Args, order: Order) -> Result {
    let with_score = match args[2..] {
        [] => false,
        [option] if is(option, "withscore") => true,
        [_] => return Err(Error::SYNTAX),
        _ => return Err(Error::arity(call.command.name)),
    };
    let set = call.db.set(args[0]);
    let Some((rank, score)) = set.rank(args[1]) else {
        let null = if with_score { Reply::null_array } else { Reply::null };
        null(call.reply);
        return Ok(());
    };
    if with_score {
        call.reply.array(2);
    }
    call.reply.count(if order == Ascending { rank } else { set.len() - 1 - rank });
    if with_score {
        call.reply.double(score);
    }
    Ok(())
}
