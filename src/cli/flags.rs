//! The flags that mirror settings. Their values stay text here, so that `config` reads them as it reads a file's.

use std::path::PathBuf;

use crate::config::{Config, ConfigError, Purpose, Sources, Watched};

#[derive(clap::Args, Default)]
pub(super) struct PolicyFlags {
    /// The settings file: .toml, .yaml, .yml or .json
    #[arg(short, long, env = "WEIRGATE_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// The limit of a policy named "default", keyed by address, such as 100/min; repeat it for several
    #[arg(long, env = "WEIRGATE_LIMIT")]
    limit: Vec<String>,
}

impl PolicyFlags {
    pub fn of_file(config: Option<PathBuf>) -> Self {
        Self { config, limit: Vec::new() }
    }

    pub fn sources(&self) -> Sources {
        let text = |os: std::ffi::OsString| os.to_string_lossy().into_owned();
        Sources {
            file: self.config.clone(),
            environment: std::env::vars_os().map(|(name, value)| (text(name), text(value))).collect(),
            flags: (!self.limit.is_empty())
                .then(|| ("policy.default.limit".into(), self.limit.join(", ")))
                .into_iter()
                .collect(),
        }
    }

    /// For commands that want only the policies.
    pub fn load(&self) -> Result<Config, ConfigError> {
        Config::load(&self.sources(), Purpose::Inspect, &mut Watched::default())
    }
}

#[derive(clap::Args)]
pub(super) struct SettingsFlags {
    #[command(flatten)]
    policies: PolicyFlags,
    /// The application: host:port, or a URL with http://, https://, h2c:// or unix:
    #[arg(long, value_name = "ADDRESS")]
    upstream: Option<String>,
    /// Where clients connect, or "none" [default: 127.0.0.1:8080]
    #[arg(long, value_name = "ADDRESS")]
    listen: Option<String>,
    /// The port that speaks the Redis protocol, or "none" [default: 127.0.0.1:6380]
    #[arg(long, value_name = "ADDRESS")]
    admin: Option<String>,
    /// The port for /metrics, /healthz and /readyz, or "none" [default: 127.0.0.1:9464]
    #[arg(long, value_name = "ADDRESS")]
    metrics: Option<String>,
    /// Where the state is kept over a restart, or "none" [default: in the user's state directory]
    #[arg(long, value_name = "FILE")]
    state_file: Option<String>,
    /// Threads that serve requests [default: the usable cores, at most 4]
    #[arg(long, value_name = "COUNT")]
    threads: Option<String>,
}

impl SettingsFlags {
    pub fn sources(&self) -> Sources {
        let flags = [
            ("upstream", &self.upstream),
            ("listen", &self.listen),
            ("admin.listen", &self.admin),
            ("metrics.listen", &self.metrics),
            ("state_file", &self.state_file),
            ("threads", &self.threads),
        ];
        let mut sources = self.policies.sources();
        sources.flags.extend(flags.into_iter().filter_map(|(key, value)| Some((key.into(), value.clone()?))));
        sources
    }
}
