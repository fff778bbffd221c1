//! The scripts that the server remembers, by their SHA-1.

use std::collections::{HashMap, VecDeque};

use mlua::Function;

use super::sandbox::{Sandbox, sha1};
use crate::admin::limits::{MAX_SCRIPT, MAX_SCRIPT_CACHE};
use crate::admin::protocol::{Error, Result};

pub const NO_SCRIPT: Error = Error::fixed("NOSCRIPT No matching script. Please use EVAL.");

pub struct Scripts {
    pub sandbox: Sandbox,
    scripts: HashMap<String, Script>,
    /// Scripts that came by `EVAL`, oldest first. Those of `SCRIPT LOAD` are never evicted.
    evictable: VecDeque<String>,
    bytes: usize,
}

struct Script {
    /// An error is remembered too, so that no source is compiled again while logs are held.
    function: Result<Function>,
    bytes: usize,
    is_loaded: bool,
    is_read_only: bool,
}

impl Scripts {
    pub fn new() -> Result<Self> {
        Ok(Self { sandbox: Sandbox::new()?, scripts: HashMap::new(), evictable: VecDeque::new(), bytes: 0 })
    }

    /// The script, and whether its first line forbids writes.
    pub fn get(&self, sha: &str) -> Option<(&Function, bool)> {
        let script = self.scripts.get(sha)?;
        Some((script.function.as_ref().ok()?, script.is_read_only))
    }

    /// Compiles the script unless it is known, and gives its SHA-1. Compiling can be slow, and has no budget.
    pub fn remember(&mut self, source: &[u8], is_loaded: bool) -> Result<String> {
        if source.len() > MAX_SCRIPT {
            return Err(format!("ERR a script may be {} KiB long", MAX_SCRIPT >> 10).into());
        }
        let sha = sha1(source);
        if let Some(script) = self.scripts.get_mut(&sha) {
            script.is_loaded |= is_loaded && script.function.is_ok();
            script.function.as_ref().map_err(Error::clone)?;
            return Ok(sha);
        }
        // A first line such as `#!lua flags=no-writes` is not Lua.
        let header = source.starts_with(b"#!lua").then(|| memchr::memchr(b'\n', source).unwrap_or(source.len()));
        let (header, body) = source.split_at(header.unwrap_or(0));
        let is_read_only = memchr::memmem::find(header, b"no-writes").is_some();
        let function = self.sandbox.compile(body);
        let bytes = source.len().max(1024);
        let is_loaded = is_loaded && function.is_ok();
        let outcome = function.as_ref().map(drop).map_err(Error::clone);
        while self.bytes + bytes > MAX_SCRIPT_CACHE {
            let oldest = self.evictable.pop_front().ok_or("OOM too many loaded scripts: use SCRIPT FLUSH")?;
            if self.scripts.get(&oldest).is_some_and(|script| !script.is_loaded) {
                self.bytes -= self.scripts.remove(&oldest).map_or(0, |script| script.bytes);
            }
        }
        self.bytes += bytes;
        self.evictable.extend((!is_loaded).then(|| sha.clone()));
        self.scripts.insert(sha.clone(), Script { function, bytes, is_loaded, is_read_only });
        outcome.map(|()| sha)
    }
}
