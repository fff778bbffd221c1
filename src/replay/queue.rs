//! Billed requests, held back until no earlier one can still be read.

use std::collections::VecDeque;
use std::sync::Arc;

use super::simulator::{Arrival, Simulator};
use crate::policy::{Charge, Name, Policy};
use crate::zset::{Millis, Weight};

/// How far out of order a log may be. Servers write a line when its request ends.
pub(super) const MAX_DISORDER: Millis = 5 * 60 * 1000;
const SECOND: Millis = 1000;

/// A charge with its log's name kept apart, in a quarter of the room.
struct Packed<'p> {
    policy: &'p Arc<Policy>,
    index: u32,
    cost: Weight,
    name_start: u32,
    name_length: u16,
    tier: u16,
}

/// One second's requests. Only these need sorting, and often they are sorted already.
#[derive(Default)]
struct Batch<'p> {
    /// Each with the start and the end of its charges.
    arrivals: Vec<(Arrival, u32, u32)>,
    charges: Vec<Packed<'p>>,
    names: Vec<u8>,
}

#[derive(Default)]
pub(super) struct Queue<'p> {
    /// In order. The five minutes that are held bound their number, and so the cost of an insertion.
    seconds: VecDeque<(Millis, Batch<'p>)>,
    unpacked: Vec<Charge<'p>>,
}

impl<'p> Queue<'p> {
    pub fn push(&mut self, arrival: Arrival, charges: &[Charge<'p>]) {
        let second = arrival.time / SECOND;
        let at = match self.seconds.back() {
            Some((last, _)) if *last > second => self.seconds.partition_point(|(held, _)| *held < second),
            last => self.seconds.len() - usize::from(last.is_some_and(|(last, _)| *last == second)),
        };
        if self.seconds.get(at).is_none_or(|(held, _)| *held != second) {
            self.seconds.insert(at, (second, Batch::default()));
        }
        let batch = &mut self.seconds[at].1;
        let start = batch.charges.len() as u32;
        for &Charge { policy, index, ref log, tier, cost, .. } in charges {
            let name_start = batch.names.len() as u32;
            let name_length = log.len().try_into().unwrap_or(u16::MAX);
            batch.names.extend_from_slice(log);
            batch.charges.push(Packed { policy, index: index as u32, cost, name_start, name_length, tier });
        }
        batch.arrivals.push((arrival, start, batch.charges.len() as u32));
    }

    /// Hands over the whole seconds before `time`, in order. Requests of one millisecond keep the log's order.
    pub fn release_before(&mut self, time: Millis, simulator: &mut Simulator) {
        while let Some((_, mut batch)) = self.seconds.pop_front_if(|(second, _)| *second < time / SECOND) {
            batch.arrivals.sort_by_key(|(arrival, ..)| arrival.time);
            for (arrival, start, end) in batch.arrivals {
                self.unpacked.clear();
                for packed in &batch.charges[start as usize..end as usize] {
                    let Packed { policy, index, cost, name_start, name_length, tier } = *packed;
                    let log = Name::from_slice(&batch.names[name_start as usize..][..name_length.into()]);
                    self.unpacked.push(Charge { policy, index: index as usize, log, tier, cost, ip: None });
                }
                simulator.decide(arrival, &self.unpacked);
            }
        }
    }
}
