//! Lua scripts: compiling, remembering and running them. A script reaches commands through a closure that it is given.

mod budget;
mod convert;
mod json;
mod pattern;
mod sandbox;
mod scripts;

pub use sandbox::Invocation;
pub use scripts::{NO_SCRIPT, Scripts};
