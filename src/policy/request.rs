//! The facts about a request that policies read.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::net::IpAddr;
use std::sync::Arc;

use http::header::{self, HeaderMap, HeaderName};
use http::{Method, Uri};

use super::glob::fold_case;
use super::spelling::Spellings;

/// The body, which is read only for a request that matches a policy keyed on it.
#[derive(Clone, Copy, Debug)]
pub enum Body<'a> {
    Unread,
    Whole(&'a [u8]),
    TooLarge,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Account<'a> {
    pub name: &'a str,
    pub plan: Option<&'a str>,
}

/// The claims of a verified token that policies use, as name and text.
pub type Claims = [(Box<str>, Box<str>)];

/// Turns credentials into who holds them.
pub trait Identities {
    fn account(&self, credential: &[u8]) -> Option<Account<'_>>;
    /// `None` unless the token verifies.
    fn claims(&self, token: &[u8]) -> Option<Arc<Claims>>;
}

/// Knows nobody.
impl Identities for () {
    fn account(&self, _: &[u8]) -> Option<Account<'_>> {
        None
    }

    fn claims(&self, _: &[u8]) -> Option<Arc<Claims>> {
        None
    }
}

#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub method: &'a Method,
    pub uri: &'a Uri,
    pub headers: &'a HeaderMap,
    /// The client's address, after trusted proxies are looked through.
    pub ip: IpAddr,
    pub body: Body<'a>,
    pub identities: &'a dyn Identities,
}

impl<'a> Request<'a> {
    /// The header's values, with those of `X_Api_Key` for `X-Api-Key`: CGI-style servers read the two as one.
    pub(super) fn header_values(&self, name: &'a HeaderName) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        let wanted = name.as_str().as_bytes();
        let dashed = |byte: &u8| if *byte == b'_' { b'-' } else { *byte };
        self.headers.iter().filter_map(move |(found, value)| {
            let found = found.as_str().as_bytes();
            let same = found.len() == wanted.len()
                && (found == wanted || found.iter().map(dashed).eq(wanted.iter().map(dashed)));
            same.then(|| value.as_bytes().trim_ascii())
        })
    }

    pub(super) fn query_values(&self, name: &'a str) -> impl Iterator<Item = Cow<'a, [u8]>> + use<'a> {
        form_pairs(self.uri.query().unwrap_or_default().as_bytes())
            .filter_map(move |(found, value)| (*found == *name.as_bytes()).then_some(value))
    }

    /// In lower case, without a port or a final dot.
    pub(super) fn host(&self) -> Option<Cow<'a, [u8]>> {
        let host = match self.uri.host() {
            Some(host) => host.as_bytes(),
            None => self.headers.get(header::HOST)?.as_bytes().trim_ascii(),
        };
        let port = host.iter().rposition(|byte| matches!(byte, b':' | b']')).filter(|&at| host[at] == b':');
        let host = &host[..port.unwrap_or(host.len())];
        Some(fold_case(host.strip_suffix(b".").unwrap_or(host)))
    }

    /// What a browser sends to ask whether it may send the real request.
    pub(super) fn is_preflight(&self) -> bool {
        self.method == Method::OPTIONS
            && self.headers.contains_key(header::ORIGIN)
            && self.headers.contains_key(header::ACCESS_CONTROL_REQUEST_METHOD)
    }
}

/// Decodes to bytes, not to text: values that differ only in invalid UTF-8 are still different clients.
pub(super) fn form_pairs(text: &[u8]) -> impl Iterator<Item = (Cow<'_, [u8]>, Cow<'_, [u8]>)> {
    fn decode(text: &[u8]) -> Cow<'_, [u8]> {
        if !text.contains(&b'+') {
            return percent_encoding::percent_decode(text).into();
        }
        let spaced: Vec<u8> = text.iter().map(|&byte| if byte == b'+' { b' ' } else { byte }).collect();
        Cow::Owned(percent_encoding::percent_decode(&spaced).collect())
    }
    text.split(|&byte| byte == b'&').map(|pair| {
        let (name, value) = split_once(pair, b'=').unwrap_or((pair, b""));
        (decode(name), decode(value))
    })
}

pub(super) fn split_once(text: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    memchr::memchr(separator, text).map(|at| (&text[..at], &text[at + 1..]))
}

pub(super) fn unquote(text: &[u8]) -> &[u8] {
    let text = text.trim_ascii();
    text.strip_prefix(b"\"").and_then(|rest| rest.strip_suffix(b"\"")).unwrap_or(text)
}

/// A request, with what is worked out at most once for all policies.
pub(super) struct Facts<'a> {
    pub request: Request<'a>,
    pub paths: Spellings<'a>,
    pub account: OnceCell<Option<Account<'a>>>,
    pub claims: OnceCell<Option<Arc<Claims>>>,
}

impl<'a> Facts<'a> {
    pub fn new(request: Request<'a>) -> Option<Self> {
        let paths = Spellings::of(request.uri.path().as_bytes())?;
        Some(Self { request, paths, account: OnceCell::new(), claims: OnceCell::new() })
    }
}
