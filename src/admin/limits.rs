//! Every limit of the admin port. `docs/admin.md` lists the same.

use std::time::Duration;

use super::protocol::parser::Limits;
use crate::net::Descriptors;

pub const AUTHENTICATED: Limits = Limits { arguments: 1 << 22, argument_bytes: 64 << 20, command_bytes: MAX_INPUT };
/// With `admin.worker_password`. Enough for `RL.CLIENT` with several long tokens.
pub const WORKER: Limits = Limits { arguments: 64, argument_bytes: 16 << 10, command_bytes: 64 << 10 };
/// Enough for `HELLO 3 AUTH user password SETNAME name`.
pub const UNAUTHENTICATED: Limits = Limits { arguments: 10, argument_bytes: 16 << 10, command_bytes: 64 << 10 };
pub const TIME_TO_AUTHENTICATE: Duration = Duration::from_secs(30);

/// One command; also what a connection may queue in a transaction, watch, or send while it is blocked.
pub const MAX_INPUT: usize = 128 << 20;
pub const MAX_REPLY: usize = 256 << 20;
/// A connection's commands wait while this much of its replies is unread.
pub const MAX_UNREAD: usize = 64 << 20;
/// For the unread replies of many connections, and again for their input. Past either, only small ones are accepted.
pub const MAX_BUFFERED_PER_ADDRESS: usize = MAX_UNREAD + MAX_REPLY;
pub const MAX_BUFFERED_IN_ALL: usize = MAX_BUFFERED_PER_ADDRESS + MAX_UNREAD;
pub const SMALL_REPLY: usize = 64 << 10;
pub const SMALL_INPUT: usize = 256 << 10;
pub const TIME_TO_READ: Duration = Duration::from_secs(60);

/// 1,024, or fewer under a low limit on open files.
pub fn max_connections() -> usize {
    Descriptors::of_process().admin()
}

/// How many entries a command may handle while it holds logs: a few milliseconds' worth.
pub const WORK_WHILE_HOLDING_LOGS: usize = 20_000;

/// The steps that one command's glob pattern may take: some milliseconds' worth, and more for each byte of a name.
pub const GLOB_STEPS: usize = 4 << 20;
pub const GLOB_STEPS_PER_BYTE: usize = 32;

pub const MAX_SCRIPT: usize = 256 << 10;
/// The source of all remembered scripts, each counted as at least a kibibyte.
pub const MAX_SCRIPT_CACHE: usize = 8 << 20;

#[derive(Clone, Copy)]
pub struct ScriptBudget {
    pub time: Duration,
    pub memory: usize,
    /// How many instructions pass between looks at the clock. One instruction can copy all of `memory`.
    pub instructions_per_check: u32,
}

pub const SCRIPT: ScriptBudget =
    ScriptBudget { time: Duration::from_secs(5), memory: 64 << 20, instructions_per_check: 200 };
/// Requests wait for a script that holds a log.
pub const SCRIPT_HOLDING_LOGS: ScriptBudget =
    ScriptBudget { time: Duration::from_millis(10), memory: 2 << 20, instructions_per_check: 16 };
