//! Billed requests, held back until no earlier one can still be read.

use std::collections::BTreeMap;

use http::{HeaderMap, StatusCode};

use crate::policy::Charge;
use crate::zset::Millis;

/// How far out of order a log may be. Servers write a line when its request ends.
pub(super) const DISORDER: Millis = 5 * 60 * 1000;
const SECOND: Millis = 1000;

pub(super) struct Arrival {
    pub time: Millis,
    /// In milliseconds.
    pub duration: u32,
    pub status: Option<StatusCode>,
    /// Whether it is turned away before the limiter sees it.
    pub is_rejected: bool,
    /// How many policies turn it away, or would if they were not shadows.
    pub rejections: u8,
    pub response: Option<Box<HeaderMap>>,
}

/// One second's requests. Only these need sorting, and often they are sorted already.
#[derive(Default)]
struct Batch<'p> {
    /// Each with the start and the end of its charges.
    arrivals: Vec<(Arrival, u32, u32)>,
    charges: Vec<Charge<'p>>,
}

#[derive(Default)]
pub(super) struct Queue<'p> {
    seconds: BTreeMap<Millis, Batch<'p>>,
    /// The last one emptied, for its allocations.
    spare: Batch<'p>,
}

impl<'p> Queue<'p> {
    #[inline]
    pub fn push(&mut self, arrival: Arrival, charges: impl Iterator<Item = Charge<'p>>) {
        let batch = self.seconds.entry(arrival.time / SECOND).or_insert_with(|| std::mem::take(&mut self.spare));
        let start = batch.charges.len() as u32;
        batch.charges.extend(charges);
        batch.arrivals.push((arrival, start, batch.charges.len() as u32));
    }

    /// Hands over the whole seconds before `time`, in order. Requests of one millisecond keep the log's order.
    #[inline]
    pub fn release_before(&mut self, time: Millis, mut decide: impl FnMut(Arrival, &[Charge<'p>])) {
        while let Some(first) = self.seconds.first_entry().filter(|first| *first.key() < time / SECOND) {
            let mut batch = first.remove();
            let count = batch.charges.len();
            batch.arrivals.sort_by_key(|(arrival, ..)| arrival.time);
            for (arrival, start, end) in batch.arrivals.drain(..) {
                decide(arrival, &batch.charges[start as usize..end as usize]);
            }
            batch.charges.clear();
            // Or every batch would in the end keep the room of the busiest second.
            batch.charges.shrink_to(4 * count + 4);
            batch.arrivals.shrink_to(4 * count + 4);
            self.spare = batch;
        }
    }
}
