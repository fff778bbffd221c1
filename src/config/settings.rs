//! Every setting outside the policies, as users write it. A new one is a field here; its comment goes into the schema.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::num::{NonZeroU32, NonZeroUsize};
use std::path::PathBuf;

use http::HeaderName;
use ipnet::IpNet;
use jiff::tz::TimeZone;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::accounts::AccountsSettings;
use super::identity::JwtSettings;
use super::kinds::{Origin, Size, SocketMode, words};
use super::matcher::MatchSettings;
use super::policy::PolicySettings;
use super::store::StoreSection;
use super::value::{List, Secret, Text};
use crate::address::{Address, Upstream};
use crate::policy::{Span, X_FORWARDED_FOR};

words!(new Mode { Proxy = "proxy", Decide = "decide", Outbound = "outbound" });
words!(new QuotaHeaders { Ietf = "ietf", XRateLimit = "x-ratelimit" });
words!(new LogFormat { Text = "text", Json = "json" });
words!(new LogLevel { Info = "info", Error = "error", Warn = "warn", Debug = "debug" });

fn loopback(port: u16) -> Address {
    Address::Tcp(SocketAddr::from(([127, 0, 0, 1], port)))
}

/// weirgate's settings.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// "proxy" forwards requests; "decide" only answers another proxy; "outbound" paces calls to a vendor.
    pub mode: Text<Mode>,
    /// Where clients connect, or "none" to serve only the admin port.
    pub listen: Text<Option<Address>>,
    /// The permissions of `listen`, if it is a Unix socket. The default follows the umask.
    pub socket_mode: Option<Text<SocketMode>>,
    /// The application that admitted requests go to.
    pub upstream: Option<Text<Upstream>>,
    /// The authorities that an https:// upstream is checked against, in place of the system's.
    pub upstream_ca_file: Option<Text<PathBuf>>,
    /// The Host that the upstream receives, in place of the client's.
    pub upstream_host: Option<Text<http::HeaderValue>>,
    /// Whether an https:// upstream is offered HTTP/2. False holds it to HTTP/1.1.
    pub upstream_http2: bool,
    /// In mode "outbound", how much longer each sliding window is kept. The default is 8% of it, at most 1s.
    pub margin: Option<Text<Span>>,
    /// Peers whose forwarding headers are believed.
    pub trusted_proxies: List<Text<IpNet>>,
    /// Further forwarded addresses to skip, for balancers that append their own public address.
    pub trusted_hops: u8,
    /// The header in which trusted proxies name the client.
    pub client_ip_header: Text<HeaderName>,
    /// Whether trusted peers start each connection with a PROXY protocol header.
    pub proxy_protocol: bool,
    /// Web pages that may read refusals and quota headers.
    pub cors_origins: List<Text<Origin>>,
    /// The path at which a caller can read its own quotas.
    pub usage_path: Option<Text<String>>,
    /// The families of quota headers to send.
    pub quota_headers: List<Text<QuotaHeaders>>,
    /// Where the days, weeks and months of calendar limits begin.
    pub time_zone: Text<TimeZone>,
    /// The memory for all sorted sets.
    pub max_memory: Text<Size>,
    /// Where the state is kept over a restart, or "none".
    pub state_file: Option<Text<Option<PathBuf>>>,
    /// Threads that serve requests. The default is the usable cores, at most 4.
    pub threads: Option<NonZeroUsize>,
    /// Requests that no policy applies to.
    pub exempt: List<MatchSettings>,
    /// Serve clients over TLS.
    pub tls: Option<TlsSettings>,
    pub store: Option<StoreSection>,
    pub admin: AdminSettings,
    pub metrics: MetricsSettings,
    pub accounts: Option<AccountsSettings>,
    pub jwt: Option<JwtSettings>,
    pub timeouts: Timeouts,
    pub bounds: Bounds,
    pub shutdown: ShutdownSettings,
    pub log: LogSettings,
    /// Policies by name.
    pub policy: BTreeMap<String, PolicySettings>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            mode: Text::default(),
            listen: Text(Some(loopback(8080))),
            socket_mode: None,
            upstream: None,
            upstream_ca_file: None,
            upstream_host: None,
            upstream_http2: true,
            margin: None,
            trusted_proxies: List::default(),
            trusted_hops: 0,
            client_ip_header: Text(X_FORWARDED_FOR.clone()),
            proxy_protocol: false,
            cors_origins: List::default(),
            usage_path: None,
            quota_headers: List(vec![Text(QuotaHeaders::Ietf)]),
            time_zone: Text(TimeZone::UTC),
            max_memory: Text(Size(256 << 20)),
            state_file: None,
            threads: None,
            exempt: List::default(),
            tls: None,
            store: None,
            admin: AdminSettings::default(),
            metrics: MetricsSettings::default(),
            accounts: None,
            jwt: None,
            timeouts: Timeouts::default(),
            bounds: Bounds::default(),
            shutdown: ShutdownSettings::default(),
            log: LogSettings::default(),
            policy: BTreeMap::new(),
        }
    }
}

