//! The time that a running script has left. Once a script is stopped, every further check fails too.

use std::cell::Cell;
use std::time::{Duration, Instant};

use crate::admin::limits::{SCRIPT, ScriptBudget};
use crate::admin::protocol::Error;

#[derive(Clone, Copy)]
pub enum Overrun {
    Time,
    Memory,
}

pub struct Meter {
    budget: Cell<ScriptBudget>,
    last_check: Cell<Instant>,
    spent: Cell<Duration>,
    /// Not held against the script: on a busy machine the longest gap is time in which the thread did not run.
    longest_gap: Cell<Duration>,
    overrun: Cell<Option<Overrun>>,
}

impl Meter {
    pub fn new() -> Self {
        Self {
            budget: SCRIPT.into(),
            last_check: Instant::now().into(),
            spent: Cell::default(),
            longest_gap: Cell::default(),
            overrun: Cell::default(),
        }
    }

    pub fn start(&self, budget: ScriptBudget) {
        self.budget.set(budget);
        self.last_check.set(Instant::now());
        self.spent.take();
        self.longest_gap.take();
        self.overrun.take();
    }

    pub fn spent(&self) -> Duration {
        self.spent.get()
    }

    pub fn memory(&self) -> usize {
        self.budget.get().memory
    }

    pub fn stop(&self, overrun: Overrun) {
        self.overrun.update(|first| first.or(Some(overrun)));
    }

    pub fn check(&self) -> mlua::Result<()> {
        let now = Instant::now();
        let gap = now - self.last_check.replace(now);
        self.spent.update(|spent| spent + gap);
        self.longest_gap.update(|longest| longest.max(gap));
        if self.spent.get() - self.longest_gap.get() > self.budget.get().time {
            self.stop(Overrun::Time);
        }
        self.overrun.get().map_or(Ok(()), |_| Err(mlua::Error::runtime("the script is over its budget")))
    }

    /// Why the script was stopped, if it was.
    pub fn error(&self) -> Option<Error> {
        let ScriptBudget { time, memory, .. } = self.budget.get();
        let whose = if time < SCRIPT.time { "a script that holds a 'rate:' key" } else { "a script" };
        Some(Error::from(match self.overrun.get()? {
            Overrun::Time => format!("ERR Script killed: {whose} has a time budget of {} ms", time.as_millis()),
            Overrun::Memory => format!("ERR Script killed: {whose} has a memory budget of {} MiB", memory >> 20),
        }))
    }
}
