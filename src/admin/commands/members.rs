//! Commands on members that are named one by one.

use smallvec::SmallVec;

use crate::admin::args::{Args, is};
use crate::admin::dispatch::Call;
use crate::admin::error::{Error, Result};
use crate::admin::resp::number;
use crate::zset::{Order, Score};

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
        while let [word @ [b'A'..=b'z', ..], rest @ ..] = args {
            *match word {
                _ if is(word, "nx") => &mut self.only_new,
                _ if is(word, "xx") => &mut self.only_existing,
                _ if is(word, "gt") => &mut self.only_greater,
                _ if is(word, "lt") => &mut self.only_less,
                _ if is(word, "ch") => &mut self.count_changed,
                _ if is(word, "incr") => &mut self.increment,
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
    fn decide(self, old: Option<f64>, given: f64) -> Option<f64> {
        let Some(old) = old else { return (!self.only_existing).then_some(given) };
        let new = if self.increment { old + given } else { given };
        let refused = self.only_new || (self.only_greater && new <= old) || (self.only_less && new >= old);
        (!refused).then_some(new)
    }
}

pub fn add(call: &mut Call, args: Args, increment: bool) -> Result {
    let (key, mut options) = (args[0], AddOptions { increment, ..AddOptions::default() });
    let mut entries = SmallVec::<[(&[u8], f64); 2]>::new();
    for pair in options.read(&args[1..])?.chunks_exact(2) {
        entries.push((pair[1], number::double(pair[0]).ok_or("ERR value is not a valid float")?));
    }
    // An increment's result is not known yet.
    let unknown = [(entries[0].0, f64::NAN)];
    let expected = if options.increment { &unknown } else { &entries[..] };
    call.db.check_room_to_add(key, expected)?;
    if call.db.holds_logs() {
        call.db.afford(call.db.set(key).cost_to_insert(expected))?;
    }
    let (mut added, mut updated, mut last) = (0, 0, None);
    call.db.edit(key, |set, _| {
        for (member, given) in &entries {
            set.upsert(member, |old| {
                last = options.decide(old, *given);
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

pub fn remove(call: &mut Call, args: Args) -> Result {
    let (key, members) = (args[0], &args[1..]);
    if call.db.holds_logs() {
        let set = call.db.set(key);
        let cost = |member: &&[u8]| set.rank(member).map_or(0, |(rank, _)| set.cost_to_remove(rank..rank + 1));
        call.db.afford(members.iter().map(cost).sum())?;
    }
    let mut removed = 0;
    call.db.edit(key, |set, _| {
        removed = members.iter().filter(|member| set.remove(member)).count();
        removed > 0
    });
    call.reply.count(removed);
    Ok(())
}

pub fn card(call: &mut Call, args: Args) -> Result {
    call.reply.count(call.db.set(args[0]).len());
    Ok(())
}

pub fn score(call: &mut Call, args: Args) -> Result {
    call.reply.optional_double(call.db.set(args[0]).score(args[1]));
    Ok(())
}

pub fn scores(call: &mut Call, args: Args) -> Result {
    let set = call.db.set(args[0]);
    call.reply.array(args.len() - 1);
    args[1..].iter().for_each(|member| call.reply.optional_double(set.score(member)));
    Ok(())
}

pub fn rank(call: &mut Call, args: Args, order: Order) -> Result {
    let with_score = match args[2..] {
        [] => false,
        [option] if is(option, "withscore") => true,
        [_] => return Err(Error::SYNTAX),
        _ => return Err(Error::arity(call.command.name)),
    };
    let set = call.db.set(args[0]);
    let Some((rank, score)) = set.rank(args[1]) else {
        if with_score {
            call.reply.null_array()
        } else {
            call.reply.null()
        }
        return Ok(());
    };
    if with_score {
        call.reply.array(2);
    }
    call.reply.count(if order == Order::Ascending { rank } else { set.len() - 1 - rank });
    if with_score {
        call.reply.double(score);
    }
    Ok(())
}
