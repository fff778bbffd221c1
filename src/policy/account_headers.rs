//! The headers in which the application is told a request's account and plan.

use http::header::{HeaderMap, HeaderName, HeaderValue};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use super::headers::is_same_name;
use super::request::Account;

const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'%');

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AccountHeaders {
    pub account: Option<HeaderName>,
    pub plan: Option<HeaderName>,
}

impl AccountHeaders {
    pub fn names(&self) -> impl Iterator<Item = &HeaderName> {
        self.account.iter().chain(&self.plan)
    }

    pub fn is_empty(&self) -> bool {
        self.account.is_none() && self.plan.is_none()
    }

    /// Whether an application could take `name` for one of them.
    pub fn include(&self, name: &HeaderName) -> bool {
        self.names().any(|own| is_same_name(own.as_str(), name.as_str()))
    }

    /// Drops what the client sent under these names, whichever proxy passed it on.
    pub fn remove_from(&self, headers: &mut HeaderMap) {
        if self.is_empty() {
            return;
        }
        let forged: Vec<HeaderName> = headers.keys().filter(|name| self.include(name)).cloned().collect();
        forged.into_iter().for_each(|name| _ = headers.remove(name));
    }

    /// `values` is [`super::Bill::account_headers`].
    pub fn add(&self, headers: &mut HeaderMap, values: Vec<(HeaderName, HeaderValue)>) {
        values.into_iter().for_each(|(name, value)| _ = headers.try_insert(name, value));
    }

    /// For a proxy that copies them onto the request: without an empty one, it may leave the client's own in place.
    pub fn overwrite(&self, headers: &mut HeaderMap, values: Vec<(HeaderName, HeaderValue)>) {
        self.names().for_each(|name| _ = headers.try_insert(name, HeaderValue::from_static("")));
        self.add(headers, values);
    }

    pub(super) fn of(&self, account: Account<'_>) -> Vec<(HeaderName, HeaderValue)> {
        let header = |(name, text): (&Option<HeaderName>, Option<&str>)| {
            Some((name.clone()?, utf8_percent_encode(text?, ESCAPED).to_string().try_into().ok()?))
        };
        [(&self.account, Some(account.name)), (&self.plan, account.plan)].into_iter().filter_map(header).collect()
    }
}
