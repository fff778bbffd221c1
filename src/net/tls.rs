//! Certificates, for listeners and for checking upstreams.

use std::io;
use std::path::Path;
use std::sync::Arc;

use arc_swap::ArcSwapOption;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::TlsAcceptor;

use super::Stream;
use crate::text_file::{self, LARGEST};

/// The protocols that a handshake offers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Alpn {
    None,
    Http1,
    Http1And2,
}

impl Alpn {
    pub(super) fn protocols(self) -> Vec<Vec<u8>> {
        match self {
            Self::None => vec![],
            Self::Http1 => vec![b"http/1.1".into()],
            Self::Http1And2 => vec![b"h2".into(), b"http/1.1".into(), b"http/1.0".into()],
        }
    }
}

#[derive(Clone, Debug)]
pub struct ServerTls(Arc<ServerConfig>);

impl ServerTls {
    pub fn load(cert_file: &Path, key_file: &Path, alpn: Alpn) -> Result<Self, String> {
        // The parser's own message could quote a line of the key.
        let key = std::fs::read(key_file).map_err(|error| format!("cannot read {}: {error}", key_file.display()))?;
        let key = PrivateKeyDer::from_pem_slice(&key)
            .map_err(|_| format!("{} holds no unencrypted private key in PEM", key_file.display()))?;
        let mut config = ServerConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()
            .map_err(|error| error.to_string())?
            .with_no_client_auth()
            .with_single_cert(certificates(cert_file)?, key)
            .map_err(|error| {
                format!("{} and {} do not work together: {error}", cert_file.display(), key_file.display())
            })?;
        config.alpn_protocols = alpn.protocols();
        Ok(Self(Arc::new(config)))
    }
}

/// A listener's certificate, which a reload can replace. Empty means no TLS.
#[derive(Clone, Default)]
pub struct TlsSlot(Arc<ArcSwapOption<ServerConfig>>);

impl TlsSlot {
    pub fn new(tls: Option<&ServerTls>) -> Self {
        Self(Arc::new(tls.map(|tls| tls.0.clone()).into()))
    }

    /// Never turns TLS on or off: clients of a port expect one or the other.
    pub fn renew(&self, tls: Option<&ServerTls>) {
        if let Some(tls) = tls.filter(|_| self.0.load().is_some()) {
            self.0.store(Some(tls.0.clone()));
        }
    }

    pub(super) async fn secure(&self, stream: Stream) -> io::Result<Stream> {
        let Some(config) = self.0.load_full() else { return Ok(stream) };
        Ok(Stream::Tls(Box::new(Box::pin(TlsAcceptor::from(config).accept(stream)).await?.into())))
    }
}

/// Trusts the certificates in `ca_file`, or else the system's.
pub(super) fn client_config(ca_file: Option<&Path>) -> Result<ClientConfig, String> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match ca_file {
        Some(file) => certificates(file)?,
        None => rustls_native_certs::load_native_certs().certs,
    });
    if roots.is_empty() {
        return Err("found no certificate authority to trust: install the system's, or name a CA file".into());
    }
    let builder = ClientConfig::builder_with_provider(default_provider().into()).with_safe_default_protocol_versions();
    Ok(builder.map_err(|error| error.to_string())?.with_root_certificates(roots).with_no_client_auth())
}

pub(super) fn certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(text_file::read(file, LARGEST)?.as_bytes()).collect();
    found
        .ok()
        .filter(|found| !found.is_empty())
        .ok_or_else(|| format!("{} holds no certificate in PEM", file.display()))
}
