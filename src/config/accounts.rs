//! `[accounts]`, as users write it.

use std::path::PathBuf;
use std::sync::Arc;

use http::HeaderName;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::ConfigError;
use super::error::require;
use super::files::Files;
use super::in_use::InUse;
use super::value::{List, Secret, Text};
use super::watch::{Stamp, stamp};
use crate::address::HttpUrl;
use crate::identity::{Accounts, Lookups};
use crate::policy::{AccountHeaders, PathPattern, Policies, Source, Span};

/// The proxy writes these itself, or a request means something else with them.
const RESERVED_HEADERS: [&str; 12] = [
    "host",
    "connection",
    "keep-alive",
    "proxy-connection",
    "content-length",
    "transfer-encoding",
    "te",
    "trailer",
    "upgrade",
    "expect",
    "x-forwarded-for",
    "x-request-id",
];

/// Maps credentials to accounts. Give file, lookup_url or both.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AccountsSettings {
    /// Where a request carries its credential: one source, or several.
    #[serde(default = "only_bearer")]
    pub(super) from: List<Text<Source>>,
    /// A CSV file with the columns key (raw, or its SHA-256), account and plan.
    file: Option<Text<PathBuf>>,
    /// Where the application is asked about a credential that the file lacks.
    pub(super) lookup_url: Option<Text<HttpUrl>>,
    /// Sent to lookup_url as a bearer token.
    pub(super) lookup_secret: Option<Secret>,
    /// A file that holds lookup_secret.
    lookup_secret_file: Option<Text<PathBuf>>,
    /// The authorities that lookup_url is checked against, in place of the system's.
    lookup_ca_file: Option<Text<PathBuf>>,
    /// The longest that an answer is used while the application can be asked. The default is 1min.
    lookup_ttl: Option<Text<Span>>,
    /// The longest that a request waits for an answer. The default is 2s.
    lookup_timeout: Option<Text<Span>>,
    /// The header that tells the application the request's account.
    account_header: Option<Text<HeaderName>>,
    /// The header that tells the application the account's plan.
    plan_header: Option<Text<HeaderName>>,
}

fn only_bearer() -> List<Text<Source>> {
    List(vec![Text(Source::Bearer)])
}

impl AccountsSettings {
    pub(super) fn headers(&self, token_from: Option<&Source>) -> Result<AccountHeaders, ConfigError> {
        let sources = || self.from.0.iter().map(|source| &source.0).chain(token_from);
        let checked = |key, name: &Option<Text<HeaderName>>| {
            let alone = AccountHeaders { account: name.clone().map(|name| name.0), plan: None };
            let is_reserved = RESERVED_HEADERS.into_iter().any(|name| alone.include(&HeaderName::from_static(name)));
            let holds_credential = sources().any(|source| match source {
                Source::Header(name) => alone.include(name),
                Source::Bearer | Source::BasicUser => alone.include(&http::header::AUTHORIZATION),
                Source::Cookie(_) => alone.include(&http::header::COOKIE),
                _ => false,
            });
            require(
                !is_reserved && !holds_credential,
                key,
                "that header has another use: choose one such as \"X-Account\"",
            )
            .map(|()| alone.account)
        };
        let account = checked("accounts.account_header", &self.account_header)?;
        let plan = checked("accounts.plan_header", &self.plan_header)?;
        require(plan.is_none() || plan != account, "accounts.plan_header", "it is the same as `account_header`")?;
        Ok(AccountHeaders { account, plan })
    }

    /// The path of `lookup_url`, all below it, and what routers take for the same. A server that has nothing else there
    /// hides no path.
    pub(super) fn private_paths(
        &self,
        upstream: Option<&crate::address::Upstream>,
    ) -> Result<Vec<PathPattern>, ConfigError> {
        const KEY: &str = "accounts.lookup_url";
        let Some(url) = &self.lookup_url else { return Ok(Vec::new()) };
        match url.whole.path().trim_end_matches('/') {
            "" => {
                let is_upstream = upstream.is_some_and(|upstream| upstream.authority() == url.server.authority());
                require(!is_upstream, KEY, "on the upstream it needs a path of its own, which clients are kept from")?;
                Ok(Vec::new())
            }
            path => {
                // Rails and Spring read a suffix as the format, and PHP's frameworks also route `/index.php/PATH`.
                let stem = path.strip_suffix(".json").filter(|stem| !stem.ends_with('/')).unwrap_or(path);
                let patterns = [format!("{path}/**"), stem.into(), format!("{stem}.*"), format!("/*.php{path}/**")];
                patterns
                    .iter()
                    .map(|text| text.parse().map_err(|problem: String| ConfigError::at(KEY, problem)))
                    .collect()
            }
        }
    }

