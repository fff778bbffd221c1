//! Asks the store about a request, and turns its answers into a verdict.
//!
//! A request has one part for each slot that its logs are in: one in all, except on a Cluster. Each part reserves on
//! its own, and all are given back unless all admit.

use std::sync::Arc;

use redis::Value;
use smallvec::{SmallVec, smallvec};
use tokio::sync::oneshot;

use super::Shared;
use super::batcher::{Answer, Batcher, Unanswered};
use super::op::{Addition, Op, Terms, holds_slot};
use crate::limiter::ids::id_for;
use crate::limiter::local::BanAndOverride;
use crate::limiter::{BUSY_RETRY, Cause, Decision, Intent, Objection, PolicyResult, Usage, Verdict};
use crate::policy::{Charge, Name, Policy, Span};
use crate::zset::{Entry, EntryId, Millis, Weight};

pub(super) type Companions = SmallVec<[BanAndOverride; 2]>;

struct Part {
    /// Places among the request's charges.
    places: SmallVec<[usize; 2]>,
    receiver: oneshot::Receiver<Answer>,
    answer: Option<Answer>,
}

/// A request that the store has been asked about. Dropping it gives back whatever the store reserves for it.
pub(super) struct PendingDecision<'a> {
    shared: &'a Arc<Shared>,
    charges: &'a [Charge<'a>],
    intent: Intent,
    id: EntryId,
    parts: SmallVec<[Part; 1]>,
}

impl<'a> PendingDecision<'a> {
    pub fn ask(
        shared: &'a Arc<Shared>,
        batcher: &mut Batcher,
        intent: Intent,
        charges: &'a [Charge<'a>],
        now: Millis,
    ) -> Self {
        let id = id_for(charges, now);
        let mut by_slot = SmallVec::<[(_, SmallVec<[usize; 2]>); 2]>::new();
        for (place, charge) in charges.iter().enumerate() {
            let slot = shared.names.slot(&charge.log);
            match by_slot.iter_mut().find(|(known, _)| *known == slot) {
                Some((_, places)) => places.push(place),
                None => by_slot.push((slot, smallvec![place])),
            }
        }
        let is_whole = by_slot.len() == 1;
        let parts = by_slot.into_iter().map(|(_, places)| {
            let charges: SmallVec<[_; 2]> = places.iter().map(|&place| &charges[place]).collect();
            let shape = batcher.shapes.get(intent, &charges, is_whole);
            let receiver = batcher.ask(Op::decide(shape, &charges, id));
            Part { places, receiver, answer: None }
        });
        Self { shared, charges, intent, id, parts: parts.collect() }
    }

    pub async fn answered(&mut self) {
        for part in &mut self.parts {
            part.answer = Some((&mut part.receiver).await.unwrap_or(Err(Unanswered(None))));
        }
    }

    /// Whether a key of the request holds something other than a sorted set.
    pub fn met_wrong_type(&self) -> bool {
        self.parts.iter().any(|part| matches!(part.answer, Some(Ok(Value::Nil))))
    }

    /// `None` unless the store answered for every part.
    pub fn verdict(&self) -> Option<(Verdict, Companions)> {
        let readers = self.parts.iter().map(|part| Reader::new(part.answer.as_ref()?.as_ref().ok()?));
        let readers: SmallVec<[Reader<'_>; 1]> = readers.collect::<Option<_>>()?;
        let now = readers.iter().map(|reader| reader.now).max()?;
        let mut delay = readers.iter().map(|reader| reader.time - reader.now).max()?;
        let mut results: SmallVec<[PolicyResult; 1]> = smallvec![PolicyResult::default(); self.charges.len()];
        let mut companions: Companions = smallvec![BanAndOverride::default(); self.charges.len()];
        let mut retry_at = None;
        for (part, mut reader) in self.parts.iter().zip(readers) {
            for &place in &part.places {
                let charge = &self.charges[place];
                (results[place], companions[place]) = reader.result(self.shared, charge, now)?;
                if !charge.policy.shadow {
                    retry_at = retry_at.max(results[place].objection.map(|objection| objection.retry_at));
                }
            }
        }
        for result in &mut results {
            result.recorded = retry_at.is_none() && result.objection.is_none() && self.intent == Intent::Spend;
        }
        if retry_at.is_some() {
            delay = 0;
        }
        let decision = retry_at.map_or(Decision::Admitted, |retry_at| Decision::Refused { retry_at });
        let wall_offset = self.shared.mirror.keyspace().clock().wall_offset();
        Some((Verdict { decision, now, wall_offset, id: self.id.at(now + delay), results }, companions))
    }

    /// Keeps what was reserved. Where one part makes the request wait, the entries of the others move to its release.
    pub fn accept(mut self, verdict: &Verdict) {
        for part in std::mem::take(&mut self.parts).into_iter().filter(|_| verdict.delay() > 0) {
            let Some(Ok(answer)) = &part.answer else { continue };
            let Some(reader) = Reader::new(answer).filter(|it| it.time - it.now < verdict.delay()) else { continue };
            for (charge, result) in part.places.iter().map(|&at| (&self.charges[at], &verdict.results[at])) {
                let id = result.id(verdict);
                let weight = result.weight(charge);
                let terms = Terms { policy: charge.policy, retention: result.retention(charge) };
                if result.recorded && weight > 0 {
                    let addition = Addition { entry: Entry::new(id, weight), day_total: 0 };
                    self.shared.correct(Op::add(&charge.log, terms, &[addition]));
                }
                if result.recorded && holds_slot(charge.policy) {
                    self.shared.correct(Op::hold(&charge.log, [id], true));
                }
                if result.recorded {
                    self.shared.correct(give_back_op(charge, result, id.at(reader.time)));
                }
            }
        }
    }
}

