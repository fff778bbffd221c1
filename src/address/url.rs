//! A document on an HTTP server.

use std::fmt;
use std::str::FromStr;

use http::Uri;

use super::Upstream;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HttpUrl {
    pub whole: Uri,
    pub server: Upstream,
}

impl FromStr for HttpUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = || {
            let whole: Uri = text.parse().ok()?;
            let scheme = whole.scheme_str().filter(|scheme| matches!(*scheme, "http" | "https"))?;
            Some(Self { server: format!("{scheme}://{}", whole.authority()?).parse().ok()?, whole })
        };
        parse().ok_or_else(|| "expected an https:// or http:// URL, without a user or password".into())
    }
}

impl fmt::Display for HttpUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.whole.fmt(f)
    }
}
