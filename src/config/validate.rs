//! Settings that are each well formed, but cannot work as they stand.

use super::error::require;
use super::{ConfigError, Mode, Settings};
use crate::address::{Address, Protocol};
use crate::policy::{Credentials, Limits, Policy, Source};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Serve,
    /// Only the policies are wanted, so no upstream is needed.
    Inspect,
}

const SMALLEST_MEMORY: usize = 256 << 10;
const HEADER_SIZES: std::ops::RangeInclusive<usize> = 1 << 10..=16 << 20;
const MOST_THREADS: usize = 256;

pub(super) fn settings(settings: &Settings, purpose: Purpose) -> Result<(), ConfigError> {
    let deciding = *settings.mode == Mode::Decide;
    let has_trusted_peers = !settings.trusted_proxies.is_empty() || matches!(*settings.listen, Some(Address::Unix(_)));
    require(
        settings.upstream.is_some() || deciding || settings.listen.is_none() || purpose == Purpose::Inspect,
        "upstream",
        "it is required: name the application, as in `--upstream 127.0.0.1:3000`",
    )?;
    require(
        settings.listen.is_some() || (settings.admin.listen.is_some() && !settings.admin.read_only),
        "listen",
        "with \"none\" only RL.TAKE spends quota, so it needs an admin port that is not `read_only`",
    )?;
    require(
        !settings.policy.is_empty(),
        "policy",
        "at least one is required: add a [policy.NAME], or pass `--limit 100/min`",
    )?;
    require(settings.margin.is_none() || settings.is_outbound(), "margin", "it needs mode = \"outbound\"")?;
    require(!deciding || settings.upstream.is_none(), "upstream", "mode \"decide\" forwards nothing: remove it")?;
    require(
        !deciding || has_trusted_peers,
        "trusted_proxies",
        "mode \"decide\" answers only trusted proxies: name yours",
    )?;
    require(
        !settings.proxy_protocol || has_trusted_peers,
        "proxy_protocol",
        "it needs `trusted_proxies` to name the balancer",
    )?;
    require(
        settings.trusted_hops == 0 || has_trusted_peers,
        "trusted_hops",
        "it needs `trusted_proxies` to name the nearest proxy",
    )?;
    if let Some(path) = &settings.usage_path {
        let is_plain =
            path.starts_with('/') && path.bytes().all(|byte| byte.is_ascii_graphic() && !b"?#*{".contains(&byte));
        require(is_plain, "usage_path", "expected one path, such as \"/rate_limit\"")?;
        require(!deciding, "usage_path", "in mode \"decide\", the page's 200 would let the request through")?;
    }
    if let Some(upstream) = &settings.upstream {
        let is_https = upstream.protocol == Protocol::Https;
        require(is_https || settings.upstream_ca_file.is_none(), "upstream_ca_file", "it needs an https:// upstream")?;
        require(
            settings.upstream_http2 || upstream.protocol != Protocol::H2c,
            "upstream_http2",
            "an h2c upstream always speaks HTTP/2: write http:// or unix: for HTTP/1.1",
        )?;
        let loops = upstream.authority().parse().is_ok_and(|address: Address| match (&address, &*settings.listen) {
            (Address::Tcp(to), Some(Address::Tcp(own))) if own.ip().is_unspecified() => {
                address.is_local() && to.port() == own.port()
            }
            (to, own) => Some(to) == own.as_ref(),
        });
        require(!loops, "upstream", "it is weirgate's own `listen` address: give one of them another port")?;
    }
    require(
        settings.max_memory.bytes() >= SMALLEST_MEMORY,
        "max_memory",
        "expected at least \"256KiB\"; is the unit missing?",
    )?;
    require(
        HEADER_SIZES.contains(&settings.bounds.header_size.bytes()),
        "bounds.header_size",
        "expected \"1KiB\" to \"16MiB\"",
    )?;
    require(settings.threads.is_none_or(|threads| threads.get() <= MOST_THREADS), "threads", "expected at most 256")?;
    let t = &settings.timeouts;
    let timeouts = [
        ("header", t.header),
        ("idle", t.idle),
        ("body", t.body),
        ("connect", t.connect),
        ("response", t.response),
        ("stream", t.stream),
    ];
    for (name, timeout) in timeouts {
        require(!timeout.is_zero(), &format!("timeouts.{name}"), "expected a duration above zero")?;
    }
    let admin = &settings.admin;
    let ports = [
        ("listen", settings.listen.as_ref()),
        ("admin.listen", admin.listen.as_ref()),
        ("metrics.listen", settings.metrics.listen.as_ref()),
    ];
    for (index, (key, address)) in ports.iter().enumerate() {
        if let Some((other, _)) = ports[index + 1..]
            .iter()
            .find(|(_, other)| other == address && other.is_some_and(|other| !other.is_ephemeral()))
        {
            return Err(ConfigError::at(
                *key,
                format!("it is the same address as `{other}`: give one of them another"),
            ));
        }
    }
    require(
        admin.password.as_ref().is_none_or(|password| !password.expose().is_empty()),
        "admin.password",
        "it is empty",
    )?;
    if let Some(password) = &admin.worker_password {
        require(!password.expose().is_empty(), "admin.worker_password", "it is empty")?;
        require(
            admin.password.as_ref().is_some_and(|other| other != password),
            "admin.worker_password",
            "it needs a different `admin.password`, or workers could do everything",
        )?;
    }
    require(
        admin.password.is_some() || admin.listen.as_ref().is_none_or(Address::is_local),
        "admin.listen",
        "other machines can reach this address, so it needs `admin.password` or `admin.password_file`",
    )
}

