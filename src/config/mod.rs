//! Turns the file, the environment and the flags into validated types.

mod accounts;
mod actual_cost;
mod admin_access;
mod descriptors;
mod error;
mod files;
mod formats;
mod identity;
mod in_use;
#[cfg(feature = "jwt")]
mod jwt;
mod kinds;
mod layers;
mod lint;
mod matcher;
mod outbound;
mod policy;
mod settings;
mod state;
mod store;
mod validate;
mod value;
mod watch;

use std::num::NonZeroUsize;
use std::sync::Arc;

pub use admin_access::AdminAccess;
pub use error::ConfigError;
pub use kinds::SocketMode;
pub use layers::Sources;
pub use lint::warnings;
pub use settings::{Bounds, LogFormat, LogLevel, LogSettings, Mode, QuotaHeaders, Settings, Timeouts};
pub use state::StateLocation;
pub use validate::Purpose;
pub use value::{ConfigValue, Secret, Text};
pub use watch::Watched;

use crate::address::Protocol;
use crate::identity::Directory;
use crate::limiter::StoreSettings;
#[cfg(feature = "server")]
use crate::net::{Alpn, Dialer, ServerTls};
use crate::policy::{Forwarding, Policies, Span};
use files::Files;
use layers::Layers;
use store::StoreSection;

const MOST_DEFAULT_THREADS: usize = 4;
const KUBERNETES_DELAY: Span = Span::from_secs(5);

/// How a reload went: the changed settings that still need a restart, or why the earlier ones go on serving.
pub type Reloaded = Result<Vec<&'static str>, ConfigError>;
/// Asks for a reload, and is told how it went.
pub type ReloadRequest = tokio::sync::oneshot::Sender<Reloaded>;

/// One version of the settings, with all that they name loaded and checked.
pub struct Config {
    /// With paths resolved, and defaults filled in that depend on the machine.
    pub settings: Settings,
    pub policies: Arc<Policies>,
    pub forwarding: Forwarding,
    pub identities: Directory,
    /// `None` where nothing is forwarded.
    #[cfg(feature = "server")]
    pub dialer: Option<Arc<Dialer>>,
    #[cfg(feature = "server")]
    pub tls: Option<ServerTls>,
    #[cfg(feature = "server")]
    pub admin_tls: Option<ServerTls>,
    pub state: StateLocation,
    /// `None` for the embedded store.
    pub store: Option<StoreSettings>,
    pub under_kubernetes: bool,
}

impl Config {
    /// Every file that is read goes into `watched`, even if loading then fails: mending any of them is worth a retry.
    pub fn load(sources: &Sources, purpose: Purpose, watched: &mut Watched) -> Result<Self, ConfigError> {
        sources.file.iter().for_each(|file| watched.add(file));
        let layers = Layers::read(sources)?;
        let mut files = Files { layers: &layers, watched };
        Self::build(layers.settings()?, sources, purpose, &mut files).map_err(|error| layers.locate(error))
    }

