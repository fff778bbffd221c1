//! Merging entries: several become one, with their total weight and the newest one's time.
//!
//! That frees quota later and never sooner, so it keeps the guarantee. Entries merge only within a cell of a fixed
//! grid, so merging again and again cannot push weight past the cell's end. An entry that has yet to be settled is left
//! alone, because settling finds it by its id.

use crate::keyspace::Record;
use crate::policy::{Calendar, Limits, Period, Policy, Span, Window};
use crate::zset::{Millis, ZSet};

const MINUTE: Millis = 60_000;

/// Makes one entry of each calendar day's, up to `through`.
pub fn merge_days(log: &mut Record, mut through: i64, calendar: Calendar<'_>) {
    let done = Millis::from(log.notes.merged_minute) * MINUTE;
    log.notes.merged_minute = (through.max(0) as Millis / MINUTE) as u32;
    while let Some(newest) = newest_through(&log.set, through) {
        let day = calendar.period_at(Period::Day, newest);
        log.set.merge(day.start as i64 - 1, through);
        if day.start <= done {
            return;
        }
        through = day.start as i64 - 1;
    }
}

/// How finely entries stay apart when memory is short: into at least this many steps for each window.
#[derive(Clone, Copy, Debug)]
pub struct Resolution(pub u64);

impl Resolution {
    pub const FINEST: Self = Self(100);
    pub const COARSEST: Self = Self(1);
    pub const ALL: [Self; 4] = [Self::FINEST, Self(25), Self(6), Self::COARSEST];

    /// A power of two, so that each cell of a finer grid lies within one of a coarser grid.
    fn step(self, window: Span) -> Millis {
        1 << (window.millis() / self.0).max(1).ilog2()
    }
}

/// The cells of one log.
pub struct Grid<'a> {
    /// From the shortest. An entry's step comes from the shortest window that still counts it.
    sliding: Vec<Span>,
    /// `None` without a calendar limit. With one, no cell crosses midnight.
    calendar: Option<Calendar<'a>>,
    resolution: Resolution,
    now: Millis,
}

impl<'a> Grid<'a> {
    pub fn new(
        policy: &Policy,
        overridden: Option<&Limits>,
        calendar: Calendar<'a>,
        resolution: Resolution,
        now: Millis,
    ) -> Self {
        let mut grid = Self { sliding: Vec::new(), calendar: None, resolution, now };
        for limit in policy.all_limits().chain(overridden).flat_map(Limits::as_slice) {
            match limit.window() {
                Window::Sliding(span) => grid.sliding.push(span),
                Window::Calendar(_) => grid.calendar = Some(calendar),
            }
        }
        grid.sliding.sort_unstable();
        grid
    }

    /// Merges the entries from before `now`, if that saves memory, and returns how many fewer there are.
    pub fn merge(&self, log: &mut ZSet, in_flight: Option<&ZSet>) -> usize {
        let mut merged = log.clone();
        let mut through = self.now as i64 - 1;
        while let Some(newest) = newest_through(&merged, through) {
            let after = self.cell_start(newest) - 1;
            let unsettled = in_flight.and_then(|ids| newest_through(ids, newest as i64)).map(|time| time as i64);
            let unsettled = unsettled.filter(|time| *time > after);
            merged.merge(unsettled.unwrap_or(after), through);
            through = unsettled.map_or(after, |time| time - 1);
        }
        merged.shrink_to_fit();
        // Weights take room, so a log in which little merges can grow.
        if merged.heap_bytes() >= log.heap_bytes() {
            return 0;
        }
        std::mem::replace(log, merged).len() - log.len()
    }

    fn cell_start(&self, time: Millis) -> i64 {
        let window = self.sliding.iter().find(|window| time + window.millis() > self.now);
        let step_start = window.map_or(0, |&window| {
            let first_counted = (self.now + 1).saturating_sub(window.millis());
            first_counted.max(time - time % self.resolution.step(window))
        });
        step_start.max(self.calendar.map_or(0, |calendar| calendar.period_at(Period::Day, time).start)) as i64
    }
}

fn newest_through(set: &ZSet, through: i64) -> Option<Millis> {
    set.time_at(set.count_through(through).checked_sub(1)?).filter(|_| through >= 0)
}