impl Shared {
    /// What the store does not answer stays spent: sending it again could give it back twice.
    pub(in crate::limiter) async fn refund(self: &Arc<Self>, charge: &Charge<'_>) {
        let mut left = charge.cost;
        while left > 0
            && let Some(answer) = Batcher::with(self, |batcher| batcher.ask(Op::refund(charge, left)))
            && let Ok(Ok(Value::Int(rest))) = answer.await
        {
            left = rest.try_into().unwrap_or(0);
        }
        self.recheck(&charge.log);
    }
}

fn give_back_op(charge: &Charge<'_>, result: &PolicyResult, id: EntryId) -> Op {
    let terms = Terms { policy: charge.policy, retention: result.retention(charge) };
    Op::settle(&charge.log, terms, id, [result.weight(charge), 0], holds_slot(charge.policy))
}

impl Drop for PendingDecision<'_> {
    fn drop(&mut self) {
        for part in self.parts.drain(..).filter(|_| self.intent == Intent::Spend) {
            let charges = part.places.iter().map(|&place| OwnedCharge::of(&self.charges[place])).collect();
            let shared = self.shared.clone();
            let id = self.id;
            match (part.answer, tokio::runtime::Handle::try_current()) {
                (Some(answer), _) => give_back(&shared, id, charges, answer),
                (None, Ok(runtime)) => drop(runtime.spawn(async move {
                    give_back(&shared, id, charges, part.receiver.await.unwrap_or(Err(Unanswered(None))));
                })),
                (None, Err(_)) => {}
            }
        }
    }
}

/// A charge that can outlive its request.
struct OwnedCharge {
    policy: Arc<Policy>,
    log: Name,
    tier: u16,
    cost: Weight,
}

impl OwnedCharge {
    fn of(charge: &Charge<'_>) -> Self {
        Self { policy: charge.policy.clone(), log: charge.log.clone(), tier: charge.tier, cost: charge.cost }
    }

    fn charge(&self) -> Charge<'_> {
        Charge { policy: &self.policy, index: 0, log: self.log.clone(), tier: self.tier, cost: self.cost, ip: None }
    }
}