    fn build(
        mut settings: Settings,
        sources: &Sources,
        purpose: Purpose,
        files: &mut Files<'_>,
    ) -> Result<Self, ConfigError> {
        let admin = &mut settings.admin;
        files.secret("admin.password", &mut admin.password, &mut admin.password_file)?;
        files.secret("admin.worker_password", &mut admin.worker_password, &mut admin.worker_password_file)?;
        validate::settings(&settings, purpose)?;
        for (name, policy) in &mut settings.policy {
            let is_unused_by_http = settings.listen.is_none() || policy.matches_nothing();
            if is_unused_by_http && !files.layers.is_given(&format!("policy.{name}.key")) {
                policy.name_clients_freely();
            }
        }
        if settings.is_outbound() {
            let host = settings.upstream.as_deref().and_then(outbound::host).map(Text);
            settings.upstream_host = settings.upstream_host.or(host);
            for (name, policy) in &mut settings.policy {
                policy.use_outbound_defaults(files.layers.is_given(&format!("policy.{name}.key")));
            }
        }

        let credentials = identity::credentials(&settings)?;
        let policies = settings.policy.iter().map(|(name, written)| {
            let checked = |policy| validate::policy(&policy, &settings, &credentials).map(|()| policy);
            written
                .build(name, &settings.time_zone)
                .and_then(checked)
                .map_err(|error| error.under(&format!("policy.{name}")))
        });
        let mut policies = policies.collect::<Result<Vec<_>, _>>()?;
        if settings.is_outbound() {
            policies.iter_mut().for_each(|policy| outbound::add_margin(policy, settings.margin.map(|margin| margin.0)));
        }
        let policies = Policies::new(policies, matcher::build_all("exempt", &settings.exempt)?, credentials);
        if policies.meters_tokens() && settings.upstream_host.is_none() {
            // A hosted model answers only to its own name.
            let hosted = settings.upstream.as_deref().filter(|upstream| upstream.protocol == Protocol::Https);
            settings.upstream_host = hosted.and_then(outbound::host).map(Text);
        }
        // Providers of language models take requests of up to 32 MB, for the images in them.
        let body_size = Text(kinds::Size(if policies.meters_tokens() { 32 << 20 } else { 4 << 20 }));
        let body_size = settings.bounds.key_body_size.get_or_insert(body_size);
        let policies = Arc::new(policies.expanding_bodies_to(body_size.bytes()));
        let identities = identity::directory(&mut settings, &policies, files)?;

        let under_kubernetes = sources.variable("KUBERNETES_SERVICE_HOST").is_some();
        settings.shutdown.delay.get_or_insert(Text(if under_kubernetes { KUBERNETES_DELAY } else { Span::ZERO }));
        let cores = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
        settings.threads = settings.threads.or(NonZeroUsize::new(cores.min(MOST_DEFAULT_THREADS)));
        files.access_log(&mut settings.log, purpose)?;

        Ok(Self {
            state: StateLocation::of(&settings, sources, files.layers),
            store: settings.store.as_mut().map(|store| store.build(files)).transpose()?,
            #[cfg(feature = "server")]
            dialer: files.dialer(&mut settings, purpose)?,
            #[cfg(feature = "server")]
            tls: files.tls("tls", &mut settings.tls, Alpn::Http1And2)?,
            #[cfg(feature = "server")]
            admin_tls: files.tls("admin.tls", &mut settings.admin.tls, Alpn::None)?,
            forwarding: Forwarding {
                trusted_proxies: settings.trusted_proxies.values(),
                trusted_hops: settings.trusted_hops,
                header: settings.client_ip_header.0.clone(),
            },
            settings,
            policies,
            identities,
            under_kubernetes,
        })
    }

    /// The effective settings as TOML, with secrets hidden.
    pub fn listing(&self) -> Result<String, toml::ser::Error> {
        let mut shown = self.settings.clone();
        shown.state_file = Some(Text(match &self.state {
            StateLocation::Chosen(path) | StateLocation::Default(Some(path)) => Some(path.clone()),
            _ => None,
        }));
        shown.exempt.0.iter_mut().for_each(matcher::MatchSettings::hide_secrets);
        shown.policy.values_mut().for_each(policy::PolicySettings::prepare_for_listing);
        toml::to_string(&shown)
    }

    /// The settings that differ from those that the process started with, and that a reload cannot apply.
    pub fn needs_restart(&self, started: &Settings) -> Vec<&'static str> {
        let new = &self.settings;
        let old = started;
        let changes = [
            ("listen", new.listen != old.listen),
            ("socket_mode", new.socket_mode != old.socket_mode),
            ("threads", new.threads != old.threads),
            ("state_file", new.state_file != old.state_file),
            (
                "store",
                new.store.as_ref().map(StoreSection::fixed_part) != old.store.as_ref().map(StoreSection::fixed_part),
            ),
            ("tls", new.tls.is_some() != old.tls.is_some()),
            ("admin.listen", new.admin.listen != old.admin.listen),
            ("admin.socket_mode", new.admin.socket_mode != old.admin.socket_mode),
            ("admin.password", new.admin.password != old.admin.password),
            ("admin.worker_password", new.admin.worker_password != old.admin.worker_password),
            ("admin.read_only", new.admin.read_only != old.admin.read_only),
            ("admin.tls", new.admin.tls.is_some() != old.admin.tls.is_some()),
            ("metrics.listen", new.metrics != old.metrics),
            ("log", new.log != old.log),
        ];
        changes.into_iter().filter_map(|(key, changed)| changed.then_some(key)).collect()
    }
}
