//! An error reply. The texts are Redis's wherever Redis has the same error, since clients match on them.

use std::borrow::Cow;

use crate::admin::limits::MAX_REPLY;

pub type Result<T = ()> = std::result::Result<T, Error>;

/// Starts with its code, such as `ERR`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Error(Cow<'static, str>);

impl Error {
    pub const SYNTAX: Self = Self::fixed("ERR syntax error");
    pub const NOT_INTEGER: Self = Self::fixed("ERR value is not an integer or out of range");
    pub const NO_SUCH_DATABASE: Self = Self::fixed("ERR DB index is out of range");
    pub const OUT_OF_MEMORY: Self = Self::fixed("OOM command not allowed when used memory > 'maxmemory'.");
    pub const NO_ROOM_FOR_INPUT: Self =
        Self::fixed("ERR admin connections have sent too much that has not run yet: try again later");
    pub const NO_ROOM_FOR_REPLY: Self =
        Self::fixed("ERR admin connections have left too many replies unread: ask for less, or try again later");

    pub const fn fixed(text: &'static str) -> Self {
        Self(Cow::Borrowed(text))
    }

    pub fn text(&self) -> &str {
        &self.0
    }

    pub fn arity(command: &str) -> Self {
        format!("ERR wrong number of arguments for '{command}' command").into()
    }

    pub fn reply_too_long() -> Self {
        format!("ERR the reply would be over {} MiB: ask for a part at a time", MAX_REPLY >> 20).into()
    }
}

impl From<&'static str> for Error {
    fn from(text: &'static str) -> Self {
        Self::fixed(text)
    }
}

impl From<String> for Error {
    fn from(text: String) -> Self {
        Self(text.into())
    }
}

/// The start of a peer's argument, to quote in an error.
pub fn excerpt(argument: &[u8]) -> Cow<'_, str> {
    String::from_utf8_lossy(&argument[..argument.len().min(128)])
}
