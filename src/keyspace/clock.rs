//! Unix time that never runs backwards.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use rustix::time::{ClockId, clock_gettime};

use crate::zset::Millis;

/// Runs on the monotonic clock, so setting the wall clock back neither freezes nor repeats a window.
pub struct Clock {
    /// A virtual clock moves only by [`Clock::advance_to`].
    is_virtual: bool,
    micros_at_start: AtomicU64,
    follows_another: AtomicBool,
}

impl Clock {
    pub fn system() -> Self {
        let clock = Self { is_virtual: false, micros_at_start: AtomicU64::new(0), follows_another: false.into() };
        clock.follow_wall_clock();
        clock
    }

    pub fn virtual_at(now: Millis) -> Self {
        Self {
            is_virtual: true,
            micros_at_start: AtomicU64::new(now.saturating_mul(1000)),
            follows_another: false.into(),
        }
    }

    #[inline]
    pub fn now(&self) -> Millis {
        self.micros_at_start.load(Relaxed).saturating_add(self.micros_elapsed()) / 1000
    }

    /// Does nothing if `time` has passed.
    pub fn advance_to(&self, time: Millis) {
        self.advance_to_micros(time.saturating_mul(1000));
    }

    /// Catches up after a suspend or a forward step of the wall clock, which the monotonic clock misses.
    pub fn follow_wall_clock(&self) {
        if let (false, Ok(wall)) = (self.is_virtual, SystemTime::UNIX_EPOCH.elapsed())
            && !self.follows_another.load(Relaxed)
        {
            self.advance_to_micros(wall.as_micros() as u64);
        }
    }

    pub fn is_virtual(&self) -> bool {
        self.is_virtual
    }

    /// Keeps a shared store's time from now on, even if that is a step back. It read `time` at most `age` ago.
    pub fn follow(&self, time: Millis, age: Duration) {
        self.follows_another.store(true, Relaxed);
        let agrees = (time..=time + age.as_millis() as Millis + 2).contains(&self.now());
        if !self.is_virtual() && !agrees {
            self.micros_at_start.store(time.saturating_mul(1000).saturating_sub(self.micros_elapsed()), Relaxed);
        }
    }

    fn advance_to_micros(&self, micros: u64) {
        self.micros_at_start.fetch_max(micros.saturating_sub(self.micros_elapsed()), Relaxed);
    }

    #[inline]
    fn micros_elapsed(&self) -> u64 {
        if self.is_virtual {
            return 0;
        }
        let time = clock_gettime(ClockId::Monotonic);
        time.tv_sec as u64 * 1_000_000 + time.tv_nsec as u64 / 1000
    }
}
