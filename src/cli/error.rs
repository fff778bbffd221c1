//! Why a subcommand failed.

use std::io;

use crate::config::ConfigError;

#[derive(Debug, thiserror::Error)]
pub(super) enum Error {
    /// The user must change something; the exit status is 2.
    #[error("{0}")]
    Usage(String),
    #[error("{0}")]
    Failed(String),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl From<ConfigError> for Error {
    fn from(error: ConfigError) -> Self {
        Self::Usage(error.to_string())
    }
}
