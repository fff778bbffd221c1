//! Where a key's value comes from. A new source is a variant here, with its name; `reader.rs` reads it.

use std::fmt;

use http::header::HeaderName;

use super::account_headers::AccountHeaders;
use super::path::PathPattern;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    Ip,
    Global,
    Host,
    Bearer,
    BasicUser,
    Account,
    Header(HeaderName),
    Cookie(String),
    Query(String),
    Path(String),
    Jwt(String),
    Form(String),
    Json(String),
    /// An entry of one of Envoy's descriptors.
    Descriptor(String),
}

type Make = fn(&str) -> Result<Source, String>;

impl Source {
    /// Each source as users write it, and how to make it from what follows the colon.
    const FORMS: &[(&str, Make)] = &[
        ("ip", |_| Ok(Self::Ip)),
        ("global", |_| Ok(Self::Global)),
        ("host", |_| Ok(Self::Host)),
        ("bearer", |_| Ok(Self::Bearer)),
        ("basic_user", |_| Ok(Self::BasicUser)),
        ("account", |_| Ok(Self::Account)),
        ("header:NAME", |name| name.parse().map(Self::Header).map_err(|_| format!("{name:?} is not a header name"))),
        ("cookie:NAME", |name| Ok(Self::Cookie(name.into()))),
        ("query:NAME", |name| Ok(Self::Query(name.into()))),
        ("path:NAME", |name| Ok(Self::Path(name.trim_matches(['{', '}']).into()))),
        ("jwt:CLAIM", |claim| Ok(Self::Jwt(claim.into()))),
        ("form:NAME", |name| Ok(Self::Form(name.into()))),
        ("json:/POINTER", Self::json),
        ("descriptor:KEY", |key| Ok(Self::Descriptor(key.into()))),
    ];

    pub fn forms() -> impl Iterator<Item = &'static str> {
        Self::FORMS.iter().map(|(form, _)| *form)
    }

    /// `None` if no source has this kind, or if the name is missing or not wanted.
    pub fn parse(kind: &str, name: &str) -> Option<Result<Self, String>> {
        let fits = |form: &str| {
            let (its_kind, placeholder) = form.split_once(':').unwrap_or((form, ""));
            its_kind.eq_ignore_ascii_case(kind) && placeholder.is_empty() == name.is_empty()
        };
        Self::FORMS.iter().find(|(form, _)| fits(form)).map(|(_, make)| make(name))
    }

    fn json(pointer: &str) -> Result<Self, String> {
        if pointer.starts_with('/') {
            return Ok(Self::Json(pointer.into()));
        }
        let pointer = pointer.trim_start_matches(['$', '.']).replace('.', "/");
        Err(format!("a JSON pointer starts with a slash: write \"json:/{pointer}\""))
    }

    /// Such values are often secrets, and a client can invent them.
    pub fn is_credential(&self) -> bool {
        matches!(self, Self::Bearer | Self::Header(_) | Self::Cookie(_) | Self::Query(_)) || self.is_typed_name()
    }

    /// Such values are often user names, which applications trim and normalise before they look them up.
    pub fn is_typed_name(&self) -> bool {
        *self == Self::BasicUser || self.reads_body()
    }

    pub fn reads_body(&self) -> bool {
        matches!(self, Self::Form(_) | Self::Json(_))
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip => f.write_str("ip"),
            Self::Global => f.write_str("global"),
            Self::Host => f.write_str("host"),
            Self::Bearer => f.write_str("bearer"),
            Self::BasicUser => f.write_str("basic_user"),
            Self::Account => f.write_str("account"),
            Self::Header(name) => write!(f, "header:{name}"),
            Self::Cookie(name) => write!(f, "cookie:{name}"),
            Self::Query(name) => write!(f, "query:{name}"),
            Self::Path(name) => write!(f, "path:{name}"),
            Self::Jwt(claim) => write!(f, "jwt:{claim}"),
            Self::Form(name) => write!(f, "form:{name}"),
            Self::Json(pointer) => write!(f, "json:{pointer}"),
            Self::Descriptor(key) => write!(f, "descriptor:{key}"),
        }
    }
}

/// Where requests carry the credentials that [`super::Identities`] looks up.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Credentials {
    /// Empty without `[accounts]`. Never `account` itself.
    pub account_from: Vec<Source>,
    /// Never `account` or `jwt:`.
    pub token_from: Option<Source>,
    pub plan_claim: Option<String>,
    pub account_headers: AccountHeaders,
    /// Where the application says whose a key is. No client may ask it.
    pub lookup_paths: Vec<PathPattern>,
}