impl Settings {
    /// The JSON Schema of a settings file, for editors.
    pub fn schema() -> serde_json::Value {
        let mut schema = schemars::schema_for!(Self).to_value();
        schema["properties"]["$schema"] = serde_json::json!({ "type": "string" });
        schema
    }

    pub fn is_outbound(&self) -> bool {
        *self.mode == Mode::Outbound
    }

    pub(super) fn has_key(key: &str) -> bool {
        Self::schema()["properties"].get(key).is_some()
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TlsSettings {
    /// The certificate chain, in PEM.
    pub cert_file: Text<PathBuf>,
    /// The private key, in PEM.
    pub key_file: Text<PathBuf>,
}

/// The port that speaks the Redis protocol.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct AdminSettings {
    /// An address, or "none".
    pub listen: Text<Option<Address>>,
    /// The permissions of `listen`, if it is a Unix socket. The default follows the umask.
    pub socket_mode: Option<Text<SocketMode>>,
    /// Required unless the address is loopback or a Unix socket.
    pub password: Option<Secret>,
    /// A file that holds the password.
    pub password_file: Option<Text<PathBuf>>,
    /// A second password, which allows only taking, settling and looking.
    pub worker_password: Option<Secret>,
    /// A file that holds it.
    pub worker_password_file: Option<Text<PathBuf>>,
    /// Refuse every command that writes.
    pub read_only: bool,
    pub tls: Option<TlsSettings>,
}

impl Default for AdminSettings {
    fn default() -> Self {
        Self {
            listen: Text(Some(loopback(6380))),
            socket_mode: None,
            password: None,
            password_file: None,
            worker_password: None,
            worker_password_file: None,
            read_only: false,
            tls: None,
        }
    }
}

/// The port for /metrics, /healthz and /readyz.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct MetricsSettings {
    /// An address, or "none".
    pub listen: Text<Option<Address>>,
    /// The permissions of `listen`, if it is a Unix socket. The default follows the umask.
    pub socket_mode: Option<Text<SocketMode>>,
}

impl Default for MetricsSettings {
    fn default() -> Self {
        Self { listen: Text(Some(loopback(9464))), socket_mode: None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Timeouts {
    /// For a client to send a request's headers, with the TLS handshake on a new connection.
    pub header: Text<Span>,
    /// Between a connection's requests.
    pub idle: Text<Span>,
    /// For a client to send or take the next piece of a body.
    pub body: Text<Span>,
    /// To connect to the upstream.
    pub connect: Text<Span>,
    /// For the upstream to answer, or to send the next piece of a body of known length.
    pub response: Text<Span>,
    /// For anything to happen on an event stream, a gRPC call or a WebSocket.
    pub stream: Text<Span>,
}

impl Default for Timeouts {
    fn default() -> Self {
        let seconds = |seconds| Text(Span::from_secs(seconds));
        Self {
            header: seconds(30),
            // Cloud balancers keep connections for 600 s, and answer 502 if the server closes first.
            idle: seconds(650),
            body: seconds(60),
            connect: seconds(5),
            // Language models and reports take minutes.
            response: seconds(600),
            stream: seconds(24 * 3600),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Bounds {
    /// A request's line and headers together.
    pub header_size: Text<Size>,
    /// A request body that a policy reads. The default is 4MiB, or 32MiB if a policy meters tokens.
    pub key_body_size: Option<Text<Size>>,
    /// Clients' connections in all. The default leaves room within the limit on open files.
    pub connections: Option<NonZeroUsize>,
    /// Connections from one untrusted address. The default is 4096 or half of `connections`; 7/8 for loopback.
    pub connections_per_address: Option<NonZeroU32>,
    /// Connections to the upstream, in equal parts for the threads. The default fits the limit on open files.
    pub upstream_connections: Option<NonZeroUsize>,
    /// Requests at once on one HTTP/2 connection.
    pub http2_streams: NonZeroU32,
    /// Streams that an HTTP/2 client may have reset before they were taken up.
    pub http2_resets: NonZeroU32,
}

impl Default for Bounds {
    fn default() -> Self {
        const STREAMS: NonZeroU32 = NonZeroU32::new(256).expect("not zero");
        Self {
            header_size: Text(Size(64 << 10)),
            key_body_size: None,
            connections: None,
            connections_per_address: None,
            upstream_connections: None,
            http2_streams: STREAMS,
            // A browser that leaves a page resets all its streams at once.
            http2_resets: STREAMS,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ShutdownSettings {
    /// How long to go on serving after SIGTERM, while no longer ready. The default is 5s under Kubernetes, else 0s.
    pub delay: Option<Text<Span>>,
    /// How long requests in flight then get to finish.
    pub timeout: Text<Span>,
}

impl Default for ShutdownSettings {
    fn default() -> Self {
        // With the delay and the last save, within the 30 s that Kubernetes allows.
        Self { delay: None, timeout: Text(Span::from_secs(20)) }
    }
}

/// Messages, which go to standard error, and the access log.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct LogSettings {
    /// The format of messages.
    pub format: Text<LogFormat>,
    /// The least severe messages that are written.
    pub level: Text<LogLevel>,
    /// Where the access log goes, with a line of JSON for each request: "stdout", a file, or "none".
    pub access: Text<Option<PathBuf>>,
}
