//! Where a key's value comes from. A new source is a variant here, with its name and its reading.

use std::borrow::Cow;
use std::fmt;

use http::header::{AUTHORIZATION, COOKIE, HeaderName};

use super::request::{Account, Claims, Facts, split_once, unquote};
use super::{Matcher, Problem, body};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    Ip,
    Global,
    Host,
    Bearer,
    Account,
    Header(HeaderName),
    Cookie(String),
    Query(String),
    Path(String),
    Jwt(String),
    Form(String),
    Json(String),
}

type Make = fn(&str) -> Result<Source, String>;

impl Source {
    /// Each source as users write it, and how to make it from what follows the colon.
    const FORMS: &[(&str, Make)] = &[
        ("ip", |_| Ok(Self::Ip)),
        ("global", |_| Ok(Self::Global)),
        ("host", |_| Ok(Self::Host)),
        ("bearer", |_| Ok(Self::Bearer)),
        ("account", |_| Ok(Self::Account)),
        ("header:NAME", |name| name.parse().map(Self::Header).map_err(|_| format!("{name:?} is not a header name"))),
        ("cookie:NAME", |name| Ok(Self::Cookie(name.into()))),
        ("query:NAME", |name| Ok(Self::Query(name.into()))),
        ("path:NAME", |name| Ok(Self::Path(name.trim_matches(['{', '}']).into()))),
        ("jwt:CLAIM", |claim| Ok(Self::Jwt(claim.into()))),
        ("form:NAME", |name| Ok(Self::Form(name.into()))),
        ("json:/POINTER", Self::json),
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
        matches!(self, Self::Bearer | Self::Header(_) | Self::Cookie(_) | Self::Query(_)) || self.reads_body()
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
            Self::Account => f.write_str("account"),
            Self::Header(name) => write!(f, "header:{name}"),
            Self::Cookie(name) => write!(f, "cookie:{name}"),
            Self::Query(name) => write!(f, "query:{name}"),
            Self::Path(name) => write!(f, "path:{name}"),
            Self::Jwt(claim) => write!(f, "jwt:{claim}"),
            Self::Form(name) => write!(f, "form:{name}"),
            Self::Json(pointer) => write!(f, "json:{pointer}"),
        }
    }
}

/// Where requests carry the credentials that [`super::Identities`] looks up.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Credentials {
    /// Never `account` itself.
    pub account_from: Option<Source>,
    /// Never `account` or `jwt:`.
    pub token_from: Option<Source>,
    pub plan_claim: Option<String>,
}

pub(super) type Value<'f> = Option<Cow<'f, [u8]>>;

/// Reads sources from one request, for one policy.
#[derive(Clone, Copy)]
pub(super) struct Reader<'f, 'a> {
    pub facts: &'f Facts<'a>,
    pub credentials: &'f Credentials,
    /// The one of the policy's matchers that fitted.
    pub matcher: &'f Matcher,
}

