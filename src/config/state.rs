//! Where the state file is.

use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use super::layers::Layers;
use super::{Settings, Sources, Text};
use crate::address::Address;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum StateLocation {
    Nowhere,
    Chosen(PathBuf),
    /// Serving goes on even if this one cannot be written. `None`: the user has no state directory.
    Default(Option<PathBuf>),
}

impl StateLocation {
    pub(super) fn of(settings: &Settings, sources: &Sources, layers: &Layers) -> Self {
        let port = settings.listen.as_ref().or(settings.admin.listen.as_ref()).filter(|port| !port.is_ephemeral());
        match &settings.state_file {
            Some(Text(Some(path))) => Self::Chosen(layers.resolve("state_file", path)),
            None if let Some(port) = port => Self::Default(default_file(port, settings, sources)),
            _ => Self::Nowhere,
        }
    }
}

/// Named after the listen address and the upstream, so that two sidecars of one user never share it.
fn default_file(port: &Address, settings: &Settings, sources: &Sources) -> Option<PathBuf> {
    let folder = (sources.variable("STATE_DIRECTORY").and_then(|list| list.split(':').next()).map(PathBuf::from))
        .or_else(|| sources.variable("XDG_STATE_HOME").map(|home| Path::new(home).join("weirgate")))
        .or_else(|| sources.variable("HOME").map(|home| Path::new(home).join(".local/state/weirgate")))?;
    let upstream = settings.upstream.as_ref().map_or_else(|| "decide".into(), |upstream| upstream.to_string());
    let both = format!("{port} {upstream}");
    let readable: String =
        both.chars().map(|c| if c.is_ascii_alphanumeric() || c == '.' { c } else { '_' }).take(100).collect();
    let [a, b, c, d, ..]: [u8; 32] = Sha256::digest(&both).into();
    Some(folder.join(format!("{readable}-{:08x}.state", u32::from_be_bytes([a, b, c, d]))))
}
