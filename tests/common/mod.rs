//! The real binary, a mock upstream and a client that shows the bytes on the wire.
#![allow(dead_code, unused_imports, clippy::unwrap_used, reason = "each test binary uses its own part")]

mod gate;
mod origin;
mod redis;
mod wire;

use std::time::{Duration, Instant};

pub use self::redis::{Redis, free_port};
pub use gate::{Gate, weirgate};
pub use origin::Origin;
pub use wire::{Message, Wire};

/// Far longer than anything takes: only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// Waits for something that another thread or process is about to do.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "still waiting until {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// An echoing upstream, and weirgate in front of it with these settings.
pub fn start(settings: &str) -> (Gate, Origin) {
    let origin = Origin::echo();
    (Gate::start(settings, &origin.address), origin)
}