impl<'f, 'a> Reader<'f, 'a> {
    /// The value as the application would read it. An empty one is missing. `ip` and `global` have none.
    #[inline]
    pub fn value(self, source: &'f Source) -> Result<Value<'f>, Problem> {
        let request = &self.facts.request;
        let value = match source {
            Source::Ip | Source::Global => None,
            Source::Host => request.host(),
            Source::Header(name) if name == AUTHORIZATION => sole(self.authorizations().map(canonical_authorization))?,
            Source::Header(name) => sole(request.header_values(name))?.map(Cow::Borrowed),
            Source::Bearer => sole(self.authorizations().map(bearer_token))?.flatten().map(Cow::Borrowed),
            Source::Query(name) => sole(request.query_values(name))?,
            Source::Cookie(name) => {
                let lines = request.headers.get_all(COOKIE).into_iter();
                let cookies = lines.flat_map(|line| line.as_bytes().split(|&byte| byte == b';'));
                let named = cookies
                    .filter_map(|cookie| split_once(cookie, b'='))
                    .filter(|(found, _)| found.trim_ascii() == name.as_bytes());
                sole(named.map(|(_, value)| percent_encoding::percent_decode(unquote(value)).into()))?
            }
            Source::Path(name) => {
                self.matcher.capture(self.facts, name).map(|text| percent_encoding::percent_decode(text).into())
            }
            Source::Account => self.account()?.map(|account| account.name.as_bytes().into()),
            Source::Jwt(name) => self.claim(name)?.map(|claim| claim.as_bytes().into()),
            Source::Form(name) => body::field(request, &body::Field::of_form(name))?.map(Cow::Owned),
            Source::Json(pointer) => body::field(request, &body::Field::of_pointer(pointer))?.map(Cow::Owned),
        };
        Ok(value.filter(|value| !value.is_empty()))
    }

    /// The account's plan, or else the token's.
    pub fn plan(self) -> Result<Option<&'f str>, Problem> {
        match (self.account()?.and_then(|account| account.plan), &self.credentials.plan_claim) {
            (None, Some(claim)) => self.claim(claim),
            (plan, _) => Ok(plan),
        }
    }

    fn authorizations(self) -> impl Iterator<Item = &'a [u8]> {
        self.facts.request.headers.get_all(AUTHORIZATION).into_iter().map(|value| value.as_bytes().trim_ascii())
    }

    fn credential(self, from: &'f Option<Source>) -> Result<Value<'f>, Problem> {
        from.as_ref().map_or(Ok(None), |source| self.value(source))
    }

    fn account(self) -> Result<Option<Account<'a>>, Problem> {
        if let Some(account) = self.facts.account.get() {
            return Ok(*account);
        }
        let credential = self.credential(&self.credentials.account_from)?;
        let identities = self.facts.request.identities;
        Ok(*self.facts.account.get_or_init(|| identities.account(&credential?)))
    }

    fn claim(self, name: &str) -> Result<Option<&'f str>, Problem> {
        if self.facts.claims.get().is_none() {
            let token = self.credential(&self.credentials.token_from)?;
            self.facts.claims.get_or_init(|| self.facts.request.identities.claims(&token?));
        }
        let claims: &Claims = self.facts.claims.get().and_then(Option::as_deref).unwrap_or_default();
        Ok(claims.iter().find(|(found, _)| **found == *name).map(|(_, value)| &**value))
    }
}

/// The one value given, however often. With two, the application might read the other.
#[inline]
pub(super) fn sole<T: PartialEq>(mut values: impl Iterator<Item = T>) -> Result<Option<T>, Problem> {
    let first = values.next();
    if values.all(|other| Some(other) == first) { Ok(first) } else { Err(Problem::Repeated) }
}

fn split_scheme(authorization: &[u8]) -> Option<(&[u8], &[u8])> {
    let at = authorization.iter().position(u8::is_ascii_whitespace)?;
    Some((&authorization[..at], authorization[at..].trim_ascii()))
}

fn bearer_token(authorization: &[u8]) -> Option<&[u8]> {
    split_scheme(authorization).filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer")).map(|(_, token)| token)
}

/// Schemes ignore case and spacing, and lenient Base64 decoders skip padding and stray characters.
pub(super) fn canonical_authorization(authorization: &[u8]) -> Cow<'_, [u8]> {
    let Some((scheme, credential)) = split_scheme(authorization) else { return authorization.into() };
    let mut text = scheme.to_ascii_lowercase();
    text.iter_mut().take(1).for_each(u8::make_ascii_uppercase);
    text.push(b' ');
    if text == b"Basic " {
        text.extend(credential.iter().filter(|byte| byte.is_ascii_alphanumeric() || b"+/-_".contains(byte)));
        text.resize(6 + (text.len() - 6).next_multiple_of(4), b'=');
    } else {
        text.extend_from_slice(credential);
    }
    text.into()
}
