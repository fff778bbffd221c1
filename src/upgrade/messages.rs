//! What the old and the new process say to each other.

use serde::{Deserialize, Serialize};

use crate::admin::SavedSession;
use crate::identity::{PublishedKeys, SentAnswers};
use crate::limiter::{Call, Slots};

pub(super) const PROTOCOL: u32 = 1;
/// Set for a new process. Names that start with `WEIRGATE_` are settings.
pub(super) const MARKER_VARIABLE: &str = "__WEIRGATE_UPGRADE";

#[derive(Serialize, Deserialize)]
pub(super) struct Hello {
    pub protocol: u32,
}

/// Its descriptors are the link, a listener for each port, and any lock of the state file.
#[derive(Serialize, Deserialize)]
pub(super) struct Inheritance {
    pub process_id: u32,
    pub ports: Vec<PortOrigin>,
}

/// Why a process has a listener.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PortOrigin {
    /// It bound the address in the setting `key`, where a port may be 0.
    Setting {
        key: String,
        address: String,
    },
    Systemd,
}

/// Records follow it, and the new process answers with [`Applied`].
#[derive(Serialize, Deserialize)]
pub(super) enum Batch {
    More,
    Last { store_lacks_entries: bool },
}

/// A part of the state, as the old process sends it.
#[derive(Serialize, Deserialize)]
pub(super) enum Part {
    Answers(SentAnswers),
    TokenKeys(PublishedKeys),
    Keys(Batch),
}

#[derive(Serialize, Deserialize)]
pub(super) struct Applied;

#[derive(Serialize, Deserialize)]
pub(super) struct Confirmed;

/// What an old process sends on its link.
#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    /// The only one that is answered.
    Limiter(Call),
    /// Its descriptor is the link of a still older process, so that the one in between can exit.
    Predecessor { process_id: u32, slots: Slots },
    /// Its descriptor is a connection to the admin port.
    AdminConnection(SavedSession),
}
