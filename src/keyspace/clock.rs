//! The limiter's clock: Unix time at the start, and from then on the time that has really passed.
//!
//! It does not follow a step of the wall clock, since a step forward would refill quotas and a step back would lock
//! clients out. It only notes how far the two are apart, for what is told in wall time: dates and the calendar.

use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::zset::Millis;

/// Each of these counts the time that the machine is suspended.
#[cfg(target_os = "linux")]
const ELAPSED: ClockId = ClockId::Boottime;
#[cfg(not(target_os = "linux"))]
const ELAPSED: ClockId = ClockId::Monotonic;

/// Clocks that are closer than this agree.
const TOLERANCE: i64 = 1000;
/// The calendar follows a step once it has lasted this long, so that a brief mistake does not start a new month.
const STEP_LASTS: Millis = 60_000;

/// The wall clock less the limiter's, in milliseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WallOffset {
    pub present: i64,
    /// What calendar limits go by.
    pub calendar: i64,
}

/// A copy in another process on this machine tells the same time.
#[derive(Default, Serialize, Deserialize)]
pub struct Clock {
    /// A virtual clock moves only by [`Clock::advance_to`].
    is_virtual: bool,
    micros_at_start: AtomicU64,
    #[serde(skip)]
    follows_store: AtomicBool,
    offset: AtomicI64,
    calendar_offset: AtomicI64,
    stepped_at: AtomicU64,
}

fn since_epoch() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

impl Clock {
    pub fn system() -> Self {
        let clock = Self::default();
        clock.advance_to_micros(since_epoch().as_micros() as u64);
        clock
    }

    pub fn virtual_at(now: Millis) -> Self {
        Self { is_virtual: true, micros_at_start: now.saturating_mul(1000).into(), ..Self::default() }
    }

    pub fn now(&self) -> Millis {
        self.micros_at_start.load(Relaxed).saturating_add(self.micros_elapsed()) / 1000
    }

    pub fn wall_offset(&self) -> WallOffset {
        WallOffset { present: self.offset.load(Relaxed), calendar: self.calendar_offset.load(Relaxed) }
    }

    pub fn is_virtual(&self) -> bool {
        self.is_virtual
    }

    pub fn follows_store(&self) -> bool {
        self.follows_store.load(Relaxed)
    }

    /// Does nothing if `time` has passed.
    pub fn advance_to(&self, time: Millis) {
        self.advance_to_micros(time.saturating_mul(1000));
    }

    /// Looks for a step of this machine's wall clock. Call it about once a second.
    pub fn watch_wall_clock(&self) {
        let before = self.now();
        let wall = since_epoch().as_millis() as i64;
        // A stall between the two readings would look like a step.
        if !self.is_virtual && !self.follows_store() && self.now() - before < TOLERANCE as Millis / 2 {
            self.note_wall_offset(wall - before as i64);
        }
    }

    pub fn note_wall_offset(&self, offset: i64) {
        let offset = if offset.abs() < TOLERANCE { 0 } else { offset };
        let step = offset - self.offset.load(Relaxed);
        if step.abs() >= TOLERANCE {
            self.offset.store(offset, Relaxed);
            self.stepped_at.store(self.now(), Relaxed);
            let clock = if self.follows_store() { "the shared store's clock" } else { "the wall clock" };
            tracing::warn!(step_ms = step, offset_ms = offset, "{clock} has stepped: sliding windows go on as before");
        } else if self.now() >= self.stepped_at.load(Relaxed) + STEP_LASTS {
            self.calendar_offset.store(self.offset.load(Relaxed), Relaxed);
        }
    }

    /// Keeps a shared store's time from now on, even if that is a step back. It read `time` at most `age` ago.
    pub fn follow_store(&self, time: Millis, age: Duration, wall_offset: i64) {
        if self.is_virtual {
            return;
        }
        if !(time..=time + age.as_millis() as Millis + 2).contains(&self.now()) {
            self.micros_at_start.store(time.saturating_mul(1000).saturating_sub(self.micros_elapsed()), Relaxed);
        }
        if !self.follows_store.swap(true, Relaxed) {
            self.offset.store(wall_offset, Relaxed);
            self.calendar_offset.store(wall_offset, Relaxed);
        }
        self.note_wall_offset(wall_offset);
    }

    fn advance_to_micros(&self, micros: u64) {
        self.micros_at_start.fetch_max(micros.saturating_sub(self.micros_elapsed()), Relaxed);
    }

    fn micros_elapsed(&self) -> u64 {
        if self.is_virtual {
            return 0;
        }
        let time = clock_gettime(ELAPSED);
        time.tv_sec as u64 * 1_000_000 + time.tv_nsec as u64 / 1000
    }
}
