//! The files that settings name: found from the settings file's folder, read, and watched.

use std::path::{Path, PathBuf};

use super::error::require;
use super::layers::Layers;
#[cfg(feature = "server")]
use super::settings::{Settings, TlsSettings};
use super::{ConfigError, LogSettings, Purpose, Secret, Text, Watched};
#[cfg(feature = "server")]
use crate::net::{Alpn, Dialer, ServerTls};
use crate::text_file::{self, LARGEST};

pub(super) struct Files<'a> {
    pub layers: &'a Layers,
    pub watched: &'a mut Watched,
}

impl Files<'_> {
    /// Resolves the path in place, and watches the file.
    pub fn input<'p>(&mut self, key: &str, path: &'p mut Text<PathBuf>) -> &'p Path {
        path.0 = self.layers.resolve(key, path);
        self.watched.add(path);
        path
    }

    pub fn text(&mut self, key: &str, path: &mut Text<PathBuf>) -> Result<String, ConfigError> {
        text_file::read(self.input(key, path), LARGEST).map_err(|problem| ConfigError::at(key, problem))
    }

    /// Fills `secret` from `<key>_file`, less the line endings and blank lines that editors and `echo` add.
    pub fn secret(
        &mut self,
        key: &str,
        secret: &mut Option<Secret>,
        file: &mut Option<Text<PathBuf>>,
    ) -> Result<(), ConfigError> {
        let Some(file) = file else { return Ok(()) };
        let file_key = format!("{key}_file");
        if secret.is_some() {
            return Err(ConfigError::at(file_key, format!("`{key}` is set too: keep one")));
        }
        let text = self.text(&file_key, file)?;
        let trimmed = text.trim();
        // Nobody sees a space beside the secret, so neither keeping it nor dropping it is safe.
        let (before, after) = text.split_once(trimmed).unwrap_or_default();
        let is_bare = |neighbour: Option<char>| neighbour.is_none_or(|c| matches!(c, '\r' | '\n'));
        require(
            trimmed.is_empty() || (is_bare(before.chars().next_back()) && is_bare(after.chars().next())),
            &file_key,
            &format!("the secret starts or ends with a space: remove it, or if it belongs there, set `{key}` instead"),
        )?;
        *secret = Some(Secret::new(trimmed.into()));
        Ok(())
    }

    /// Resolves the path in place, and checks that the access log can go there.
    pub fn access_log(&self, log: &mut LogSettings, purpose: Purpose) -> Result<(), ConfigError> {
        const KEY: &str = "log.access";
        let Some(path) = log.access.0.as_mut().filter(|path| *path != Path::new("stdout")) else { return Ok(()) };
        require(
            path != Path::new("stderr"),
            KEY,
            "standard error is for messages: write \"stdout\", or a file's path",
        )?;
        *path = self.layers.resolve(KEY, path);
        let has_folder = path.parent().is_none_or(|folder| folder == Path::new("") || folder.is_dir());
        require(
            has_folder || purpose != Purpose::Serve,
            KEY,
            &format!("the folder of {} does not exist", path.display()),
        )
    }
}

#[cfg(feature = "server")]
impl Files<'_> {
    pub fn dialer(
        &mut self,
        settings: &mut Settings,
        purpose: Purpose,
    ) -> Result<Option<std::sync::Arc<Dialer>>, ConfigError> {
        let ca_file = settings.upstream_ca_file.as_mut().map(|file| self.input("upstream_ca_file", file));
        let Some(upstream) = settings.upstream.as_deref().filter(|_| purpose == Purpose::Serve) else {
            return Ok(None);
        };
        let dialer =
            Dialer::new(upstream.clone(), ca_file).map_err(|problem| ConfigError::at("upstream_ca_file", problem))?;
        Ok(Some(dialer.into()))
    }

    pub fn tls(
        &mut self,
        key: &str,
        settings: &mut Option<TlsSettings>,
        alpn: Alpn,
    ) -> Result<Option<ServerTls>, ConfigError> {
        let Some(TlsSettings { cert_file, key_file }) = settings else { return Ok(None) };
        let cert_file = self.input(&format!("{key}.cert_file"), cert_file);
        let key_file = self.input(&format!("{key}.key_file"), key_file);
        ServerTls::load(cert_file, key_file, alpn).map(Some).map_err(|problem| ConfigError::at(key, problem))
    }
}