    pub(super) fn table(
        &mut self,
        policies: &Policies,
        files: &mut Files<'_>,
    ) -> Result<Option<Arc<Accounts>>, ConfigError> {
        static IN_USE: InUse<Stamp, Accounts> = InUse::new();
        let Some(file) = &mut self.file else {
            return require(self.lookup_url.is_some(), "accounts", "it needs `file` or `lookup_url`").map(|()| None);
        };
        let fail = |problem| ConfigError::at("accounts.file", problem);
        let path = files.input("accounts.file", file);
        let accounts = IN_USE.get_or_make(stamp(path), || Accounts::load(path)).map_err(fail)?;
        let needs_plans = policies.all().iter().flat_map(|policy| &policy.tiers).any(|tier| !tier.plans.is_empty());
        let has_plans =
            accounts.has_plans() || self.lookup_url.is_some() || policies.credentials().plan_claim.is_some();
        if needs_plans && !has_plans {
            return Err(fail(format!("a tier names a plan, but {} has no `plan` column", path.display())));
        }
        Ok(Some(accounts))
    }

    pub(super) fn lookups(&mut self, files: &mut Files<'_>) -> Result<Option<Arc<dyn Lookups>>, ConfigError> {
        files.secret("accounts.lookup_secret", &mut self.lookup_secret, &mut self.lookup_secret_file)?;
        if let Some(url) = self.lookup_url.clone() {
            return self.start_lookups(&url, files).map(Some);
        }
        let given = [
            ("accounts.lookup_secret", self.lookup_secret.is_some()),
            ("accounts.lookup_ca_file", self.lookup_ca_file.is_some()),
            ("accounts.lookup_ttl", self.lookup_ttl.is_some()),
            ("accounts.lookup_timeout", self.lookup_timeout.is_some()),
        ];
        given.into_iter().try_for_each(|(key, is_given)| require(!is_given, key, "it needs `lookup_url`"))?;
        Ok(None)
    }

    #[cfg(not(feature = "net"))]
    fn start_lookups(&self, _: &HttpUrl, _: &Files<'_>) -> Result<Arc<dyn Lookups>, ConfigError> {
        Err(ConfigError::at("accounts.lookup_url", "it needs weirgate's Cargo feature `net`"))
    }

    #[cfg(feature = "net")]
    fn start_lookups(&mut self, url: &HttpUrl, files: &mut Files<'_>) -> Result<Arc<dyn Lookups>, ConfigError> {
        use crate::identity::{HttpClient, Lookup, LookupSettings, LookupState};

        static IN_USE: InUse<HttpUrl, LookupState> = InUse::new();
        let ttl = self.lookup_ttl.get_or_insert(Text(Span::from_secs(60))).0;
        require(ttl >= Span::from_secs(1), "accounts.lookup_ttl", "expected at least \"1s\"")?;
        let timeout = self.lookup_timeout.get_or_insert(Text(Span::from_secs(2))).0;
        require(!timeout.is_zero(), "accounts.lookup_timeout", "expected a duration above zero")?;
        let bearer = |secret: &Secret| {
            let secret = secret.expose();
            let is_token = !secret.is_empty() && secret.bytes().all(|byte| byte.is_ascii_graphic());
            let value = format!("Bearer {secret}").parse().ok().filter(|_| is_token);
            value.ok_or_else(|| ConfigError::at("accounts.lookup_secret", "expected ASCII text without spaces"))
        };
        let authorization = self.lookup_secret.as_ref().map(bearer).transpose()?;
        let ca_file = self.lookup_ca_file.as_mut().map(|file| files.input("accounts.lookup_ca_file", file));
        let client =
            HttpClient::new(url, ca_file).map_err(|problem| ConfigError::at("accounts.lookup_ca_file", problem))?;
        let settings = LookupSettings { client, authorization, ttl, timeout };
        let lookup = IN_USE
            .get_or_make(url.clone(), || Ok(LookupState::default()))
            .and_then(|state| Lookup::start(settings, state).map_err(|error| error.to_string()));
        Ok(Arc::new(lookup.map_err(|problem| ConfigError::at("accounts.lookup_url", problem))?))
    }
}
