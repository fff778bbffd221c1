//! How a subcommand reaches the admin port of a running weirgate.

use std::path::PathBuf;

use super::layers::Layers;
use super::{ConfigError, Files, Secret, Sources, Watched};
use crate::address::Address;

pub struct AdminAccess {
    pub address: Address,
    pub password: Option<Secret>,
    /// The port's own certificate, if it speaks TLS.
    pub cert_file: Option<PathBuf>,
}

impl AdminAccess {
    /// Needs nothing but `[admin]`: the server's upstream and policies may have come from its command line, or be broken.
    pub fn load(sources: &Sources) -> Result<Self, ConfigError> {
        let layers = Layers::read(sources)?;
        let mut admin = layers.admin_settings()?;
        let mut files = Files { layers: &layers, watched: &mut Watched::default() };
        files.secret("admin.password", &mut admin.password, &mut admin.password_file).map_err(|e| layers.locate(e))?;
        let is_off = || layers.locate(ConfigError::at("admin.listen", "the admin port is turned off"));
        Ok(Self {
            address: admin.listen.0.ok_or_else(is_off)?,
            password: admin.password,
            cert_file: admin.tls.map(|tls| layers.resolve("admin.tls.cert_file", &tls.cert_file)),
        })
    }
}