pub(super) fn policy(policy: &Policy, settings: &Settings, credentials: &Credentials) -> Result<(), ConfigError> {
    if policy.name.is_empty()
        || !policy.name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_' | b'-'))
    {
        return Err(ConfigError::of_all("a policy's name may hold only a-z, 0-9, `_` and `-`"));
    }
    super::descriptors::validate(policy, *settings.mode == Mode::Decide)?;
    let key = &policy.key;
    // A worker names the client and the plan itself, and says when its work has ended.
    let is_for_takes = policy.matchers.is_empty() || settings.listen.is_none();
    require(!policy.lease.is_zero(), "lease", "expected a duration above zero")?;
    require(!key.sources.is_empty(), "key", "expected at least one source, such as \"ip\"")?;
    require((1..=32).contains(&key.ipv4_prefix), "ipv4_prefix", "expected 1 to 32")?;
    require((1..=128).contains(&key.ipv6_prefix), "ipv6_prefix", "expected 1 to 128")?;
    for source in key.sources.iter().filter(|_| !is_for_takes) {
        match source {
            Source::Path(name) => {
                let captures = |matcher: &crate::policy::Matcher| {
                    !matcher.paths.is_empty() && matcher.paths.iter().all(|path| path.position(name).is_some())
                };
                require(
                    policy.matchers.iter().all(captures),
                    "key",
                    &format!("every path in `match` must have a `{{{name}}}`"),
                )?;
            }
            Source::Account => {
                require(!credentials.account_from.is_empty(), "key", "\"account\" needs an [accounts] section")?
            }
            Source::Jwt(_) => require(credentials.token_from.is_some(), "key", "\"jwt:\" needs a [jwt] section")?,
            _ => {}
        }
    }
    let has_plans = is_for_takes || !credentials.account_from.is_empty() || credentials.plan_claim.is_some();
    require(policy.tiers.len() < usize::from(u16::MAX), "tier", "there are too many; list clients together in one")?;
    require(
        has_plans || policy.tiers.iter().all(|tier| tier.plans.is_empty()),
        "tier",
        "`plan` needs [accounts], or `jwt.plan_claim`",
    )?;

    let smallest = policy.all_limits().filter_map(Limits::smallest_count).min();
    if let Some(count) = smallest.filter(|&count| count < policy.highest_cost()) {
        return Err(ConfigError::at(
            "cost",
            format!("a cost of {} can never fit a limit of {count}", policy.highest_cost()),
        ));
    }
    require(
        !policy.deny || (smallest.is_none() && policy.concurrent.is_none()),
        "deny",
        "it refuses every request: remove the limit",
    )?;
    require(
        policy.count_status.as_ref().is_none_or(|list| !list.is_empty()),
        "count_status",
        "an empty list counts nothing",
    )?;
    let need_limits = [
        ("ban", policy.ban.is_some()),
        ("count_status", policy.count_status.is_some()),
        ("actual_cost", policy.actual_cost.is_some()),
    ];
    for (key, given) in need_limits {
        require(!given || smallest.is_some(), key, "it needs a `limit`")?;
    }
    require(policy.alert_at.is_empty() || smallest.is_some(), "alert_at", "it needs a `limit`")?;
    require(
        policy.refusal.content_type.is_none() || policy.refusal.body.is_some(),
        "content_type",
        "it needs a `body`",
    )?;
    if *settings.mode == Mode::Decide && !is_for_takes {
        let need_responses = [("concurrent", policy.concurrent.is_some()), need_limits[1], need_limits[2]];
        for (key, given) in need_responses {
            require(!given, key, "it needs the response, which mode \"decide\" never sees")?;
        }
        require(
            !key.sources.iter().any(Source::reads_body),
            "key",
            "it needs the body, which mode \"decide\" never sees",
        )?;
        require(
            policy.all_matchers().all(|matcher| matcher.json.is_empty()),
            "match",
            "`json` needs the body, which mode \"decide\" never sees",
        )?;
        let admits = policy.refusal.status.is_some_and(|status| status.is_success());
        require(!admits, "status", "in mode \"decide\", a 2xx status would let the request through")?;
    }
    Ok(())
}
