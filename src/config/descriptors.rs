//! What a policy for Envoy's descriptors cannot have.

use super::ConfigError;
use super::error::require;
use crate::policy::{OnMissingKey, Policy, Source};

pub(super) fn validate(policy: &Policy, is_deciding: bool) -> Result<(), ConfigError> {
    if !policy.is_for_descriptors() {
        return require(
            !policy.overdraw,
            "overdraw",
            "it is for policies with `domain`, `descriptor` or a `descriptor:` key",
        );
    }
    if !is_deciding {
        return Err(ConfigError::of_all("Envoy's descriptors come only in mode = \"decide\""));
    }
    require(
        !policy.all_matchers().any(|matcher| matcher.reads_http()),
        "match",
        "a call from Envoy has only `domain`, `descriptor` and `ip` to match: use another policy for HTTP requests",
    )?;
    require(
        policy.key.sources.iter().all(|source| matches!(source, Source::Descriptor(_) | Source::Ip | Source::Global)),
        "key",
        "a call from Envoy has only \"descriptor:KEY\", \"ip\" and \"global\": have Envoy send the rest as entries",
    )?;
    require(
        policy.key.on_missing != OnMissingKey::Reject,
        "on_missing_key",
        "a descriptor without the key's entries is passed over: to refuse it, `deny` a match on `descriptor`",
    )?;
    require(policy.refusal.status.is_none(), "status", "Envoy chooses it: set `rate_limited_status` there")
}