fn give_back(shared: &Arc<Shared>, id: EntryId, charges: SmallVec<[OwnedCharge; 1]>, answer: Answer) {
    match answer {
        Ok(answer) => {
            let Some(mut reader) = Reader::new(&answer) else { return };
            let results = charges.iter().map(|owned| Some(reader.result(shared, &owned.charge(), reader.now)?.0));
            let Some(results) = results.collect::<Option<SmallVec<[PolicyResult; 1]>>>() else { return };
            let parts = || charges.iter().zip(&results);
            if parts().any(|(owned, result)| result.objection.is_some() && !owned.policy.shadow) {
                return;
            }
            for (owned, result) in parts().filter(|(_, result)| result.objection.is_none()) {
                shared.correct(give_back_op(&owned.charge(), result, id.at(reader.time)));
            }
        }
        Err(Unanswered(Some((from, to)))) => {
            let wait = charges.iter().map(|owned| owned.policy.longest_wait()).max().unwrap_or(Span::ZERO);
            for owned in &charges {
                shared.backlog.defer(Op::undo(&owned.charge(), id, from, to + wait.millis()), to);
            }
        }
        Err(Unanswered(None)) => {}
    }
}

/// Reads what `ops.decide` packs, or the short admission of `decide_plainly`.
struct Reader<'a> {
    rest: &'a [u8],
    is_short: bool,
    now: Millis,
    /// Of the request's entries.
    time: Millis,
}

impl<'a> Reader<'a> {
    fn new(answer: &'a Value) -> Option<Self> {
        let Value::BulkString(rest) = answer else { return None };
        let mut reader = Self { rest, is_short: rest.len() == 3 * size_of::<f64>(), now: 0, time: 0 };
        [reader.now] = reader.numbers()?;
        [reader.time] = if reader.is_short { [reader.now] } else { reader.numbers()? };
        Some(reader).filter(|reader| (reader.now..=EntryId::MAX_MILLIS).contains(&reader.time))
    }

    fn numbers<const N: usize>(&mut self) -> Option<[u64; N]> {
        let (numbers, _) = self.rest.split_off(..N * 8)?.as_chunks();
        Some(std::array::from_fn(|at| (f64::from_le_bytes(numbers[at]) as u64).min(1 << 62)))
    }

    fn text(&mut self) -> Option<&'a [u8]> {
        let (text, rest) = self.rest.split_at(memchr::memchr(0, self.rest)?);
        self.rest = &rest[1..];
        Some(text)
    }

    /// With its times moved to a clock that reads `now`, since each node of a Cluster has its own.
    fn result(&mut self, shared: &Shared, charge: &Charge<'_>, now: Millis) -> Option<(PolicyResult, BanAndOverride)> {
        let [cause, retry_at, tightest, used, frees_at, size, used_of_longest, banned_until, overridden_until] =
            match self.is_short {
                true => self.numbers().map(|[size, frees_at]| [0, 0, 0, size, frees_at, size, size, 0, 0])?,
                false => self.numbers()?,
            };
        shared.long_logs.note(&charge.log, size);
        let text = if self.is_short { &[] } else { self.text()? };
        let companions = BanAndOverride::new(banned_until, overridden_until, text);
        let behind = now - self.now;
        let objection = match cause {
            0 => None,
            1 => Some(Objection { cause: Cause::Limit, retry_at: retry_at + behind }),
            2 => Some(Objection { cause: Cause::Ban, retry_at: retry_at + behind }),
            _ => Some(Objection { cause: Cause::Busy, retry_at: now + BUSY_RETRY }),
        };
        let overridden = companions.overridden_until.as_ref().map(|(limits, _)| limits.clone());
        let limit = overridden.as_ref().unwrap_or(charge.limits()).as_slice().get(tightest as usize);
        let tightest = limit.map(|&limit| Usage { limit, used, frees_at: frees_at + behind });
        let behind = behind.try_into().ok()?;
        Some((PolicyResult { objection, tightest, used_of_longest, overridden, recorded: false, behind }, companions))
    }
}
